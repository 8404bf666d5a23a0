"""Schedule files: JSON, TOML and YAML, each with a format version."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from stepsize.schedules.base import Schedule
from stepsize.schedules.data import FORMAT, from_data, to_data
from stepsize.schedules.text import parse

__all__ = ["dumps", "load", "loads", "save"]

LARGEST_FILE = 2_000_000
SYNTAXES: dict[str, Any] = {".json": msgspec.json, ".toml": msgspec.toml, ".yaml": msgspec.yaml, ".yml": msgspec.yaml}


def _syntax(path: Path) -> Any:
    if path.suffix.lower() not in SYNTAXES:
        raise ValueError(f"{path}: the name of a schedule file ends in {', '.join(SYNTAXES)}.")
    return SYNTAXES[path.suffix.lower()]


def _encode(schedule: Schedule, syntax: Any) -> str:
    encoded: bytes = syntax.encode({"format": FORMAT, **to_data(parse(schedule))})
    return (msgspec.json.format(encoded) + b"\n" if syntax is msgspec.json else encoded).decode()


def _decode(text: str | bytes, syntax: Any) -> Schedule:
    if len(text) > LARGEST_FILE:
        raise ValueError(f"This is too large for a schedule: the limit is {LARGEST_FILE:,} characters.")
    if syntax is msgspec.yaml and sum(map(str(text).count, "[{")) > 20_000:
        raise ValueError("This is too large for a schedule: the limit in YAML is 20,000 brackets.")
    try:
        data = syntax.decode(text)
    except RecursionError:
        raise ValueError("This is nested too deeply to be a schedule.") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"This is not valid {syntax.__name__.removeprefix('msgspec.').upper()}: {error}") from None
    if isinstance(data, str):
        return parse(data)
    if not isinstance(data, Mapping):
        raise ValueError("This holds no schedule: expected keys such as family: cosine and peak: 3e-4.")
    return from_data(data)


def dumps(schedule: Schedule) -> str:
    """Write a schedule as JSON text."""
    return _encode(schedule, msgspec.json)


def loads(text: str | bytes) -> Schedule:
    """Read a schedule from JSON text."""
    return _decode(text, msgspec.json)


def save(schedule: Schedule, path: str | os.PathLike[str]) -> None:
    """Write a schedule to a `.json`, `.toml` or `.yaml` file."""
    Path(path).write_text(_encode(schedule, _syntax(Path(path))), encoding="utf-8")


def load(path: str | os.PathLike[str] | Mapping[Any, Any]) -> Schedule:
    """Read a schedule from a `.json`, `.toml` or `.yaml` file, or from a config already in memory."""
    if isinstance(path, Mapping):
        return from_data(path)
    syntax = _syntax(Path(path))
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return _decode(file.read(LARGEST_FILE + 1), syntax)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it again as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
