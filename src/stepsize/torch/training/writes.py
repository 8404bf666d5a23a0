"""Copies of tensors' contents, taken just before they first change."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

type Memory = UntypedStorage | Tensor
"""What a write lands in: a storage, which views and `.data` share, or a tensor that has none, such as a sparse one."""

# Watching costs microseconds an operation. That is much for a model under this size, and little for one above it.
_CHEAPER_TO_COPY = 4 * 2**20
_UNDECLARED_WRITES = ("running_mean", "running_var")  # The schemas of batch norm call these read-only.


def eager() -> AbstractContextManager[Any]:
    """Run compiled code as it was written, and compile nothing."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _memory_of(value: Any) -> Iterator[Memory]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _memory_of(item)
    elif not isinstance(value, Tensor) or value.is_meta:
        return
    elif hasattr(value, "__tensor_flatten__"):  # A wrapper, such as a sharded or quantised tensor.
        yield from _memory_of([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif value.layout == torch.strided and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        yield value.untyped_storage()
    else:
        yield value


def _size(memory: Memory) -> int:
    return memory.numel() * memory.element_size() if isinstance(memory, Tensor) else memory.nbytes()


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    arguments = operation._schema.arguments if hasattr(operation, "_schema") else ()
    return [
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED_WRITES
    ]


@cache
def _allocates(operation: Any) -> bool:
    returns = operation._schema.returns if hasattr(operation, "_schema") else ()
    return operation is torch.ops.aten.lift_fresh.default or not any(value.alias_info for value in returns)


class Writes(TorchDispatchMode):
    """Keeps the old contents of every tensor that is written, in main memory.

    Operations need watching only if one of `others` was too large to copy at once, or if they write to *strangers*:
    older tensors that are in neither list. Those are expected until `settle` finds that there are none.

    Args:
        changing: Tensors that are sure to change. They are copied at once.
        others: Tensors that might.
    """

    supports_higher_order_operators = True

    def __init__(self, changing: Iterable[Tensor], others: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._copies: Any = WeakIdKeyDictionary()
        self._strangers: Any = WeakIdKeyDictionary()
        self._born: set[int] = set()
        self._settled, self._expects_strangers, self._backward_writes = False, True, False
        for memory in _memory_of(list(changing)):
            self._copy(memory)
        self._uncopied: dict[int, tuple[Memory, Tensor, int]] = {}
        allowance = _CHEAPER_TO_COPY
        pairs = [(memory, tensor) for tensor in others for memory in _memory_of(tensor)]
        for memory, tensor in sorted(pairs, key=lambda pair: _size(pair[0])):
            if memory in self._copies:
                continue
            if (allowance := allowance - _size(memory)) >= 0:
                self._copy(memory)
            else:
                self._uncopied[id(memory)] = memory, tensor, 0 if tensor.is_inference() else tensor._version

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code stay compiled."""
        return True

    def is_needed(self, *, for_strangers: bool = True, is_backward: bool = False) -> bool:
        """Whether an operation that is not watched could write to something that has no copy."""
        if is_backward and self._settled and not self._backward_writes:
            return False
        return bool(self._uncopied) or (for_strangers and self._expects_strangers)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Catch the writes inside."""
        # Compiled kernels write unseen, so the first update shows its writes uncompiled. Older releases of torch
        # would give up compiling a function that they met under a mode.
        uncompiled = (self._uncopied and not self._settled) or not hasattr(super(), "ignore_compile_internals")
        with eager() if uncompiled else nullcontext(), self:
            yield

    def settle(self) -> None:
        """After an update, stop looking out for strangers unless one was written and has outlived it."""
        self._settled, self._expects_strangers = True, bool(self._strangers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, name in _written_arguments(func):
            for memory in _memory_of(args[position] if position < len(args) else kwargs.get(name)):
                if self._uncopied.pop(id(memory), None):
                    self._copy(memory)
                    self._backward_writes |= ModuleTracker().is_bw
                elif self._expects_strangers and self._is_stranger(memory):
                    self._copy(memory)
                    self._strangers[memory] = True
        result = func(*args, **kwargs)
        if self._expects_strangers and _allocates(func):
            self._born.update(memory.data_ptr() for memory in _memory_of(result) if not isinstance(memory, Tensor))
        return result

    def _is_stranger(self, memory: Memory) -> bool:
        if isinstance(memory, Tensor) or memory.data_ptr() in self._born or memory in self._copies:
            return False
        return not ModuleTracker().is_bw  # The backward pass fills scratch space, such as DDP's buckets.

    def _copy(self, memory: Memory) -> None:
        if memory not in self._copies:
            is_tensor = isinstance(memory, Tensor)
            self._copies[memory] = memory.detach().clone() if is_tensor else _bytes(memory).to("cpu", copy=True)  # type: ignore[union-attr, arg-type]

    def undo(self) -> None:
        """Give every tensor its old contents."""
        for memory, copy in list(self._copies.items()):
            if isinstance(memory, Tensor):
                memory.copy_(copy)
            elif not (memory.device.type == "cpu" and _bytes(memory).equal(copy)):  # It may be mapped read-only.
                if memory.nbytes() < len(copy):
                    memory.resize_(len(copy))
                _bytes(memory)[: len(copy)].copy_(copy)
        for _, tensor, version in self._uncopied.values():
            if not tensor.is_inference() and tensor._version != version:
                warnings.warn(
                    f"A tensor of shape {tuple(tensor.shape)} was changed by compiled code or another thread, and "
                    "cannot be put back: reload it, and update it in plain code.",
                    stacklevel=2,
                )
