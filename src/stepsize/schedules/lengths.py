"""Lengths in updates, shares, epochs, samples or tokens, and the span that resolves them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any

from stepsize.schedules.arguments import decimal_text, each, unknown

LONGEST = 10**15
_LENGTH = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d{1,3})?\s*([kmb](?![a-z]))?\s*(%|[a-z]*)", re.ASCII)
_MULTIPLES = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9}
_UNITS = {
    "%": "%",
    **dict.fromkeys(("", "step", "steps", "update", "updates"), ""),
    **dict.fromkeys(("ep", "epoch", "epochs"), "ep"),
    **dict.fromkeys(("sample", "samples"), " samples"),
    **dict.fromkeys(("token", "tokens"), " tokens"),
}


class UnresolvedError(ValueError):
    """A schedule needs something about the run that `.over(...)` has not given it."""


def _split(name: str, value: Any) -> tuple[Decimal, str]:
    text = str(value.item() if getattr(value, "ndim", None) == 0 else value).strip().lower()
    if len(text) > 80 or not (match := _LENGTH.fullmatch(text)):
        raise ValueError(
            f"{name}={value!r:.80} is not a length: write updates (500), a share ('5%'), "
            "'3ep', '50k samples' or '2e9 tokens'."
        )
    digits, exponent, multiple, unit = match.groups()
    if unit not in _UNITS:
        raise unknown(f"unit in {name}", unit, filter(None, _UNITS))
    if not unit and text == "1.0":
        raise ValueError(f"{name}=1.0 is ambiguous: write 1 for one update, or '100%' for the whole run.")
    amount = Decimal(digits.replace("_", "") + (exponent or "")) * _MULTIPLES[multiple]
    return (amount * 100, "%") if not unit and 0 < amount < 1 else (amount, _UNITS[unit])


def length(name: str, value: Any) -> int | str:
    """Return a count of updates, or canonical text such as `'5%'` or `'3ep'`."""
    amount, unit = _split(name, value)
    if unit == "%" and amount > 100:
        raise ValueError(f"{name}={value!r} is more than the whole run: use a share up to 100%.")
    if amount > (LONGEST * 10**6 if unit else LONGEST) or 0 < amount < 1e-20:
        raise ValueError(f"{name}={value!r} is out of range: a length is at most {LONGEST:.0e} updates.")
    if unit and amount:
        return decimal_text(amount) + unit
    if amount % 1:
        raise ValueError(f"{name}={value!r} is not a whole number of updates: round it, or give a unit ('2.5ep').")
    return int(amount)


def period(name: str, value: Any) -> int | str:
    """Return a length above zero."""
    if (result := length(name, value)) == 0:
        raise ValueError(f"{name}=0 is too short: it must last at least one update.")
    return result


type Length = Annotated[int | float | str, length]
type Period = Annotated[int | float | str, period]
type Lengths = Annotated[Sequence[int | float | str], each(length)]


def is_share(value: Length) -> bool:
    """Whether a canonical length grows with the run."""
    return isinstance(value, str) and value.endswith("%")


def nearest(exact: Fraction) -> int:
    """Round half up."""
    return math.floor(exact + Fraction(1, 2))


@dataclass(frozen=True)
class Span:
    """What is known about a run, or about one phase of it."""

    steps: int | None = None
    steps_per_epoch: int | None = None
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    planned: int | None = field(default=None, repr=False)
    """The length before an extension. Shares keep referring to it, so the past stays in place."""

    def given(self) -> dict[str, int]:
        """Return the arguments of `.over` that give this span."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "planned"}

    def inside(self, outer: Span) -> Span:
        """Take what this span leaves open from the one that encloses it."""
        return replace(outer, **self.given(), planned=outer.planned if self.steps is None else self.planned)

    def phase(self, steps: int | None, planned: int | None = None) -> Span:
        """Return the span of a phase that lasts `steps` updates."""
        return replace(self, steps=steps, planned=planned)

    def total(self, needed_by: str) -> int:
        """Return the number of updates, which `needed_by` cannot do without."""
        if self.steps is None:
            raise UnresolvedError(f"{needed_by} needs the length of the run: call .over(steps) on the schedule.")
        return self.steps

    def exact(self, name: str, value: Length) -> Fraction:
        """Convert a canonical length to updates, unrounded so that lengths can be summed."""
        if not isinstance(value, str):
            return Fraction(value)
        digits, unit = _split(name, value)
        amount = Fraction(digits)
        if unit == "%":
            total = self.total(f"{name}={value}")
            return amount / 100 * (total if amount == 100 else self.planned or total)
        scale_name = "steps_per_epoch" if unit == "ep" else f"{unit.strip()}_per_step"
        scale: int | None = getattr(self, scale_name)
        if scale is None:
            raise UnresolvedError(f"{name}={value} needs {scale_name}: call .over(..., {scale_name}=N).")
        if (updates := amount * scale if unit == "ep" else amount / scale) > LONGEST:
            raise ValueError(f"{name}={value} is out of range: a length is at most {LONGEST:.0e} updates.")
        return updates

    def updates(self, name: str, value: Length) -> int:
        """Convert a canonical length to whole updates."""
        return nearest(self.exact(name, value))

    def start_of_last(self, name: str, value: Length) -> int:
        """Return the update at which a final phase of this length starts. It moves with an extension."""
        total = self.total(f"{name}={value}")
        return nearest(total - self.phase(total).exact(name, value))
