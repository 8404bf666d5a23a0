"""Digests of all that decides a job's scores and can be seen from here, so that no stale score is reused.

A fingerprint maps a readable name to a digest. It covers the job's source files and the local files
that they import or name, and the values that the training function can reach. Comments, layout and
the arguments of the search itself are left out.
"""

import argparse
import ast
import dataclasses
import dis
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

SOURCE = "the source of "
_TEXT_SUFFIXES = (".sh", ".bash", ".r", ".jl", ".js", ".ts", ".lua", ".pl", ".rb")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")
_LARGEST_READ = 2_000_000
_MOST_FILES, _MOST_ITEMS, _DEEPEST = 2_000, 64, 5
_SEARCH_OPTIONS = {"budget", "workers", "executor", "time_limit", "progress", "same_job", "retries", "dry_run"}


def digest(content: object) -> str:
    """Return a short hash, which gives away none of the content."""
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:16]


@cache
def _is_library(filename: str) -> bool:
    homes = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))
    return filename.startswith((*(home + os.sep for home in homes), "<frozen")) or "site-packages" in filename


def of_files(paths: Iterable[Path], roots: Sequence[Path]) -> dict[str, str]:
    """Digest files, and those under `roots` that they import or name."""
    digests: dict[str, str] = {}
    waiting, seen = list(paths), set[Path]()
    while waiting and len(seen) < _MOST_FILES:
        path = waiting.pop()
        if not os.path.isfile(path) or (path := path.resolve()) in seen:  # noqa: PTH113  (Never raises on odd text.)
            continue
        seen.add(path)
        name, suffix = os.path.relpath(path, roots[0]), path.suffix.lower()
        with path.open("rb") as file:
            content = file.read(_LARGEST_READ)
        if suffix == ".py":
            with suppress(SyntaxError, ValueError):
                tree = ast.parse(content)
                waiting += _named_by_python(tree, path, roots)
                content = ast.unparse(tree).encode()
        elif suffix in _TEXT_SUFFIXES:
            words = set(re.findall(r"[\w./-]+\.\w+", content.decode(errors="replace")))
            followed = (".py", *_TEXT_SUFFIXES, *_CONFIG_SUFFIXES)
            waiting += [root / word for word in words if word.lower().endswith(followed) for root in roots]
        if suffix in (".py", *_TEXT_SUFFIXES):
            digests[SOURCE + name] = digest(content)
        else:
            digests[f"the file {name}"] = digest(content + str(path.stat().st_size).encode())
    return digests


def module_files(module: str, roots: Iterable[Path]) -> Iterator[Path]:
    """Yield the files that importing `module` might run."""
    for root in roots:
        for part in filter(None, module.split(".")):
            root = root / part
            yield from (root.with_name(f"{part}.py"), root / "__init__.py")


def _named_by_python(tree: ast.AST, path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that a module may use, and drop from its tree the options that do not affect scores."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield from module_files(alias.name, roots)
            case ast.ImportFrom(module, names, level):
                for alias in names:
                    yield from module_files(f"{module or ''}.{alias.name}", path.parents[level - 1 : level] or roots)
            case ast.Constant(str() as text) if text.lower().endswith(_CONFIG_SUFFIXES):
                yield from (root / text for root in roots)
            case ast.Call(ast.Attribute(attr="tune") | ast.Name("tune")):
                node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _SEARCH_OPTIONS]


class _Values:
    """Describes the values that a function reaches, without addresses or anything else that varies by process."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.files: list[Path] = []
        self._functions: set[FunctionType] = set()

    def describe(self, value: Any, depth: int = 0) -> object:
        def inner(item: Any) -> object:
            return self.describe(item, depth + 1)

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
        if isinstance(value, type):
            methods = [item for item in vars(value).values() if isinstance(item, FunctionType)]
            return value.__qualname__, [self._function(m) for m in methods if not _is_library(m.__code__.co_filename)]
        if isinstance(value, Mapping):
            return [(inner(key), inner(value[key])) for key in islice(value, 4 * _MOST_ITEMS)]
        if isinstance(value, list | tuple):
            return len(value), [inner(item) for item in value[:_MOST_ITEMS]]
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        if hasattr(kind, "shape") and hasattr(kind, "tolist"):
            flat = value.reshape(-1)
            return tuple(value.shape), flat[:: max(len(flat) // _MOST_ITEMS, 1)].tolist()
        if hasattr(kind, "state_dict"):  # A model or an optimizer: its build, but not weights that may be unseeded.
            layers = value.modules() if hasattr(kind, "modules") else ()
            return re.sub(r"0x[0-9a-f]+", "", repr(value)), [inner(c) for c in dict.fromkeys(map(type, layers))]
        home = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_local = kind.__module__ == "__main__" or (home and not _is_library(home))
        if dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace) or is_local:
            return inner(kind), inner(getattr(value, "__dict__", None))
        size = None
        with suppress(TypeError):
            size = len(value) if isinstance(value, Sized) else None
        return kind.__qualname__, size, inner(getattr(value, "__dict__", {}).get("batch_size"))

    def _function(self, function: FunctionType) -> str:
        code, name = function.__code__, function.__qualname__
        if function in self._functions:
            return name
        self._functions.add(function)
        reached = {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not yet assigned.
                reached[variable] = cell.cell_contents
        if not _is_library(code.co_filename):
            self.files.append(Path(code.co_filename))
            self._note(f"{SOURCE}{name}()", _code(code))
            reached |= {word: function.__globals__[word] for word in _globals(code) if word in function.__globals__}
            reached["the defaults"] = (function.__defaults__, function.__kwdefaults__)
        elif hasattr(function, "__wrapped__"):
            reached = {"what is wrapped": function.__wrapped__}
        for variable, value in reached.items():
            self._note(f"{variable} in {name}()", self.describe(value))
        return name

    def _note(self, name: str, description: object) -> None:
        self.digests[name] = digest((self.digests.get(name), description))  # Lambdas share a name.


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
    values.digests["the training function"] = digest(values.describe(train))
    files = [path for path in values.files if path.suffix == ".py" and "ipykernel" not in str(path)]
    roots = [*(path.resolve().parent for path in files[:1]), Path.cwd()]
    return values.digests | of_files(files, roots)
