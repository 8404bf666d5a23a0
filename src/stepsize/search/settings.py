"""What defines a search, whatever its budget."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from stepsize.schedules import Schedule, arguments, linear, parse
from stepsize.schedules.data import from_data, to_data
from stepsize.search.also.runs import stretched, warmed_up
from stepsize.search.also.setting import Dimension
from stepsize.search.also.sizes import Size, read_sizes
from stepsize.search.model.posterior import HIGHEST, LOWEST
from stepsize.trials.trial import Trial

DEFAULT_RECIPE = linear(warmup="20%")
"""Of the schedules measured on the benchmark's jobs, the best on average and the most forgiving."""
BINDING = ("steps", "recipes", "seed", "metric", "whole_epochs", "also", "sizes")
"""The settings that decide what a trial scores. The others may change while a search goes on."""


def read_recipes(given: Any) -> list[Schedule]:
    """Read the `schedule=` argument of a search: nothing, one schedule or several."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [DEFAULT_RECIPE if given is None else parse(given)]
    if not given:
        raise ValueError("schedule=[] is empty: give at least one schedule, or leave it out.")
    return [parse(recipe) for recipe in given]


@dataclass(frozen=True)
class Past:
    """What earlier runs say of the full run: the model's `Earlier`, each other setting's best, and the direction."""

    octave: float
    doubt: float
    early: float | None = None
    values: dict[str, float] = field(default_factory=dict, hash=False)
    maximize: bool | None = None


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
    sizes: tuple[Size, ...] = ()
    max_size: str | None = None
    past: Past | None = None

    def __post_init__(self) -> None:
        if self.start is not None and not 2**LOWEST <= self.start <= 2**HIGHEST:
            raise ValueError(f"start={self.start} is a guess of the best peak: give a rate such as 3e-4.")
        if self.max_size is not None and self.max_size not in (names := [size.name for size in self.sizes]):
            raise arguments.unknown("max_size", self.max_size, names) if names else ValueError("max_size needs sizes=.")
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

    @property
    def smallest(self) -> str | None:
        """The name of the size that is scouted."""
        return self.sizes[0].name if self.sizes else None

    @property
    def target(self) -> str | None:
        """The name of the full run's size."""
        return self.sizes[-1].name if self.sizes else None

    @property
    def allowed(self) -> list[str | None]:
        """The names of the sizes that trials may have, the smallest first."""
        names: list[str | None] = [size.name for size in self.sizes] or [None]
        return names[: names.index(self.max_size or self.target) + 1]

    def share_of(self, size: str | None) -> float:
        """Return a size's share of the full run's parameters."""
        return next((each.parameters / self.sizes[-1].parameters for each in self.sizes if each.name == size), 1.0)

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
        size: str | None = None,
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
        label = next((each.label for each in self.sizes if each.name == (size or self.target)), None)
        trial = Trial(schedule, self.seed, dir, number=number, scratch=bool(steps), values=values, size=label)
        trial.steps_per_epoch, trial._today, trial._owes_size = per_epoch, self.today, len(self.sizes) > 1
        return trial

    def to_data(self) -> dict[str, Any]:
        """Return the settings as a journal holds them."""
        others = {
            "also": [asdict(each) for each in self.also],
            "sizes": {size.name: size.parameters for size in self.sizes},
            "past": self.past and asdict(self.past),
        }
        return {name: to_data(getattr(self, name)) for name in self.__dataclass_fields__ if name not in others} | others

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Settings:
        """Read the settings from a journal."""
        others: dict[str, Any] = {
            "recipes": tuple(map(from_data, data["recipes"])),
            "also": tuple(Dimension(**each) for each in data.get("also", ())),
            "sizes": read_sizes(data.get("sizes") or None),
            "past": data.get("past") and Past(**data["past"]),
        }
        return cls(**data | others)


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
