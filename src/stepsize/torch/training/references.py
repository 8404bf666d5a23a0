"""What a loss can reach, whatever kind of callable it is.

An assignment such as `self.center = ...` or `teacher.training = False` is no tensor operation, so no hook sees it.
To undo one, its target must be known beforehand.
"""

import argparse
import gc
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_CONTAINERS = (dict, list, tuple, deque, CellType, MethodType, partial, SimpleNamespace, argparse.Namespace)
_MOST_ITEMS = 2_000  # A longer container holds data.


class Namespace(NamedTuple):
    """Names that can be bound anew: an object's attributes, a dict's keys, a closure's variable or some globals."""

    read: Callable[[], dict[Any, Any]]
    bind: Callable[[Any, Any], None]
    unbind: Callable[[Any], None] | None = None
    """Given for an object of the user's, whose attributes belong together."""


@cache
def is_library(module: str) -> bool:
    """Whether a module is part of Python, of an installed package or of stepsize."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    package = module.partition(".")[0]
    return package == "stepsize" or package in sys.builtin_module_names or file.startswith(_LIBRARIES)


def is_users(item: Any, holder_is_users: bool) -> bool:
    """Whether an object is the user's, and not a library's. A container belongs to whoever holds it."""
    if type(item) is FunctionType:
        return not is_library(str(item.__globals__.get("__name__")))
    owner = item if issubclass(type(item), type) else type(item)
    return not is_library(str(owner.__module__)) or (holder_is_users and issubclass(owner, _CONTAINERS))


def namespaces_of(item: Any) -> Iterator[Namespace]:
    """Yield the names through which an object refers to others."""
    kind = type(item)
    if kind is CellType:
        yield Namespace(partial(_attributes, item, ["cell_contents"]), partial(setattr, item))
    elif kind is FunctionType:
        if is_users(item, False):
            yield from _globals(item.__globals__, set(_names_in(item.__code__)), seen=[])
        if vars(item):
            yield Namespace(vars(item).copy, vars(item).__setitem__)
    elif issubclass(kind, type):
        if is_users(item, False):
            yield Namespace(lambda: dict(vars(item)), partial(setattr, item))
    elif issubclass(kind, dict):
        if len(item) <= _MOST_ITEMS:
            yield Namespace(lambda: dict(dict.items(item)), item.__setitem__)
    elif not issubclass(kind, ModuleType):
        is_own = is_users(item, False)
        if kind.__dictoffset__:
            yield Namespace(vars(item).copy, vars(item).__setitem__, vars(item).pop if is_own else None)
        if is_own and hasattr(kind, "__slots__"):
            slots = [n for base in kind.__mro__ for n, v in vars(base).items() if type(v) is MemberDescriptorType]
            yield Namespace(partial(_attributes, item, slots), partial(object.__setattr__, item), item.__delattr__)


def held_by(item: Any) -> list[Any]:
    """Return what an object refers to in other ways: its class, its items, a method's object and so on."""
    kind = type(item)
    if kind is FunctionType:
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
    if issubclass(kind, type):
        return list(item.__bases__)
    if issubclass(kind, list | tuple | set | deque):
        return list(item) if len(item) <= _MOST_ITEMS else []
    if issubclass(kind, dict | ModuleType):
        return []
    if issubclass(kind, partial):
        return [item.func, item.args, item.keywords]
    return [kind] if kind.__dictoffset__ else gc.get_referents(item)


def _attributes(item: object, names: list[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # Not bound yet.
            found[name] = getattr(item, name)
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _globals(module: dict[str, Any], names: set[str], seen: list[int]) -> Iterator[Namespace]:
    """Yield the globals that a function names, in its own module and in those of the user's that it names."""
    seen.append(id(module))
    yield Namespace(lambda: {name: module[name] for name in names if name in module}, module.__setitem__)
    for value in map(module.get, names):
        if type(value) is ModuleType and not is_library(value.__name__) and id(vars(value)) not in seen:
            yield from _globals(vars(value), names, seen)
