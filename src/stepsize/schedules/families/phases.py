"""Families made of a few phases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any

from stepsize.schedules.arguments import Level, Numbers, each, number, rate_of
from stepsize.schedules.base import Schedule, Tail
from stepsize.schedules.curves import Curve, flat, held, join, ramp, value_at
from stepsize.schedules.families.family import Family
from stepsize.schedules.lengths import Length, length, nearest
from stepsize.schedules.shapes import ShapeName, as_shape


def _start_of_last(schedule: Family, name: str) -> int:
    """Return where the final phase `name` starts, if it fits after the warm-up."""
    span, given = schedule.span, getattr(schedule, name)
    start = span.start_of_last(name, given)
    if start < schedule.warmup_steps:
        raise ValueError(
            f"warmup={schedule.warmup} and {name}={given} overlap in a run of {span.steps:,} updates: shorten one."
        )
    return start


@dataclass(frozen=True, repr=False)
class wsd(Family):
    """Warm-up, stable, decay: flat at the peak, then a `"linear"`, `"cosine"` or `"sqrt"` (1 − √u) cooldown.

    Examples:
        >>> wsd(1, cooldown=0.4).over(10)(range(6, 11)).tolist()
        [1.0, 0.75, 0.5, 0.25, 0.0]
    """

    warmup: Length = 0
    cooldown: Length = "20%"
    shape: ShapeName = "linear"

    _length_names = ("warmup", "cooldown")

    @property
    def cooldown_start(self) -> int:
        """The first update of the cooldown, and the last at the peak."""
        return _start_of_last(self, "cooldown")

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        stable = self.cooldown_start - self.warmup_steps
        cooldown = self._decay_steps - stable
        return join([(0, flat(peak)), (stable, ramp(peak, floor, cooldown, self.shape))]) if cooldown else flat(peak)

    def _tail_without_floor(self) -> Tail:
        return Tail(math.inf if self.cooldown else 0)


@dataclass(frozen=True, repr=False)
class one_cycle(Family):
    """Up to the peak, down to the floor, then over `annihilate` to zero, with momentum in antiphase.

    Args:
        floor: Left out, it is 0, or `warmup_from` when there is a third phase.
        annihilate: The length of the third phase.
        up: The shape of the rise.
        down: The shape of the falls.
        momentum_range: Momentum at the peak and at the ends; `[]` leaves the optimizer's alone.

    Examples:
        >>> cycle = one_cycle(1).over(100)
        >>> cycle([0, 30, 100]).tolist(), cycle.momentum([0, 30, 100]).tolist()
        ([0.04, 1.0, 0.0], [0.95, 0.85, 0.95])
    """

    warmup: Length = "30%"
    warmup_from: Level = "4%"
    floor: Level | None = None  # type: ignore[assignment]
    warmup_shape: ShapeName = field(default="cosine", init=False, compare=False)
    annihilate: Length = 0
    up: ShapeName = "cosine"
    down: ShapeName = "cosine"
    momentum_range: Numbers = (0.85, 0.95)

    _length_names = ("warmup", "annihilate")

    def _check(self) -> None:
        super()._check()
        given = self.momentum_range
        if given and not (len(given) == 2 and given[0] <= given[1] < 1):
            raise ValueError(f"momentum_range={list(given)} must be [low, high] below 1, or [] for none.")

    @property
    def _rise(self) -> str:
        return self.up

    def _legs(self, top: float, bottom: float, end: float) -> Curve:
        down = _start_of_last(self, "annihilate") - self.warmup_steps
        phases = [(0, ramp(top, bottom, down, self.down))]
        if last := self._decay_steps - down:
            phases.append((down, ramp(bottom, end, last, self.down)))
        return join(phases)

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        if self.floor is None and self.annihilate:
            floor = rate_of(self.warmup_from, peak)
        return self._legs(peak, floor, 0.0)

    def _tail(self) -> Tail:
        return Tail(math.inf) if self.annihilate else super()._tail()

    @property
    def momentum(self) -> Schedule | None:
        """Momentum, falling while the rate rises and rising while it falls."""
        return antiphase(self._with_span(self.span.phase(None)), span=self.span) if self.momentum_range else None


def _one_cycle(name: str, value: Any) -> one_cycle:
    if not (isinstance(value, one_cycle) and value.momentum_range):
        raise ValueError(f"{name} must be a one_cycle() with momentum.")
    return value


@dataclass(frozen=True, repr=False)
class antiphase(Schedule):
    """The momentum of a one-cycle schedule."""

    cycle: Annotated[one_cycle, _one_cycle]

    @property
    def peak(self) -> float:
        """The highest momentum."""
        return self.cycle.momentum_range[1]

    def _build(self) -> Curve:
        cycle = self.cycle._with_span(self.cycle.span.inside(self.span))
        (low, high), warmup = cycle.momentum_range, cycle.warmup_steps
        return join([(0, ramp(high, low, warmup, cycle.up)), (warmup, cycle._legs(low, high, high))])

    def _tail(self) -> Tail:
        return Tail(0)


def _point(name: str, value: Any) -> tuple[int | str, float]:
    pair = each(lambda _, item: item)(name, value)
    if len(pair) != 2:
        raise ValueError(f"{name} holds {value!r:.80}: each point is [position, rate].")
    return length(name, pair[0]), number(name, pair[1])


def _points(name: str, value: Any) -> tuple[tuple[int | str, float], ...]:
    points: tuple[Any, ...] = each(_point)(name, list(value.items()) if isinstance(value, Mapping) else value)
    if not points:
        raise ValueError(f"{name} is empty: give at least one [position, rate].")
    return points


def _shapes(name: str, value: Any) -> Any:
    return (as_shape if isinstance(value, str) else each(as_shape))(name, value)


@dataclass(frozen=True, repr=False)
class piecewise(Schedule):
    """Pass through given points. Two points at one position make a jump.

    Args:
        points: `(position, rate)` pairs in order, or a mapping. A position is any length.
        shape: `"linear"`, `"cosine"`, `"step"`, `"exponential"` and so on; or a list, one for each gap.

    Examples:
        >>> piecewise({0: 0, 10: 1, "100%": 0.5}).over(20)([5, 10, 15]).tolist()
        [0.5, 1.0, 0.75]
    """

    points: Annotated[Any, _points]
    shape: Annotated[str | Sequence[str], _shapes] = "linear"

    def _check(self) -> None:
        if not isinstance(self.shape, str) and len(self.shape) != len(self.points) - 1:
            raise ValueError(f"shape lists {len(self.shape)} shapes for {len(self.points) - 1} gaps: give one a gap.")

    @property
    def peak(self) -> float:
        """The highest rate."""
        return float(max(rate for _, rate in self.points))

    @property
    def warmup_steps(self) -> int:
        """The position at which the first rise ends."""
        top = next((a for a, b in pairwise(self.points) if b[1] <= a[1]), self.points[-1])
        return self.span.updates("points", top[0]) if top[1] > self.points[0][1] else 0

    def _build(self) -> Curve:
        exact = [self.span.exact("points", position) for position, _ in self.points]
        if exact != sorted(exact):
            raise ValueError("points are out of order: list them by rising position.")
        places, rates = [nearest(position) for position in exact], [rate for _, rate in self.points]
        shapes = [self.shape] * (len(rates) - 1) if isinstance(self.shape, str) else self.shape
        gaps = [
            (start, ramp(first, last, end - start, shape))
            for (start, end), (first, last), shape in zip(pairwise(places), pairwise(rates), shapes, strict=True)
        ]
        curve = join([(0, flat(rates[0])), *gaps])

        def final_value(total: int) -> float:
            running = [(gap, shape) for gap, shape in zip(gaps, shapes, strict=True) if gap[0] < total]
            if not running:
                return float(rates[0])
            (start, gap), shape = running[-1]
            return value_at(gap, total - start - (shape == "step"))

        return held(curve, self.total, final_value)

    def _tail(self) -> Tail:
        return Tail(0 if self.points[-1][1] else math.inf)

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        return self.replace(points=[(position, rate / self.peak * peak) for position, rate in self.points])
