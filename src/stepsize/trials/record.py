"""What a search keeps of a trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from stepsize.schedules.arguments import unknown
from stepsize.trials.trial import Trial

type Purpose = Literal["peak", "timing", "size", "settings"]
_CURVE_POINTS = 100
_LAST_SHARE = 0.2


@dataclass(frozen=True)
class Request:
    """A trial that the search has asked for.

    Attributes:
        number: Its place in the search, from 0.
        recipe: Which of the schedules being compared it follows.
        peak: Its peak.
        steps: Its length. With another batch size than today's, it takes as many samples as this many updates do now.
        values: Its other settings.
        size: The name of its model's size, if the search has several.
        purpose: What it serves: finding the peak, timing a size, carrying the peak up the sizes, or the other settings.
    """

    number: int
    recipe: int
    peak: float
    steps: int
    values: dict[str, int | float] = field(default_factory=dict, hash=False, kw_only=True)
    size: str | None = field(default=None, kw_only=True)
    purpose: Purpose = field(default="peak", kw_only=True)


@dataclass(frozen=True)
class Outcome:
    """How a trial ended.

    Attributes:
        score: What the training function returned; None if the run diverged.
        updates: The updates spent, which is fewer than asked for if it was stopped.
        seconds: The time that it took.
        curve: The reported losses, as means over at most 100 equal stretches; None where not finite.
        training_loss: The mean of the last fifth of the reported losses.
        steps_per_epoch: The length of an epoch, if the job told its trial.
        present_peak: The job's own rate, likewise.
        metric: The score's name, if it came in a dict of one.
        failure: The error that its size or other settings caused, such as a batch too large for the memory.
    """

    score: float | None
    updates: int
    seconds: float = 0.0
    curve: tuple[float | None, ...] = ()
    training_loss: float | None = None
    steps_per_epoch: int | None = None
    present_peak: float | None = None
    metric: str | None = None
    failure: str | None = None


@dataclass(frozen=True)
class TrialRecord(Outcome, Request):
    """A finished trial: what was asked for, and how it ended."""

    @property
    def diverged(self) -> bool:
        """Whether the run blew up, which shows that its peak is too high."""
        return self.score is None and self.failure is None


def score_of(returned: Any, metric: str | None) -> float:
    """Take the score out of what a training function returned."""
    if isinstance(returned, list) and len(returned) == 1:  # Lightning's `validate` gives a dict a loader.
        returned = returned[0]
    if returned is None:
        raise TypeError("train() returned nothing: end it with `return validation_loss`, or another score.")
    if isinstance(returned, Mapping):
        if metric is None and len(returned) != 1:
            raise ValueError(f"train() returned {', '.join(map(str, returned))}: say which to tune for with metric=.")
        if metric is not None and metric not in returned:
            raise unknown("metric", metric, map(str, returned))
        returned = returned[metric or next(iter(returned))]
    try:
        return float(returned.item() if hasattr(returned, "item") else returned)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(f"train() returned {returned!r:.80}: return one number, or a dict with metric=.") from None


def outcome_of(trial: Trial, returned: Any, metric: str | None, seconds: float = 0.0) -> Outcome:
    """Sum up a trial, given what its training function returned."""
    score = math.nan if trial.stopped else score_of(returned, metric)
    diverged = not math.isfinite(score)
    losses = np.array(trial.losses)
    edges = np.linspace(0, len(losses), min(len(losses), _CURVE_POINTS) + 1).astype(int)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(losses, edges[:-1]) / np.diff(edges) if len(losses) else losses
    last = losses[-max(int(_LAST_SHARE * len(losses)), 2) :]
    last = last[np.isfinite(last)]
    return Outcome(
        score=None if diverged else score,
        updates=len(losses) if trial.stopped else trial.steps,
        seconds=seconds,
        curve=tuple(float(f"{mean:.6g}") if math.isfinite(mean) else None for mean in means.tolist()),
        training_loss=None if diverged or not len(last) else float(last.mean()),
        steps_per_epoch=math.ceil(trial.steps_per_epoch) if trial.steps_per_epoch else None,
        present_peak=float(trial.present_peak) if trial.present_peak else None,
        metric=str(*returned) if isinstance(returned, Mapping) and len(returned) == 1 else None,
    )
