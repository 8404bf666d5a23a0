"""From trials to a recommendation, or to the reason why there is none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepsize.search.model.drift import infer
from stepsize.search.model.planner import HIGHEST, Planner
from stepsize.search.model.points import Point, by_length
from stepsize.search.model.valley import scatter

_FLAT_BOTTOM = 1.0  # Octaves either side of the best in which scores hardly differ.
_UNTRAINED = -22  # The octave of a peak at which a short run changes next to nothing.


@dataclass(frozen=True)
class Verdict:
    """The best peak at the full length, the peaks about as good, and its change per doubling of length."""

    peak: float
    interval: tuple[float, float]
    drift: float


def rounded(octave: float, digits: int = 2) -> float:
    """Return the peak at an octave, as a person would write it."""
    return float(f"{2.0**octave:.{digits}g}")


def _edge(points: Sequence[Point]) -> float:
    """Return the lowest octave at which a run broke down, and no longer run has since survived."""
    (scouts, *later), broken = by_length(points).values(), [point for point in points if math.isinf(point.score)]
    for trials in later:  # A network that dies keeps a finite loss, but gives back most of what it had learnt.
        best = min(trials, key=lambda point: point.score)
        if best.score < (untrained := scouts[0].score):
            broken += [p for p in trials if p.octave > best.octave and p.score > (untrained + best.score) / 2]
    sound = [point for point in points if point not in broken]
    edges = (p.octave for p in broken if not any(s.steps > p.steps and s.octave >= p.octave for s in sound))
    return min(edges, default=math.inf)


def decide(points: Sequence[Point], planner: Planner) -> Verdict:
    """Carry what the trials show to the full length, and stay clear of divergence."""
    measured = infer(points, planner.start)
    belief, edge, bottom = measured.at(planner.steps), _edge(points), planner.lowest
    highest_tried = max(point.octave for point in points if math.isfinite(point.score))
    # A longer run breaks down at a lower peak, so the margin grows with what was not tried.
    doublings = math.log2(planner.steps / measured.steps)
    margin = min(1 + 0.6 * doublings, 1.75)
    # No drift is fast enough to leave the best of the longest trials farther behind than this.
    nearest = min(points, key=lambda point: (-point.steps, point.score)).octave - 1 - 1.25 * doublings
    best = max(min(max(belief.safest(), nearest), edge - margin, highest_tried + 0.5), bottom)
    low = max(min(belief.quantile(0.03), best - _FLAT_BOTTOM), bottom)
    high = min(max(belief.quantile(0.97), best + _FLAT_BOTTOM), max(edge - 0.25, best))
    return Verdict(rounded(best), (rounded(low), rounded(high)), 2**measured.slope)


def doubt(points: Sequence[Point], planner: Planner, maximize: bool = False) -> str | None:
    """Return why the trials cannot support a recommendation, if they cannot."""
    direction = "" if maximize else " If higher scores are better, as for an accuracy, pass maximize=True."
    if not points:
        return "no trial has finished."
    lengths = [[p for p in trials if math.isfinite(p.score)] for trials in by_length(points).values()]
    steps, last = max(by_length(points).items())
    if not any(lengths):
        return (
            f"every trial diverged, down to a peak of {rounded(last[0].octave):g}. "
            "The rate is not the cause: look for NaN in the data or the loss."
        )
    if not lengths[-1]:
        return (
            f"every trial of {steps:,} updates diverged, down to a peak of {rounded(last[0].octave):g}, although "
            "shorter ones did not. Raise the budget, clip the gradients, or look for a batch that gives NaN."
        )
    lengths = [trials for trials in lengths if trials]
    if all(len({point.score for point in trials}) == 1 for trials in lengths) and any(t[1:] for t in lengths):
        return (
            "the score is the same at every peak. Check that the schedule reaches the optimizer, and that a trial "
            "resumes no old checkpoint (give it trial.dir, or {dir}). If short runs cannot move the metric, use a loss."
        )
    best = min(lengths[-1], key=lambda point: point.score)
    unique = sum(point.score == best.score for point in lengths[-1]) == 1
    if unique and not planner.lowest + 1.5 < best.octave < HIGHEST - 1.5:
        return f"the score keeps improving out to the last peak there is, {rounded(best.octave):g}.{direction}"
    if len(lengths) == 1 and best in (last[0], last[-1]):
        return (
            f"the search ended before it had a worse trial on both sides of the best so far, {rounded(best.octave):g}."
        )
    if _is_noise(lengths):
        return (
            "the score goes up and down at random across peaks, with no valley. "
            f"Seed the run from trial.seed, score on more data or raise the budget.{direction}"
        )
    if _training_only_hurts(lengths[0], best):
        return f"no trial scores clearly better than one that hardly trains at all.{direction}"
    return None


def _training_only_hurts(scouts: Sequence[Point], best: Point) -> bool:
    """Whether the best score is no real gain on the lowest peak's, which is as good as untrained."""
    if len(scouts) < 4 or scouts[0].octave > _UNTRAINED:
        return False
    gain = scouts[0].score - best.score
    fitted = min(scouts, key=lambda point: point.training_loss)
    return gain <= max(0.1 * (fitted.score - scouts[0].score), scatter(np.array([point.score for point in scouts])))


def _is_noise(lengths: Sequence[Sequence[Point]]) -> bool:
    """Whether the scouting scores lack a valley, and no longer length spreads wider than they do."""
    scouts, *later = (np.array([point.score for point in trials]) for trials in lengths)
    return max((np.ptp(scores) for scores in later if not scatter(scores)), default=0) < 1.5 * scatter(scouts)
