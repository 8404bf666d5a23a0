"""JSON and JSON Lines, transformers' `trainer_state.json` among them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from stepsize.runs.logs.table import Table, plain_name

_DEEPEST = 20
_MOST_GROUPS = 1_000
_MOST_BROKEN_LINES = 0.02
_REMARK = re.compile(r"^(?:```|#|//).*", re.MULTILINE)
_decode = json.JSONDecoder().decode


def is_json(text: str) -> bool:
    """Whether a text starts like JSON, after any comments."""
    return re.match(r"\s*(\{|\[\s*[\[{\]])", _REMARK.sub("", text[:10_000])) is not None


def read_json(text: str) -> Table:
    """Read one JSON document, or one object a line."""
    table = Table({})
    text = _REMARK.sub("", text)
    try:
        try:
            document = _decode(text)
        except json.JSONDecodeError as error:
            document = _lines(text, error, table)
    except RecursionError:
        raise ValueError("This is nested too deeply to be a training log.") from None
    if isinstance(document, dict) and isinstance(planned := document.get("max_steps"), int) and planned > 0:
        table.planned = planned

    cells: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for row, record in enumerate(_records(document)):
        _flatten(record, "", row, cells)
    table.columns = {plain_name(name): pd.Series(column, dtype=object) for name, column in cells.items()}
    return table


def _lines(text: str, whole_error: json.JSONDecodeError, table: Table) -> list[Any]:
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
        table.notes.append(
            f"Lines that are not whole JSON were skipped: {len(broken):,}, the first at line {broken[0]:,}."
        )
    return records


def _records(document: Any) -> Iterator[dict[str, Any]]:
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
    return (record for record in document if isinstance(record, dict)) if isinstance(document, list) else iter(())


def _flatten(record: dict[str, Any], prefix: str, row: int, cells: dict[str, dict[int, Any]], depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise ValueError(f"A record is nested more than {_DEEPEST} deep, which is too deep for a training log.")
    for key, value in record.items():
        if isinstance(value, list):  # One rate for each parameter group.
            value = {str(group): item for group, item in enumerate(value[:_MOST_GROUPS])}
        if isinstance(value, dict):
            _flatten(value, f"{prefix}{key}/", row, cells, depth + 1)
        elif value is not None:
            cells[prefix + key][row] = value
