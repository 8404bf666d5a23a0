"""The ways to get from one rate to another."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from stepsize.schedules.arguments import unknown
from stepsize.schedules.arrays import Array

type Fall = Callable[[Array, Array, Any], Array]
"""The height, from 1 down to 0, given the shares of a phase done and left and the array namespace."""


class Shape(str):
    """The name of a shape. It carries its formula, so a user's shape reaches worker processes."""

    __slots__ = ("fall",)
    fall: Fall

    def __reduce__(self) -> tuple[Any, ...]:
        return (as_shape, ("shape", str(self))) if self in _BUILT_IN else (_register, (str(self), self.fall))


_SHAPES: dict[str, Shape] = {}


def _register(name: str, fall: Fall) -> Shape:
    registered = _SHAPES[name] = Shape(name)
    registered.fall = fall
    return registered


_register("linear", lambda done, left, xp: left)
_register("cosine", lambda done, left, xp: (1 + xp.cos(np.pi * done)) / 2)
_register("sqrt", lambda done, left, xp: 1 - xp.sqrt(done))
# These two are not blends of their ends; `curves.ramp` knows them by name.
_register("exponential", _SHAPES["linear"].fall)
_register("step", _SHAPES["linear"].fall)
_BUILT_IN = frozenset(_SHAPES)


class _UserFall:
    def __init__(self, formula: Callable[[Array, Any], Array]) -> None:
        self.formula = formula

    def __call__(self, done: Array, left: Array, xp: Any) -> Array:
        return self.formula(done, xp)


def shape(formula: Callable[[Array, Any], Array]) -> Shape:
    """Add a shape of your own, under its function's name.

    `formula(u, xp)` maps progress `u`, from 0 to 1, to a height between 1 (the peak) and 0 (the
    floor). `xp` is the array library in use. A rising phase, such as warm-up, plays it backwards.

    Examples:
        >>> import stepsize as ss
        >>> @ss.shape
        ... def circle(u, xp):
        ...     return xp.sqrt(1 - u**2)
        >>> ss.parse("decay(peak=1, shape=circle).over(5)")(3)
        0.8
    """
    name = formula.__name__.lower()
    if name in _BUILT_IN or not name.isidentifier():
        raise ValueError(f"A shape cannot be called {name!r}: define it with def, under a name of its own.")
    progress = np.linspace(0, 1, 1025)
    with np.errstate(all="ignore"):
        heights = formula(progress, np)
    if np.shape(heights) != progress.shape or not np.all(np.abs(heights - 0.5) <= 0.5 + 1e-9):
        raise ValueError(f"The shape {name} must return one height from 0 to 1 for each u from 0 to 1.")
    return _register(name, _UserFall(formula))


def as_shape(name: str, value: Any) -> Shape:
    """Look up the shape that the argument `name` asks for."""
    if isinstance(value, Shape):
        return value
    if (word := str(value).strip().lower()) not in _SHAPES:
        raise ValueError(f"{unknown(name, value, _SHAPES)} A shape of your own needs @stepsize.shape first.")
    return _SHAPES[word]


type ShapeName = Annotated[str, as_shape]
