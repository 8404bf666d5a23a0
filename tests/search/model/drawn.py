"""Trials drawn from the model itself."""

import numpy as np

from stepsize.search.model.likelihood import misfit
from stepsize.search.model.observations import Job, Observations
from stepsize.search.model.prior import Prior
from stepsize.search.model.valley import valleys

JOB = Job(steps=4000, passes=1, untrained=True)
ANCHOR = -2.0


def parameters(job=JOB, random=None, sized=False, **fixed):
    """One draw of the parameters; without a generator, the prior's means."""
    prior = Prior(job, ANCHOR, sized=sized)
    normal = random.standard_normal((len(prior.names), 1)) if random else np.zeros((len(prior.names), 1))
    return prior.parameters(normal) | {name: np.array([value], float) for name, value in fixed.items()}


def observe(truth, octaves, lengths, random, sizes=None, noise=0.002):
    """Score trials by a valley that is 1 deep at the anchor. An untrained trial is added first."""
    octaves, lengths = np.append(-33.0, octaves), np.append(ANCHOR - 7, np.broadcast_to(lengths, len(octaves)))
    sizes = None if sizes is None else np.append(min(sizes), sizes)
    longer, larger = (lengths - ANCHOR)[:, None], None if sizes is None else (sizes - sizes.max())[:, None]
    valley, column = valleys(truth, longer, 0 * longer, larger), octaves[:, None]
    gain, depth = valley.gain(column), 1.15**longer
    error = np.hypot(depth * misfit(truth, gain, column > valley.place, 0), noise) * random.standard_t(3, gain.shape)
    scores = np.where(random.random(gain.shape) < valley.breakdown(column), np.nan, 2 - depth * gain + error)[:, 0]
    return Observations(octaves, lengths, np.append(2, scores[1:]), 0.0 if sizes is None else sizes)
