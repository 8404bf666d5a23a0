"""The multi-power law (Luo et al., 2025), summed in a few dozen terms a step in place of one an update.

    L(t) = L₀ + A·S(t)^−α − B·Σₖ (ηₖ₋₁ − ηₖ)·[1 − (1 + C·ηₖ^−γ·Sₖ(t))^−β]

Here η is (rate / peak)^0.75. As a share of the peak, it frees the parameters from the optimizer's
units: 1/C is the number of updates that the loss takes to answer a small change of rate. The power
is our one change to the law, which otherwise promises too much from long decays.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stepsize.runs.run import Floats, Ints

PARAMETERS = ("L0", "A", "alpha", "B", "C", "beta", "gamma")
RATE_POWER = 0.75
_LAG_BINS = 40
_LEVEL_BINS = 32
# The law is 0·∞ at a rate of zero. Its limit there, a loss that stands still, is all but reached at this share.
_LOWEST_RATE = 1e-12


@dataclass(frozen=True)
class History:
    """All that the law needs to know about the rates before each of some steps.

    Neighbouring changes of rate in one direction are merged into a term at their centre of mass.
    A lone jump stays exact, and the whole sum, at most 1 in size, is right to 0.002.
    """

    log_area: Floats
    """log S(t) for each step."""
    row: Ints
    """The step to which each term belongs."""
    drop: Floats
    log_rate: Floats
    log_area_since: Floats

    @classmethod
    def of(cls, shares: Floats, steps: Ints) -> Self:
        """Summarise the rates of updates 0, 1, …, as `shares` of the peak, for losses measured after `steps`."""
        rates = shares**RATE_POWER
        area = np.concatenate([[0], np.cumsum(rates)])
        drops = -np.diff(rates, prepend=0)
        edges = _bin_edges(drops, steps)
        log_rates = np.log(np.maximum(rates, _LOWEST_RATE))
        terms = []
        for sign in (1, -1):
            moves = np.maximum(sign * drops, 0)
            size, log_rate, start = (_bin_sums(moves * value, edges) for value in (1, log_rates, area[:-1]))
            row, column = np.nonzero(size > 1e-9)
            size, log_rate, start = size[row, column], log_rate[row, column], start[row, column]
            # Rounding must not move a term's start out of its bin.
            start = np.clip(start / size, area[edges[row, column]], area[edges[row, column + 1] - 1])
            since = np.maximum(area[steps][row] - start, _LOWEST_RATE)
            terms.append((row, sign * size, log_rate / size, np.log(since)))
        return cls(np.log(np.maximum(area[steps], 1)), *map(np.concatenate, zip(*terms, strict=True)))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Put the steps of several runs one after another."""
        firsts = np.cumsum([0, *(len(part.log_area) for part in parts)])
        shifted = [{**vars(part), "row": part.row + first} for part, first in zip(parts, firsts, strict=False)]
        return cls(**{name: np.concatenate([part[name] for part in shifted]) for name in shifted[0]})

    def losses(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the loss at each step, and its derivatives by the `PARAMETERS`."""
        level, a, alpha, b, c, beta, gamma = parameters
        power = np.exp(-alpha * self.log_area)
        x = c * np.exp(self.log_area_since - gamma * self.log_rate)
        log_base = np.log1p(x)
        pending = self.drop * np.exp(-beta * log_base)
        by_log_x = beta * pending * x / (1 + x)
        gain, by_log_c, by_beta, by_gamma = (
            np.bincount(self.row, term, len(power))
            for term in (self.drop - pending, by_log_x, pending * log_base, -by_log_x * self.log_rate)
        )
        by_a_and_alpha = power, -a * power * self.log_area
        slopes = [np.ones_like(power), *by_a_and_alpha, -gain, -b * by_log_c / c, -b * by_beta, -b * by_gamma]
        return level + a * power - b * gain, np.column_stack(slopes)


def _bin_edges(drops: Floats, steps: Ints) -> Ints:
    """Cut each step's past finely where it is recent, and wherever the rate has moved far."""
    lags = np.unique(np.geomspace(1, len(drops), _LAG_BINS).round().astype(np.int64))
    travelled = np.cumsum(np.abs(drops))
    levels = np.searchsorted(travelled, np.linspace(0, travelled[-1], _LEVEL_BINS))
    ends = steps[:, None]
    return np.sort(np.hstack([ends, np.maximum(ends - lags, 0), np.minimum(ends, levels)]), axis=1)


def _bin_sums(values: Floats, edges: Ints) -> Floats:
    sums: Floats = np.diff(np.concatenate([[0], np.cumsum(values)])[edges], axis=1)
    return sums
