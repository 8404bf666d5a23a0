"""Which columns make up the loss."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from stepsize.runs.logs import choice, columns
from stepsize.runs.logs.table import Table

type Losses = dict[str, pd.Series[float]]

_SAME_ROWS = 0.9
_ROUNDING = 0.01  # Of a total, against the sum of its printed parts.


def losses(table: Table, asked: str | None) -> tuple[tuple[str, pd.Series[float]] | None, Losses]:
    """Return the training loss, with its name, and the validation losses. A loss named by hand is the only one."""
    if asked is not None:
        column = choice.named(table, "loss", asked)
        values = _measured(table, column)
        return (None, {column: values}) if columns.matches("validation", [column]) else ((column, values), {})
    validation = {column: _measured(table, column) for column in columns.matches("validation", table.columns)}
    found = columns.matches("loss", table.columns)
    if not (found or validation) and (found := _falling(table, columns.is_training)):
        table.notes.append(f"{found[0]!r} is taken to be the loss, since it falls.")
        validation = {column: _measured(table, column) for column in _falling(table, columns.is_held_out)}
    if len(found) > 1 and columns.matches("loss part", found) == found:
        twins = [column for column in validation if columns.matches("loss part", ["train" + column[3:]])]
        total = _sum({column: _measured(table, column) for column in found})
        return total, dict([_sum({column: validation[column] for column in twins})]) if twins else validation
    if table.is_printed and _are_parts(table, found):
        return _whole(table, {column: _measured(table, column) for column in found}), validation
    only = choice.only(table, "loss", found)
    return (only, _measured(table, only)) if only else None, validation


def late_terms(table: Table, whole: str, loss: pd.Series[float]) -> Losses:
    """Return the other losses that are zero or missing at first, and from then on logged with each value of `loss`."""
    found = {}
    for name in table.columns:
        if columns.matches("loss", [name]) and name != whole:
            own = table.counts(name)
            own = own[own != 0]
            if len(own) and len(later := loss.loc[own.index[0] :]) < len(loss) and len(own) >= _SAME_ROWS * len(later):
                found[name] = own
    return found


def is_adversarial(table: Table, loss: str) -> bool:
    """Whether a loss is, or includes, that of one side of a GAN whose other side is logged too."""
    rivals = columns.matches("rival", table.columns)
    return len(rivals) > 1 and any(part in rivals for part in loss.split(" + "))


def _are_parts(table: Table, names: list[str]) -> bool:
    """Whether losses under different names are logged equally often."""
    counts = [len(table.columns[name]) for name in names]
    is_whole = any(columns.is_whole_loss(name) for name in names)
    return len(names) > 1 and not is_whole and min(counts) >= _SAME_ROWS * max(counts)


def _whole(table: Table, parts: Losses) -> tuple[str, pd.Series[float]]:
    """Return the one that is the sum of the others, or else the sum of all."""
    rows = max(parts.values(), key=lambda part: part.index[0]).index  # Each may have a line of its own.
    parts = {column: values.reindex(rows, method="ffill") for column, values in parts.items()}
    name, total = _sum(parts)
    for column, values in parts.items():
        if np.allclose(2 * values, total, rtol=2 * _ROUNDING, atol=0, equal_nan=True):
            return column, values
    table.notes.append("No loss is the total, so all were summed. To audit one, name it with loss= (--loss).")
    return name, total


def _falling(table: Table, is_split: Callable[[str], bool]) -> list[str]:
    """Return the columns named only for their data, such as `train`, that fall as a loss does and no accuracy would."""
    named = {name: table.counts(name) for name in table.columns if is_split(name)}
    return [name for name, own in named.items() if len(own) > 1 and own.median() < own.iloc[0]]


def _sum(parts: Losses) -> tuple[str, pd.Series[float]]:
    return " + ".join(parts), pd.concat(parts, axis=1, join="inner").sum(axis=1, skipna=False)


def _measured(table: Table, column: str) -> pd.Series[float]:
    """Return a loss, without NaNs that only pad the rows between its measurements."""
    values = table.numbers(column)
    finite = np.flatnonzero(values.notna().to_numpy())
    is_padded = len(finite) > 1 and np.median(np.diff(finite)) >= 2
    return values.dropna() if is_padded else values
