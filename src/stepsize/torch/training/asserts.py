"""Keeping a run that has blown up from tripping an assert on the device.

On a GPU, a kernel that rejects its input takes the whole context with it, and so the user's live model. The same checks
are made here first, as errors that can be caught. Each waits for the device, so they stay only if the job needs them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def _are_chances(values: Tensor) -> Tensor:
    return (values >= 0) & (values <= 1)


def _are_weights(values: Tensor) -> Tensor:
    return values.isfinite() & (values >= 0)


_CHECKS: dict[str, Callable[[Tensor], Tensor]] = {
    "binary_cross_entropy": _are_chances,
    "bernoulli": _are_chances,
    "multinomial": _are_weights,
    "poisson": _are_weights,
}


class Asserts(TorchDispatchMode):
    """Checks the input of the operations that assert on it.

    Attributes:
        is_needed: Whether one of them has been met.
    """

    supports_higher_order_operators = True
    is_needed = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code stay compiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if check := _CHECKS.get(name := func.__name__.partition(".")[0]):
            self.is_needed = True
            if func.__name__ != "bernoulli.p" and not check(args[0]).all():
                raise ValueError(f"{name} found invalid values in its input, such as NaN.")
        return func(*args, **(kwargs or {}))
