"""The local stores of MLflow and W&B, read without their clients."""

import json
import math
import re
import sqlite3
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from stepsize.runs.logs.formats.records import block_of, table_of
from stepsize.runs.logs.table import Table, plain_name

_BLOCK, _HEADER = 32_768, struct.Struct("<IHB")  # LevelDB's log: a checksum, a length and a kind for each chunk.
_WHOLE, _LAST = 1, 4
# The numbers of fields in W&B's protocol. Older clients write each value as JSON.
_HISTORY, _ITEM, _STEP = 2, 1, 2
_KEY, _NESTED_KEY, _INTEGER, _NUMBER, _JSON = 1, 2, 5, 6, 16
_QUERY = """
    select runs.run_uuid, runs.name, key, step, value, is_nan from metrics join runs using (run_uuid)
    where lifecycle_stage = 'active' order by timestamp, step
"""


def mlflow_runs(folder: Path) -> list[Path]:
    """Return the run folders of MLflow's file store, given the store, an experiment or a run."""
    found = (path.parent for depth in ("", "*/", "*/*/") for path in folder.glob(f"{depth}metrics"))
    return sorted(run for run in found if (run / "meta.yaml").is_file() and ".trash" not in run.parts)


def read_mlflow_files(runs: Iterable[Path]) -> dict[str, Table]:
    """Read run folders, in which each metric is a file of lines `timestamp value step`."""
    tables = []
    for run in runs:
        files = [path for path in (run / "metrics").rglob("*") if path.is_file() and path.stat().st_size]
        metrics = {
            path.relative_to(run / "metrics").as_posix(): pd.read_csv(
                path, sep=" ", header=None, usecols=[1, 2], names=["value", "step"]
            )
            for path in files
        }
        named = re.search(r"(?m)^run_name: '?(.+?)'?$", (run / "meta.yaml").read_text(encoding="utf-8"))
        tables.append((named[1] if named else run.name, run.name, _stacked(metrics)))
    return _by_name(tables)


def is_database(path: Path) -> bool:
    """Whether a file is one of SQLite's."""
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read_mlflow_database(path: Path) -> dict[str, Table]:
    """Read all runs of MLflow's SQLite store, leaving it as it is."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            rows = pd.DataFrame(database.execute(_QUERY), columns=["id", "name", "key", "step", "value", "is_nan"])
    except sqlite3.Error as error:
        raise ValueError(f"This database is not MLflow's ({error}): export the run's metrics as CSV.") from None
    rows["value"] = rows["value"].mask(rows["is_nan"] == 1)
    runs = rows.groupby("id", sort=False)
    return _by_name([(run["name"].iloc[0], str(id_), _stacked(dict([*run.groupby("key")]))) for id_, run in runs])


def read_wandb(files: Iterable[Path]) -> dict[str, Table]:
    """Read the history in some `run-*.wandb` files. A resumed run has several, which share a name."""
    histories: dict[str, list[dict[str, Any]]] = {}
    for path in sorted(files):
        records = (dict(_fields(record)).get(_HISTORY) for record in _records(path.read_bytes()))
        histories.setdefault(plain_name(path.stem), []).extend(_row(record) for record in records if record)
    return {name: table_of([block_of(rows)]) for name, rows in histories.items()}


def _stacked(metrics: dict[Any, pd.DataFrame]) -> Table:
    """Put one metric's rows below another's."""
    table, steps, row = Table({}), [], 0
    for name, own in metrics.items():
        rows, row = pd.RangeIndex(row, row + len(own)), row + len(own)
        table.columns[plain_name(name)] = own["value"].set_axis(rows)
        steps.append(own["step"].set_axis(rows))
    table.columns |= {"step": pd.concat(steps)} if steps else {}
    return table


def _by_name(runs: list[tuple[str, str, Table]]) -> dict[str, Table]:
    names = [name for name, _, _ in runs]
    return {plain_name(name if names.count(name) == 1 else f"{name} {id_[:8]}"): table for name, id_, table in runs}


def _records(data: bytes) -> Iterator[bytes]:
    """Yield the whole records. A run that is still going, or was killed, may end in part of one."""
    if not data.startswith(b":W&B"):
        raise ValueError("This is no run file of W&B.")
    position, record = _HEADER.size, b""
    while position + _HEADER.size <= len(data):
        if (room := -position % _BLOCK) and room < _HEADER.size:
            position += room
            continue
        _, length, kind = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        record += data[position - length : position]
        if kind in (_WHOLE, _LAST) and position <= len(data):
            yield record
            record = b""


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the fields of a protocol buffer by number: an integer, or else bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while position < len(message):
            value, shift, position = value | (message[position] & 0x7F) << shift, shift + 7, position + 1
            if message[position - 1] < 0x80:
                break
        return value

    while position < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            yield number, varint()
        else:
            length = {1: 8, 5: 4}.get(kind) or varint()
            yield number, message[position : position + length]
            position += length


def _row(history: bytes) -> dict[str, Any]:
    row = {}
    for number, content in _fields(history):
        if number == _STEP:
            row["_step"] = dict(_fields(content)).get(1, 0)
        elif number == _ITEM:
            item = [*_fields(content)]
            key = "/".join(part.decode(errors="replace") for field, part in item if field in (_KEY, _NESTED_KEY))
            row[key] = _value(dict(item))
    return row


def _value(item: dict[int, Any]) -> Any:
    """NaN comes as a word, as in the other formats, so that it is not taken for an empty cell."""
    if _NUMBER in item:
        (number,) = struct.unpack("<d", item[_NUMBER])
        return number if math.isfinite(number) else str(number)
    if _INTEGER in item:
        return (item[_INTEGER] >> 1) ^ -(item[_INTEGER] & 1)
    return json.loads(item.get(_JSON, b"null"), parse_constant=str)
