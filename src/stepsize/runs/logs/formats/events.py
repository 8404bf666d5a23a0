"""TensorBoard event files."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from stepsize.extras import needs
from stepsize.runs.logs import columns
from stepsize.runs.logs.table import Table, plain_name

with needs("logs"):
    from tensorboard.compat.proto import event_pb2, types_pb2
    from tensorboard.util import tensor_util

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_CHECKSUM_BYTES = 4
_LARGEST_SCALAR_RECORD = 1_000_000
_REALS = (types_pb2.DT_FLOAT, types_pb2.DT_DOUBLE, types_pb2.DT_HALF)
# Keras, and `add_scalars` in PyTorch, spread one run over folders named for the split.
_SPLIT_FOLDER = re.compile(r"(?:loss_)?(train|training|val|valid|validation|eval|test)", re.IGNORECASE)


def read_events(files: list[Path], root: Path) -> dict[str, Table]:
    """Read event files into a table for each run, which is a folder under `root`."""
    runs: defaultdict[Path, list[tuple[Path, str]]] = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.parent, _natural_order(file.name))):
        split = _SPLIT_FOLDER.fullmatch(file.parent.name) if file.parent != root else None
        runs[file.parent.parent if split else file.parent].append((file, f"{split[1]}/" if split else ""))
    tables = {folder.relative_to(root).as_posix(): _table(parts) for folder, parts in runs.items()}
    return {plain_name(name): table for name, table in tables.items() if table.columns}


def _natural_order(name: str) -> list[str]:
    """Order by the time, and then the counter, in a file's name."""
    return [part.zfill(20) for part in name.split(".")]


def _table(files: list[tuple[Path, str]]) -> Table:
    table = Table({})
    steps: list[int] = []
    cells: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for file, prefix in files:
        for row, (step, tag, value) in enumerate(_scalars(file, table), start=(first := len(steps))):
            if row == first and cells.get(prefix + tag):
                table.reopened.append(row)
            steps.append(step)
            cells[prefix + tag][row] = value
    tags, clock = _on_one_clock(list(cells))
    if tags:
        table.columns = {plain_name(tag): pd.Series(cells[tag]) for tag in tags} | {clock: pd.Series(steps)}
    return table


def _on_one_clock(tags: list[str]) -> tuple[list[str], str]:
    """Return the tags to keep, and what their steps count. Keras counts epochs for some tags and updates for others."""
    by_epoch = [tag for tag in tags if tag.rpartition("/")[2].startswith("epoch_")]
    rates = columns.matches("rate", tags)
    if by_epoch and (rates[0] in by_epoch if rates else columns.matches("loss", by_epoch)):
        return by_epoch, "epoch"
    return [tag for tag in tags if not columns.matches("step", [tag])], "step"


def _scalars(file: Path, table: Table) -> Iterator[tuple[int, str, float]]:
    for event in _events(file, table):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.tensor.dtype in _REALS and not value.tensor.tensor_shape.dim:
                yield event.step, value.tag, float(tensor_util.make_ndarray(value.tensor))


def _events(file: Path, table: Table) -> Iterator[Any]:
    """Walk the records. TensorBoard's own loader sums every byte in Python, and reads images too."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        position = 0
        while position < size:
            length = _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size, b"\xff"))[0]
            end = position + _HEADER.size + length + _CHECKSUM_BYTES
            if end > size:
                if position == 0 and length > _LARGEST_SCALAR_RECORD:
                    raise ValueError(f"{file.name} is not a TensorBoard event file.")
                table.notes.append(f"The last record of {file.name} is half-written, and was skipped.")
                return
            if length > _LARGEST_SCALAR_RECORD:
                stream.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
            else:
                try:
                    yield event_pb2.Event.FromString(stream.read(length + _CHECKSUM_BYTES)[:length])
                except DecodeError:
                    raise ValueError(f"{file.name} is damaged at byte {position:,}: copy it again.") from None
            position = end
