"""From the `also=` argument to the scale on which each setting is searched."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from stepsize.schedules import Schedule
from stepsize.schedules.arguments import unknown
from stepsize.search.also.runs import longest_warmup, own_warmup
from stepsize.search.model.surface.prior import Axis

type Scale = Literal["ratio", "complement", "linear"]
MOST_SETTINGS = 8
_ROLES = {
    "decay": r"(\w+_)?(weight_?decay|wd|l2)",
    "momentum": r"(\w+_)?(momentum|(beta|b)_?1)",
    "beta2": r"(\w+_)?(beta|b)_?2",
    "warmup": r"warmup",
    "batch": r"(\w+_)?(batch_?size|bs)",
    "group": r"head|embeddings|vectors|group_\d+",
}
_AVERAGES = r"(\w+_)?(rho|ema)(_\w+)?"
_CHANCES = r"\w*(drop|smoothing|prob)\w*"
_TAKEN = ("peak", "floor", "steps", "epochs", "seed", "schedule", "dir", "size", "lr", "learning_rate")
_FACTOR = 100  # Either way, unless the role says otherwise.
_CLOSER_TO_ONE = 20
_LINEAR_SPAN = 8  # What the whole range of a linear setting counts as, in octaves.
_NO_DECAY, _MOST_DECAY = 1e-6, 10.0
_LARGEST_CHANCE = 0.8
_COUNT_FACTOR = 4  # A count, such as a batch size or a rank, also sets the memory that a run needs.


@dataclass(frozen=True)
class Setting:
    """Today's value of a setting, where the default bounds or scale do not fit.

    Args:
        value: The value in use. If it is an `int`, and so are the bounds, only integers are tried.
        low: The least value to try.
        high: The largest.
        scale: Whether to search by ratios, by ratios of the distance from 1, or by differences. The default is
            `"linear"` if the bounds reach 0, `"complement"` for a momentum or beta, and `"ratio"` otherwise.
        role: What the setting is, where its name does not say: `"decay"`, `"momentum"`, `"beta2"`, `"batch"` or
            `"group"`, a share of the rate. `"other"` says that it is none of these, whatever its name.

    Examples:
        >>> also = {"dropout": Setting(0.1, low=0, high=0.5), "gamma": Setting(0.99, scale="complement")}
    """

    value: float
    low: float | None = None
    high: float | None = None
    _: KW_ONLY
    scale: Scale | None = None
    role: str | None = field(default=None, repr=False)


type Also = Mapping[str, float | Setting | None] | Iterable[str]
"""Today's values by name. A name alone will do where stepsize can see the value."""


@dataclass(frozen=True)
class Dimension:
    """A setting with its bounds and scale settled. Its *position* is its distance from today's value, in octaves."""

    name: str
    today: float
    low: float
    high: float
    scale: Scale
    role: str
    is_integer: bool = False

    def axis(self, expected: float, failed: Iterable[float] = ()) -> Axis:
        """Return the setting as the model sees it. It keeps halfway to the values of trials that failed."""
        low, high = sorted(map(self.position, (self.low, self.high)))
        halfway = [self.position(value) / 2 for value in failed]
        low, high = max([low, *(x for x in halfway if x < 0)]), min([high, *(x for x in halfway if x > 0)])
        best = self.position(min(max(expected, self.low), self.high))
        if self.scale == "linear":  # What is known of a role is known on its own scale.
            return Axis("other", low, high, expected=best)
        return Axis(self.role, low, high, math.log2(abs(self.today - self._origin)), best)

    @property
    def given(self) -> Setting:
        """The setting as a user would give it in full."""
        return Setting(self.today, self.low, self.high, scale=self.scale)

    @property
    def _origin(self) -> float:
        """The value from which ratios are taken. A weight decay of 0 acts as a tiny one does."""
        return 1 if self.scale == "complement" else -_NO_DECAY * (self.low == 0)

    def position(self, value: float) -> float:
        """Return the position of a value."""
        if self.scale == "linear":
            return _LINEAR_SPAN * (value - self.today) / (self.high - self.low)
        return math.log2((value - self._origin) / (self.today - self._origin))

    def value_at(self, position: float) -> float:
        """Return the value at a position, as a person would write it."""
        if position == 0:
            return self.today
        if self.scale == "linear":
            digits = 1 - math.floor(math.log10((span := self.high - self.low) / 2))
            value = round(self.today + position * span / _LINEAR_SPAN, digits)
        else:
            distance = (self.today - self._origin) * 2**position
            value = self._origin + (distance if self.is_integer else float(f"{distance:.2g}"))
            value = float(f"{value:.12g}" if self.is_integer or self.scale == "complement" else f"{value:.2g}")
        value = min(max(value, self.low), self.high)
        return round(value) if self.is_integer else float(value)


def role_of(name: str) -> str:
    """Return the kind of setting that a name suggests, by which the model knows what to expect of it."""
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name.lower())), "other")


def as_mapping(also: Also | None) -> dict[str, float | Setting | None]:
    """Return the values given by name, with None for a name that came alone."""
    if isinstance(also, Mapping):
        return dict(also)
    return dict.fromkeys([also] if isinstance(also, str) else also or ())


