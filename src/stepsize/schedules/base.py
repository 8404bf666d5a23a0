"""The schedule as a value: what every family and composition has in common."""

import dataclasses
import math
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, get_args, overload

import numpy as np

from stepsize.schedules import arguments, lengths, picture
from stepsize.schedules.arrays import LARGEST_INT64, NUMPY, Array, Backend, backend_of
from stepsize.schedules.curves import Curve
from stepsize.schedules.lengths import Length, Span, UnresolvedError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import NDArray

FAMILIES: dict[str, Callable[..., Schedule]] = {}
"""Each family enters itself under its name in text and files. This folder knows the families by those names alone."""
DEEPEST = 32
_BLOCK = 1024  # Updates evaluated together when one is asked for.
_CHUNK = 16_384  # A long array is evaluated in pieces that stay in the processor's cache.


class Tail(NamedTuple):
    """In the long run the rate falls like t^-power, perhaps in waves that come back to zero."""

    power: float
    waves: bool = False


@cache
def _checks(family: type[Schedule]) -> dict[str, arguments.Check]:
    """Find the check of each argument in its annotation, which may be optional."""
    return {
        item.name: check
        for item in dataclasses.fields(family)
        for kind in (item.type, *get_args(item.type))
        for check in getattr(getattr(kind, "__value__", kind), "__metadata__", ())
        if item.init
    }


