"""Training functions whose best peak is known."""

import math

import numpy as np


def valley(best=3e-3, drift=0.0, steps=2000, edge=math.inf):
    """A score that is lowest at `best` for a run of `steps`, and at best · share^drift for a share of that."""

    def train(trial):
        share = trial.steps / steps
        if trial.peak > edge:
            return math.nan
        return share**-0.3 + 0.02 * math.log2(trial.peak / (best * share**drift)) ** 2

    return train


def least_squares(trial):
    """SGD on a noisy quadratic whose largest curvature is 1, so that a rate above 2 diverges."""
    curvatures, noise = np.geomspace(1e-3, 1, 20), np.random.default_rng(trial.seed)
    error = np.ones(20)
    with np.errstate(all="ignore"):
        for t in range(trial.steps):
            trial.report(curvatures @ error**2)
            error -= trial.schedule(t) * (curvatures * error + 0.05 * np.sqrt(curvatures) * noise.normal(size=20))
        return curvatures @ error**2


def tried(result):
    return [(trial.number, trial.peak, trial.steps, trial.score) for trial in result.trials]


def learning(best=3e-3, *, start=0):
    """The share of a task that a run learns: none up to `start` updates, and then most around the `best` peak."""

    def share(trial):
        distance = math.log2(trial.peak / best)
        progress = max(trial.steps - start, 0) / (trial.steps + 30)
        return progress * math.exp(-(distance**2) / (15 if distance > 0 else 60))

    return share


def octaves_off(result, best):
    return abs(math.log2(result.peak / best))
