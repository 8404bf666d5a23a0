"""Reading and writing the settings of an optimizer's parameter groups."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer

from stepsize.schedules import Schedule
from stepsize.schedules.arguments import unknown
from stepsize.trials.trial import ScheduleLike, schedule_of

Group: TypeAlias = dict[str, Any]
GroupSchedules: TypeAlias = ScheduleLike | Sequence[ScheduleLike] | Mapping[Any, ScheduleLike]


def write(group: Group, key: str, value: float) -> None:
    """Set a group's `key`. A tensor is filled in place, so compiled code sees it without recompiling."""
    if type(present := group[key]) is not float and isinstance(present, torch.Tensor):
        present.fill_(value)
    else:
        group[key] = value


def has_momentum(group: Group) -> bool:
    """Whether the group has a momentum or a β₁."""
    return "betas" in group or "momentum" in group


def write_momentum(group: Group, value: float) -> None:
    """Set a group's β₁, or else its momentum."""
    if betas := group.get("betas"):
        if type(betas[0]) is not float and isinstance(betas[0], torch.Tensor):
            betas[0].fill_(value)
        else:
            group["betas"] = (value, *betas[1:])
    elif "momentum" in group:
        write(group, "momentum", value)


def record_bases(optimizer: Optimizer, key: str) -> None:
    """Note each group's own value of `key`, once, where it travels with the optimizer's state."""
    tensors_seen = set()
    for index, group in enumerate(optimizer.param_groups):
        if group.get(key) is None:
            raise ValueError(
                f"Group {index} of {type(optimizer).__name__} has no {key} to schedule: give the optimizer {key}=."
            )
        value = group[key]
        group[f"initial_{key}"] = float(group.get(f"initial_{key}", value))
        if isinstance(value, torch.Tensor):  # Groups that inherit a default tensor share it.
            if id(value) == id(optimizer.defaults.get(key)):
                optimizer.defaults[key] = value.clone()
            if id(value) in tensors_seen:
                group[key] = value.clone()
            tensors_seen.add(id(value))


def read_schedules(given: GroupSchedules) -> Schedule | dict[int | str, Schedule]:
    """Return one schedule for all groups, or schedules by group number or name."""
    if isinstance(given, Mapping) and "family" not in map(str.lower, map(str, given)):
        return {key: schedule_of(item) for key, item in given.items()}
    if isinstance(given, Sequence) and not isinstance(given, str):
        return dict(enumerate(map(schedule_of, given)))
    return schedule_of(given)


def share_out(
    schedules: Schedule | dict[int | str, Schedule], groups: Sequence[Group], key: str
) -> list[tuple[Schedule, float]]:
    """Give each group a schedule with a peak, and the ratio that it keeps to that schedule."""
    bases: list[float] = [group[f"initial_{key}"] for group in groups]
    if isinstance(schedules, Schedule):
        top = max(bases)
        led = schedules.with_default_peak(top)
        return [(led, base / top if top else 1.0) for base in bases]
    names = [index if index in schedules else group.get("name", index) for index, group in enumerate(groups)]
    if strange := [name for name in schedules if name not in names]:
        raise unknown("parameter group", strange[0], map(str, names))
    if missing := [name for name in names if name not in schedules]:
        raise ValueError(
            f"Parameter group {missing[0]!r} has no schedule: give one to each of the {len(names)} groups."
        )
    return [(schedules[name].with_default_peak(base), 1.0) for name, base in zip(names, bases, strict=True)]
