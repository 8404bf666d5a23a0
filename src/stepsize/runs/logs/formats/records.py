"""From rows that are dictionaries to a table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stepsize.runs.logs.table import Table, plain_name

type Cells = tuple[str, np.ndarray, np.ndarray]
"""A key, the rows that have it, and its values there."""

_DEEPEST = 20
_MOST_GROUPS, _MOST_KEYS = 1_000, 20_000


class Block(NamedTuple):
    """Some rows by their keys. It counts them from 0."""

    length: int
    cells: list[Cells]


def block_of(records: list[dict[str, Any]]) -> Block:
    """Sort the values of some rows by key. A nested key is joined to its parent's by a slash."""
    return Block(len(records), [*_cells(records, np.arange(len(records)), "", 0)])


def table_of(blocks: Iterable[Block]) -> Table:
    """Put blocks one below another, with a column for each key."""
    pieces: defaultdict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    first = 0
    for block in blocks:
        for key, rows, values in block.cells:
            pieces[key].append((first + rows, values))
        _refuse_too_many(len(pieces))
        first += block.length
    table = Table({})
    for key, own in pieces.items():
        rows, values = map(np.concatenate, zip(*own, strict=True))
        index = pd.RangeIndex(first) if len(rows) == first else rows  # A range is aligned with another at no cost.
        table.columns[plain_name(key)] = pd.Series(values, index, dtype=values.dtype, copy=False)
    return table


def _cells(records: list[Any], rows: np.ndarray, prefix: str, depth: int) -> Iterator[Cells]:
    if depth > _DEEPEST:
        raise ValueError(f"A record is nested more than {_DEEPEST} deep, which is too deep for a training log.")
    for key, values, own in _by_key(records, rows):
        kinds = set(map(type, values))
        if kinds <= {int, float}:
            yield prefix + key, own, np.array(values, float if float in kinds else None)
            continue
        if nested := [index for index, value in enumerate(values) if type(value) in (dict, list)]:
            yield from _cells([_as_dict(values[index]) for index in nested], own[nested], f"{prefix}{key}/", depth + 1)
        if plain := [index for index, value in enumerate(values) if type(value) in (str, int, float, bool)]:
            yield prefix + key, own[plain], np.array([values[index] for index in plain], object)


def _by_key(records: list[Any], rows: np.ndarray) -> Iterator[tuple[str, list[Any], np.ndarray]]:
    """Yield each key's values, and the rows that have it."""
    keys = dict.fromkeys(chain.from_iterable(records[:1])) | dict.fromkeys(sorted(set().union(*records)))
    _refuse_too_many(len(keys))
    for key in keys:
        try:
            yield key, list(map(itemgetter(key), records)), rows
        except KeyError:
            having = [index for index, record in enumerate(records) if key in record]
            yield key, [records[index][key] for index in having], rows[having]


def _refuse_too_many(keys: int) -> None:
    if keys > _MOST_KEYS:
        raise ValueError(f"The records have {keys:,} different keys or more, and the limit is {_MOST_KEYS:,}.")


def _as_dict(value: Any) -> Any:
    """A list holds one rate for each parameter group."""
    return value if type(value) is dict else {str(group): item for group, item in enumerate(value[:_MOST_GROUPS])}
