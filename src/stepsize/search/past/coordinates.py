"""Between the numbers of a table of runs and the points that the law takes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stepsize.search.also.setting import role_of
from stepsize.search.model.law.terms import LENGTH, OCTAVE, SETTINGS, SIZE
from stepsize.search.model.observations import Floats
from stepsize.search.past.runs import LENGTHS, Runs
from stepsize.search.past.suggestion import Length
from stepsize.search.settings import rounded

_BELOW_THE_LEAST = 4  # How many times smaller than the least other value a value of zero acts.
_ROUND = 8  # A count is advised in steps of at most one part in this many.


class Scale(NamedTuple):
    """How a setting's values turn into positions: as log₂ of their distance from an origin.

    Attributes:
        unit: What its values are multiples of; 0 if they need not be whole.
    """

    name: str
    origin: float
    unit: int

    @classmethod
    def of(cls, name: str, values: Floats) -> Scale:
        """Choose the scale by a setting's name and the values that it has had."""
        if role_of(name) in ("momentum", "beta2") and values.max() < 1:
            return cls(name, 1, 0)
        unit = int(np.gcd.reduce(values.astype(np.int64))) if np.all(values % 1 == 0) and values.max() > 1 else 0
        least = float(values[values > 0].min(initial=values.max() or 1))
        return cls(name, -least / _BELOW_THE_LEAST * bool(values.min() <= 0), unit & -unit)

    @property
    def role(self) -> str:
        """The kind of setting."""
        return "warmup" if "warm" in self.name else role_of(self.name)

    def position(self, values: Floats | float) -> Floats:
        """Return the positions of some values."""
        return np.asarray(np.log2(np.abs(values - self.origin)))

    def value(self, position: float) -> float:
        """Return the value at a position, as a person would write it."""
        if self.origin == 1:
            return max(float(f"{1 - rounded(position):.12g}"), 0)
        value = max(self.origin + 2.0**position, 0)
        if not self.unit:
            return float(f"{value:.2g}")
        unit: int = self.unit * 2 ** int(math.log2(max(value / self.unit / _ROUND, 1)))
        return max(round(value / unit), int(not self.origin)) * unit


class Coordinates:
    """The runs as points, and the way back.

    Attributes:
        points: A row for each run.
        scales: That of each setting that varies or is given, by its column.
        batch: The batch size's column, if it has one.
        axes: The names of the size and the length, by their columns, as far as the runs give them.
    """

    def __init__(self, runs: Runs, given: Mapping[str, float]) -> None:
        table = self._table = {str(name): column.to_numpy(float) for name, column in runs.frame.items()}
        values = {name: np.append(table[name], given.get(name, table[name][0])) for name in runs.settings}
        varied = [Scale.of(name, own) for name, own in values.items() if np.ptp(own)]
        self.scales = dict(enumerate(varied, SETTINGS))
        self.batch = next((column for column, scale in self.scales.items() if scale.name == "batch_size"), None)
        self.length = next((name for name in LENGTHS if name in table), None)
        length = "samples" if self.length == "steps" and self.batch else self.length
        self.axes = {axis: name for axis, name in ((SIZE, "size" * ("size" in table)), (LENGTH, length)) if name}

        ones = np.ones(len(runs.frame))
        places = np.log2([table.get("size", ones), table.get(self.length or "", ones), table["peak"]])
        self.points = np.column_stack([*places, *(scale.position(table[scale.name]) for scale in varied)])
        self.points[:, LENGTH] += self._updates_to_samples(self.points.T, self.length)

    def length_of(self, length: Length, point: Floats) -> float:
        """Return a length in tokens, steps or epochs as a coordinate, at a point's batch size."""
        name, amount = length
        if name not in self._table:
            raise ValueError(f"The runs give their length in {self.length}, and not in {name}: pass {self.length}=.")
        own = np.log2(self._table[name]) + self._updates_to_samples(self.points.T, name)
        offset = float(np.median(self.points[:, LENGTH] - own))
        return math.log2(amount) + offset + float(self._updates_to_samples(point, name))

    def place_of(self, point: Floats) -> dict[str, float]:
        """Return a point's size and length as the table gives them."""
        octaves = {"size": point[SIZE], self.length: point[LENGTH] - self._updates_to_samples(point, self.length)}
        place = {name: float(f"{2**octave:.4g}") for name, octave in octaves.items() if name and name in self._table}
        return place | ({"steps": max(round(place["steps"]), 1)} if "steps" in place else {})

    def run_at(self, point: Floats) -> dict[str, float]:
        """Return all the numbers of a run."""
        values = {scale.name: scale.value(point[column]) for column, scale in self.scales.items()}
        return self.place_of(point) | {"peak": rounded(point[OCTAVE])} | values

    def _updates_to_samples(self, points: Floats, length: str | None) -> Floats | float:
        """Where batch sizes vary, runs are compared at the same samples, and not at the same updates."""
        return points[self.batch] if self.batch and length == "steps" else 0.0
