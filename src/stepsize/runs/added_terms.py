"""Telling a loss that gained a term from one that broke down.

A new term lifts the loss in one step, and training goes on as before. A breakdown builds up over several rows, or
overshoots and sinks back, or stays flat where the model has collapsed.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepsize.runs.run import Floats, Ints, Run
from stepsize.trials import breakdown

_RISE_ROWS = 2  # A logged mean can spread one step over two rows.
_ABOVE_NOISE = 3.0
_LEAST_SHARE = 0.1  # Of the level. A smaller step would raise no finding.
_CLEAN_SHARE = 0.75  # Of the height, made within the rows of the rise.
_FASTER = 2.0  # A new term has more left to learn than the old ones.
_CHANCE = 0.01
_DEEPEST = 3
_MOST_ROWS_RANKED = 2_000


class StepUp(NamedTuple):
    """A lasting rise: its first row, and the levels on either side."""

    row: int
    low: float
    high: float


def stages(run: Run, rises: Ints) -> tuple[list[Run], list[str]]:
    """Cut a run where its loss gains a term, since levels on either side do not compare. Return notes on the cuts too.

    At the steps `rises` the rate jumped up, which is the likelier cause of a step in the loss.
    """
    loss, finite = run.loss, np.isfinite(run.loss.values)
    steps, values = loss.steps[finite], loss.values[finite]
    named = {name: _step_at(values, int(np.searchsorted(steps, start))) for name, start in run.new_terms.items()}
    found = {step: f"where {name} set in" for name, step in named.items() if step}
    for first, end in pairwise([0, *sorted(step.row for step in found), len(values)]):
        by_shape = _by_shape(values, first, end, np.searchsorted(steps, rises))
        found |= dict.fromkeys(by_shape, "and went on falling, as when a term is added")
    cuts = np.searchsorted(loss.steps, sorted(steps[step.row] for step in found))
    parts = zip(np.split(loss.steps, cuts), np.split(loss.values, cuts), strict=True)
    return [replace(run, loss=replace(loss, steps=at, values=logged)) for at, logged in parts], [
        f"The loss stepped up from {low:.3g} to {high:.3g} at {run.at(steps[row])}, {why}. Each side was checked alone."
        for (row, low, high), why in sorted(found.items())
    ]


def _by_shape(losses: Floats, first: int, end: int, excluded: Ints, depth: int = 0) -> Iterator[StepUp]:
    """Yield the clean steps between two rows after which training goes on, but none near the rows `excluded`."""
    if depth == _DEEPEST or not (step := clean_step(losses[first:end])):
        return
    row = first + step.row
    later = [*_by_shape(losses, row, end, excluded, depth + 1)]
    until = min((one.row for one in later), default=end)
    if np.all(np.abs(excluded - row) > _RISE_ROWS) and _goes_on_falling(losses[first:until], step.row):
        yield step._replace(row=row)
    yield from later
    yield from _by_shape(losses, first, row, excluded, depth + 1)


def _step_at(losses: Floats, row: int) -> StepUp | None:
    """Return the step at a row, if finite losses are higher after it than before."""
    width = breakdown.window(len(losses), 0.02) + _RISE_ROWS
    before, after = losses[max(row - width, 0) : row], losses[row : row + width]
    if min(len(before), len(after)) <= _RISE_ROWS:
        return None
    low, high = float(np.median(before)), float(np.median(after))
    return StepUp(row, low, high) if high - low > _LEAST_SHARE * abs(low) else None


def clean_step(losses: Floats) -> StepUp | None:
    """Return the largest lasting rise of finite losses, if it is sudden and stays."""
    if len(losses) < 2 * breakdown.FEWEST_LOSSES:
        return None
    width = breakdown.window(len(losses), 0.02) + _RISE_ROWS
    smooth = breakdown.running_median(losses, width)
    rises = smooth[width:] - smooth[:-width]
    first = int(np.argmax(rises))
    start, middle = max(first - width // 2, 0), (smooth[first] + smooth[first + width]) / 2
    row = start + 1 + int(np.argmax(np.cumsum(np.sign(middle - losses[start : first + 2 * width]))))
    if min(row, len(losses) - row) < breakdown.FEWEST_LOSSES or not (step := _step_at(losses, row)):
        return None
    height, before, after = step.high - step.low, losses[:row][-5 * width :], losses[row:][: 5 * width]
    noise_before, noise_after = _noise(before), _noise(after)
    rise = np.median(after[:3]) - np.median(before[-3:])
    is_sudden = rise >= _CLEAN_SHARE * height - 2 * noise_after
    overshoots = after[:3].max() - step.high > max((1 - _CLEAN_SHARE) * height, _ABOVE_NOISE * noise_after)
    falls_back = -rises[first:].min() > height / 2 + _ABOVE_NOISE * noise_after
    # A running mean has little noise from row to row, yet wanders.
    wander = np.quantile(np.append(rises[: max(first - width, 0)][-20 * width :], 0), 0.85)
    stands_out = height > _ABOVE_NOISE * max(noise_before, 2 * float(wander))
    return step if stands_out and is_sudden and not (overshoots or falls_back) else None


def _goes_on_falling(losses: Floats, row: int) -> bool:
    """Whether the losses from a row on fall beyond chance, at about the earlier pace and not as if recovering."""
    from scipy.stats import kendalltau

    after = losses[row :: 1 + len(losses[row:]) // _MOST_ROWS_RANKED]
    rows = max(min(row // 2, len(losses) - row), 3)
    earlier, later = losses[row - rows : row], losses[row : row + rows]
    by_chance = _ABOVE_NOISE * _noise(later) / np.sqrt(rows / 6)
    keeps_pace = _fall(later) <= _FASTER * max(_fall(earlier), 0) + by_chance
    return bool(keeps_pace and kendalltau(np.arange(len(after)), after, alternative="less").pvalue < _CHANCE)


def _noise(losses: Floats) -> float:
    return float(np.median(breakdown.noise(losses, len(losses))))


def _fall(losses: Floats) -> float:
    first, _, last = np.array_split(losses, 3)
    return float(np.median(first) - np.median(last))
