"""The one mechanism by which a measurement leaves no trace."""

import inspect
import random
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from stepsize.torch.scheduling.hooks import Attachment

_STATEFUL = (nn.Module, Optimizer, GradScaler, LRScheduler, Sampler)


class SavedState:
    """All that training can change in some objects, and the global random state.

    It is put back in place, so every tensor, dict and list is the same object as before. Copies of
    tensors are kept in main memory, and take none of an accelerator's.
    """

    def __init__(self, *objects: object) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        self._devices = {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
        for item in objects:
            self._keep(item)
        self._undo += [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        for device in self._devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device.type)
                self._undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))

    def restore(self) -> None:
        """Put everything back. This can be done any number of times, and Ctrl-C waits for it."""
        with _uninterrupted(), torch.no_grad():
            for undo in self._undo:
                undo()

    def seed(self, seed: int) -> None:
        """Seed the global generators that `restore` puts back, and no others."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for device in self._devices:
            if device.type not in ("cpu", "meta"):
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device.type).set_rng_state(state, device)

    def _keep(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        children: Any = ()
        if isinstance(item, Tensor):
            children = self._keep_tensor(item)
        elif isinstance(item, torch.Generator):
            self._undo.append(partial(item.set_state, item.get_state()))
        elif isinstance(item, np.random.Generator):
            self._undo.append(partial(setattr, item.bit_generator, "state", item.bit_generator.state))
        elif isinstance(item, np.random.RandomState):
            self._undo.append(partial(item.set_state, item.get_state()))
        elif type(item) is random.Random:
            self._undo.append(partial(item.setstate, item.getstate()))
        elif isinstance(item, np.ndarray) and item.flags.writeable:
            self._undo.append(partial(np.copyto, item, item.copy()))
        elif isinstance(item, deque):
            self._undo += [item.clear, partial(item.extend, list(item))]
        elif isinstance(item, DataLoader):  # Its data is only read.
            self._undo.append(partial(setattr, item, "_iterator", item._iterator))
            children = (item.generator, item.sampler, item.batch_sampler, *_generators_of(item.dataset))
        elif isinstance(item, FunctionType):  # A loss may use modules beside the model.
            reached = [value for names in inspect.getclosurevars(item)[:2] for value in names.values()]
            children = [value for value in reached if isinstance(value, nn.Module | nn.Parameter)]
        elif isinstance(item, Attachment):  # The user's scheduler must not notice that another stood in.
            children = (vars(item), item.owner())
        elif isinstance(item, _STATEFUL):
            children = (vars(item),)
        elif isinstance(item, dict):
            self._undo.append(partial(_refill, item, dict(item)))
            children = [value for key, value in item.items() if key not in ("data_source", "dataset")]
        elif isinstance(item, list):
            self._undo.append(partial(item.__setitem__, slice(None), children := list(item)))
        elif isinstance(item, tuple):
            children = item
        else:
            return
        self._seen[id(item)] = item
        for child in children:
            self._keep(child)

    def _keep_tensor(self, tensor: Tensor) -> tuple[Tensor | None, ...]:
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise ValueError("The model has lazy layers that are not built yet: run one batch through it first.")
        self._devices.add(tensor.device)
        if not tensor.is_leaf:  # An activation that a module kept; the next forward pass replaces it.
            return ()
        data, grad = tensor.data, tensor.grad
        is_dense = type(data) is Tensor and data.layout == torch.strided
        if not (tensor.is_inference() or tensor.is_meta or (is_dense and 0 in data.stride() and data.numel() > 1)):
            self._undo.append(partial(data.copy_, data.to("cpu", copy=True) if is_dense else data.clone()))
            if is_dense:  # Some optimizers rebind `.data`.
                self._undo.append(partial(setattr, tensor, "data", data))
            self._undo.append(partial(tensor.requires_grad_, tensor.requires_grad))
            self._undo.append(partial(setattr, tensor, "grad", grad))
        return (grad,)


def _generators_of(dataset: object) -> Iterator[object]:
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset":
            yield from _generators_of(value)
        elif isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            yield value


def _refill(mapping: dict[Any, Any], content: dict[Any, Any]) -> None:
    if list(map(id, mapping)) != list(map(id, content)):
        mapping.clear()
    if content:
        mapping.update(content)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def untouched(*objects: object) -> Iterator[SavedState]:
    """Undo on exit, also after an exception or Ctrl-C, all that was done to `objects` and the random state.

    Pass the model, and any optimizer, loss, scaler and `DataLoader`. Gradients start out empty inside.
    """
    saved = SavedState(*objects)
    try:
        for item in objects:
            if isinstance(item, nn.Module | Optimizer):
                item.zero_grad()
            elif isinstance(item, DataLoader):  # Persistent workers may be in the middle of the user's epoch.
                item._iterator = None
        yield saved
    finally:
        saved.restore()
