"""Digests of a job's entry files, which show an edit without running anything.

They cannot see data, packages or the environment. A journal is checked for those by running one of its trials again.
"""

import ast
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

_SEARCH_OPTIONS = {"budget", "workers", "executor", "time_limit", "progress", "same_job", "retries", "dry_run"}
_SEARCH_OPTIONS |= {"maximize", "start", "steps_per_epoch", "max_peak", "max_size", "past"}
_SEARCH_OPTIONS |= {"show_output", "on_trial", "log_to"}


class Identified(ABC):
    """A job that is no plain function, and knows what it consists of."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Return digests by name."""


def digest(content: object) -> str:
    """Return a short hash of bytes, or of anything else's `repr`."""
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:16]


def of_files(paths: Iterable[Path]) -> dict[str, str]:
    """Digest files by name. In Python, comments, layout and the options of the search itself are left out."""
    return {path.name: digest(_meaning(path)) for path in paths}


def of_job(train: Callable[..., Any]) -> dict[str, str]:
    """Digest the file that defines a training function."""
    if isinstance(train, Identified):
        return train.identity()
    function = inspect.unwrap(train.func if isinstance(train, partial) else train)
    path = Path(function.__code__.co_filename if inspect.isfunction(function) else "")
    # Neither a notebook's cell, which gets a new file at each run, nor this package's own loop is the user's file.
    is_users = path.is_file() and "ipykernel" not in str(path) and Path(__file__).parents[2] not in path.parents
    return of_files([path] if is_users else [])


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Name the digests that differ. Where there are none now, nothing can be said."""
    return [name for name, value in before.items() if now and now.get(name) != value]


def _meaning(path: Path) -> bytes:
    content = path.read_bytes()
    if path.suffix == ".py":
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(tree := ast.parse(content)):
                match node:
                    case ast.Call(ast.Attribute(attr="tune") | ast.Name("tune")):
                        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _SEARCH_OPTIONS]
            return ast.unparse(tree).encode()
    return content
