"""From a table to a run: which column is what."""

from dataclasses import replace

import numpy as np
import pandas as pd

from stepsize.runs.logs import choice, columns, losses
from stepsize.runs.logs.clock import ROW, Clock
from stepsize.runs.logs.table import Table
from stepsize.runs.run import Run, Series

_LARGEST_RATE = 1e30
_FEWEST_COUNTS, _EVEN_GAPS = 20, 0.9


class NothingLoggedError(ValueError):
    """A table holds neither a rate nor a loss."""


def assemble(
    name: str, table: Table, *, step: str | None, rate: str | None, loss: str | None, steps_per_epoch: int | None
) -> Run:
    """Make a run of a table. A column left as None is found by its name."""
    table = replace(table, columns=dict(table.columns), notes=list(table.notes))
    if not table.columns:
        raise NothingLoggedError("Nothing has been logged yet.")
    rates = {column: _rates(table, column) for column in _rate_columns(table, rate)}
    training, validation = losses.losses(table, loss)
    if not (rates or training or validation):
        raise NothingLoggedError(
            "No column looks like a rate or a loss: name one with rate= or loss= (--rate, --loss). "
            f"The columns are {table.listing()}."
        )
    clock = _clock(table, step, steps_per_epoch)
    groups = {column: clock.series(column, values) for column, values in rates.items()}
    groups = {column: series for column, series in groups.items() if series}
    leader = _leading_group(list(groups.values()))
    shift = clock.lead or int(clock.unit == "update" and _counts_from_one(leader))
    groups = {column: replace(series, steps=series.steps - shift) for column, series in groups.items()}
    if training and clock.has_many_an_epoch(training[1]):
        table.notes.append("The log counts only epochs, so the losses of each were averaged.")
        training = training[0], clock.epoch_means(training[1])
    resumes = clock.resumes(rates[leader.name], table.reopened) if leader else ()
    if not leader:
        table.notes.append(f"No column looks like a rate: name it with rate= (--rate). There are {table.listing()}.")
    if not (training or validation):
        table.notes.append(f"No column looks like a loss: name it with loss= (--loss). There are {table.listing()}.")
    if shift and not clock.lead:
        table.notes.append("The log numbers updates from 1. Its rates are placed one step earlier, counting from 0.")
    late = losses.late_terms(table, *training) if training else {}
    run = Run(
        name=name,
        rate=groups.get(leader.name, leader),
        loss=clock.series(*training) if training else Series(),
        validation={
            column: series for column, values in validation.items() if (series := clock.series(column, values))
        },
        groups=groups,
        unit=clock.unit,
        planned=_planned(table, clock),
        has_reward=bool(columns.matches("reward", table.columns)),
        is_adversarial=training is not None and losses.is_adversarial(table, training[0]),
        new_terms={column: int(term.steps[0]) for column, own in late.items() if (term := clock.series(column, own))},
        steps_per_epoch=clock.steps_per_epoch,
        resumes=tuple(replace(resume, step=resume.step - shift) for resume in resumes),
        notes=tuple(table.notes),
    )
    if not (run.rate or run.loss or run.validation):
        raise ValueError(f"No row has both a step and a rate or loss. The columns are {table.listing()}.")
    return run


def _step_column(table: Table) -> str | None:
    """Choose among the columns that count steps. Those that never disagree are one clock under several names."""
    found = columns.matches("step", table.columns)
    if len(found) < 2:
        return next(iter(found), None)
    counts = {name: table.counts(name) for name in found}
    found = [name for name in found if not (counts[name] % 1).any()] or found  # A fraction counts epochs.
    first, *others = sorted(found, key=lambda name: (not counts[name].is_monotonic_increasing, -counts[name].nunique()))
    for name in others:
        shared = counts[first].index.intersection(counts[name].index)
        if counts[name][shared].equals(counts[first][shared]):
            table.columns[first] = counts[first] = counts[first].combine_first(counts[name])
        else:
            table.notes.append(f"The steps are those of {first!r}. For {name!r}, name it with step= (--step).")
    return first


