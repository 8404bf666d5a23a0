"""Numbers that all processes of a job must agree on. They travel between CPUs, so no accelerator waits for them."""

from collections.abc import Sequence
from functools import cache
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from stepsize.trials import processes

BLOCK = 16
"""The losses that are read back from an accelerator at once."""


@cache
def _between_cpus(world: Any) -> Any:
    dist = torch.distributed
    return world if "gloo" in dist.get_backend_config(world) else dist.new_group(backend="gloo")


def _reduced(values: Sequence[float], operation: str) -> list[float]:
    if not (dist := processes.group()):
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
    dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), _between_cpus(dist.group.WORLD))
    return tensor.tolist()


def summed(*values: float) -> list[float]:
    """Return the sum of each value over the processes, the same to the bit in all."""
    return _reduced(values, "SUM")


def largest(value: float) -> float:
    """Return the largest of the processes' values."""
    return _reduced([value], "MAX")[0]


def anywhere(here: bool) -> bool:
    """Return whether something holds in any process."""
    return largest(here) > 0


def mean(total: float, weight: float = 1.0) -> float:
    """Return Σ total / Σ weight. One NaN makes all NaN."""
    total, weight = summed(total, weight)
    return total / weight


class Readback:
    """Turns each update's loss into a number, the mean of all processes.

    Reading a tensor waits for its device to finish, so those on an accelerator are read a block at a time.
    """

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._is_shared = processes.group() is not None

    def add(self, loss: SupportsFloat) -> list[float]:
        """Take a loss, and return those that are now read."""
        if not isinstance(loss, Tensor):
            return self.flush() + self._shared([float(loss)])
        if loss.is_cpu and not self._waiting:
            return self._shared([loss.item()]) if self._is_shared else [loss.item()]
        self._waiting.append(loss.detach().reshape(()))
        return self.flush() if len(self._waiting) >= BLOCK else []

    def flush(self) -> list[float]:
        """Return all that are not yet read."""
        waiting, self._waiting = self._waiting, []
        return self._shared(torch.stack(waiting).tolist()) if waiting else []

    def _shared(self, losses: list[float]) -> list[float]:
        return [total / processes.count() for total in summed(*losses)] if self._is_shared else losses
