"""Sequential Monte Carlo: draws from a posterior whose prior is a standard normal.

The likelihood is switched on by degrees. After each, the draws are resampled, and take a few Crank-Nicolson steps
around a normal fitted to them. Such steps cost nothing in the directions that the data leave alone.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stepsize.search.model.observations import Floats, Ints

_SURVIVING = 0.4  # The effective share of the draws that each degree leaves.
_SHARES = 2.0 ** np.arange(-14, 0.1, 0.5, dtype=np.float32)[:, None]  # Of what remains to be switched on.
_MOST_DEGREES = 30
_ACCEPTANCE = 0.3


class Draws(NamedTuple):
    """Equally weighted draws, one a column, and the log of the marginal likelihood."""

    values: Floats
    log_evidence: float


def sample(log_likelihood: Callable[[Floats], Floats], dimensions: int, count: int, moves: int = 2) -> Draws:
    """Draw `count` times from the posterior. The same likelihood always gives the same draws."""
    random = np.random.default_rng(0)
    values: Floats = random.standard_normal((dimensions, count), np.float32)
    logs, power, log_evidence, stride = log_likelihood(values), 0.0, 0.0, 0.6
    for degree in range(1, _MOST_DEGREES + 1):
        weights = np.exp((1 - power) * _SHARES * (logs - (top := logs.max())))
        bearable = int(np.sum(weights.sum(1) ** 2 >= _SURVIVING * count * (weights * weights).sum(1)))
        is_last = bearable == len(_SHARES) or degree == _MOST_DEGREES
        chosen = -1 if is_last else max(bearable - 1, 0)
        increment = (1 - power) * float(_SHARES[chosen, 0])
        power += increment
        log_evidence += increment * float(top) + math.log(weights[chosen].mean())
        kept = _resample(weights[chosen], random)
        values, logs = values[:, kept], logs[kept]

        centre = values.mean(1, keepdims=True)
        covariance = (values - centre) @ (values - centre).T / count
        root = np.linalg.cholesky(covariance + np.diag(0.05 * covariance.diagonal() + 1e-6))
        white = np.linalg.inv(root) @ (values - centre)
        excess = power * logs + _half_square(white) - _half_square(values)  # The target over the fitted normal.
        for _ in range(moves + 2 * is_last):
            strides = np.minimum(stride * (0.3 + 1.4 * random.random(count, np.float32)), 1)
            new_white = np.sqrt(1 - strides**2) * white + strides * random.standard_normal(white.shape, np.float32)
            new_values = centre + root @ new_white
            new_logs = log_likelihood(new_values)
            new_excess = power * new_logs + _half_square(new_white) - _half_square(new_values)
            taken = excess - new_excess < random.standard_exponential(count, np.float32)
            white, values = np.where(taken, new_white, white), np.where(taken, new_values, values)
            logs, excess = np.where(taken, new_logs, logs), np.where(taken, new_excess, excess)
            stride = min(stride * math.exp(np.count_nonzero(taken) / count - _ACCEPTANCE), 1.5)
        if is_last:
            break
    return Draws(values, log_evidence)


def _half_square(values: Floats) -> Floats:
    halves: Floats = np.einsum("dn,dn->n", values, values) / 2
    return halves


def _resample(weights: Floats, random: np.random.Generator) -> Ints:
    """Pick columns in proportion to their weights, at even intervals, which adds the least noise."""
    edges = np.cumsum(weights, dtype=np.float64)
    columns: Ints = np.searchsorted(edges, (np.arange(len(weights)) + random.random()) * edges[-1] / len(weights))
    return columns
