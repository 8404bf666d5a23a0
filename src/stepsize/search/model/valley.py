"""What the trials of one length say about the best peak at that length.

Against log₂(peak), the score is a valley: gentle below the best peak and steeper above it. Its
floor, depth, steepness and noise are unknown and are integrated out, so only ratios of score
differences matter, and shifting or scaling the scores changes nothing.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

SPACING = 0.25
OCTAVES = np.arange(-40, 12 + SPACING, SPACING)
"""The values of log₂(best peak) that are considered."""

STEEPNESS = np.array([1.0, 2.5, 8.0])
"""How many times steeper the far side may be than the near side; the last is a cliff."""
STEEPNESS_PRIOR = np.array([0.6, 0.3, 0.1])
_DEPTH_OVER_NOISE = np.array([10.0, 3.0, 0.7])
_CLARITY_PRIOR = np.array([0.6, 0.3, 0.1])
_NOISE_STEPS = 2.0 ** np.arange(-8, 5)
_NEIGHBOURS = 3  # Farther trials lie on plateaus, where nothing was learnt or all was lost.
_REACH = 7.0
_FEWEST_FOR_NOISE, _ROUGH = 6, 0.3
_SURPRISE = 1e-4  # No one length can rule a peak out altogether.


def excess(distance: Floats, steepness: Floats | float) -> Floats:
    """Return the score above the floor, `distance` octaves above the best peak. It is about 1 at −2."""
    height = (np.abs(distance) / 2) ** 1.8 * np.where(distance > 0, steepness * (1 + distance / 3), 1)
    result: Floats = height / (1 + height / np.where(distance > 0, 30, 12))
    return result


def scatter(scores: Floats) -> float:
    """Return the range of finite scores, in order of peak, if they look like noise and not a valley; else 0."""
    if len(scores) < _FEWEST_FOR_NOISE:
        return 0.0
    best = int(scores.argmin())
    # Above the untrained score, how badly a run failed is chance.
    scores = scores.clip(max=scores[: max(best, 4)].max())
    walls = (scores[: best + 1][::-1], scores[best:])
    wrong_way = np.linalg.norm(np.concatenate([np.diff(wall) for wall in walls]).clip(max=0))
    extent = float(np.ptp(scores))
    return extent if wrong_way > _ROUGH * extent else 0.0


@dataclass(frozen=True)
class Valley:
    """A fit to one length. `likelihood` is over `OCTAVES`; ties and noise have no `depth`."""

    likelihood: Floats
    floor: float
    depth: float
    noise: float = 0.0
    """The range of the scores, if that is all that they showed."""


@lru_cache(maxsize=64)
def fit_valley(
    trials: tuple[tuple[float, float], ...], depth_hint: float = 0.0, noise: float = 0.0, untrained: float | None = None
) -> Valley:
    """Fit (log₂ peak, score) pairs, in order of peak. A diverged trial scores infinity.

    `depth_hint` and `noise` are the depth that a shorter length leads one to expect, or the noise that it showed.
    `untrained` is the score of a model that has learnt nothing.
    """
    x, y = np.array(trials).T
    finite = np.isfinite(y)
    # A run seldom diverges within an octave of the best peak, and hardly ever below it.
    edge = x[~finite].min(initial=np.inf)
    below_edge = 1 / (1 + np.exp(np.clip(2.5 * (OCTAVES + 1 - edge), -50, 50)))
    x, y = x[finite], y[finite]
    if y.size and np.ptp(y) > 1.5 * noise:
        noise = scatter(y) if np.ptp(x) > _REACH else 0.0
    nothing_learnt = np.count_nonzero(y == untrained) > 1 and y.min() == untrained
    if not y.size or y.min() == y.max() or noise or nothing_learnt:
        nearby = 0.02 + np.exp(-np.abs(OCTAVES - edge) / 3)  # With no valley to go by, look just below the edge.
        return Valley(below_edge * nearby / nearby.max() + _SURPRISE, y.min(initial=np.inf), 0.0, noise)

    tied = np.flatnonzero(y == y.min())
    best = tied[len(tied) // 2]
    others = np.setdiff1d(np.arange(max(tied[0] - _NEIGHBOURS, 0), min(tied[-1] + _NEIGHBOURS + 1, len(y))), best)
    gaps = y[others] - y[best]
    unit = np.sort(gaps[gaps > 0])[(np.count_nonzero(gaps) - 1) // 2]
    gaps = np.minimum(gaps, 1e9 * unit) / unit
    near = OCTAVES[(x[tied[0]] - _REACH <= OCTAVES) & (x[tied[-1]] + _REACH >= OCTAVES)]

    # Axes: best peak, steepness, clarity, noise, trial. asinh makes errors additive near the floor
    # and relative far above it, and Student's t forgives a run that went astray.
    distance = (x[others] - near[:, None])[:, None, None, None, :]
    at_best = excess((x[best] - near)[:, None, None, None, None], STEEPNESS[:, None, None, None])
    rise = excess(distance, STEEPNESS[:, None, None, None]) - at_best
    expected = np.arcsinh(_DEPTH_OVER_NOISE[:, None, None] * rise)
    seen = gaps / _NOISE_STEPS[:, None]
    spread = 0.4 + np.where(distance > 0, 0.2, 0.06) * np.abs(distance)
    error = (np.arcsinh(seen) - expected) / spread
    density = (1 + error * error / 3) ** -2 / (spread * np.hypot(seen, 1) * _NOISE_STEPS[:, None])
    weight = density.prod(axis=-1) * STEEPNESS_PRIOR[:, None, None] * _CLARITY_PRIOR[:, None]
    depths = unit * _DEPTH_OVER_NOISE[:, None] * _NOISE_STEPS
    if depth_hint:
        weight *= (1 + np.log2(depths / depth_hint) ** 2 / 3) ** -2
    weight /= weight.sum()

    depth = float(np.exp((weight * np.log(depths)).sum()))
    likelihood = np.interp(OCTAVES, near, weight.sum(axis=(1, 2, 3))) * below_edge
    floor = float(y[best] - depth * min((weight * at_best[..., 0]).sum(), 0.5))
    return Valley(likelihood / likelihood.max() + _SURPRISE, floor, depth)
