"""An optimizer's other settings than the rate, by the names that a search gives them."""

from collections.abc import Mapping, Sequence

import torch

from stepsize.torch.scheduling.groups import Group, write

STANDARD = ("weight_decay", "momentum", "beta1", "beta2")
"""The names that mean the same in every job, and that adapters therefore apply."""
_BETAS = {"momentum": 0, "beta1": 0, "beta2": 1}


def names_in(groups: Sequence[Group]) -> list[str]:
    """Return the settings that some groups have."""
    keys = dict.fromkeys([*STANDARD, *(key for group in groups for key in group)])
    return [key for key in keys if "lr" not in key.split("_") and value_in(groups, key) is not None]


def value_in(groups: Sequence[Group], name: str) -> float | None:
    """Return the value that stands for all groups: the first one's momentum or beta, and otherwise the largest."""
    values = [value for group in groups if (value := _read(group, name)) is not None]
    return None if not values else values[0] if name in _BETAS else max(values)


def set_values(groups: Sequence[Group], values: Mapping[str, float]) -> None:
    """Set what `value_in` reads. Other groups keep their ratio to it, so one without weight decay stays so."""
    for name, value in values.items():
        origin, lead = float(name in _BETAS), value_in(groups, name)  # A momentum's ratios are of its distance from 1.
        for group in groups:
            if (own := _read(group, name)) is not None and lead is not None:
                share = 1 if own == lead else (own - origin) / (lead - origin)
                _write(group, name, value if share == 1 else max(origin + share * (value - origin), 0))


def _read(group: Group, name: str) -> float | None:
    if name in _BETAS and group.get("betas"):
        return float(group["betas"][_BETAS[name]])
    value = group.get(f"initial_{name}", group.get(name))
    is_number = type(value) in (int, float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    return float(value) if is_number else None  # type: ignore[arg-type]


def _write(group: Group, name: str, value: float) -> None:
    if name in _BETAS and group.get("betas"):
        betas = dict(enumerate(group["betas"]))
        write(betas, _BETAS[name], value)
        group["betas"] = tuple(betas.values())
        return
    write(group, name, value)
    if f"initial_{name}" in group:
        group[f"initial_{name}"] = value
