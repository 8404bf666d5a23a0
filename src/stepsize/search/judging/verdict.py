"""Why the trials of a recipe cannot support a recommendation, if they cannot."""

import math
from collections.abc import Sequence

import numpy as np

from stepsize.search.model.likelihood import noise
from stepsize.search.model.posterior import HIGHEST, LOWEST, Advice, TrialPosterior
from stepsize.search.settings import Settings, rounded
from stepsize.trials.record import TrialRecord

_ODDS_OF_AN_EFFECT, _ODDS_UNTESTED = 2.0, 0.5  # In natural logs.
_FEW = 7
_WIDEST = 12.0  # Octaves.
_WRECKING_PEAK = 1.0
_TELLING_DIGITS = 4

NO_EFFECT = (
    "the score goes up and down at random across peaks, with no valley. Check that the peak reaches the optimizer; "
    "then seed the run from trial.seed, score on more data or raise the budget."
)
_SAME_SCORE = (
    "the score is the same at every peak. Score the model at the end of the trial, however short, and not only every "
    "so many updates. Check too that the peak reaches the optimizer, and that no old checkpoint is resumed (save in "
    "trial.dir). If short runs cannot move the metric, use a loss."
)


def dead_end(settings: Settings, trials: Sequence[TrialRecord]) -> str | None:
    """Return the fault that makes further trials pointless, if the records show one."""
    lowest = settings.bounds[trials[0].recipe][0]
    if all(trial.diverged for trial in trials) and math.log2(min(trial.peak for trial in trials)) < lowest + 1:
        return (
            f"every trial diverged, down to a peak of {min(trial.peak for trial in trials):g}. "
            "The rate is not the cause: look for NaN in the data or the loss."
        )
    for steps in {trial.steps for trial in trials}:
        alike = [trial for trial in trials if trial.steps == steps]
        wrecking = max(trial.peak for trial in alike) >= min(_WRECKING_PEAK, settings.max_peak or math.inf)
        # An accuracy can stay at chance whatever happens, but a score of many digits cannot.
        if alike[2:] and wrecking and _all_tie(alike) and _digits(alike[0].score or 0) >= _TELLING_DIGITS:
            return _SAME_SCORE
    return None


def lack_of_scores(settings: Settings, trials: Sequence[TrialRecord]) -> str | None:
    """Return why there is nothing for the model to read, if so."""
    if not trials:
        return "no trial has finished."
    by_length = [[trial for trial in trials if trial.steps == n] for n in sorted({trial.steps for trial in trials})]
    if reason := dead_end(settings, trials):
        return reason
    if all(trial.diverged for trial in trials):
        return "the search ended before any trial had a score."
    if all(trial.diverged for trial in by_length[-1]):
        return (
            f"every trial of {by_length[-1][0].steps:,} {settings.step_name} diverged, down to a peak of "
            f"{min(trial.peak for trial in by_length[-1]):g}, although shorter ones did not. "
            "Raise the budget, clip the gradients, or look for a batch that gives NaN."
        )
    return _SAME_SCORE if any(alike[1:] for alike in by_length) and all(map(_all_tie, by_length)) else None


def doubt(posterior: TrialPosterior, advice: Advice) -> str | None:
    """Return why the model's advice is not to be trusted, if it is not."""
    lowest = float(posterior.trials.octaves.min())
    if lowest > LOWEST + 1 and not posterior.job.untrained and not np.nanmax(posterior.trials.gains) > 0:
        return f"no trial beats the lowest peak, {rounded(lowest):g}. If the schedule has a fixed floor, lower it."
    # Without the scouts that test it, which a slow start-up may forbid, noise cannot be ruled out as firmly.
    is_tested = np.count_nonzero(posterior.trials.octaves < lowest + 1) > 1
    if posterior.odds_of_an_effect < (_ODDS_OF_AN_EFFECT if is_tested else _ODDS_UNTESTED):
        count = len(posterior.trials.scores)
        return NO_EFFECT if count > _FEW else f"{count} trials are too few to tell a valley from noise."
    if not posterior.trials.gains[posterior.trials.leaders[-1]] > 2 * np.median(noise(posterior.draws)):
        other = "lower" if posterior.job.maximized else "higher"
        return (
            "no trial scores clearly better than one that hardly trains at all. Raise the budget or, "
            f"if {other} scores are better, pass maximize={not posterior.job.maximized}."
        )
    low, high = advice.interval
    if not LOWEST + 0.5 < advice.octave < HIGHEST - 0.5:
        return f"the score keeps improving out to the last peak there is, {rounded(advice.octave):g}."
    if high - low > _WIDEST:
        return f"the best peak may be anywhere from {rounded(low):g} to {rounded(high):g}: more trials are needed."
    return None


def _all_tie(trials: Sequence[TrialRecord]) -> bool:
    return len({trial.score for trial in trials}) == 1


def _digits(score: float) -> int:
    return len(f"{abs(score):.5e}".partition("e")[0].replace(".", "").rstrip("0"))
