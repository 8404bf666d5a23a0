"""Reduce-on-plateau, as a multiplier on any schedule."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class PlateauState(NamedTuple):
    """What a scheduler remembers between observations. Scores are signed so that lower is better."""

    multiplier: float = 1.0
    best: float = math.inf
    waited: int = 0
    resting: int = 0


@dataclass(frozen=True)
class Plateau:
    """Cut the rate when a metric stops improving; see `Scheduler.observe`.

    Args:
        factor: What each cut multiplies the schedule by.
        patience: The observations without improvement that pass before a cut.
        threshold: The share of the best value by which an improvement must beat it.
        cooldown: The observations to ignore after a cut.
        min_multiplier: The lowest that all the cuts together may reach.
        maximize: Whether a higher metric is better.
    """

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    cooldown: int = 0
    min_multiplier: float = 0.0
    maximize: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.factor < 1:
            raise ValueError(f"factor={self.factor} must lie between 0 and 1, such as 0.5.")
        if not 0 <= self.min_multiplier <= 1:
            raise ValueError(f"min_multiplier={self.min_multiplier} must lie from 0 to 1, such as 0.01.")
        for name in ("patience", "threshold", "cooldown"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name}={getattr(self, name)} must be 0 or more.")

    def after(self, state: PlateauState, metric: float) -> PlateauState:
        """Return the state after one more observation."""
        multiplier, best, waited, resting = state
        score = -metric if self.maximize else metric
        improved = score < (best - self.threshold * abs(best) if math.isfinite(best) else best)
        best, waited = (score, 0) if improved else (best, waited + 1)
        if resting:
            return PlateauState(multiplier, best, 0, resting - 1)
        if waited > self.patience:
            return PlateauState(
                max(multiplier * self.factor, min(self.min_multiplier, multiplier)), best, 0, self.cooldown
            )
        return PlateauState(multiplier, best, waited, 0)
