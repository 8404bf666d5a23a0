"""Schedules as plain data: the form in which files and Hydra configs hold them."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from stepsize.schedules.arguments import unknown
from stepsize.schedules.base import DEEPEST, FAMILIES, Schedule

FORMAT = 1
MOST_VALUES = 100_000
_OVER = [name for name in inspect.signature(Schedule.over).parameters if name != "self"]


def to_data(value: Any) -> Any:
    """Convert a schedule to dicts and lists. Defaults are written out, so a file outlives them."""
    if isinstance(value, Schedule):
        given = {name: to_data(item) for name, item in value.arguments().items() if item is not None}
        return {"family": type(value).__name__, **given} | ({"over": run} if (run := value.span.given()) else {})
    if isinstance(value, tuple):
        return [to_data(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _lower(data: Mapping[Any, Any]) -> dict[str, Any]:
    lowered = {str(key).strip().lower().replace("-", "_"): value for key, value in data.items()}
    if len(lowered) < len(data):
        raise ValueError(f"A key is given twice, in different spellings, among {', '.join(map(str, data))}.")
    return lowered


def construct(name: object, positional: Sequence[Any], named: Mapping[str, Any]) -> Schedule:
    """Call the family `name`, turning every mistake in the call into a helpful ValueError."""
    family: Any = FAMILIES.get(str(name).strip().lower().replace("-", "_"))
    if family is None:
        raise unknown("schedule", name, FAMILIES)
    known = [item.name for item in dataclasses.fields(family) if item.init and item.name != "span"]
    given = _lower(named)
    if strange := [key for key in given if key not in known]:
        raise unknown(f"argument of {family.__name__}", strange[0], known)
    try:
        inspect.signature(family).bind(*positional, **given)
    except TypeError as error:
        raise ValueError(f"{family.__name__}(): {error}. Its arguments are {', '.join(known)}.") from None
    schedule: Schedule = family(*positional, **given)
    return schedule


def resolve(schedule: Schedule, positional: Sequence[Any], named: Mapping[str, Any]) -> Schedule:
    """Call `over`, likewise."""
    given = _lower(named)
    if strange := [key for key in given if key not in _OVER]:
        raise unknown("argument of over", strange[0], _OVER)
    if len(positional) + ("steps" in given) > 1:
        raise ValueError("over() takes one total; name the other arguments, as in steps_per_epoch=100.")
    return schedule.over(*positional, **given)


class _Reader:
    """Reads nested data within limits: YAML aliases can make a small file endless."""

    def __init__(self) -> None:
        self.values_left = MOST_VALUES

    def value(self, data: Any, depth: int) -> Any:
        self.values_left -= 1
        if self.values_left < 0 or depth > 2 * DEEPEST + 2:
            raise ValueError(
                f"This is too large for a schedule: the limits are {MOST_VALUES:,} values, {DEEPEST} deep."
            )
        if isinstance(data, Mapping):
            items = {key: self.value(item, depth + 1) for key, item in data.items()}
            return _schedule(items) if depth and "family" in _lower(items) else items
        if isinstance(data, Sequence) and not isinstance(data, str | bytes):
            return [self.value(item, depth + 1) for item in data]
        return data


def _schedule(data: Mapping[Any, Any]) -> Schedule:
    given = _lower(data)
    if (version := given.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise ValueError(
            f"This schedule has format {version!r:.40}, and this release reads {FORMAT}: upgrade stepsize."
        )
    if list(given) == ["schedule"] and isinstance(given["schedule"], Schedule):
        return given["schedule"]
    if not given.get("family"):
        raise ValueError(f"No 'family' among the keys ({', '.join(given):.200}): add one, such as family: cosine.")
    name, run = given.pop("family"), given.pop("over", None)
    schedule = construct(name, (), given)
    if run is None:
        return schedule
    return resolve(schedule, (), run) if isinstance(run, Mapping) else resolve(schedule, (run,), {})


def from_data(data: Mapping[Any, Any]) -> Schedule:
    """Build a schedule from a mapping with the key `family`, its arguments and perhaps `over`."""
    return _schedule(_Reader().value(data, 0))
