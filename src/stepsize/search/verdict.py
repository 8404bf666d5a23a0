"""From trials to a recommendation, or to the reason why there is none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepsize.search.drift import Point, by_length, infer
from stepsize.search.planner import HIGHEST, Planner

_FLAT_BOTTOM = 0.75  # Octaves either side of the best in which scores hardly differ.
_EDGE_MARGIN = 1.0
_ROUGH = 0.5


@dataclass(frozen=True)
class Verdict:
    """The best peak at the full length, the peaks about as good, and its change per doubling of length."""

    peak: float
    interval: tuple[float, float]
    drift: float


def rounded(octave: float, digits: int = 2) -> float:
    """Return the peak at an octave, as a person would write it."""
    return float(f"{2.0**octave:.{digits}g}")


def decide(points: Sequence[Point], planner: Planner) -> Verdict:
    """Carry what the trials show to the full length, and stay clear of divergence."""
    measured = infer(points, planner.start)
    belief = measured.at(planner.steps)
    stable = [point for point in points if math.isfinite(point.score)]
    edges = [
        point.octave
        for point in points
        if math.isinf(point.score) and not any(s.steps > point.steps and s.octave >= point.octave for s in stable)
    ]
    edge, bottom = min(edges, default=math.inf), planner.lowest
    best = max(min(belief.safest(), edge - _EDGE_MARGIN, max(point.octave for point in stable) + 0.5), bottom)
    low = max(min(belief.quantile(0.04), best - _FLAT_BOTTOM), bottom)
    high = min(max(belief.quantile(0.96), best + _FLAT_BOTTOM), max(edge - _EDGE_MARGIN / 4, best))
    return Verdict(rounded(best), (rounded(low), rounded(high)), 2**measured.slope)


def doubt(points: Sequence[Point], planner: Planner) -> str | None:
    """Return why the trials cannot support a recommendation, if they cannot."""
    if not points:
        return "no trial has finished."
    lengths = [[p for p in trials if math.isfinite(p.score)] for trials in by_length(points).values()]
    if not (lengths := [trials for trials in lengths if trials]):
        return (
            f"every trial diverged, down to a peak of {rounded(min(p.octave for p in points)):g}. "
            "The rate is not the cause: look for NaN in the data or the loss."
        )
    if all(len({point.score for point in trials}) == 1 for trials in lengths):
        return (
            "the score is the same at every peak. Check that the schedule reaches the optimizer, and that the score "
            "is taken from the trained model; if short runs cannot move this metric, tune for a loss."
        )
    longest = lengths[-1]
    best = min(longest, key=lambda point: point.score)
    unique = sum(point.score == best.score for point in longest) == 1
    if unique and not planner.lowest + 1.5 < best.octave < HIGHEST - 1.5:
        return (
            f"the score keeps improving out to a peak of {rounded(best.octave):g}, the end of what can be tried. "
            "Check its direction: an accuracy needs maximize=True."
        )
    if _is_rough(lengths[0], best.score):
        return (
            "the score goes up and down at random across peaks, with no valley. Seed the run from trial.seed, "
            "score on more data or raise the budget; and check that an accuracy has maximize=True."
        )
    return None


def _is_rough(scouts: Sequence[Point], best_later: float) -> bool:
    """Whether the scouting scores lack a valley, and longer runs did not stand out from them either."""
    scores = np.array([point.score for point in scouts])
    best = int(scores.argmin())
    if best:  # Above the untrained score, how badly a run failed is chance.
        scores = scores.clip(max=scores[:best].max())
    changes, extent = np.diff(scores), np.ptp(scores)
    wrong_way = changes[:best].clip(min=0).sum() - changes[best:].clip(max=0).sum()
    return bool(wrong_way > _ROUGH * extent and scores[best] - best_later < extent / 2)
