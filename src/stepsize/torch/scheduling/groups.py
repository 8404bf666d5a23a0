"""Reading and writing the settings of an optimizer's parameter groups."""

from typing import Any

import torch
from torch.optim import Optimizer

type Group = dict[str, Any]


def write(group: dict[Any, Any], key: str | int, value: float) -> None:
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
