"""The schedules that a log is tried against, each with a first guess read off the rates."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from stepsize import schedules as ss
from stepsize.runs.recovery.trace import Trace

LENGTHS = frozenset({"warmup", "total", "cooldown", "annihilate", "period", "half_cycle"})
LEVELS = frozenset({"peak", "floor", "warmup_from"})
_MOST_MILESTONES = 200


@dataclass(frozen=True)
class Template:
    """A family with some arguments to be fitted, and others that are known."""

    family: Callable[..., ss.Schedule]
    free: dict[str, float]
    known: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """How much it assumes: its free arguments, and one more for a product of two schedules."""
        return len(self.free) + (self.family is ramped)

    def build(self, values: dict[str, float], ticks: int = 1) -> ss.Schedule:
        """Make the schedule on a clock with `ticks` to an update, so that lengths can vary smoothly."""
        given: dict[str, Any] = self.known | values
        given |= {name: round(given[name] * ticks) for name in LENGTHS & given.keys()}
        given |= {name: min(given[name], given["peak"]) for name in LEVELS & given.keys()}
        if "k" in given:
            given["k"] /= ticks
        if "milestones" in given:
            given["milestones"] = [step * ticks for step in given["milestones"]]
        if not given.get("warmup"):
            given.pop("warmup_from", None)
        total = given.pop("total", None)
        return self.family(**given).over(total) if total is not None else self.family(**given)


def rebounding_cosine(peak: float, half_cycle: int, floor: float = 0.0, **warmup: Any) -> ss.Schedule:
    """A cosine that is not held at its end, as in PyTorch and transformers: it climbs back, again and again."""
    wave = ss.repeat(ss.piecewise({0: peak, half_cycle: floor, 2 * half_cycle: peak}, "cosine"), 2 * half_cycle)
    return ss.chain([ss.constant(peak, **warmup), wave], [warmup["warmup"]]) if warmup.get("warmup") else wave


def ramped(peak: float, shape: str, floor: float = 0.0, **warmup: Any) -> ss.Schedule:
    """A decay that already runs during the warm-up, as in timm and Ultralytics."""
    family = ss.linear if shape == "linear" else ss.cosine
    return ss.constant(peak, **warmup) * family(1, floor=float(f"{floor / (peak or 1):.8g}"))


def _fading_triangles(k: float, **common: Any) -> ss.Schedule:
    return ss.cyclical(mode="exp_range", gamma=math.exp(-k), **common)


def templates(trace: Trace) -> list[Template]:
    """List what the rates could be, the simplest first."""
    start = _start(trace)
    rises_again = bool(np.any(trace.moves[trace.warmup_end :] > 0))
    found = list(_cycles(trace, start) if rises_again else _decays(trace, start))
    if "warmup" not in start and trace.steps[0] > 1:  # The warm-up may be over before the first row.
        found += [
            Template(template.family, template.free | {"warmup": 0.9 * trace.steps[0]}, template.known)
            for template in found
            if template.family in (ss.cosine, ss.inverse_sqrt, ss.restarts, rebounding_cosine)
        ]
    lowest = float(trace.rates[trace.warmup_end :].min())
    floored = [
        Template(template.family, template.free | {"floor": lowest} | _total_at_floor(trace, template), template.known)
        for template in found
        if lowest > 0 and template.family not in (ss.constant, ss.multistep) and "floor" not in template.free
    ]
    return sorted(found + floored, key=lambda template: template.size)


def _start(trace: Trace) -> dict[str, float]:
    """Guess the peak and the warm-up."""
    if not trace.warmup_end:
        return {"peak": trace.peak}
    steps, rates = trace.steps, trace.rates
    start = {"peak": float(rates[trace.warmup_end]), "warmup": float(steps[trace.warmup_end])}
    if trace.warmup_end == 1 and steps[1] > 1 and not rates[0]:  # It ended somewhere between the first two rows.
        start["warmup"] /= 2
    at_zero = rates[0] - steps[0] * trace.moves[0] / (steps[1] - steps[0])
    if at_zero > 1e-4 * trace.peak and (trace.warmup_end > 1 or steps[0] == 0):
        start["warmup_from"] = at_zero
    return start


def _bottom(trace: Trace) -> int:
    """Return the row at which the lowest rate after warm-up is first reached."""
    return trace.warmup_end + int(np.argmin(trace.rates[trace.warmup_end :]))


def _total_at_floor(trace: Trace, template: Template) -> dict[str, float]:
    """With a floor, guess that the decay ends where the rate stops falling."""
    return {"total": trace.steps[_bottom(trace)] + 1.0} if "total" in template.free else {}


def _decays(trace: Trace, start: dict[str, float]) -> Iterator[Template]:
    yield Template(ss.constant, start)
    steps, rates, bottom = trace.steps, trace.rates, _bottom(trace)
    if bottom == trace.warmup_end:
        return
    if trace.is_stairs or len(trace.changes) - trace.warmup_end <= 3:
        yield from _stairs(trace, start)
    warmup, left = start.get("warmup", 0.0), rates[bottom] / start["peak"]
    falling = steps[bottom] - warmup
    straight = start | {"total": warmup + falling / (1 - left) + 0.5}
    curved = start | {"total": warmup + falling * math.pi / math.acos(2 * left - 1) + 0.5}
    halfway = (
        bottom if left > 0.5 else trace.warmup_end + int(np.argmax(rates[trace.warmup_end :] <= start["peak"] / 2))
    )
    half_life, kept = steps[halfway] - warmup, max(rates[halfway] / start["peak"], 1e-9)
    yield Template(ss.linear, straight)
    yield Template(ss.cosine, curved)
    yield Template(ss.exponential, start | {"k": -math.log(kept) / half_life})
    yield Template(ss.inverse_sqrt, start)
    yield from (Template(ss.polynomial, straight | {"power": power}) for power in (1.5, 0.6))
    yield Template(ss.inverse_time, start | {"k": (1 / kept - 1) / half_life})
    yield Template(ss.inverse_time, start | {"k": (1 / kept - 1) / half_life, "power": 1.0})
    yield Template(ss.decay, straight, {"shape": "sqrt"})
    if (stable := trace.warmup_end + int(np.argmax(trace.moves[trace.warmup_end :] < 0))) > trace.warmup_end:
        total = steps[stable] + (steps[bottom] - steps[stable]) / (1 - left) + 0.5
        cooling = start | {"total": total, "cooldown": total - steps[stable] - 0.5}
        yield from (Template(ss.wsd, cooling, {"shape": shape}) for shape in ("linear", "cosine", "sqrt"))
        if left > 0:
            ended = {"total": steps[bottom] + 1.0, "cooldown": steps[bottom] - steps[stable], "floor": rates[bottom]}
            yield Template(ss.wsd, start | ended, {"shape": "exponential"})
    if trace.warmup_end:
        yield from (Template(ramped, straight, {"shape": "linear"}), Template(ramped, curved, {"shape": "cosine"}))
        cycle = curved | {"warmup_from": rates[0]}
        yield Template(ss.one_cycle, cycle)
        past_start = trace.warmup_end + int(np.argmax(rates[trace.warmup_end :] <= rates[0]))
        if trace.warmup_end < past_start < bottom and left < 0.02:  # The third phase must be seen to end near zero.
            legs = cycle | {"total": trace.end + 1.0, "annihilate": trace.end - steps[past_start]}
            yield from (Template(partial(ss.one_cycle, up=shape, down=shape), legs) for shape in ("cosine", "linear"))


def _stairs(trace: Trace, start: dict[str, float]) -> Iterator[Template]:
    cuts = trace.changes[trace.changes > trace.warmup_end]
    if len(cuts) <= _MOST_MILESTONES:
        gamma = max(trace.rates[cuts[0]] / trace.rates[cuts[0] - 1], 1e-9)
        yield Template(ss.multistep, start | {"gamma": gamma}, {"milestones": [trace.change_at(row) for row in cuts]})


def _cycles(trace: Trace, start: dict[str, float]) -> Iterator[Template]:
    steps, rates, warmup = trace.steps, trace.rates, start.get("warmup", 0.0)
    if len(restarts := trace.jumps[trace.moves[trace.jumps - 1] > 0]):
        lengths = np.diff(steps[restarts], prepend=warmup)
        seen = round(lengths[-1] / lengths[-2], 1) if len(lengths) > 1 and lengths[-2] > 0 else 1
        for growth in sorted({1, 2, max(seen, 1)}):
            if growth == 1 or len(lengths) < 40:
                periods = float(np.sum(growth ** np.arange(len(lengths), dtype=float)))
                cycle = start | {"period": (steps[restarts[-1]] - warmup) / periods}
                fading = {"peak_mult": min(rates[restarts[0]] / start["peak"], 0.99)}
                yield from (Template(ss.restarts, cycle | more, {"period_mult": growth}) for more in ({}, fading))
    turns = trace.turns[trace.turns > trace.warmup_end]
    half_cycle = (steps[turns[-1]] - warmup) / len(turns)
    yield Template(rebounding_cosine, start | {"half_cycle": half_cycle})
    if trace.warmup_end:
        triangles = {"peak": trace.peak, "floor": rates.min(), "half_cycle": steps[turns[-1]] / (len(turns) + 1)}
        yield from (Template(ss.cyclical, triangles, {"mode": mode}) for mode in ("triangular", "triangular2"))
        yield Template(_fading_triangles, triangles | {"k": 1 / trace.end})
