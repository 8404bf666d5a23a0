"""Digests of a job's source files, and of the local code and configs that they import or name.

Comments, layout and the options of the search itself are left out.
"""

import ast
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

SOURCE = "the source of "
_TEXT_SUFFIXES = (".sh", ".bash", ".r", ".jl", ".js", ".ts", ".lua", ".pl", ".rb")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")
_CONFIG_FOLDER = re.compile(r"[\w./-]{0,80}(conf|cfg|setting|param)[\w./-]{0,80}", re.IGNORECASE)
_LARGEST_READ = 2_000_000
_MOST_FILES = 2_000
_SEARCH_OPTIONS = {"budget", "workers", "executor", "time_limit", "progress", "same_job", "retries", "dry_run"}


def digest(content: object) -> str:
    """Return a short hash of bytes, or of anything else's `repr`."""
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:16]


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
                yield from (root / text for root in (path.parent, *roots))
            case ast.Constant(str() as text) if _CONFIG_FOLDER.fullmatch(text):  # As in Hydra's config_path="conf".
                yield from _configs_in(root / text for root in {path.parent, *roots})
            case ast.Call(ast.Attribute(attr="tune") | ast.Name("tune")):
                node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _SEARCH_OPTIONS]


def _configs_in(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in filter(os.path.isdir, folders):
        yield from (path for path in islice(folder.rglob("*"), _MOST_FILES) if path.suffix.lower() in _CONFIG_SUFFIXES)
