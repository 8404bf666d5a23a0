"""Whether the peak has any effect on the score.

If it has none, the scores of each rung are one value plus noise. That is weighed against the valley, and against any
smooth curve, so that a job whose valley has an odd form is not taken for noise.
"""

import math

import numpy as np

from stepsize.search.model.likelihood import student
from stepsize.search.model.observations import Floats, Observations
from stepsize.search.model.prior import priors

_VARIANCES = np.exp2(np.arange(-40, 12, 0.5))[:, None]  # Of the noise, in the observations' unit.
_REACHES = np.array([3.0, 8.0, 24.0])[:, None, None, None]  # The octaves over which a smooth curve stays alike.
_NOISE_SHARES = np.array([1e-6, 1e-4, 1e-2])[:, None, None]
_MOST_TRIALS = 40


def odds_of_an_effect(trials: Observations, log_evidence: float) -> float:
    """Return the log of the odds against no effect, given the evidence for a valley."""
    diverged = np.count_nonzero(np.isnan(trials.gains)) * math.log(priors().errors.stray)
    return float(np.logaddexp(log_evidence - _evidence_for_noise(trials) - diverged, _odds_of_a_curve(trials)))


def _evidence_for_noise(trials: Observations) -> float:
    scored = np.isfinite(trials.gains)
    logs = np.zeros(len(_VARIANCES))
    for rung in np.unique(trials.rung[scored]):
        gains = trials.gains[scored & (trials.rung == rung)].astype(float)
        level = np.sort(gains)[len(gains) // 2]
        logs += np.log(student((gains - level) ** 2, _VARIANCES)).sum(1)
        logs += np.log(2 * np.pi * _VARIANCES[:, 0] / len(gains)) / 2  # The level is integrated out.
        if rung != trials.rung[trials.gentlest]:  # Gains are measured from that rung's.
            logs += np.log(student(level**2, 1 + _VARIANCES[:, 0]))
    return float(np.logaddexp.reduce(logs) - math.log(len(logs)))


def _odds_of_a_curve(trials: Observations) -> float:
    """Compare a Gaussian process with white noise, on the differences within rungs, at any scale."""
    scored = np.flatnonzero(np.isfinite(trials.gains))[-_MOST_TRIALS:]
    octaves, rungs = trials.octaves[scored], trials.rung[scored]
    same_rung = rungs[:, None] == rungs
    firsts = same_rung.argmax(1)
    contrasts = (np.eye(len(rungs)) - np.eye(len(rungs))[firsts])[firsts != np.arange(len(rungs))]
    differences = contrasts @ trials.gains[scored]
    if not differences.any():
        return 0.0

    def log_evidence(covariance: Floats) -> Floats:
        covariance = contrasts @ covariance @ contrasts.T
        square = np.linalg.solve(covariance, differences[:, None])[..., 0] @ differences
        logs: Floats = -(np.linalg.slogdet(covariance)[1] + len(differences) * np.log(square)) / 2
        return logs

    curves = np.exp(-0.5 * ((octaves[:, None] - octaves) / _REACHES) ** 2) * (0.9 + 0.1 * same_rung)
    smooth = log_evidence(curves + _NOISE_SHARES * np.eye(len(rungs)))
    return float(np.logaddexp.reduce(smooth, axis=None) - math.log(smooth.size) - log_evidence(np.eye(len(rungs))))
