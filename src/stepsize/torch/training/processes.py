"""Keeping the processes of a DistributedDataParallel model in step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from stepsize.trials.running import Train, TrialFailedError
from stepsize.trials.trial import Trial, TrialStopped


def _run_together(train: Train, trial: Trial) -> Any:
    """Run a trial in one of several processes. Only a stop is divergence: an error may have struck this one alone."""
    try:
        return train(trial)
    except TrialStopped:
        return math.nan
    except Exception as error:
        raise TrialFailedError(f"{type(error).__name__} in process {distributed.get_rank()}: {error}") from error


class Ranks:
    """The processes that train a model together. For a model that is not wrapped in DDP, just this one."""

    def __init__(self, model: nn.Module) -> None:
        self.ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)

    @property
    def leads(self) -> bool:
        """Whether this process is the one that prints and writes."""
        return self.ddp is None or distributed.get_rank(self.ddp.process_group) == 0

    def mean(self, total: float, weight: float = 1.0) -> float:
        """Return Σ total / Σ weight, the same to the bit in every process. One NaN makes all NaN."""
        if self.ddp is None:
            return total / weight
        dtype = torch.float64 if self.ddp.device.type == "cpu" else torch.float32
        sums = torch.tensor([total, weight], dtype=dtype, device=self.ddp.device)
        distributed.all_reduce(sums, group=self.ddp.process_group)
        return float(sums[0] / sums[1])

    def any(self, here: bool) -> bool:
        """Return whether something holds in any process."""
        return self.mean(here) > 0

    def lead_or_follow[T](self, train: Train, search: Callable[[Train], T]) -> T:
        """Run `search` in the first process, and its trials in all.

        The others only follow, so their clocks, journals and Ctrl-C cannot lead to different trials. A process
        whose trial raises cannot tell the rest, which may be waiting in another collective: the launcher ends them.
        """
        if self.ddp is None:
            return search(train)
        if not self.leads:
            while isinstance(message := self._share(None), Trial):
                _run_together(train, message)
            if isinstance(message, BaseException):
                raise message
            result: T = message
            return result

        in_step = True

        def together(trial: Trial) -> Any:
            nonlocal in_step
            self._share(trial)
            in_step = False
            score = _run_together(train, trial)
            in_step = True
            return score

        try:
            result = search(together)
        except Exception as error:
            if in_step:
                self._share(RuntimeError(f"The search failed in the first process: {error}"))
            raise
        if not in_step:
            raise KeyboardInterrupt
        self._share(result)
        return result

    def _share(self, message: Any) -> Any:
        assert self.ddp is not None
        box, group = [message], self.ddp.process_group
        distributed.broadcast_object_list(box, distributed.get_global_rank(group, 0), group, self.ddp.device)
        return box[0]