def _counter(table: Table) -> str | None:
    """Find steps by their values: the one column that counts up evenly from the start, whatever its name."""
    found = []
    for name in table.columns:
        counts = table.counts(name)
        if len(counts) >= _FEWEST_COUNTS and counts.is_monotonic_increasing and not (counts % 1).any():
            gaps = np.diff(counts.unique())
            if len(gaps) and counts.iloc[0] <= gaps[0] and np.mean(gaps == gaps[0]) > _EVEN_GAPS:
                found.append(name)
    if len(found) != 1:
        return None
    table.notes.append(f"The steps are taken to be {found[0]!r}, which counts up evenly.")
    return found[0]


def _planned(table: Table, clock: Clock) -> int | None:
    """Return the length that the log states, as a setting or in every row."""
    if clock.unit == "epoch" or clock.lead:
        return table.planned_epochs and table.planned_epochs * (clock.lead or 1)
    stated = (table.counts(name) for name in columns.matches("planned", table.columns))
    return table.planned or next((int(own.iloc[0]) for own in stated if own.nunique() == 1 and own.iloc[0] > 0), None)


def _clock(table: Table, asked: str | None, steps_per_epoch: int | None) -> Clock:
    epoch = next(iter(columns.matches("epoch", table.columns)), None)
    if asked is None:
        step = _step_column(table) or (None if epoch else _counter(table))
    else:
        step = ROW if asked == ROW else choice.named(table, "step", asked)
        if columns.matches("epoch", [step]):
            step, epoch = None, step
    if step is None and epoch is None:
        raise ValueError(
            f"No column looks like a step or an epoch: name it with step= (--step), or give {ROW!r} "
            f"if each row is one update. The columns are {table.listing()}."
        )
    if step is None and not steps_per_epoch and (table.counts(str(epoch)) % 1).any():
        table.notes.append("The log has only fractions of epochs, so each row counts as a step. Give steps_per_epoch=.")
        step, epoch = ROW, None
    return Clock.of(table, step, epoch, steps_per_epoch)


def _rate_columns(table: Table, asked: str | None) -> list[str]:
    if asked is not None:
        return [choice.named(table, "rate", asked)]
    found = columns.matches("rate", table.columns)
    if found and columns.is_plain("rate", found[0]):  # Two plain names are rivals, not parameter groups.
        return [str(choice.only(table, "rate", found))]
    return [name for name in found if len(table.counts(name))]  # Not a word, such as an lr_scheduler's name.


def _rates(table: Table, column: str) -> pd.Series[float]:
    rates = table.numbers(column).dropna()
    if len(odd := rates[(rates < -1e-12) | (rates > _LARGEST_RATE)]):
        raise ValueError(
            f"The column {column!r} holds {odd.iloc[0]:g} in data row {odd.index[0] + 1:,}, which is no learning "
            "rate. If the run really used it, hold the schedule at its floor; if not, name the column with "
            f"rate= (--rate). The columns are {table.listing()}."
        )
    return rates.clip(lower=0)


def _leading_group(groups: list[Series]) -> Series:
    """Return the group with the highest rates. Among equals, avoid Ultralytics' biases, which warm up from above."""
    return max(groups, key=lambda rate: (np.median(rate.values[len(rate) // 2 :]), -rate.values[0]), default=Series())


def _counts_from_one(rate: Series) -> bool:
    """Whether a warm-up leaves zero at step 1, as in transformers, which logs update t under step t + 1."""
    if len(rate) < 3 or rate.steps[0] < 1 or not rate.values[0] < rate.values[1]:
        return False
    (first, second), (low, high) = rate.steps[:2], rate.values[:2]
    return bool(abs(first - low * (second - first) / (high - low) - 1) < 0.01)
