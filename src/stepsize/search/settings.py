"""What defines a search, whatever its budget."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stepsize.schedules import Schedule, arguments, linear, parse
from stepsize.schedules.data import from_data, to_data
from stepsize.search.model.posterior import HIGHEST, LOWEST

DEFAULT_RECIPE = linear(warmup="20%")
"""Of the schedules measured on the benchmark's jobs, the best on average and the most forgiving."""
BINDING = ("steps", "recipes", "seed", "metric", "whole_epochs")
"""The settings that decide what a trial scores. The others may change while a search goes on."""


def read_recipes(given: Any) -> list[Schedule]:
    """Read the `schedule=` argument of a search: nothing, one schedule or several."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [DEFAULT_RECIPE if given is None else parse(given)]
    if not given:
        raise ValueError("schedule=[] is empty: give at least one schedule, or leave it out.")
    return [parse(recipe) for recipe in given]


@dataclass(frozen=True)
class Settings:
    """The arguments of a search that a journal keeps. A recipe is a schedule over the full run whose peak is tuned."""

    steps: int
    recipes: tuple[Schedule, ...]
    seed: int = 0
    maximize: bool | None = None
    metric: str | None = None
    start: float | None = None
    steps_per_epoch: int | None = None
    whole_epochs: bool = False
    max_peak: float | None = None

    def __post_init__(self) -> None:
        if self.start is not None and not 2**LOWEST <= self.start <= 2**HIGHEST:
            raise ValueError(f"start={self.start} is a guess of the best peak: give a rate such as 3e-4.")
        if self.steps % self.unit:
            raise ValueError(f"steps={self.steps} is no whole number of epochs of steps_per_epoch={self.unit}.")
        for recipe, (lowest, highest) in zip(self.recipes, self.bounds, strict=True):
            if highest < lowest + 4:
                least = 2.0 ** (lowest + 4)
                raise ValueError(f"max_peak={2**highest:g} leaves no room to tune {recipe}: allow {least:.2g} or more.")
            recipe.with_peak(2**highest)

    @property
    def unit(self) -> int:
        """What the length of every trial is a multiple of."""
        return self.steps_per_epoch or 1 if self.whole_epochs else 1

    @property
    def counts_epochs(self) -> bool:
        """Whether `steps` are epochs, of an unknown number of updates each."""
        return self.whole_epochs and self.steps_per_epoch is None

    @property
    def step_name(self) -> str:
        """What `steps` counts."""
        return "epochs" if self.counts_epochs else "updates"

    @cached_property
    def bounds(self) -> list[tuple[float, float]]:
        """For each recipe, the lowest and the highest octave that its peak may have."""
        highest = HIGHEST if self.max_peak is None else math.log2(arguments.positive("max_peak", self.max_peak))
        return [(_lowest_octave(recipe), min(highest, HIGHEST)) for recipe in self.recipes]

    def peak_at(self, octave: float, digits: int = 2) -> float:
        """Return the peak at an octave, as a person would write it."""
        return min(rounded(octave, digits), self.max_peak or math.inf)

    def to_data(self) -> dict[str, Any]:
        """Return the settings as a journal holds them."""
        return {name: to_data(getattr(self, name)) for name in self.__dataclass_fields__}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Settings":
        """Read the settings from a journal."""
        return cls(**{**data, "recipes": tuple(map(from_data, data["recipes"]))})


def rounded(octave: float, digits: int = 2) -> float:
    """Return the rate at an octave, to a few digits."""
    return float(f"{2.0**octave:.{digits}g}")


def _lowest_octave(recipe: Schedule) -> float:
    """A fixed floor in a recipe that has no peak rules out the peaks below it."""
    for octave in range(int(LOWEST), int(HIGHEST)):
        with suppress(ValueError):
            recipe.with_peak(0.95 * 2.0**octave)
            return float(octave)
    return HIGHEST
