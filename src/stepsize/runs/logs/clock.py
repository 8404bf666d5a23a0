"""The step of each row, and which rows a restart has not overwritten."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from stepsize.runs.logs.table import Table
from stepsize.runs.run import Floats, Ints, Mask, Resume, Series

ROW = "row"
"""Given as the step column, this counts the rows."""

_LAST_STEP = 10**12
_MOST_RESUMES = 1_000
_MOST_STEPS_BACK = 0.2  # With more, the rows were sorted by something else, not restarted.


@dataclass(frozen=True)
class Clock:
    """The step of every row that has one."""

    steps: pd.Series[int]
    unit: Literal["update", "epoch"]
    steps_per_epoch: float | None
    lead: int = 0
    """How long before its row a rate was set: a row for an epoch is written at the epoch's end."""

    @classmethod
    def of(cls, table: Table, step: str | None, epoch: str | None, steps_per_epoch: int | None) -> Self:
        """Read the clock from a column of steps, one of epochs, or both."""
        epochs = table.counts(epoch) if epoch else pd.Series(np.empty(0)).astype(float)
        if step is None:
            return cls._of_epochs(epochs, str(epoch), steps_per_epoch)
        if step in table.columns:
            steps = _whole(table.counts(step), step, "name the column that counts updates with step= (--step)")
        else:
            rows = np.unique(np.concatenate([cells.index for cells in table.columns.values()]))
            steps = pd.Series(np.arange(len(rows)), rows)
        epochs = epochs[steps.index.get_indexer(epochs.index) >= 0]
        if _start_again_each_epoch(np.asarray(steps[epochs.index]), np.asarray(epochs)):
            steps = steps[epochs.index]
            if not steps_per_epoch:
                steps_per_epoch = int(steps.max() - steps.min() + np.median(np.diff(np.unique(steps))))
                table.notes.append(f"{step!r} starts again each epoch, taken to be {steps_per_epoch:,} updates.")
            steps = steps + ((epochs - min(epochs.min(), 1)) * steps_per_epoch).astype(np.int64)
        return cls(steps, "update", steps_per_epoch or _epoch_length(steps[epochs.index], epochs))

    @classmethod
    def _of_epochs(cls, epochs: pd.Series[float], name: str, steps_per_epoch: int | None) -> Self:
        advice = "give steps_per_epoch= (--steps-per-epoch)"
        if not steps_per_epoch:
            return cls(_whole(epochs, name, advice), "epoch", None)
        if (epochs % 1).any():
            return cls(_whole((epochs * steps_per_epoch).round(), name, advice), "update", steps_per_epoch)
        finished = epochs + (epochs.min() == 0)  # Keras and timm count from 0, Ultralytics from 1.
        return cls(_whole(finished * steps_per_epoch, name, advice), "update", steps_per_epoch, steps_per_epoch)

    def series(self, name: str, values: pd.Series[float]) -> Series:
        """Place a column's values on the clock. A step logged again replaces its first try and all that followed."""
        _, steps, logged = self._in_order(values)
        kept = _not_overwritten(steps)
        return Series(name, steps[kept], logged[kept])

    def has_many_an_epoch(self, values: pd.Series[float]) -> bool:
        """Whether only epochs are counted, though it is the habit to log several of these values in each."""
        counts_epochs = self.unit == "epoch" or self.lead > 0
        return counts_epochs and len(values) > 2 * self.steps.reindex(values.index).nunique() > 0

    def epoch_means(self, values: pd.Series[float]) -> pd.Series[float]:
        """Replace each value by the mean of its epoch. The last alone would be the loss of one batch."""
        epochs = self.steps.reindex(values.index)
        return values.groupby((epochs.diff() != 0).cumsum()).transform("mean", skipna=False)

    def resumes(self, rates: pd.Series[float], reopened: list[int]) -> tuple[Resume, ...]:
        """Find where the steps go back, or the file was opened again."""
        rows, steps, logged = self._in_order(rates)
        kept = _not_overwritten(steps)
        # One step logged twice is a restart only in a log where that is not the habit.
        repeats = np.diff(steps) == 0
        back = np.flatnonzero((np.diff(steps) < 0) | (repeats & (not _is_habit(repeats)))) + 1
        resumes = []
        for at in np.union1d(back, np.searchsorted(rows, reopened))[-_MOST_RESUMES:].tolist():
            if 0 < at < len(steps) and kept[at]:
                first_try = at - 1 - np.flatnonzero(steps[at - 1 :: -1][:100_000] == steps[at])[:1]
                replayed = len(first_try) > 0 and np.allclose(logged[first_try], logged[at], rtol=1e-3, atol=0)
                resumes.append(Resume(int(steps[at]), replayed))
        return tuple(resumes)

    def _in_order(self, values: pd.Series[float]) -> tuple[Ints, Ints, Floats]:
        steps = self.steps.reindex(values.index)
        if steps.isna().all():  # Rows of validation often carry no step: they belong to the one before.
            steps = self.steps.reindex(values.index, method="ffill")
        known = steps.notna().to_numpy()
        rows, at, logged = (
            values.index.to_numpy()[known],
            steps.to_numpy()[known].astype(np.int64),
            np.asarray(values)[known],
        )
        moves = np.diff(at)
        back, forth = np.count_nonzero(moves < 0), np.count_nonzero(moves > 0)
        if back > forth:  # Newest first.
            rows, at, logged, back, forth = rows[::-1], at[::-1], logged[::-1], forth, back
        if back > max(2, _MOST_STEPS_BACK * (back + forth)):
            order = np.argsort(at, kind="stable")
            return rows[order], at[order], logged[order]
        return rows, at, logged


def _is_habit(repeats: Mask) -> bool:
    """Whether something happens often, or at even intervals."""
    intervals = np.diff(np.flatnonzero(repeats))
    return bool(repeats.sum() >= 0.05 * len(repeats) or (len(intervals) > 2 and np.ptp(intervals) == 0))


def _not_overwritten(steps: Ints) -> Mask:
    """Mark the rows that no later row goes back to, or behind."""
    lowest_later = np.minimum.accumulate(np.append(steps[1:], _LAST_STEP + 1)[::-1])[::-1]
    return steps < lowest_later[: len(steps)]


def _whole(counts: pd.Series[float], name: str, advice: str) -> pd.Series[int]:
    if counts.empty:
        raise ValueError(f"The column {name!r} holds no numbers: name the column of steps with step= (--step).")
    counts = counts[counts != -1]  # Some loops log an evaluation before the first step.
    if len(odd := counts[(counts % 1 != 0) | (counts < 0) | (counts > _LAST_STEP)]):
        raise ValueError(
            f"The column {name!r} holds {odd.iloc[0]:g} in data row {odd.index[0] + 1:,}, "
            f"which is not a whole count from 0 to {_LAST_STEP:.0e}: {advice}."
        )
    return counts.astype(np.int64)


def _start_again_each_epoch(steps: Ints, epochs: Floats) -> bool:
    new_epoch = np.diff(epochs) > 0
    return bool(new_epoch.any() and not (epochs % 1).any() and np.mean(np.diff(steps)[new_epoch] < 0) > 0.5)


def _epoch_length(steps: pd.Series[int], epochs: pd.Series[float]) -> float | None:
    """Return the slope of steps against epochs, without the last epoch, which may be cut short."""
    ends = steps.groupby(epochs).max().iloc[:-1]
    if len(ends) < 2:
        return None
    slope = float(ends.iloc[-1] - ends.iloc[0]) / float(ends.index[-1] - ends.index[0])
    return slope if slope > 1 else None
