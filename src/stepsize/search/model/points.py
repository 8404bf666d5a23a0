"""Finished trials as the model of the best peak sees them."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from stepsize.search.model.valley import scatter


class Point(NamedTuple):
    """A finished trial. Lower scores are better, and a diverged trial's is infinite."""

    octave: float
    steps: int
    score: float
    training_loss: float = math.inf
    """The mean near the end; infinite if it was not reported."""


def by_length(points: Sequence[Point]) -> dict[int, list[Point]]:
    """Group trials by length, shortest first, each group in order of peak."""
    ordered = sorted(points, key=lambda point: (point.steps, point.octave))
    return {steps: list(group) for steps, group in groupby(ordered, key=lambda point: point.steps)}


def without_luck(points: Sequence[Point], too_high: float) -> list[Point]:
    """Count as diverged the trials whose training loss ended above `too_high`, whatever they scored.

    A wrecked model's accuracy is chance, which may beat that of one that has barely begun to learn.
    """
    lengths = list(by_length(points).values())
    wrecked = [
        trial
        for trials in lengths
        for trial in trials
        if too_high < trial.training_loss < math.inf
        and trial.octave >= min(trials, key=lambda other: other.training_loss).octave
    ]
    scouts = [trial for trial in lengths[0] if math.isfinite(trial.score)]
    best = min(scouts, key=lambda trial: trial.score, default=None)
    way_there = [trial.score for trial in scouts if best and trial in wrecked and trial.octave <= best.octave]
    if best in wrecked and way_there[1:] and max(np.diff(way_there)) < 0 and not scatter(np.array(scouts)[:, 2]):
        return list(points)  # The score improves steadily as the loss rises, as in adversarial training.
    return [p._replace(score=math.inf, training_loss=math.inf) if p in wrecked else p for p in points]
