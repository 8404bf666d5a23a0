"""The `sizes=` argument: smaller models that stand in for the one to be trained."""

import math
import numbers
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from stepsize.schedules.arguments import amount

MOST_SIZES = 12
type Sizes = Mapping[Any, float]
"""Counts of parameters, by any labels."""


@dataclass(frozen=True)
class Size:
    """One model. The training function gets its `label`, and records hold its `name`, which is that as text."""

    name: str
    parameters: float
    label: Hashable = field(default=None, compare=False, repr=False)


def read_sizes(given: Sizes | None) -> tuple[Size, ...]:
    """Return the sizes, the smallest first."""
    if given is None:
        return ()
    if not (isinstance(given, Mapping) and given):
        raise TypeError(f"Give each model's parameters by a label, as in sizes={{'small': 3e7}}, not {given!r:.80}.")
    if len(given) > MOST_SIZES:
        raise ValueError(
            f"A search takes at most {MOST_SIZES} sizes, and these are {len(given)}: three or four will do."
        )
    given = {label: amount(f"sizes[{label!r}]", n) if isinstance(n, str) else n for label, n in given.items()}
    for label, count in given.items():
        if isinstance(count, bool) or not (isinstance(count, numbers.Real) and 1 <= float(count) < math.inf):
            raise ValueError(f"The size {label!r:.80} has {count!r:.80} parameters: give their count, such as 1.3e9.")
    sizes = sorted((Size(str(label), float(count), label) for label, count in given.items()), key=_parameters)
    for smaller, larger in pairwise(sizes):
        if larger.parameters < 1.01 * smaller.parameters:
            raise ValueError(f"The sizes {smaller.name} and {larger.name} have as many parameters: keep one of them.")
    if len({size.name for size in sizes}) < len(sizes):
        raise ValueError("Two of the sizes have labels that read the same: rename one.")
    return tuple(sizes)


def _parameters(size: Size) -> float:
    return size.parameters
