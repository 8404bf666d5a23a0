"""Schedules made of other schedules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from operator import mul
from typing import Annotated, Any

from stepsize.schedules.arguments import LARGEST_VALUE, Number, each
from stepsize.schedules.base import DEEPEST, Schedule, Tail
from stepsize.schedules.curves import Curve, clipped, held, join, value_at
from stepsize.schedules.families.decays import constant
from stepsize.schedules.lengths import Lengths, Period, Span, UnresolvedError, is_share, nearest


def _part(name: str, value: Any) -> Schedule:
    if not isinstance(value, Schedule):
        raise ValueError(f"{name} holds {value!r:.80} where a schedule belongs, such as constant(1e-3).")
    if value._depth >= DEEPEST:
        raise ValueError(f"Schedules are nested more than {DEEPEST} deep: list the parts side by side.")
    return value


def _parts(name: str, value: Any) -> Any:
    if not (parts := each(_part)(name, value)):
        raise ValueError(f"{name} is empty: give at least one schedule.")
    return parts


type Part = Annotated[Schedule, _part]
type Parts = Annotated[Sequence[Schedule], _parts]


def within(part: Schedule, span: Span) -> Schedule:
    """Resolve a part against the span that encloses it. A total of the part's own stands."""
    return part._with_span(part.span.inside(span))


@dataclass(frozen=True, repr=False)
class Wrapper(Schedule):
    """A schedule that changes one other, and by default reports that one's landmarks."""

    schedule: Part

    @cached_property
    def _inner(self) -> Schedule:
        return within(self.schedule, self.span)

    @property
    def _depth(self) -> int:
        return self.schedule._depth + 1

    @property
    def peak(self) -> float | None:
        """The rate at the top."""
        return self._inner.peak

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in updates."""
        return self._inner.warmup_steps

    @property
    def cooldown_start(self) -> int | None:
        """The first update of the cooldown, if there is one."""
        return self._inner.cooldown_start

    @property
    def cycle_ends(self) -> list[int]:
        """The number of updates finished at the end of each whole cycle."""
        return self._inner.cycle_ends

    @property
    def momentum(self) -> Schedule | None:
        """The inner schedule's momentum, retimed in the same way."""
        return (momentum := self.schedule.momentum) and self.replace(schedule=momentum)

    def _tail(self) -> Tail | None:
        return self.schedule._tail()

    def with_default_peak(self, peak: float) -> Schedule:
        """Fill in `peak` wherever it was left out."""
        return self.replace(schedule=self.schedule.with_default_peak(peak))

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        return self.replace(schedule=self.schedule.with_peak(peak))


@dataclass(frozen=True, repr=False)
class clamp(Wrapper):
    """Keep a schedule between two rates, warm-up included.

    Examples:
        >>> import stepsize as ss
        >>> clamp(ss.linear(1), low=0.3, high=0.6).over(4)(range(5)).tolist()
        [0.6, 0.6, 0.5, 0.3, 0.3]
    """

    low: Number = 0.0
    high: Number = LARGEST_VALUE

    def _check(self) -> None:
        if self.low > self.high:
            raise ValueError(f"low={self.low:g} is above high={self.high:g}: swap them.")
        if self.span == Span():  # Take over the run, so that `over` can change it later.
            vars(self).update(span=self.schedule.span, schedule=self.schedule._with_span(Span()))

    @property
    def peak(self) -> float | None:
        """The rate at the top."""
        return None if (peak := self._inner.peak) is None else min(max(peak, self.low), self.high)

    @property
    def momentum(self) -> Schedule | None:
        """The inner schedule's momentum."""
        return self._inner.momentum

    def _build(self) -> Curve:
        return clipped(self._inner._curve, self.low, self.high)

    def _tail(self) -> Tail | None:
        return Tail(0) if self.low else self.schedule._tail() if self.high else Tail(math.inf)

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        return self * factor


