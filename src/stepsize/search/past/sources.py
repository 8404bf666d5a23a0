"""From whatever holds past runs to finished searches and tables of cells."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stepsize import runs as logs
from stepsize.runs.logs.files import read_table
from stepsize.runs.logs.table import Table, listing, plain_name
from stepsize.search.journal import file
from stepsize.search.judging import evidence
from stepsize.search.result import TuneResult, conclude

_LOGS = (".csv", ".tsv", ".json", ".jsonl", ".log", ".txt")
_LAST_SHARE = 0.05  # Of a log's training losses, whose mean stands for the final one.
_SHORTEST = 1 / 6  # Of a search's longest trial at a size, for another to count as a run.


@dataclass
class Sources:
    """What some past runs came as."""

    searches: list[TuneResult] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, source: Any, named: Collection[str] = ()) -> None:
        """Read a file, a folder, a result, a data frame, rows, or a list of any of these."""
        if isinstance(source, TuneResult):
            self.searches.append(source)
        elif isinstance(source, str | os.PathLike):
            self._add_path(Path(source).expanduser(), named)
        elif isinstance(source, pd.DataFrame | Mapping):
            self.tables.append(_table(pd.DataFrame(source)))
        elif not isinstance(source, Iterable) or isinstance(source, bytes):
            raise TypeError(f"Past runs are a file, a folder, rows, a journal or a result, and not {source!r:.80}.")
        elif (items := list(source)) and all(isinstance(item, Mapping) for item in items):
            self.tables.append(_table(pd.json_normalize(items)))
        else:
            for item in items:
                self.add(item, named)

    def _add_path(self, path: Path, named: Collection[str]) -> None:
        if file.is_journal(path):
            contents = file.read(path)
            self.searches.append(conclude(contents.settings, list(contents.trials.values())))
        elif path.is_dir() and (journals := [each for each in sorted(path.iterdir()) if file.is_journal(each)]):
            (found := Sources()).add(journals)
            sound = [search for search in found.searches if search.conclusive]
            self.searches += sound or found.searches
            skipped = [
                each.name for each, search in zip(journals, found.searches, strict=True) if not search.conclusive
            ]
            if sound and skipped:
                self.notes.append(f"These searches are inconclusive, and were skipped: {listing(skipped)}.")
        else:
            try:
                self.tables.append(_of_logs(path) if path.is_dir() else read_table(path, named, finished=True))
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None


def longest_trials(search: TuneResult) -> Table:
    """Return those of a search's trials that are long enough to stand beside finished runs."""
    settings, rows = search.settings, []
    trials = evidence.by_recipe(settings, search.trials)[search.recipe]
    parameters = {size.name: size.parameters for size in settings.sizes}
    for trial in trials:
        if trial.steps >= _SHORTEST * max(other.steps for other in trials if other.size == trial.size):
            place = {
                "epochs" if settings.counts_epochs else "steps": trial.steps,
                "size": parameters.get(trial.size or ""),
            }
            rows.append(
                {"peak": trial.peak, "loss": np.nan if trial.diverged else trial.score, **place, **trial.values}
            )
    return _table(pd.DataFrame(rows))


def _table(frame: pd.DataFrame) -> Table:
    frame = frame.reset_index(drop=True)
    cells = {plain_name(name): column.dropna() for name, column in frame.items()}
    return Table({name: own for name, own in cells.items() if len(own)}, empty=[n for n in cells if not len(cells[n])])


def _of_logs(folder: Path) -> Table:
    """Read each file or folder in a folder as the log of one or more runs."""
    found, skipped = [], []
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and (path.is_dir() or path.suffix.lower() in _LOGS or "tfevents" in path.name):
            try:
                found += [run for run in logs.read_all(path) if run.rate and (run.loss or run.validation)]
            except ValueError:
                skipped.append(plain_name(path.name))
    if not found:
        raise ValueError("The folder holds no training log with both a rate and a loss. For a table, name the file.")
    validations = (
        name for name in found[0].validation if all(name in run.validation for run in found if run.validation)
    )
    validation = next(validations, None) if sum(bool(run.validation) for run in found) > len(found) / 2 else None
    table = _table(pd.DataFrame([_row(run, validation) for run in found]))
    table.notes += [f"These are no training logs, and were skipped: {listing(skipped)}."] * bool(skipped)
    return table


def _row(run: logs.Run, validation: str | None) -> dict[str, Any]:
    losses = run.loss.values[-max(int(_LAST_SHARE * len(run.loss)), 1) :]
    scores = run.validation.get(validation, logs.Series()).values[-1:] if validation else losses
    faults = {finding.kind for finding in logs.audit(run).findings}
    has_blown_up = not np.isfinite([*losses[-1:], *scores]).all()
    state = "diverged" if has_blown_up else "unfinished" if "unfinished" in faults or not len(scores) else "finished"
    length = {"epochs" if run.unit == "epoch" else "steps": run.planned or run.last_step}
    return {"peak": np.nanmax(run.rates), "loss": scores.mean() if len(scores) else None, "state": state, **length}