@dataclass(frozen=True, repr=False)
class Schedule(ABC):
    """A rate for each count `t` of finished updates: immutable, comparable and serialisable.

    Examples:
        >>> import stepsize as ss
        >>> schedule = ss.linear(peak=1, warmup="20%").over(10)
        >>> schedule(1), schedule(6)
        (0.5, 0.5)
        >>> print(schedule)
        linear(peak=1, warmup=20%).over(10)
    """

    span: Span = field(default=Span(), kw_only=True)
    """What `over` was told about the run."""

    _block: ClassVar[tuple[int, list[float]]] = (0, [])

    def __init_subclass__(cls) -> None:
        if cls.__name__.islower():
            FAMILIES[cls.__name__] = cls

    def __post_init__(self) -> None:
        for name, check in _checks(type(self)).items():
            value = getattr(self, name)
            if value is arguments.REQUIRED:
                raise ValueError(f"{type(self).__name__}() needs {name}=: see help(stepsize.{type(self).__name__}).")
            if value is not None or self.__dataclass_fields__[name].default is not None:
                object.__setattr__(self, name, check(name, value))
        self._check()
        with suppress(UnresolvedError):
            _ = self._curve  # Lengths that clash are reported now, not in the middle of a run.

    def _check(self) -> None:  # noqa: B027
        """Reject arguments that clash whatever the length of the run."""

    @abstractmethod
    def _build(self) -> Curve:
        """Resolve the lengths and assemble the curve."""

    @abstractmethod
    def _tail(self) -> Tail | None:
        """Say how the rate falls in the long run, if its form tells."""

    @cached_property
    def _curve(self) -> Curve:
        return self._build()

    @property
    def _depth(self) -> int:
        return 1

    # What a schedule says about itself

    if TYPE_CHECKING:

        @property
        def peak(self) -> float | None:
            """The rate at the top, or None if it is left to the optimizer."""

    @property
    def total(self) -> int | None:
        """The length of the run in updates, if known."""
        return self.span.steps

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in updates."""
        return 0

    @property
    def cooldown_start(self) -> int | None:
        """The first update of a WSD schedule's cooldown; None for other schedules."""
        return None

    @property
    def cycle_ends(self) -> list[int]:
        """The number of updates finished at the end of each whole cycle; empty without cycles."""
        return []

    @property
    def momentum(self) -> Schedule | None:
        """The schedule of momentum (Adam's β₁) that goes with this one, as in one-cycle."""
        return None

    @property
    def robbins_monro(self) -> bool | None:
        """Whether Σηₜ diverges and Σηₜ² converges if the run never ends. None means unknown."""
        tail = self._tail()
        return None if tail is None else 0.5 < round(tail.power, 12) <= 1

    def arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments, in canonical form."""
        return {name: getattr(self, name) for name in _checks(type(self))}

    # Evaluation

    @overload
    def __call__(self, t: float) -> float: ...
    @overload
    def __call__(self, t: range | list[int]) -> NDArray[np.float64]: ...
    @overload
    def __call__[ArrayT](self, t: ArrayT) -> ArrayT: ...
    def __call__(self, t: Any) -> Any:
        """Return the rate of update `t`: a float for a number, or an array of the same library."""
        if type(t) is int:
            first, rates = self._block
            if 0 <= t - first < len(rates):
                return rates[t - first]
            return self.ahead(t)[0]
        if isinstance(t, numbers.Real):
            if 0 < abs(float(t)) < 1:
                raise ValueError(
                    f"t={t} looks like a share of the run, but a schedule takes a count of updates. For a progress "
                    "that falls from 1 to 0, as stable-baselines3 gives, call .over(total_timesteps) on the schedule "
                    "and pass learning_rate=lambda left: schedule(round((1 - left) * schedule.total))"
                )
            if not 0 <= float(t) < math.inf:
                raise ValueError(f"t={t} is not a count of updates: it must be 0 or more, and finite.")
            return self(int(float(t))) if t % 1 == 0 else float(self(np.array(t, float)))
        return self.evaluate(t, backend_of(t))

    def ahead(self, t: int) -> list[float]:
        """Return the rates of update `t` and some after it.

        Blocks are aligned, so a rate is the same to the last bit wherever a run was resumed.
        """
        if t < 0:
            raise ValueError(f"t={t} is not a count of updates: it must be 0 or more.")
        t = min(t, LARGEST_INT64)
        first, rates = self._block
        if not first <= t < first + len(rates):
            first = t - t % _BLOCK
            rates = self.evaluate(np.arange(first, first + _BLOCK), NUMPY).tolist()
            vars(self)["_block"] = first, rates
        return rates[t - first :]

    def evaluate(self, t: Array, backend: Backend) -> Array:
        """Evaluate an array with a given library; for adapters."""
        if self.peak is None:
            raise ValueError(f"{self} has no peak: give peak=, or let a scheduler take it from the optimizer.")
        curve = self._curve
        if backend is not NUMPY:
            exact = backend.real if "float" in str(t.dtype) else backend.whole
            return curve(backend.xp.where(t > 0, exact(t), 0), backend)
        t = np.arange(t.start, t.stop, t.step) if isinstance(t, range) else np.asarray(t)
        if t.dtype.kind not in "iuf":
            raise TypeError(f"A schedule takes counts of updates, not {t!r:.80}.")
        counts, rates = t.ravel(), np.empty(t.size)
        exact = NUMPY.real if t.dtype.kind == "f" else NUMPY.whole
        for first in range(0, t.size, _CHUNK):
            piece = exact(counts[first : first + _CHUNK])
            if not 0 <= piece.min() <= piece.max() < math.inf:
                raise ValueError("Counts of updates must be 0 or more, and finite.")
            rates[first : first + _CHUNK] = curve(piece, NUMPY)
        return rates.reshape(t.shape)

    # New schedules from this one

    def over(
        self,
        steps: Length | None = None,
        *,
        epochs: float | None = None,
        steps_per_epoch: int | None = None,
        samples_per_step: int | None = None,
        tokens_per_step: int | None = None,
    ) -> Self:
        """Resolve lengths against a run. What is left out keeps its present value.

        Args:
            steps: The total in updates, or a length such as `"2e9 tokens"`.
            epochs: The total in epochs, in place of `steps`.
            steps_per_epoch: Optimizer updates in an epoch.
            samples_per_step: Samples in an update, over all processes and micro-batches.
            tokens_per_step: Tokens in an update, counted likewise.
        """
        if steps is not None and epochs is not None:
            raise ValueError("Give steps or epochs, not both.")
        scales = {
            "steps_per_epoch": steps_per_epoch,
            "samples_per_step": samples_per_step,
            "tokens_per_step": tokens_per_step,
        }
        span = Span(**{name: arguments.count(name, n) for name, n in scales.items() if n is not None}).inside(self.span)
        name, total = ("steps", steps) if epochs is None else ("epochs", f"{arguments.positive('epochs', epochs)}ep")
        if total is not None:
            if lengths.is_share(total := lengths.period(name, total)):
                raise ValueError(f"steps={steps!r} is a share: give the total as a number of updates.")
            span = span.phase(max(span.updates(name, total), 1))
        resolved = dataclasses.replace(self, span=span)
        if span.steps is not None:
            _ = resolved._curve
        return resolved

    def replace(self, **changes: Any) -> Self:
        """Return this schedule with some arguments changed."""
        if strange := changes.keys() - self.arguments().keys():
            raise arguments.unknown(f"argument of {type(self).__name__}", min(strange), self.arguments())
        return dataclasses.replace(self, **changes)

    def with_peak(self, peak: float) -> Schedule:
        """Return the same schedule at another peak: every rate is scaled alike."""
        filled = self.with_default_peak(arguments.number("peak", peak))
        if filled.peak == peak:
            return filled
        if not filled.peak:
            raise ValueError(f"{self} is zero throughout, so it has nothing to scale: give it a peak above zero.")
        return filled._rescaled(peak, peak / filled.peak)

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        return self * factor

    def with_default_peak(self, peak: float) -> Schedule:
        """Fill in `peak` wherever it was left out."""
        return self

    def extend(self, total: Length, *, at: Length) -> Schedule:
        """Lengthen a run that has reached update `at`, keeping every earlier value.

        The rate goes on without a jump, and reaches its end value at the new total. A decay that
        was all but over warms up again first.
        """
        return FAMILIES["extended"](self, at, span=self.span).over(total)

    def shrink(self, steps: int) -> Schedule:
        """Play the whole schedule in `steps` updates, as the short trials of a search do."""
        return self if steps == self.total else FAMILIES["shrunk"](self).over(steps)

    def __mul__(self, other: Schedule | float) -> Schedule:
        if not isinstance(other, Schedule | numbers.Real):
            return NotImplemented
        factor = other if isinstance(other, Schedule) else FAMILIES["constant"](arguments.number("factor", other))
        return FAMILIES["product"]([self, factor])

    __rmul__ = __mul__

    def _with_span(self, span: Span) -> Self:
        """Move to another span, leaving the checks to whoever asks for the curve."""
        moved = object.__new__(type(self))
        vars(moved).update(self.__getstate__(), span=span)
        return moved

    def __getstate__(self) -> dict[str, Any]:
        return {**self.arguments(), "span": self.span}

    # Showing

    def _call(self, write: Callable[[Any], str], prefix: str = "") -> str:
        given = {
            name: value for name, value in self.arguments().items() if value != self.__dataclass_fields__[name].default
        }
        text = f"{prefix}{type(self).__name__}({', '.join(f'{name}={write(value)}' for name, value in given.items())})"
        run = ", ".join(str(n) if name == "steps" else f"{name}={n}" for name, n in self.span.given().items())
        return f"{text}.over({run})" if run else text

    def __str__(self) -> str:
        return _write(self, quote="", prefix="")

    def __repr__(self) -> str:
        return _write(self, quote='"', prefix="ss.")

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the rate against the update, with Matplotlib."""
        return picture.draw([self], ax)

    def _repr_svg_(self) -> str | None:
        return picture.thumbnail(self)


def _write(value: Any, quote: str, prefix: str) -> str:
    if isinstance(value, Schedule):
        if prefix and type(value).__name__ not in sys.modules["stepsize.schedules"].__all__:
            return f'{prefix}parse("{value}")'  # What only a method builds, such as an extension, has no constructor.
        return value._call(lambda item: _write(item, quote, prefix), prefix)
    if isinstance(value, tuple):
        return f"[{', '.join(_write(item, quote, prefix) for item in value)}]"
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, float) and 0 < value < 1e-3:
        return np.format_float_scientific(value, trim="-", exp_digits=1)
    return repr(value).removesuffix(".0")