@dataclass(frozen=True, repr=False)
class repeat(Wrapper):
    """Start a schedule again every `period`. Its shares refer to one period.

    Examples:
        >>> import stepsize as ss
        >>> repeat(ss.linear(1), period=2)(range(5)).tolist()
        [1.0, 0.5, 1.0, 0.5, 1.0]
    """

    period: Period

    @property
    def _steps(self) -> int:
        return max(self.span.updates("period", self.period), 1)

    @cached_property
    def _inner(self) -> Schedule:
        return within(self.schedule, self.span.phase(self._steps))

    @property
    def cycle_ends(self) -> list[int]:
        """The number of updates finished at the end of each whole period."""
        return list(range(self._steps, self.span.total("cycle_ends") + 1, self._steps))

    def _build(self) -> Curve:
        once, steps = self._inner._curve, self._steps
        return held(
            lambda t, backend: once(t % backend.cap(steps), backend),
            self.total,
            lambda total: value_at(once, (total - 1) % steps + 1),
        )

    def _tail(self) -> Tail:
        return Tail(0, waves=True)


@dataclass(frozen=True, repr=False)
class Group(Schedule):
    """A schedule made of several."""

    parts: Parts

    @cached_property
    def _resolved(self) -> list[Schedule]:
        return [within(part, self.span) for part in self.parts]

    @cached_property
    def _depth(self) -> int:
        return max(part._depth for part in self.parts) + 1

    def _peak_by(self, combine: Callable[[list[float]], float]) -> float | None:
        known = [peak for part in self._resolved if (peak := part.peak) is not None]
        return combine(known) if len(known) == len(self._resolved) else None


@dataclass(frozen=True, repr=False)
class product(Group):
    """Multiply schedules; also written `a * b`, and `0.5 * a` to scale one.

    Examples:
        >>> import stepsize as ss
        >>> (ss.linear(1) * ss.step(1, every=2, gamma=0.5)).over(4)(range(4)).tolist()
        [1.0, 0.75, 0.25, 0.125]
    """

    def _check(self) -> None:
        spans = {part.span for part in self.parts} - {Span()}
        if self.span == Span() and len(spans) == 1:  # Take over the run, so that `over` can change it later.
            vars(self).update(span=spans.pop(), parts=tuple(part._with_span(Span()) for part in self.parts))

    @property
    def peak(self) -> float | None:
        """The product of the parts' peaks."""
        return self._peak_by(math.prod)

    @property
    def warmup_steps(self) -> int:
        """The longest of the parts' warm-ups."""
        return max(part.warmup_steps for part in self._resolved)

    @property
    def cooldown_start(self) -> int | None:
        """The start of the first cooldown, if there is one."""
        return min((start for part in self._resolved if (start := part.cooldown_start) is not None), default=None)

    @property
    def cycle_ends(self) -> list[int]:
        """The ends of all the parts' cycles."""
        return sorted({end for part in self._resolved for end in part.cycle_ends})

    @property
    def momentum(self) -> Schedule | None:
        """The momentum of the first part that has one."""
        return next(filter(None, (part.momentum for part in self._resolved)), None)

    def _build(self) -> Curve:
        if math.prod(max(part.peak or 1, 1) for part in self._resolved) > LARGEST_VALUE:
            raise ValueError(f"The peaks of this product multiply to more than {LARGEST_VALUE:g}: lower them.")
        curves = [part._curve for part in self._resolved]
        return lambda t, backend: reduce(mul, (curve(t, backend) for curve in curves))

    def _tail(self) -> Tail | None:
        tails = [part._tail() for part in self.parts]
        known = [tail for tail in tails if tail]
        power, waving = sum(tail.power for tail in known), sum(tail.waves for tail in known)
        if power > 1:  # Every part is bounded, so the sum converges whatever the others do.
            return Tail(power)
        # One wave's zeros may cancel another's crests; only then does the form not tell.
        return Tail(power, waving > 0) if len(known) == len(tails) and waving < 2 else None

    def with_default_peak(self, peak: float) -> Schedule:
        """Give `peak` to the first part without one; further such parts are factors from 0 to 1."""
        first = next((i for i, part in enumerate(self._resolved) if part.peak is None), None)
        return self.replace(parts=[p.with_default_peak(peak if i == first else 1) for i, p in enumerate(self.parts)])


