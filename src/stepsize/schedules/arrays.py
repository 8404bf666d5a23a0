"""The few array operations that formulas need, for each array library."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

type Array = Any
LARGEST_INT64 = 2**62  # Leaves room to add a length without overflow.


@dataclass(frozen=True)
class Backend:
    """An array library. Formulas count in its integers and convert to floats last."""

    xp: Any
    """A NumPy-like namespace."""
    real: Callable[[Array], Array]
    whole: Callable[[Array], Array]
    constant: Callable[[Array], Array]
    """Moves a NumPy array into the library."""
    largest: int
    """The last update that the library's integers can count."""

    def cap(self, count: int) -> int:
        """Limit a length to what can be counted; no update lies beyond that."""
        return min(count, self.largest)

    def counts(self, table: Array) -> Array:
        """Move a NumPy table of update counts into the library."""
        return self.whole(self.constant(np.minimum(table, self.largest)))


NUMPY = Backend(
    np,
    real=lambda x: x.astype(np.float64, copy=False),
    whole=lambda x: x.astype(np.int64, copy=False),
    constant=np.asarray,
    largest=LARGEST_INT64,
)


def backend_of(t: Array) -> Backend:
    """Return the backend of an array. A library that was never imported cannot have made it."""
    if (torch := sys.modules.get("torch")) and isinstance(t, torch.Tensor):
        widest = torch.float32 if t.device.type == "mps" else torch.float64
        return Backend(
            torch,
            real=lambda x: x.to(widest),
            whole=lambda x: x.long(),
            constant=lambda x: torch.as_tensor(x, dtype=widest if x.dtype == float else None, device=t.device),
            largest=LARGEST_INT64,
        )
    if (jax := sys.modules.get("jax")) and isinstance(t, jax.Array):
        return Backend(
            jax.numpy,
            real=lambda x: x.astype(float),
            whole=lambda x: x.astype(int),
            constant=jax.numpy.asarray,
            largest=LARGEST_INT64 if jax.config.jax_enable_x64 else 2**31 - 1,
        )
    return NUMPY
