"""Which schedule each parameter group follows, and at what ratio."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stepsize.schedules import Schedule
from stepsize.schedules.arguments import unknown
from stepsize.torch.scheduling.groups import Group
from stepsize.trials.trial import ScheduleLike, schedule_of

type GroupSchedules = ScheduleLike | Sequence[ScheduleLike] | Mapping[Any, ScheduleLike]

ADDED_LATE = "added_late"
"""The key that marks a group added during the run. It travels with the optimizer's state."""
LEADS = "leads"
"""Likewise, the key that marks the group whose rate is the peak, where tuning may have put another above it."""


def read_schedules(given: GroupSchedules) -> Schedule | dict[int | str, Schedule]:
    """Return one schedule for all groups, or schedules by group number or name."""
    if isinstance(given, Mapping) and "family" not in map(str.lower, map(str, given)):
        return {key: schedule_of(item) for key, item in given.items()}
    if isinstance(given, Sequence) and not isinstance(given, str):
        return dict(enumerate(map(schedule_of, given)))
    return schedule_of(given)


def base_of(group: Group) -> float:
    """Return the rate that a group had before any scheduler touched it."""
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def scale_of(group: Group, optimizer: Optimizer) -> tuple[float, float]:
    """Return a group's base rate without its `lr_scale`, and that scale.

    timm and MAE give all groups one rate, and others multiply the scale in. The groups that have another scale show
    which it is, and the optimizer's default rate breaks a tie.
    """
    base, scale = group["initial_lr"], _lr_scale(group)
    if scale in (0, 1):
        return base, scale
    others = [
        (other["initial_lr"], _lr_scale(other), 1.0) for other in optimizer.param_groups if not other.get(ADDED_LATE)
    ]
    others.append((float(optimizer.defaults.get("lr") or 0), 1, 0.5))
    votes_that_it_is_in = sum(
        weight * (_is_close(base * other_scale, other_base * scale) - _is_close(base, other_base))
        for other_base, other_scale, weight in others
    )
    return base / scale if votes_that_it_is_in > 0 else base, scale


def top_of(groups: Sequence[Group], values: Sequence[float]) -> float:
    """Return the leading group's value, or the highest. A group added late has no say, or others would change."""
    early = [(group, value) for group, value in zip(groups, values, strict=False) if not group.get(ADDED_LATE)]
    return max([value for group, value in early if group.get(LEADS)] or [value for _, value in early] or values)


def base_of_late(rate: float | torch.Tensor, others: Sequence[tuple[float, float]]) -> float | None:
    """Return the base of a late group whose `rate` was worked out from another group's present rate, or else None.

    Only the number tells: it is that rate or a tenth of it, as Lightning asks for, or some other share of it that is
    rounder than the number itself and than any share of a base.

    Args:
        rate: The rate that the group came with.
        others: The present rate and the base of each other group.
    """
    digits, rate = 6 if isinstance(rate, torch.Tensor) else 12, float(rate)
    if not rate or not (shares := [(rate / present, base) for present, base in others if present]):
        return None
    share, base = min(shares, key=lambda pair: _significand(pair[0], digits))
    as_a_base = min(_significand(rate / base, digits) for base in (1, *(base for _, base in others if base)))
    is_derived = _is_close(share, 1) or _is_close(share, 0.1) or _significand(share, digits) < as_a_base
    return share * base if is_derived else None


def _significand(number: float, digits: int) -> int:
    """Return 25 for 0.025 and 3 for a third. Numbers that use up nearly all their digits get one high value."""
    written = (f"{value:.{digits - 1}e}".partition("e")[0] for value in (abs(number), 1 / abs(number)))
    return min(int(10 ** (digits - 2)), *(int(text.replace(".", "").rstrip("0")) for text in written))


def _lr_scale(group: Group) -> float:
    return 1.0 if (scale := group.get("lr_scale")) is None else float(scale)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)


def share_out(
    schedules: Schedule | dict[int | str, Schedule], groups: Sequence[Group], bases: Sequence[tuple[float, float]]
) -> list[tuple[Schedule, float]]:
    """Give each group a schedule with a peak, and the ratio that it keeps to that schedule.

    Args:
        schedules: One for all groups, or one for each.
        groups: The groups.
        bases: The base of each group, and its scale.
    """
    if isinstance(schedules, Schedule):
        top = top_of(groups, [base for base, _ in bases])
        led = schedules.with_default_peak(top)
        return [(led, scale * (base / top if top else 1.0)) for base, scale in bases]
    names = [index if index in schedules else group.get("name", index) for index, group in enumerate(groups)]
    if strange := [name for name in schedules if name not in names]:
        raise unknown("parameter group", strange[0], map(str, names))
    if missing := [name for name in names if name not in schedules]:
        raise ValueError(
            f"Parameter group {missing[0]!r} has no schedule: give one to each of the {len(names)} groups."
        )
    return [
        (schedules[name].with_default_peak(base * scale), 1.0) for name, (base, scale) in zip(names, bases, strict=True)
    ]