@dataclass(frozen=True, repr=False)
class chain(Group):
    """Follow one schedule after another. Each counts from 0, and its shares refer to its own phase.

    Args:
        parts: The schedules, in order.
        lengths: One for each part; the last may be left out, and then takes the rest of the run.
            Without `lengths`, the parts' own totals are used.

    Examples:
        >>> import stepsize as ss
        >>> chain([ss.constant(1), ss.linear(0.5)], lengths=["50%"]).over(4)(range(5)).tolist()
        [1.0, 1.0, 0.5, 0.25, 0.0]
    """

    lengths: Lengths = ()

    def _check(self) -> None:
        if not self.lengths:
            vars(self)["lengths"] = tuple(filter(None, (part.total for part in self.parts[:-1])))
            if len(self.lengths) == len(self.parts) - 1 and (last := self.parts[-1].total):
                vars(self)["lengths"] = (*self.lengths, last)
        if len(self.parts) - len(self.lengths) not in (0, 1):
            raise ValueError(f"lengths needs one entry for each of the first {len(self.parts) - 1} parts.")

    @cached_property
    def _edges(self) -> list[int]:
        edges = [0, *map(nearest, accumulate(self.span.exact("lengths", length) for length in self.lengths))]
        if self.span.steps is not None and edges[-1] > self.span.steps:
            raise ValueError(f"lengths add up to {edges[-1]:,} updates, in a run of {self.span.steps:,}: shorten them.")
        return edges

    @property
    def total(self) -> int | None:
        """The length of the run, or else the sum of the parts' lengths."""
        if self.span.steps is None and len(self.lengths) == len(self.parts) and not any(map(is_share, self.lengths)):
            try:
                return self._edges[-1]
            except UnresolvedError:
                return None
        return self.span.steps

    @cached_property
    def _phases(self) -> list[tuple[int, Schedule]]:
        spans = [self.span.phase(end - start) for start, end in pairwise(self._edges)]
        if len(spans) < len(self.parts):
            steps, planned, start = self.span.steps, self.span.planned, self._edges[-1]
            spans.append(self.span.phase(steps and steps - start, planned and planned - start))
        phases = zip(self._edges, self.parts, spans, strict=False)
        if not (lasting := [(start, within(part, span)) for start, part, span in phases if span.steps != 0]):
            raise ValueError("lengths are all zero: give at least one part some updates.")
        return lasting

    @cached_property
    def _resolved(self) -> list[Schedule]:
        try:
            return [part for _, part in self._phases]
        except UnresolvedError:
            return list(self.parts)

    @property
    def peak(self) -> float | None:
        """The highest of the parts' peaks."""
        return self._peak_by(max)

    @property
    def warmup_steps(self) -> int:
        """The first part's warm-up."""
        return self._phases[0][1].warmup_steps

    @property
    def cooldown_start(self) -> int | None:
        """The start of the last part's cooldown, if it has one."""
        start, last = self._phases[-1]
        return None if last.cooldown_start is None else start + last.cooldown_start

    @property
    def cycle_ends(self) -> list[int]:
        """The ends of all the parts' cycles."""
        return [start + end for start, part in self._phases for end in part.cycle_ends]

    @property
    def momentum(self) -> Schedule | None:
        """The parts' momentum; in parts without any it rests at its highest."""
        momenta = [part.momentum for part in self.parts]
        if not any(momenta):
            return None
        resting = constant(max(momentum.peak or 0 for momentum in momenta if momentum))
        return self.replace(parts=[momentum or resting for momentum in momenta])

    def _build(self) -> Curve:
        return join([(start, part._curve) for start, part in self._phases])

    def _tail(self) -> Tail | None:
        return self.parts[-1]._tail()

    def with_default_peak(self, peak: float) -> Schedule:
        """Fill in `peak` wherever it was left out."""
        return self.replace(parts=[part.with_default_peak(peak) for part in self.parts])
