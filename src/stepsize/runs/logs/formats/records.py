"""JSON and JSON Lines, transformers' `trainer_state.json` among them."""

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from stepsize.runs.logs.table import Table, plain_name

_DEEPEST = 20
_MOST_GROUPS, _MOST_KEYS = 1_000, 20_000
_MOST_BROKEN_LINES = 0.02
_REMARK = re.compile(r"^(?:```|#|//).*", re.MULTILINE)
_decode = json.JSONDecoder(parse_constant=str).decode  # As text, a NaN is not taken for a missing value.


def is_json(text: str) -> bool:
    """Whether a text starts like JSON, after any comments."""
    return re.match(r"""\s*(\{(?!')|\[\s*[\[{\]])""", _REMARK.sub("", text[:10_000])) is not None


def read_json(text: str) -> Table:
    """Read one JSON document, or one object a line."""
    notes: list[str] = []
    with _without_collecting():
        try:
            document = _document(_REMARK.sub("", text) if re.search("[#`]|//", text) else text, notes)
        except RecursionError:
            raise ValueError("This is nested too deeply to be a training log.") from None
        table = table_of(_records(document))
    if isinstance(document, dict) and isinstance(planned := document.get("max_steps"), int) and planned > 0:
        table.planned = planned
    table.notes += notes
    return table


def table_of(records: list[dict[str, Any]]) -> Table:
    """Return a column for each key of some rows. A nested key is joined to its parent's by a slash."""
    return Table({plain_name(name): cells for name, cells in _columns(records, np.arange(len(records)), "", 0)})


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The collector would scan the rows again and again as they pile up, which takes longer than reading them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _document(text: str, notes: list[str]) -> Any:
    """Standard JSON takes the quick way. Python's NaN and damaged lines need the lenient one."""
    with suppress(msgspec.DecodeError):
        documents = msgspec.json.Decoder().decode_lines(text.replace('": NaN', '": "NaN"'))
        return documents[0] if len(documents) == 1 else documents
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        return _lines(text, error, notes)


def _lines(text: str, whole_error: json.JSONDecodeError, notes: list[str]) -> list[Any]:
    records, broken = [], []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                records.append(_decode(line.rstrip(", ")))
            except json.JSONDecodeError:
                broken.append(number)
    if not records or len(broken) > max(1, _MOST_BROKEN_LINES * len(records)):
        raise ValueError(
            f"This is neither JSON ({whole_error}) nor JSON Lines (line {broken[0]:,} is no whole value). "
            "If it was cut short while being saved, use an earlier checkpoint's."
        )
    if broken:
        notes.append(f"Lines that are not whole JSON were skipped: {len(broken):,}, the first at line {broken[0]:,}.")
    return records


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


def _columns(records: list[Any], rows: np.ndarray, prefix: str, depth: int) -> Iterator[tuple[str, pd.Series]]:
    if depth > _DEEPEST:
        raise ValueError(f"A record is nested more than {_DEEPEST} deep, which is too deep for a training log.")
    for key, values, own in _by_key(records, rows):
        kinds = set(map(type, values))
        if kinds <= {int, float}:
            yield prefix + key, pd.Series(values, own, dtype=float if float in kinds else object).infer_objects()
            continue
        if nested := [index for index, value in enumerate(values) if type(value) in (dict, list)]:
            yield from _columns(
                [_as_dict(values[index]) for index in nested], own[nested], f"{prefix}{key}/", depth + 1
            )
        if len(plain := pd.Series(values, own, dtype=object).drop(own[nested]).dropna()):
            yield prefix + key, plain


def _by_key(records: list[Any], rows: np.ndarray) -> Iterator[tuple[str, list[Any], np.ndarray]]:
    """Yield each key's values, and the rows that have it."""
    keys = dict.fromkeys(chain.from_iterable(records[:1])) | dict.fromkeys(sorted(set().union(*records)))
    if len(keys) > _MOST_KEYS:
        raise ValueError(f"The records have {len(keys):,} different keys, and the limit is {_MOST_KEYS:,}.")
    for key in keys:
        try:
            yield key, list(map(itemgetter(key), records)), rows
        except KeyError:
            having = [index for index, record in enumerate(records) if key in record]
            yield key, [records[index][key] for index in having], rows[having]


def _as_dict(value: Any) -> Any:
    """A list holds one rate for each parameter group."""
    return value if type(value) is dict else {str(group): item for group, item in enumerate(value[:_MOST_GROUPS])}
