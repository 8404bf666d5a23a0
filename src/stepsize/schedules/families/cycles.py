"""Families that rise and fall again and again."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Annotated

from stepsize.schedules.arguments import MOST_ITEMS, REQUIRED, Count, Factor, Level, Positive, one_of
from stepsize.schedules.arrays import Array, Backend
from stepsize.schedules.base import Tail
from stepsize.schedules.curves import Curve, Cycles, blend
from stepsize.schedules.families.family import Family
from stepsize.schedules.lengths import Period
from stepsize.schedules.shapes import as_shape

_SLOWEST_GROWTH = 1.01  # Keeps the table of cycle ends to a few thousand rows.


@dataclass(frozen=True, repr=False)
class restarts(Family):
    """Warm restarts (SGDR): a cosine per cycle.

    Cycle i lasts period · period_mult^i, and its height above the floor is scaled by peak_mult^i.
    In place of `period`, `cycles` fits that many into the run after its warm-up.

    Examples:
        >>> restarts(1, period=10, period_mult=2).over(70).cycle_ends
        [10, 30, 70]
        >>> restarts(1, cycles=4, warmup=150).over(1500).cycle_ends
        [488, 825, 1163, 1500]
    """

    period: Period | None = None
    period_mult: Positive = 1.0
    peak_mult: Factor = 1.0
    cycles: Count | None = None

    def _check(self) -> None:
        super()._check()
        if (self.period is None) == (self.cycles is None):
            raise ValueError("restarts() needs period=, the length of the first cycle, or else cycles=, their number.")
        if (self.cycles or 0) > MOST_ITEMS:
            raise ValueError(f"cycles={self.cycles:,} is over the limit of {MOST_ITEMS:,}: give period= instead.")
        if self.period_mult != 1 and self.period_mult < _SLOWEST_GROWTH:
            raise ValueError(f"period_mult={self.period_mult:g} must be 1, or {_SLOWEST_GROWTH} or more.")

    @cached_property
    def _cycles(self) -> Cycles:
        start = self.span.exact("warmup", self.warmup)
        if self.period is not None:
            period = self.span.exact("period", self.period)
        else:  # Left as a fraction: a period rounded down would leave room for the start of one more cycle.
            count, growth = self.cycles or 1, Fraction(repr(self.period_mult))
            room = (self.span.planned or self.span.total("cycles=")) - start
            period = room / (count if growth == 1 else (growth**count - 1) / (growth - 1))
            if period < 1:
                raise ValueError(f"cycles={count} leaves the first cycle less than one update: lower it.")
        return Cycles(start, period, self.total, self.period_mult)

    @property
    def cycle_ends(self) -> list[int]:
        """The number of updates finished at the end of each whole cycle."""
        return list(self._cycles.ends(self.span.total("cycle_ends")))

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        cycles, fall = self._cycles, as_shape("shape", "cosine").fall

        def curve(s: Array, backend: Backend) -> Array:
            cycle, done, left = cycles.locate(s, backend)
            return blend(floor, peak, fall(done, left, backend.xp) * self.peak_mult ** backend.real(cycle), backend)

        return curve

    def _final_value(self, curve: Curve, total: int) -> float:
        return self._levels[1]

    def _tail_without_floor(self) -> Tail:
        if self.period_mult == 1:
            return Tail(0 if self.peak_mult == 1 else math.inf, waves=True)
        return Tail(-math.log(self.peak_mult, self.period_mult), waves=True)


@dataclass(frozen=True, repr=False)
class cyclical(Family):
    """Triangles from the floor to the peak and back, entered at the crest after a warm-up.

    `"triangular2"` halves the height each cycle, and `"exp_range"` scales it by gamma^s.

    Examples:
        >>> cyclical(1, floor=0, half_cycle=2, mode="triangular2")(range(7)).tolist()
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5]
    """

    floor: Level = 0.0
    half_cycle: Period = REQUIRED
    mode: Annotated[str, one_of("triangular", "triangular2", "exp_range")] = "triangular"
    gamma: Factor = 1.0

    def _check(self) -> None:
        super()._check()
        if self.gamma != 1 and self.mode != "exp_range":
            raise ValueError(f"gamma has no effect with mode={self.mode}: drop it, or set mode='exp_range'.")

    @cached_property
    def _halves(self) -> Cycles:
        start, half = self.span.exact("warmup", self.warmup), self.span.exact("half_cycle", self.half_cycle)
        return Cycles(start, half, self.total and self.total + 1)  # The value at the total is held.

    @property
    def cycle_ends(self) -> list[int]:
        """The updates at which the rate is back at the floor."""
        return list(self._halves.ends(self.span.total("cycle_ends")))[0 if self.warmup_steps else 1 :: 2]

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        halves, halves_skipped = self._halves, int(self.warmup_steps > 0)

        def curve(s: Array, backend: Backend) -> Array:
            half, done, left = halves.locate(s, backend)
            half = half + halves_skipped
            height = backend.xp.where(half % 2 == 0, done, left)
            if self.mode == "triangular2":
                height = height * 0.5 ** backend.real(half // 2)
            elif self.mode == "exp_range":
                height = height * backend.xp.exp(math.log(self.gamma) * backend.real(s))
            return blend(floor, peak, height, backend)

        return curve

    def _tail_without_floor(self) -> Tail:
        return Tail(math.inf if self.mode == "triangular2" or self.gamma < 1 else 0, waves=True)
