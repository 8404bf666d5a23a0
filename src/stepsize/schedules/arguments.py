"""Checks that turn each argument of a schedule into one canonical, plain value.

A schedule's fields are annotated with these types, so equal settings compare equal however they were
spelt. Numbers may arrive as text, because YAML reads `3e-4` as a string.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any

type Check = Callable[[str, Any], Any]
LARGEST_VALUE = 1e30  # Still finite in float32.
MOST_ITEMS = 10_000
SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
"""As in a model of 1.3B parameters."""


class _Required:
    def __repr__(self) -> str:
        return "<required>"


REQUIRED: Any = _Required()
"""The default of an argument that must be given, but follows the optional `peak`."""


def unknown(kind: str, given: object, known: Iterable[str]) -> ValueError:
    """Make the error for a name that is not among the `known` ones."""
    names = list(known)
    close = difflib.get_close_matches(str(given)[:80], names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}."
    return ValueError(f"Unknown {kind} {given!r:.80}: {hint}")


def number(name: str, value: Any) -> float:
    """Return a finite number that is not negative."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        result = math.nan
    if not 0 <= result <= LARGEST_VALUE:
        raise ValueError(f"{name}={value!r:.80} must be a number from 0 to {LARGEST_VALUE:g}, such as 3e-4.")
    return abs(result)


def positive(name: str, value: Any) -> float:
    """Return a finite number above zero."""
    if (result := number(name, value)) == 0:
        raise ValueError(f"{name}=0 must be above zero.")
    return result


def amount(name: str, value: Any) -> float:
    """Return a number, which may be written as 1,000 or 1.3B."""
    digits = re.sub(r"[,_](?=\d{3}\b)", "", str(value).strip())
    factor = SUFFIXES.get(digits[-1:].lower())
    try:
        return number(name, float(digits[:-1]) * factor if factor else float(digits))
    except ValueError:
        raise ValueError(f"{name} {value!s:.80}: write a number, such as 1.3e9 or 1.3B.") from None


def count(name: str, value: Any) -> int:
    """Return a whole number above zero."""
    if (result := positive(name, value)) % 1:
        raise ValueError(f"{name}={value!r} must be a whole number.")
    return int(result)


def _factor(name: str, value: Any) -> float:
    if (result := positive(name, value)) > 1:
        raise ValueError(f"{name}={value!r} would grow without bound: keep it at 1 or less, or rise with piecewise().")
    return result


def decimal_text(value: Decimal) -> str:
    """Write a decimal with no exponent and no trailing zeros."""
    return f"{value.normalize():f}"


def _level(name: str, value: Any) -> float | str:
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return number(name, value)
    percent = number(name, value.strip()[:-1])
    if percent > 100:
        raise ValueError(f"{name}={value!r} is above the peak: use a share from 0% to 100%.")
    return f"{decimal_text(Decimal(repr(percent)))}%" if percent else 0.0


def rate_of(level: float | str, peak: float) -> float:
    """Resolve a rate, or a share of the peak."""
    return float(Decimal(level[:-1]) * Decimal(repr(peak)) / 100) if isinstance(level, str) else level


def one_of(*choices: str) -> Check:
    """Make the check for a word from a fixed list."""

    def check(name: str, value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise unknown(name, value, choices)
        return word

    return check


def each(check: Check) -> Check:
    """Make the check for a list whose items all pass `check`."""

    def check_all(name: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | bytes | Mapping) or not (
            hasattr(values, "__len__") and getattr(values, "shape", None) != ()
        ):
            raise ValueError(f"{name}={values!r:.80} must be a list, in square brackets.")
        if len(values) > MOST_ITEMS:
            raise ValueError(f"{name} has {len(values):,} items; the limit is {MOST_ITEMS:,}.")
        return tuple(check(name, value) for value in values)

    return check_all


type Number = Annotated[float, number]
type Positive = Annotated[float, positive]
type Count = Annotated[int, count]
type Factor = Annotated[float, _factor]
type Level = Annotated[float | str, _level]
type Numbers = Annotated[Sequence[float], each(number)]
