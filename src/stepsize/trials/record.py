"""What a search keeps of a trial."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepsize.schedules.arguments import unknown
from stepsize.trials.trial import Trial

_CURVE_POINTS = 100
_LAST_SHARE = 0.2
_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(acc|accuracy|top_?[15]|f1|auc|auroc|map|m?iou|dice|bleu|rouge[12l]?|r2|psnr|ssim|reward|precision"
    r"|recall|ndcg|mrr|exact_match|matthews|pearsonr?|spearmanr?)(?![a-z])"
)
_LOWER_IS_BETTER = re.compile(r"loss|err")


@dataclass(frozen=True)
class Request:
    """A trial that the search has asked for.

    Attributes:
        number: Its place in the search, from 0.
        shape: Which of the shapes being compared it follows.
        peak: Its peak.
        steps: Its length.
    """

    number: int
    shape: int
    peak: float
    steps: int


@dataclass(frozen=True)
class Outcome:
    """How a trial ended.

    Attributes:
        score: What the training function returned; None if the run diverged.
        updates: The updates spent, which is fewer than asked for if it was stopped.
        seconds: The time that it took.
        curve: The reported losses, as means over at most 100 equal stretches; None where not finite.
        training_loss: The mean of the last fifth of the reported losses.
    """

    score: float | None
    updates: int
    seconds: float = 0.0
    curve: tuple[float | None, ...] = ()
    training_loss: float | None = None


@dataclass(frozen=True)
class TrialRecord(Outcome, Request):
    """A finished trial: what was asked for, and how it ended."""

    @property
    def diverged(self) -> bool:
        """Whether the run blew up, which shows that its peak is too high."""
        return self.score is None


def higher_is_better(metric: str | None) -> bool:
    """Tell from a metric's name, such as `eval_accuracy`, whether to maximise it."""
    name = (metric or "").lower()
    return bool(_HIGHER_IS_BETTER.search(name)) and not _LOWER_IS_BETTER.search(name)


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
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"train() returned {returned!r:.80}: return one number, or a dict with metric=.") from None


def outcome_of(trial: Trial, score: float, seconds: float) -> Outcome:
    """Sum up a trial that has ended with `score`."""
    diverged = trial.stopped or not math.isfinite(score)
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
    )
