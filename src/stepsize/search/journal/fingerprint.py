"""Digests of all that decides a job's scores and can be seen from here, so that no stale score is reused.

A fingerprint maps a readable name to a digest. It covers the job's source files, and the values that the
training function can reach.
"""

import argparse
import dataclasses
import dis
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from stepsize.search.journal.sources import SOURCE, digest, of_files

_MOST_ITEMS, _MOST_FIELDS, _DEEPEST = 64, 512, 7


@cache
def _is_library(filename: str) -> bool:
    homes = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))
    return filename.startswith((*(home + os.sep for home in homes), "<frozen")) or "site-packages" in filename


def _is_local(kind: type) -> bool:
    home = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(home and not _is_library(home))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the settings that a value holds, if it is a config of some kind or an object of the user's own."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        own = (item for base in reversed(value.__mro__) if _is_local(base) for item in vars(base).items())
        return {name: item for name, item in own if isinstance(item, FunctionType) or not name.startswith("_")}
    is_config = dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace)
    if not hasattr(type(value), "state_dict") and (is_config or _is_local(type(value))):
        return {"__class__": type(value), **getattr(value, "__dict__", {})}
    return None


def reached_by(function: FunctionType) -> dict[str, Any]:
    """Return the variables outside a function that it uses: its closure, and its globals if it is the user's."""
    code, reached = function.__code__, {}
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            reached[variable] = cell.cell_contents
    if _is_library(code.co_filename):
        return {"what is wrapped": function.__wrapped__} if hasattr(function, "__wrapped__") else reached
    reached |= {word: function.__globals__[word] for word in _globals(code) if word in function.__globals__}
    return reached | {"the defaults": (function.__defaults__, function.__kwdefaults__)}


class _Values:
    """Describes the values that a function reaches, without addresses or anything else that varies by process."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.files: list[Path] = []
        self._functions: set[FunctionType] = set()

    def note(self, name: str, value: Any, place: str = "", depth: int = 0) -> None:
        """Digest a value; a config field by field, so that a trial which sets one does not hide the others."""
        if depth < 3 and (fields := _fields(value)) is not None and all(isinstance(key, str) for key in fields):
            for key in islice(fields, _MOST_FIELDS):
                self.note(f"{name}.{key}", fields[key], place, depth + 1)
            self._add(name + place, (getattr(value, "__qualname__", None) if isinstance(value, type) else 0, [*fields]))
        else:
            self._add(name + place, self._describe(value, depth))

    def _add(self, name: str, description: object) -> None:
        self.digests[name] = digest((self.digests.get(name), description))  # Lambdas share a name.

    def _describe(self, value: Any, depth: int) -> object:
        def inner(item: Any) -> object:
            return self._describe(item, depth + 1)

        kind = type(value)
        if value is None or isinstance(value, str | bytes | int | float | Path | range):
            return value
        if depth > _DEEPEST or isinstance(value, ModuleType):
            return kind.__name__
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return inner(value.__func__), inner(value.__self__)
        if isinstance(value, partial):
            return inner(value.func), inner(value.args), inner(value.keywords)
        if isinstance(value, list | tuple):
            return len(value), [inner(item) for item in value[: max(_MOST_ITEMS >> depth, 4)]]
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        if hasattr(kind, "shape") and hasattr(kind, "tolist"):
            with suppress(RuntimeError, TypeError):  # Sparse or sharded: its type has to do.
                flat = value.reshape(-1)
                return tuple(value.shape), flat[:: len(flat) // _MOST_ITEMS | 1].tolist()
        if (fields := _fields(value)) is not None:
            label = value.__qualname__ if isinstance(value, type) else None
            return label, [(inner(key), inner(fields[key])) for key in islice(fields, _MOST_FIELDS)]
        if hasattr(kind, "state_dict"):  # A model or an optimizer.
            layers, weights = (value.modules(), value.state_dict()) if hasattr(kind, "modules") else ((), None)
            return re.sub(r"0x[0-9a-f]+", "", repr(value)), inner([*dict.fromkeys(map(type, layers))]), inner(weights)
        size = None
        with suppress(TypeError):
            size = len(value) if isinstance(value, Sized) else None
        held = getattr(value, "__dict__", {})  # What the libraries' loaders and data sets keep their data in.
        names = ("batch_size", "dataset", "tensors", "indices", "root", "_fingerprint")
        return kind.__qualname__, size, [inner(held.get(name)) for name in names]

    def _function(self, function: FunctionType) -> str:
        code, name = function.__code__, function.__qualname__
        if function not in self._functions:
            self._functions.add(function)
            if not _is_library(code.co_filename):
                self.files.append(Path(code.co_filename))
                self._add(f"{SOURCE}{name}()", _code(code))
            for variable, value in reached_by(function).items():
                self.note(variable, value, f" in {name}()")
        return name


def _code(code: CodeType) -> object:
    constants = [
        _code(item) if isinstance(item, CodeType) else sorted(map(repr, item)) if isinstance(item, frozenset) else item
        for item in code.co_consts
    ]
    return code.co_code, code.co_names, constants


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _globals(item)


def of_job(train: Callable[..., Any]) -> dict[str, str]:
    """Return a job's fingerprint. A job that knows better offers a `fingerprint()` method."""
    if hasattr(train, "fingerprint"):
        own: dict[str, str] = train.fingerprint()
        return own
    values = _Values()
    if isinstance(train, partial):
        for name, value in {"the arguments": train.args, **train.keywords}.items():
            values.note(name, value)
    values.note("the training function", train.func if isinstance(train, partial) else train)
    files = [path for path in values.files if path.suffix == ".py" and "ipykernel" not in str(path)]
    roots = [*(path.resolve().parent for path in files[:1]), Path.cwd()]
    return values.digests | of_files(files, roots)
