"""Telling from its behaviour whether a job is still the one that a journal recorded."""

import math
import statistics
from collections.abc import Sequence

from stepsize.trials.record import TrialRecord

_TELLING = 0.3  # Of the usual distance between a trial's score and an untrained model's.
_ROUNDING = 2e-3  # Of that trial's own distance: what other threads or kernels may change.
_DEVIATIONS, _MOST_REPEATS = 3.0, 6


def most_telling(trials: Sequence[TrialRecord]) -> tuple[TrialRecord, float] | None:
    """Return a short trial whose score depends on the training, and by how much a repeat may differ anyway.

    Of those it is the one at the lowest peak, since training at high peaks is chaotic.
    """
    scores = {trial: trial.score for trial in trials if trial.score is not None}
    if len(set(scores.values())) <= len({trial.steps for trial in scores}):  # None shows the peak at work.
        chosen = max(scores or trials, key=lambda trial: trial.peak * (1 if scores else -1), default=None)
        return (chosen, 1e-6 * abs(chosen.score or 0)) if chosen else None
    untrained = scores[min(scores, key=lambda trial: trial.peak * trial.steps)]
    longest = max(trial.steps for trial in scores)
    usual = statistics.median_low(abs(score - untrained) for trial, score in scores.items() if trial.steps == longest)
    telling = [trial for trial, score in scores.items() if abs(score - untrained) >= _TELLING * usual]
    chosen = min(telling, key=lambda trial: (scores[trial] == untrained, trial.steps, trial.peak))
    return chosen, max(_ROUNDING * min(abs(scores[chosen] - untrained), usual), 1e-6 * abs(scores[chosen]))


def agrees(stored: float | None, repeats: Sequence[float], tolerance: float) -> bool | None:
    """Whether repeats of a trial match its stored score, given their own scatter. None asks for one more."""
    if stored is None:
        return math.isnan(repeats[0]) if repeats else None
    if not all(map(math.isfinite, repeats)):
        return False
    if len(repeats) < 2:
        return True if repeats and abs(repeats[0] - stored) <= tolerance else None
    scatter = statistics.stdev(repeats) * math.sqrt(1 + 1 / len(repeats))
    if abs(statistics.fmean(repeats) - stored) <= tolerance + _DEVIATIONS * scatter:
        return True
    # A job that repeats itself exactly has no noise to find. An accuracy can do so twice by chance.
    return False if len(repeats) >= (_MOST_REPEATS if scatter else 3) else None
