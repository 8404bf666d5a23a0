"""Carrying a schedule to another batch size."""

import dataclasses
import math
from fractions import Fraction
from typing import Any, SupportsFloat

from stepsize.schedules import arguments, lengths
from stepsize.schedules.base import Schedule, _checks
from stepsize.schedules.families.cycles import cyclical
from stepsize.schedules.families.decays import exponential, inverse_time, multistep, noam
from stepsize.schedules.families.phases import piecewise
from stepsize.schedules.families.warmup import has_warmup, with_warmup
from stepsize.schedules.lengths import Length, Span, UnresolvedError, is_share, nearest
from stepsize.schedules.text import parse

EXPONENTS = {"sgd": 1.0, "adam": 0.5, "adamw": 0.5, "rmsprop": 0.5}
"""The rate that keeps training alike grows as this power of the batch size."""

_WARMUP = "5%"
_WARMUP_WITHOUT_TOTAL = 200


def original_batch_size(schedule: Schedule, batch_size: int | None) -> int:
    """Return the batch size that a schedule was made for: the one given, or the one that it records."""
    recorded = schedule.span.samples_per_step
    if batch_size is None:
        if recorded is None:
            raise ValueError(f"Give batch_size=, the samples in an update for which {schedule} was made.")
        return recorded
    if recorded not in (None, size := arguments.count("batch_size", batch_size)):
        raise ValueError(f"batch_size={size}, but the schedule has samples_per_step={recorded}: leave one out.")
    return size


def rescale(
    schedule: Schedule | str,
    batch_size: int | None = None,
    *,
    to: int,
    optimizer: str,
    noise_scale: SupportsFloat | None = None,
    warmup: Length | None = None,
) -> Schedule:
    """Carry a schedule that works at one batch size over to another.

    The rate is multiplied by the ratio of the batch sizes for SGD, and by its square root for Adam.
    Every length keeps its number of samples, and so does a decay given per update (`k`, `gamma`).

    Args:
        schedule: A schedule with a peak.
        batch_size: The samples in an update for which it was made, over all processes and
            micro-batches. Left out, it is the schedule's `samples_per_step`.
        to: The new batch size, counted likewise.
        optimizer: `"sgd"` (with or without momentum), `"adam"`, `"adamw"` or `"rmsprop"`.
        noise_scale: The critical batch size, such as the result of `stepsize.torch.noise_scale`.
            A batch of B then counts as B / (1 + B / noise_scale), so the rate levels off beyond it.
        warmup: The warm-up to add if the rate rises and the schedule has none; it starts from the old
            rate. Left out, it is 5% of the run, or 200 updates if the schedule needs no total. 0 adds none.

    Examples:
        >>> import stepsize as ss
        >>> print(rescale(ss.cosine(0.1).over(8000), 64, to=256, optimizer="sgd"))
        cosine(peak=0.4, warmup=5%, warmup_from=25%).over(2000, samples_per_step=256)
        >>> print(rescale(ss.cosine(1e-3, warmup=400).over(8000), 64, to=256, optimizer="adam"))
        cosine(peak=0.002, warmup=100).over(2000, samples_per_step=256)
    """
    schedule = parse(schedule)
    old, new = original_batch_size(schedule, batch_size), arguments.count("to", to)
    schedule = schedule.over(samples_per_step=old)
    if not schedule.peak:
        raise ValueError(f"{schedule} has no peak to rescale: give it the rate that works at batch size {old}.")
    factor = _effective_ratio(old, new, noise_scale) ** EXPONENTS[arguments.one_of(*EXPONENTS)("optimizer", optimizer)]
    moved = _Retiming(old, new).schedule(schedule, Span())
    moved = moved.with_peak((moved.peak or 0) * factor)
    added = lengths.length("warmup", _usual_warmup(moved) if warmup is None else warmup)
    starts_gently = has_warmup(moved) or isinstance(moved, cyclical)
    return with_warmup(moved, added, start=1 / factor) if added and factor > 1 and not starts_gently else moved


def _effective_ratio(old: int, new: int, noise_scale: SupportsFloat | None) -> float:
    """Return the ratio of the batch sizes, discounted for what lies beyond the noise scale."""
    critical = math.inf if noise_scale is None else float(noise_scale)
    if not critical >= 0:
        raise ValueError(f"noise_scale={critical} must be a batch size, such as ss.torch.noise_scale(...) measures.")
    return new / old if math.isinf(critical) else new * (critical + old) / (old * (critical + new))


def _usual_warmup(schedule: Schedule) -> Length:
    try:
        schedule(0)
    except UnresolvedError:
        return _WARMUP
    return _WARMUP if schedule.total else _WARMUP_WITHOUT_TOTAL


class _Retiming:
    """Rewrites a schedule's arguments so that each sample meets the same rate at a new batch size."""

    def __init__(self, old: int, new: int) -> None:
        self.old, self.new = old, new
        self.pace = Fraction(new, old)

    def schedule(self, schedule: Schedule, outer: Span) -> Schedule:
        if "batch_size" in schedule.arguments():
            raise ValueError("A schedule with batch growth has no one batch size: rescale it before grow_batch().")
        span = schedule.span.inside(outer)
        changes = {name: self._argument(schedule, name, span) for name in schedule.arguments()}
        if isinstance(schedule, noam):  # Its peak depends on the updates in its warm-up.
            steps = schedule._with_span(span).warmup_steps
            changes["factor"] *= math.sqrt(max(nearest(steps / self.pace), 1) / max(steps, 1))
        return dataclasses.replace(schedule, **changes, span=self._span(schedule.span))

    def _argument(self, schedule: Schedule, name: str, span: Span) -> Any:
        value = getattr(schedule, name)
        if value is None:
            return None
        if isinstance(value, Schedule):
            return self.schedule(value, span)
        if _checks(type(schedule))[name] in (lengths.length, lengths.period):
            return self._length(value, span)
        match schedule, name:
            case _, "parts":
                return [self.schedule(part, span) for part in value]
            case (multistep(), "milestones") | (_, "lengths"):
                return [self._length(length, span) for length in value]
            case piecewise(), "points":
                return [(self._length(position, span), rate) for position, rate in value]
            case exponential() | inverse_time(), "k":
                return value * float(self.pace)
            case exponential() | cyclical(), "gamma":
                return value ** float(self.pace)
        return value

    def _length(self, length: Length, span: Span) -> Length:
        if is_share(length):
            return length
        try:
            updates = span.exact("length", length) / self.pace
        except UnresolvedError:  # Epochs and tokens mean the same at any batch size.
            return length
        if self._span(span).exact("length", length) == updates:
            return length
        # In samples a period is exact, where one rounded to updates would drift.
        return int(updates) if updates.denominator == 1 else f"{nearest(updates * self.new)} samples"

    def _span(self, span: Span) -> Span:
        counts = {
            name: max(nearest(count * self.pace if name.endswith("_per_step") else count / self.pace), 1)
            for name, count in span.given().items()
        }
        return Span(**counts)
