"""What defines a search, whatever its budget."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stepsize.schedules import Schedule, arguments, linear, parse
from stepsize.schedules.data import from_data, to_data
from stepsize.search.also.runs import stretched, warmed_up
from stepsize.search.also.setting import Dimension
from stepsize.search.model.posterior import HIGHEST, LOWEST
from stepsize.trials.trial import Trial

DEFAULT_RECIPE = linear(warmup="20%")
"""Of the schedules measured on the benchmark's jobs, the best on average and the most forgiving."""
BINDING = ("steps", "recipes", "seed", "metric", "whole_epochs", "also")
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
    also: tuple[Dimension, ...] = ()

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

    @property
    def today(self) -> dict[str, float]:
        """The user's own value of each other setting."""
        return {each.name: each.today for each in self.also}

    def batch_ratio(self, values: Mapping[str, float]) -> float:
        """Return how many of today's updates one update at these values stands for. An epoch stays an epoch."""
        ratios = (values[each.name] / each.today for each in self.also if each.role == "batch")
        return 1.0 if self.counts_epochs else next(ratios, 1.0)

    def trial(
        self,
        recipe: int,
        peak: float,
        values: Mapping[str, float],
        steps: int | None = None,
        *,
        number: int = 0,
        dir: Path | None = None,
    ) -> Trial:
        """Return a search's trial of as many samples as `steps` of today's updates take or, without, the full run."""
        schedule, ratio = self.recipes[recipe].with_peak(peak), self.batch_ratio(values)
        if "warmup" in values:
            schedule = warmed_up(schedule, values["warmup"])
        per_epoch = self.steps_per_epoch and math.ceil(self.steps_per_epoch / ratio)
        length = max(round((steps or self.steps) / ratio), 1)
        if self.whole_epochs and per_epoch:
            length = (steps or self.steps) // self.unit * per_epoch
        schedule = schedule.shrink(length) if steps else stretched(schedule, length, per_epoch)
        trial = Trial(schedule, self.seed, dir, number=number, scratch=bool(steps), values=values)
        trial.steps_per_epoch, trial._today = per_epoch, self.today
        return trial

    def to_data(self) -> dict[str, Any]:
        """Return the settings as a journal holds them."""
        data = {name: to_data(getattr(self, name)) for name in self.__dataclass_fields__}
        return data | {"also": [asdict(each) for each in self.also]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Settings:
        """Read the settings from a journal."""
        also = tuple(Dimension(**each) for each in data.get("also", ()))
        return cls(**{**data, "recipes": tuple(map(from_data, data["recipes"])), "also": also})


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
