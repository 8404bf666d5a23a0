"""What a search has learnt of each other setting."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepsize.search.also.setting import Dimension
from stepsize.search.model.observations import Floats
from stepsize.search.model.surface.decisions import Choice, Profile
from stepsize.search.model.surface.process import Surface

_NEGLIGIBLE = 0.005  # Of the score.
_FEW_TRIALS = 2
_DRAWS = 1000


class Effect(NamedTuple):
    """One setting's part in the result. Gains are the model's forecast for the full run, in the score's own unit.

    Attributes:
        value: The value to use.
        today: The user's own.
        gain: How much better `value` should score than `today`, each at its own best peak.
        chance: That it scores better at all. For a setting that stays, that of the most promising other value.
        interval: Where the best of the values tried lies, nine times in ten.
        stake: How much worse than `value` the worst of them should score.
        trials: How many trials had another value than today's.
        curve: Values, and for each the 5th, 50th and 95th percentile of its gain.
    """

    value: float
    today: float
    gain: float
    chance: float
    interval: tuple[float, float]
    stake: float
    trials: int
    curve: tuple[tuple[float, ...], ...]

    def summary(self, score: float) -> str:
        """Say what to do with the setting, and why, given about what the job scores."""
        if self.value != self.today:
            return (
                f"use {self.value:g} in place of {self.today:g}. It should gain about {self.gain:.2g}, and is better "
                f"with a chance of {min(self.chance, 0.99):.0%}."
            )
        if self.trials < _FEW_TRIALS:
            return f"keep {self.today:g}. Too few trials varied it to tell; a larger budget would."
        span = f"from {min(point[0] for point in self.curve):g} to {max(point[0] for point in self.curve):g}"
        if self.stake < _NEGLIGIBLE * abs(score):
            return f"keep {self.today:g}. It matters little {span}."
        return f"keep {self.today:g}. Nothing {span} is clearly better, and the worst loses about {self.stake:.2g}."


def effects(dimensions: Sequence[Dimension], surface: Surface, choice: Choice, unit: float) -> dict[str, Effect]:
    """Return the effect of each setting, given what a height of 1 is in scores."""
    parts = zip(dimensions, choice.point[1:].tolist(), choice.profiles, surface.points.T[1:], strict=True)
    return {each.name: _effect(each, position, profile, tried, unit) for each, position, profile, tried in parts}


def _effect(dimension: Dimension, position: float, profile: Profile, tried: Floats, unit: float) -> Effect:
    along, value = profile.positions, dimension.value_at(position)
    random = np.random.default_rng(0)
    gains = unit * np.sinh(random.multivariate_normal(profile.gains, profile.covariance, _DRAWS, "ignore").T)
    moves, expected = value != dimension.today, unit * np.sinh(profile.gains)
    chosen = np.abs(along - position * moves).argmin()
    rival = chosen if moves else np.where(along == 0, -np.inf, expected).argmax()
    ends = np.quantile(along[gains.argmax(0)], [0.05, 0.95]).tolist()
    low, *_, high = sorted([value, *map(dimension.value_at, ends)])
    bands = np.quantile(gains, [0.05, 0.5, 0.95], axis=1).T.tolist()
    return Effect(
        value=value,
        today=dimension.today,
        gain=float(expected[chosen]),
        chance=float(np.mean(gains[rival] > 0)),
        interval=(low, high),
        stake=float(expected[chosen] - expected.min()),
        trials=int(np.count_nonzero(tried)),
        curve=tuple((dimension.value_at(x), *band) for x, band in zip(along.tolist(), bands, strict=True)),
    )
