"""Whether the peak has any effect on the score.

If it has none, the scores of each rung are one value plus noise. That is weighed against the valley, and against any
smooth curve, so that a job whose valley has an odd form is not taken for noise.
"""

import math

import numpy as np
from numpy.typing import NDArray

from stepsize.search.model.likelihood import student
from stepsize.search.model.observations import Floats, Ints, Observations
from stepsize.search.model.prior import priors

_VARIANCES = np.exp2(np.arange(-40, 8, 0.5))  # Of the noise, in the observations' unit.
_CALMING = np.array([0, 0.5, 1])[:, None]  # Its halvings with each doubling of the length.
_SPREADING = np.array([-2.0, -4.0])[:, None]
_FARTHEST = 3  # Doublings, beyond which neither goes on.
_REACHES = np.array([1.5, 4.0, 16.0])[:, None, None, None]  # The octaves over which a smooth curve stays alike.
_NOISE_SHARES = np.array([1e-7, 1e-4, 1e-2])[:, None, None]
_MOST_TRIALS = 40


def odds_of_an_effect(trials: Observations, log_evidence: float) -> float:
    """Return the log of the odds against no effect, given the evidence for a valley."""
    if not np.nan_to_num(trials.gains, nan=1).any():
        return -math.inf
    scored = np.isfinite(trials.gains)
    noise, rungs = _evidence_for_noise(trials, _CALMING), _rungs(trials)
    valley = log_evidence - noise - np.count_nonzero(~scored) * math.log(priors().errors.stray)
    by_rung = np.array([_odds_of_a_curve(trials, scored & (rungs == rung)) for rung in np.unique(rungs)])
    # The scouts may show only noise, and longer trials curves that stand far out of it.
    late = _evidence_for_noise(trials, _SPREADING) - noise + by_rung[np.unique(rungs) > np.median(rungs[:3])].sum()
    return float(np.logaddexp.reduce([valley, _odds_of_a_curve(trials, scored), by_rung.sum(), late]))


def _rungs(trials: Observations) -> Ints:
    """Return each trial's rung. The gentlest joins a repeat at another length, which a job without noise matches."""
    repeats = trials.rung[trials.octaves == trials.octaves[trials.gentlest]]
    return np.where(np.arange(len(trials.rung)) == trials.gentlest, repeats.max(), trials.rung)


def _evidence_for_noise(trials: Observations, calming: Floats) -> float:
    scored = np.isfinite(trials.gains)
    scouting = np.median(trials.lengths[:3])
    logs = np.zeros((len(calming), len(_VARIANCES)))
    for rung in np.unique(trials.rung[scored]):
        gains = trials.gains[scored & (trials.rung == rung)].astype(float)
        variances = _VARIANCES * np.exp2(
            -calming * np.clip(trials.rung_lengths[rung] - scouting, -_FARTHEST, _FARTHEST)
        )
        level = (np.median(gains) + gains.mean()) / 2
        logs += np.log(student((gains - level) ** 2, variances[..., None])).sum(-1)
        # The level is integrated out. Like a valley's depth, it is taken to be about what was seen.
        logs += np.log(2 * np.pi * variances / len(gains)) / 2
        if rung != trials.rung[trials.gentlest]:
            logs += np.log(student(0 * variances, (priors().errors.depth * level) ** 2 + variances))
    return float(np.logaddexp.reduce(logs, axis=None) - math.log(logs.size))


def _odds_of_a_curve(trials: Observations, chosen: NDArray[np.bool_]) -> float:
    """Compare a Gaussian process with white noise, on the differences within rungs, at any scale."""
    if len(scored := np.flatnonzero(chosen)[-_MOST_TRIALS:]) < 3:
        return 0.0
    octaves, rungs = trials.octaves[scored], _rungs(trials)[scored]
    same_rung = rungs[:, None] == rungs
    firsts = same_rung.argmax(1)
    contrasts = (np.eye(len(rungs)) - np.eye(len(rungs))[firsts])[firsts != np.arange(len(rungs))]
    gains = trials.gains[scored] - np.nanmedian(np.where(same_rung, trials.gains[scored], np.nan), axis=1)
    if not gains.any():
        return 0.0
    differences = contrasts @ np.arcsinh(gains / np.median(np.abs(gains[gains != 0])) / 2)  # Wrecks count for less.

    def log_evidence(covariance: Floats) -> Floats:
        covariance = contrasts @ covariance @ contrasts.T
        square = np.linalg.solve(covariance, differences[:, None])[..., 0] @ differences
        logs: Floats = -(np.linalg.slogdet(covariance)[1] + len(differences) * np.log(square)) / 2
        return logs

    curves = np.exp(-0.5 * ((octaves[:, None] - octaves) / _REACHES) ** 2) * (0.9 + 0.1 * same_rung)
    smooth = log_evidence(curves + _NOISE_SHARES * np.eye(len(rungs)))
    return float(np.logaddexp.reduce(smooth, axis=None) - math.log(smooth.size) - log_evidence(np.eye(len(rungs))))
