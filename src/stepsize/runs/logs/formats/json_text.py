"""JSON and JSON Lines, transformers' `trainer_state.json` among them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from stepsize.runs.logs.formats.records import Block, Cells, block_of, table_of
from stepsize.runs.logs.table import Table

_MOST_BROKEN_LINES = 0.02
_SAMPLE = 100_000  # Characters.
_BLOCK = 2**18  # Characters. The objects of so few lines stay in the cache, and the next block reuses their memory.
_REMARKS = re.compile(r"(?:\s*+(?:```|#|//).*+)*+\s*")
_OBJECT = re.compile(r'\s*\{\s*"')
_DTYPES = {int: np.int64, float: np.float64, str: object}
_STRICT = msgspec.json.Decoder()
_LENIENT = json.JSONDecoder(parse_constant=str)  # As text, a NaN is not taken for a missing value.


def is_json(text: str) -> bool:
    """Whether a text is mostly lines of objects, or one document. Settings printed above a console log are neither."""
    head = _without_heading(text[:_SAMPLE])
    lines = [*filter(str.strip, head.split("\n"))]
    if 2 * sum(bool(_OBJECT.match(line)) for line in lines) > len(lines):
        return True
    if not re.match(r"""\{(?!')|\[\s*[\[{\]]""", head):
        return False
    with suppress(json.JSONDecodeError, RecursionError):
        return _without_heading(head[_LENIENT.raw_decode(head)[1] :])[:1] in "{"
    return True


def read_json(text: str) -> Table:
    """Read one JSON document, or one object a line."""
    try:
        try:
            document = _document(_without_heading(text))
        except json.JSONDecodeError as error:
            return _read_lines(text, error)
    except RecursionError:
        raise ValueError("This is nested too deeply to be a training log.") from None
    table = table_of([block_of(_records(document))])
    if isinstance(document, dict) and isinstance(planned := document.get("max_steps"), int) and planned > 0:
        table.planned = planned
    return table


def _without_heading(text: str) -> str:
    return text[match.end() :] if (match := _REMARKS.match(text)) else text


def _document(text: str) -> Any:
    """Standard JSON takes the quick way. Python's NaN and a closing remark need the lenient one."""
    with suppress(msgspec.DecodeError):
        return _STRICT.decode(text)
    document, end = _LENIENT.raw_decode(text)
    if not _REMARKS.fullmatch(text, end):
        raise json.JSONDecodeError("Extra data", text, end)
    return document


def _read_lines(text: str, whole_error: json.JSONDecodeError) -> Table:
    broken: list[int] = []
    table = table_of(_blocks(text, broken))
    if not broken:
        return table
    first = text.count("\n", 0, broken[0]) + 1
    # A title or a closing word does no harm. Many objects that end too soon are the lines of a cut document.
    cut = sum(text[start : start + 200].lstrip().startswith(("{", '"')) for start in broken)
    if not table.columns or cut > max(1, _MOST_BROKEN_LINES * max(map(len, table.columns.values()))):
        raise ValueError(
            f"This is neither JSON ({whole_error}) nor JSON Lines (line {first:,} is no whole value). "
            "If it was cut short while being saved, use an earlier checkpoint's."
        )
    table.notes.append(f"Lines that are not whole JSON were skipped: {len(broken):,}, the first at line {first:,}.")
    return table


def _blocks(text: str, broken: list[int]) -> Iterator[Block]:
    """Read some lines at a time. Where each line starts that is no JSON is added to `broken`."""
    start = 0
    while start < len(text):
        end = text.find("\n{", start + _BLOCK) + 1 or len(text)
        lines = text[start:end]
        yield _all_alike(lines) or block_of(_records(_values(lines, start, broken)))
        start = end


def _all_alike(lines: str) -> Block | None:
    """Read lines that all have the first one's keys and types. Making no dictionaries takes half the time."""
    with suppress(ValueError, OverflowError):  # msgspec also refuses keys that need escaping.
        first = _STRICT.decode(lines.partition("\n")[0])
        if type(first) is dict and set(map(type, first.values())) <= _DTYPES.keys():
            types: tuple[tuple[str, type], ...] = tuple((key, type(value)) for key, value in first.items())
            found = _decoder(types).decode_lines(lines)
            rows = np.arange(len(found))
            cells: list[Cells] = [
                (key, rows, np.fromiter(map(attrgetter(f"_{place}"), found), _DTYPES[kind], len(found)))
                for place, (key, kind) in enumerate(types)
            ]
            return Block(len(found), cells)
    return None


@lru_cache(maxsize=16)
def _decoder(types: tuple[tuple[str, type], ...]) -> msgspec.json.Decoder[Any]:
    fields = [(f"_{place}", kind, msgspec.field(name=key)) for place, (key, kind) in enumerate(types)]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, forbid_unknown_fields=True, gc=False))


def _values(lines: str, start: int, broken: list[int]) -> list[Any]:
    with suppress(msgspec.DecodeError):
        return _STRICT.decode_lines(lines.replace('": NaN', '": "NaN"'))
    values = []
    for line in re.finditer(r"\S.*", lines):
        try:
            values.append(_LENIENT.decode(line[0].rstrip(", ")))
        except json.JSONDecodeError:
            if not _REMARKS.fullmatch(line[0]):
                broken.append(start + line.start())
    return values


def _records(document: Any) -> list[dict[str, Any]]:
    """Find the rows: a list of objects, such a list under one key, or an object of columns."""
    if isinstance(document, dict):
        lists = {key: value for key, value in document.items() if isinstance(value, list)}
        if nested := [value for value in lists.values() if value and isinstance(value[0], dict)]:
            document = lists.get("log_history", max(nested, key=len))
        elif rows := max(map(len, lists.values()), default=0):
            full = {key: value for key, value in lists.items() if len(value) == rows}
            document = [dict(zip(full, row, strict=True)) for row in zip(*full.values(), strict=True)]
        else:
            document = lists.get("log_history", [document])
    return [record for record in document if type(record) is dict] if isinstance(document, list) else []
