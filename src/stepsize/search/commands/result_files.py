"""Finding the score in a file that a program wrote."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from stepsize.schedules.arguments import unknown
from stepsize.search.commands.process import LONGEST_LINE
from stepsize.search.commands.scores import ScoreError, ScoreReader, refuse_if_stale

if TYPE_CHECKING:
    from stepsize.runs.logs.table import Table


def read_score(path: Path, metric: str | None, pattern: str | None = None) -> float:
    """Return the last value of `metric` in a table, or read any other file as if it were the program's output."""
    if metric and not pattern and path.suffix.lower() in (".csv", ".tsv"):
        try:
            return _from_table(path, metric)
        except ValueError as error:
            raise ScoreError(f"{path}: {error}") from None
    reader = ScoreReader(metric, pattern)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(LONGEST_LINE):
            reader.take(line)
    return reader.score(str(path))


def _from_table(path: Path, metric: str) -> float:
    from stepsize.runs.logs import columns  # Loading pandas takes a while, and most commands never need it.
    from stepsize.runs.logs.files import read_tables

    tables = list(read_tables(path, [metric], finished=True).values())
    found = [
        (table, name) for table in tables for name in table.columns if columns.words(name) == columns.words(metric)
    ]
    if not (found := [(table, name) for table, name in found if name == metric] or found):
        if any(table.length and columns.words(metric) in map(columns.words, table.empty) for table in tables):
            return math.nan
        names = [name for table in tables for name in table.columns]
        raise unknown("column", metric, names) if names else ValueError("It has no rows.")
    scores = [_last_value(table, name) for table, name in found]
    if len(set(map(str, scores))) > 1:
        listed = ", ".join(f"{score:g} in {name!r}" for score, (_, name) in zip(scores, found, strict=True))
        raise ValueError(f"Several runs or columns could give the score: {listed:.500}. Write only one to this file.")
    return scores[0]


def _last_value(table: Table, name: str) -> float:
    """Return a column's last value, or NaN if a later row should have had one: pandas writes NaN as an empty cell."""
    from stepsize.runs.logs import columns

    values = table.numbers(name)
    if values.empty:
        return math.nan
    row = values.index[-1]
    clocks = {
        unit: table.counts(found[0]) for unit in ("step", "epoch") if (found := columns.matches(unit, table.columns))
    }
    # A row without a step is a footer or padding, unless the table has no steps at all.
    later = {other for clock in clocks.values() for other in clock.index[clock.index > row]}
    later = later if clocks else set(range(row + 1, table.length))
    # Sparse logs, such as Lightning's, give other measurements rows of their own.
    for cells in table.columns.values():
        if row not in cells.index:
            later -= set(cells.index[cells.index > row])
    usual_gap = row - values.index[-2] if len(values) > 1 else row + 1
    scored_before_training = "step" in clocks and len(values) == 1 and clocks["step"].get(row) == 0
    if len(later) >= usual_gap and not scored_before_training:
        return math.nan
    if math.isfinite(value := float(values.iloc[-1])):
        for unit, clock in list(clocks.items())[:1]:
            if row in clock.index:
                refuse_if_stale(name, unit, clock[row], clock.max())
    return value
