"""The one mechanism by which a measurement leaves no trace."""

import copy
import random
import signal
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from numbers import Number
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from stepsize.torch.scheduling.hooks import Attachment
from stepsize.torch.training import sharding
from stepsize.torch.training.references import Namespace, held_by, is_library, is_users, namespaces_of
from stepsize.torch.training.writes import Writes

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ATOMS = {type(None), bool, int, float, str, bytes}
# References are followed this far from the model or the loss. One inside a library's object, which may lead to all
# of its loggers or caches, counts as several.
_REACH, _LIBRARY_STEP = 12, 4
_LARGEST_STATISTIC = 10_000  # A larger NumPy array is data, which is only read.


def _declares_state(kind: type) -> bool:
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


@cache
def _is_state_type(kind: type) -> bool:
    return issubclass(kind, (Tensor, *_GENERATORS, DataLoader, Dataset, Sampler, Attachment)) or _declares_state(kind)


def _is_state(item: object) -> bool:
    """Whether all of an object is training state: a tensor, generator, module, optimizer, loader or the like."""
    return _is_state_type(type(item))  # type: ignore[arg-type]


def _is_array(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.size <= _LARGEST_STATISTIC


def _is_kept(item: object, with_numbers: bool) -> bool:
    """Whether a name that holds this is put back."""
    return _is_state(item) or _is_array(item) or (with_numbers and isinstance(item, Number))


class SavedState:
    """All that training can change in some objects and in what they refer to, and the global random state.

    It is put back in place, so every tensor, dict and list is the same object as before. A part, such as a module,
    comes back whole. Elsewhere what holds training state does, and so do the user's own numbers, such as an annealing
    counter. A log or a library's progress bar is left alone.

    Args:
        objects: Models, optimizers, losses and so on. What they train, and any tensor among them, is copied at once.
        sources: Sources of batches. Their position and random state are kept, and their data is only read.

    Attributes:
        writes: Run what may write to other tensors under its `watching()`.
    """

    def __init__(self, *objects: object, sources: Iterable[object] = ()) -> None:
        models = [item for item in objects if isinstance(item, nn.Module)]
        self._undo: list[Callable[[], object]] = [partial(sharding.reshard, model) for model in models]
        for model in models:
            sharding.reshard(model)
        self._seen: dict[int, object] = {}
        self._tensors: list[Tensor] = []
        self._waiting = deque((item, _REACH, True) for item in objects)
        self._devices = {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
        self._objects, self._loaders = objects, list[Any]()
        for source in sources:
            self._keep_source(source)
        while self._waiting:
            self._follow(*self._waiting.popleft())
        self.writes = Writes([tensor for item in objects for tensor in _trained(item)], self._tensors)
        for generator in (random, np.random, torch.default_generator):
            self._keep_generator(generator)
        for device in self._devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device.type)
                self._undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))

    def restore(self) -> None:
        """Put everything back. This can be done any number of times, and Ctrl-C waits for it."""
        with _uninterrupted(), torch.no_grad():
            for undo in self._undo:
                undo()
            self.writes.undo()

    @contextmanager
    def borrowed(self) -> Iterator[Self]:
        """Restore on exit. Inside, gradients start out empty, and loaders leave alone an epoch that the user began."""
        try:
            for item in self._objects:
                if isinstance(item, nn.Module | Optimizer):
                    item.zero_grad()
            for loader in self._loaders:
                if vars(loader).get("_iterator") is not None:
                    if _declares_state(type(loader)):  # The next iterator goes on from where the user's stands.
                        loader.load_state_dict(copy.deepcopy(loader.state_dict()))
                    loader._iterator = None
            yield self
        finally:
            self.restore()

    def seed(self, seed: int) -> None:
        """Seed the global generators that `restore` puts back, and no others."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for device in self._devices:
            if device.type not in ("cpu", "meta"):
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device.type).set_rng_state(state, device)

    def _is_new(self, item: object) -> bool:
        if type(item) in _ATOMS or id(item) in self._seen or sharding.is_wrappers_own(item):
            return False
        self._seen[id(item)] = item
        return True

    def _follow(self, item: Any, reach: int, holder_is_users: bool) -> None:
        """Look for training state in an object that is not itself any."""
        if _is_state(item) or _is_array(item):
            self._keep(item)
        elif reach > 0 and self._is_new(item):
            held, with_numbers = held_by(item), is_users(item, holder_is_users)
            if isinstance(item, list | deque) and any(_is_kept(other, with_numbers) for other in held):
                self._undo.append(partial(_relist, item, list(held), keep_added=True))
            for namespace in namespaces_of(item):
                self._undo.append(partial(_rebind, namespace, bound := namespace.read(), with_numbers))
                held += bound.values()
            is_foreign = type(item).__dictoffset__ and not callable(item) and is_library(str(type(item).__module__))
            reach -= _LIBRARY_STEP if is_foreign else 1
            self._waiting += [(other, reach, with_numbers) for other in held if type(other) not in _ATOMS]

    def _keep(self, item: Any) -> None:
        """Keep a part, or anything that a part holds."""
        if type(item) in (dict, OrderedDict) and not item:  # A module has a dozen, for its hooks.
            self._undo.append(item.clear)
        elif not (isinstance(item, (dict, list, tuple, deque, np.ndarray)) or _is_state(item)):
            self._waiting.append((item, _REACH, True))
        elif isinstance(item, (DataLoader, Dataset)) and not isinstance(item, nn.Module):
            self._keep_source(item)
        elif self._is_new(item):
            for child in self._keep_itself(item):
                if type(child) not in _ATOMS:
                    self._keep(child)

    def _keep_itself(self, item: Any) -> Iterable[Any]:
        """Keep one object, and return those that it holds."""
        if isinstance(item, dict):
            self._undo.append(partial(_refill, item, dict(item)))
            return [value for key, value in item.items() if key not in ("data_source", "dataset")]
        if isinstance(item, Tensor):
            return self._keep_tensor(item)
        if isinstance(item, list | deque):
            self._undo.append(partial(_relist, item, list(item)))
        if isinstance(item, list | deque | tuple):
            return item
        if isinstance(item, _GENERATORS):
            self._keep_generator(item)
        elif isinstance(item, np.ndarray) and item.flags.writeable:
            self._undo.append(partial(np.copyto, item, item.copy()))
        elif isinstance(item, Attachment):  # The user's scheduler must not notice that another stood in.
            return vars(item), item.owner()
        elif _is_state(item):
            return getattr(item, "__dict__", None), type(item)
        return ()

    def _keep_tensor(self, tensor: Tensor) -> tuple[Tensor | None, ...]:
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise ValueError("The model has lazy layers that are not built yet: run one batch through it first.")
        self._devices.add(tensor.device)
        # An activation that a module kept, or FSDP's view of its weights: the next forward pass replaces it.
        if (tensor._base is not None and tensor._base.requires_grad) or not tensor.is_leaf:
            return ()
        self._tensors.append(tensor)
        if not (tensor.is_inference() or tensor.is_meta):
            if type(data := tensor.data) is Tensor and data.layout == torch.strided:
                self._undo.append(partial(setattr, tensor, "data", data))
            self._undo.append(partial(tensor.requires_grad_, tensor.requires_grad))
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
        return (tensor.grad,)

    def _keep_generator(self, generator: Any) -> None:
        if isinstance(generator, np.random.Generator):
            self._undo.append(partial(setattr, generator.bit_generator, "state", generator.bit_generator.state))
        elif hasattr(generator, "get_state"):
            self._undo.append(partial(generator.set_state, generator.get_state()))
        elif not isinstance(generator, random.SystemRandom):
            self._undo.append(partial(generator.setstate, generator.getstate()))

    def _keep_source(self, source: Any) -> None:
        if isinstance(source, list | tuple | Tensor) or not hasattr(source, "__dict__") or not self._is_new(source):
            return
        attributes = vars(source)
        self._undo.append(partial(_refill, attributes, dict(attributes)))
        if isinstance(source, DataLoader):  # A wrapper, such as Accelerate's, has more parts and an inner loader.
            self._loaders.append(source)
            self._keep_source(attributes.get("dataset"))
            for name, value in attributes.items():
                if name not in ("dataset", "_iterator"):
                    self._keep(value if _is_state(value) or callable(value) else getattr(value, "__dict__", value))
            return
        for value in attributes.values():
            if _is_state(value) and not isinstance(value, Tensor | nn.Module):
                self._keep(value)
        if _declares_state(type(source)):
            self._undo.append(partial(_reload, source, copy.deepcopy(source.state_dict())))


def _trained(item: object) -> list[Tensor]:
    """Return the tensors of an object that training is sure to write."""
    if isinstance(item, Optimizer):
        parameters = [parameter for group in item.param_groups for parameter in group["params"]]
        state = [value for entry in item.state.values() if isinstance(entry, dict) for value in entry.values()]
    elif isinstance(item, nn.Module):
        parameters, state = list(item.parameters()), []
    else:
        parameters, state = [], [item]
    state += [tensor for parameter in parameters if parameter.requires_grad for tensor in (parameter, parameter.grad)]
    return [value for value in state if isinstance(value, Tensor)]


def _refill(mapping: dict[Any, Any], content: dict[Any, Any]) -> None:
    if list(map(id, mapping)) != list(map(id, content)):
        mapping.clear()
    if content:
        mapping.update(content)


def _relist(items: list[Any] | deque[Any], old: list[Any], *, keep_added: bool = False) -> None:
    content = old + list(items)[len(old) :] if keep_added else old
    if list(map(id, items)) != list(map(id, content)):
        items.clear()
        items.extend(content)


def _rebind(namespace: Namespace, old: dict[Any, Any], with_numbers: bool) -> None:
    """Bind again the names that held or hold training state. An object with one such name gets all of them back."""
    now = namespace.read()
    changed = [name for name, value in old.items() if name not in now or now[name] is not value]
    if namespace.unbind and any(map(_is_state, [*old.values(), *now.values()])):
        for name in now.keys() - old.keys():
            namespace.unbind(name)
    else:
        changed = [name for name in changed if any(_is_kept(each.get(name), with_numbers) for each in (old, now))]
    for name in changed:
        namespace.bind(name, old[name])


def _reload(source: Any, state: object) -> None:
    if repr(source.state_dict()) != repr(state):  # Loading can itself change where a data set starts.
        source.load_state_dict(copy.deepcopy(state))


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


def untouched(*objects: object, sources: Iterable[object] = ()) -> AbstractContextManager[SavedState]:
    """Undo on exit, also after an exception or Ctrl-C, all that `SavedState` keeps."""
    return SavedState(*objects, sources=sources).borrowed()