def read_also(also: Also | None, recipes: tuple[Schedule, ...]) -> tuple[Dimension, ...]:
    """Read the `also=` argument of a search."""
    if len(given := as_mapping(also)) > MOST_SETTINGS:
        raise ValueError(
            f"A search tunes at most {MOST_SETTINGS} settings besides the peak, and these are {len(given)}: "
            f"{', '.join(map(str, given))}. Keep those that you trust least."
        )
    dimensions = tuple(_settle(name, _setting(name, value, recipes), recipes) for name, value in given.items())
    if (batches := [each.name for each in dimensions if each.role == "batch"])[1:]:
        raise ValueError(f"{' and '.join(batches)} both look like the batch size, which sets a run's length: keep one.")
    return dimensions


def _setting(name: str, given: float | Setting | None, recipes: tuple[Schedule, ...]) -> Setting:
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"{name!r} cannot name a setting: use letters, digits and underscores.")
    if name in _TAKEN:
        raise ValueError(f"{name} cannot be among the other settings, since the search sets the rate and the run.")
    if given is None and name != "warmup":
        raise ValueError(f"Give today's value of {name}, as in also={{{name!r}: 0.01}}. No range is needed.")
    setting = given if isinstance(given, Setting) else Setting(own_warmup(recipes[0]) if given is None else given)
    for number in (setting.value, *(bound for bound in (setting.low, setting.high) if bound is not None)):
        if isinstance(number, bool) or not (isinstance(number, numbers.Real) and math.isfinite(number)):
            raise TypeError(f"Only numbers can be tuned, and {name} has {number!r:.40}: run a search for each choice.")
    if setting.scale not in (None, *(scales := get_args(Scale.__value__))):
        raise ValueError(f"The scale of {name} is {setting.scale!r}: use one of {', '.join(scales)}.")
    if setting.role not in (None, *(roles := [*_ROLES.keys() - {"warmup"}, "other"])):
        raise unknown(f"role of {name}", setting.role, roles)
    return setting


def _settle(name: str, setting: Setting, recipes: tuple[Schedule, ...]) -> Dimension:
    role, today = setting.role or role_of(name), setting.value
    given = [number for number in (today, setting.low, setting.high) if number is not None]
    is_integer = all(isinstance(number, numbers.Integral) for number in given) and role in ("other", "batch", "warmup")
    if role == "momentum" and (moving := next((recipe for recipe in recipes if recipe.momentum), None)):
        raise ValueError(f"{moving} sets the momentum itself: leave out {name}, or choose another schedule.")
    if role == "warmup":
        is_integer = today >= 1
    elif role == "batch" and not is_integer:
        raise ValueError(f"{name} counts samples: give it as an integer.")
    is_average = role in ("momentum", "beta2") or (bool(re.fullmatch(_AVERAGES, name.lower())) and today >= 0.5)
    reaches_zero = min(given) < 0 or (min(given) == 0 and role != "decay")
    scale = setting.scale or ("complement" if is_average and today < 1 else "linear" if reaches_zero else "ratio")

    low, high = _usual_bounds(name, role, today, scale, recipes, is_integer=is_integer)
    low, high = low if setting.low is None else setting.low, high if setting.high is None else setting.high
    example = f"ss.Setting({today:g}, low={min(today, 0):g}, high={max(2 * abs(today), 1):g})"
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(f"Ratios cannot move {name} from {today:g}, so it needs bounds: give it as {example}.")
    if not (low <= today <= high and low < high):
        raise ValueError(f"{name} is {today:g}, which leaves no room between its bounds of {low:g} and {high:g}.")
    if (scale == "complement" and high >= 1) or (scale == "ratio" and (low < 0 or (low == 0 and role != "decay"))):
        edge = "below 1" if scale == "complement" else "above 0"
        raise ValueError(f"On its {scale} scale, {name} must stay {edge}: change its bounds, or use scale='linear'.")
    number = int if is_integer else float
    return Dimension(name, number(today), number(low), number(high), scale, role, is_integer)


def _usual_bounds(
    name: str, role: str, today: float, scale: Scale, recipes: tuple[Schedule, ...], *, is_integer: bool
) -> tuple[float, float]:
    """Return bounds that hold today's value, or infinite ones where only the user can tell them."""
    factor = _FACTOR
    if role == "warmup":
        longest = min(map(longest_warmup, recipes))
        high = int(longest * (recipes[0].total or 0)) if is_integer else longest
        low: float = today / factor
    elif scale == "complement":
        low, high = (0.5 if role == "beta2" else 0), round(1 - (1 - today) / _CLOSER_TO_ONE, 12)
    elif role == "decay":
        low, high = today / factor, _MOST_DECAY
    elif re.fullmatch(_CHANCES, name.lower()) and 0 <= today < 1:
        low, high = today / factor, _LARGEST_CHANCE
    elif scale == "linear":
        return (0 if today == 0 else -math.inf), math.inf
    else:
        factor = _COUNT_FACTOR if is_integer else factor
        low, high = today / factor, today * factor
    low, high = (float(f"{bound:.12g}") for bound in (low, high))
    return min(math.ceil(low) if is_integer else low, today), max(high, today)
