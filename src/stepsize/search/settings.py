"""What defines a search, whatever its budget."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stepsize.schedules import Schedule, linear, parse
from stepsize.schedules.data import from_data, to_data
from stepsize.search.model.planner import HIGHEST, LOWEST, Planner
from stepsize.search.model.points import Point, without_luck
from stepsize.trials.record import TrialRecord

DEFAULT_SHAPE = linear(warmup="20%")
"""Of the shapes measured on the benchmark's design jobs, the best on average and the most forgiving."""


def read_shapes(given: Any) -> list[Schedule]:
    """Read the `schedule=` argument of a search: nothing, one shape or several."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [DEFAULT_SHAPE if given is None else parse(given)]
    if not given:
        raise ValueError("schedule=[] is empty: give at least one shape, or leave it out.")
    return [parse(shape) for shape in given]


@dataclass(frozen=True)
class Settings:
    """The run's length, the shapes to compare (each over that length), and how to read scores."""

    steps: int
    shapes: tuple[Schedule, ...]
    seed: int = 0
    maximize: bool = False
    metric: str | None = None
    start: float | None = None

    def __post_init__(self) -> None:
        if self.start is not None and not 2**LOWEST <= self.start <= 2**HIGHEST:
            raise ValueError(f"start={self.start} is a guess of the best peak: give a rate such as 3e-4.")
        for shape in self.shapes:
            shape.with_peak(2**HIGHEST)

    def to_data(self) -> dict[str, Any]:
        """Return the settings as a journal holds them."""
        return {name: to_data(getattr(self, name)) for name in self.__dataclass_fields__}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Settings":
        """Read the settings from a journal."""
        return cls(**{**data, "shapes": tuple(map(from_data, data["shapes"]))})

    @cached_property
    def _lowest(self) -> list[float]:
        return [_lowest_octave(shape) for shape in self.shapes]

    def planner(self, shape: int, width: int = 1) -> Planner:
        """Return the planner for one of the shapes."""
        return Planner(self.steps, width, None if self.start is None else math.log2(self.start), self._lowest[shape])

    def points(self, trials: Sequence[TrialRecord], shape: int) -> list[Point]:
        """Return one shape's trials as the model sees them."""
        own = sorted((trial for trial in trials if trial.shape == shape), key=lambda trial: (trial.steps, trial.peak))
        points = [
            Point(
                round(64 * math.log2(trial.peak)) / 64,  # Undoes the rounding of the peak.
                trial.steps,
                math.inf if trial.score is None else -trial.score if self.maximize else trial.score,
                math.inf if trial.training_loss is None else trial.training_loss,
            )
            for trial in own
        ]
        untrained = [loss for trial in own[:3] for loss in trial.curve if loss is not None]  # At the lowest peaks.
        if len(set(untrained)) < 2:
            return points
        return without_luck(points, too_high=max(untrained) + 4 * (max(untrained) - min(untrained)))


def _lowest_octave(shape: Schedule) -> float:
    """A fixed floor in a shape that has no peak rules out the peaks below it."""
    for octave in range(int(LOWEST), int(HIGHEST)):
        with suppress(ValueError):
            shape.with_peak(0.99 * 2.0**octave)
            return float(octave)
    return HIGHEST
