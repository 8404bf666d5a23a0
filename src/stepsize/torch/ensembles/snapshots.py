"""Snapshot ensembles: keep the model at the end of each cycle, and predict with all of them."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepsize.schedules import Schedule, arguments
from stepsize.torch.ensembles import weights
from stepsize.torch.measuring.objective import unwrapped
from stepsize.torch.scheduling.hooks import innermost
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.loop import device_of, to_device
from stepsize.torch.training.processes import anywhere
from stepsize.torch.training.sharding import is_sharded
from stepsize.trials import processes


class Snapshots:
    """Save the model whenever a cycle of the schedule ends. Call `step()` after each `scheduler.step()`.

    The folder is the only state, so there is nothing to checkpoint. It always holds one run's past:
    on resuming, snapshots from later than the checkpoint move to a subfolder, and none is deleted.
    Under DDP, call `step()` in every process; the first one writes.

    Args:
        model: The model in training.
        scheduler: Its scheduler, with a schedule that has cycles and a total, such as `restarts`.
        folder: Where the snapshots go.
    """

    def __init__(self, model: nn.Module, scheduler: Scheduler, folder: str | os.PathLike[str]) -> None:
        if not isinstance(scheduler, Scheduler):
            raise TypeError(f"Snapshots takes the model, its ss.torch.Scheduler and a folder: got {scheduler!r:.80}.")
        schedules = [scheduler.schedule] if isinstance(scheduler.schedule, Schedule) else scheduler.schedule.values()
        self._ends = {end for schedule in schedules for end in schedule.cycle_ends}
        if not self._ends:
            raise ValueError(f"No cycle of {scheduler.schedule} ends within the run: use restarts(period='20%'), say.")
        self._model, self._scheduler, self.folder = unwrapped(model), scheduler, Path(folder)
        weights.tensors_of(self._model)  # What cannot be saved is reported now, not a cycle later.
        self._writes, self._is_sharded = processes.rank() == 0, is_sharded(model)
        self._position: int | None = None
        if self._writes:
            self.folder.mkdir(parents=True, exist_ok=True)
        if self._writes or self._is_sharded:
            self._hook = innermost(scheduler.optimizer).register_step_pre_hook(self._save_if_missed)

    @property
    def paths(self) -> list[Path]:
        """The snapshots in the folder, oldest first."""
        return list(weights.saved_in(self.folder).values())

    def step(self) -> Path | None:
        """Save the model if a cycle has just ended, and return the file if this process wrote one."""
        last, now = self._position, self._scheduler.last_epoch
        self._position = now
        if not (self._writes or self._is_sharded) or now == last:  # A gradient scaler skipped the update.
            return None
        if last is None or now < last:
            self._hook.remove()
        if self._writes and (last is None or now < last):
            self._set_aside(now)
        if self._writes and last != now - 1:
            self._report_missing(now, since=last if last is not None and last < now else 0)
        if now not in self._ends:
            return None
        weights.save(self._model, path := weights.path_of(self.folder, now))
        return path if self._writes else None

    def _save_if_missed(self, *_: object) -> None:
        """Save the snapshot that a run missed by crashing right after a cycle's last checkpoint.

        This runs just before the first update, since only then are the model and the scheduler both sure to be loaded.
        """
        now = self._scheduler.last_epoch
        is_missed = self._writes and now in self._ends and not weights.path_of(self.folder, now).exists()
        if anywhere(is_missed) if self._is_sharded else is_missed:
            weights.save(self._model, weights.path_of(self.folder, now))

    def _set_aside(self, now: int) -> None:
        if later := [path for updates, path in weights.saved_in(self.folder).items() if updates >= now]:
            aside = next(path for n in count(1) if not (path := self.folder / f"superseded-{n}").exists())
            aside.mkdir()
            for path in later:
                path.rename(aside / path.name)
            warnings.warn(
                f"This run is at update {now:,}, so {len(later)} later snapshots of an earlier one moved to {aside}.",
                stacklevel=3,
            )

    def _report_missing(self, now: int, since: int) -> None:
        if missing := sorted({end for end in self._ends if since < end < now} - weights.saved_in(self.folder).keys()):
            warnings.warn(
                f"{self.folder} lacks the snapshots of updates {missing}: call step() after every update, "
                "and resume with the folder of the saved run.",
                stacklevel=3,
            )


def _class_probabilities(output: Any) -> Tensor:
    logits = output["logits"] if isinstance(output, Mapping) and "logits" in output else output
    if not (isinstance(logits, Tensor) and logits.ndim in (1, 2) and logits.shape[-1] > 1):
        found = f"has shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"is a {type(logits).__name__}"
        raise ValueError(
            f"The model's output {found}, not (samples, classes): say how it becomes probabilities, "
            "as in probabilities=lambda logits: logits.softmax(-1), or probabilities=torch.sigmoid."
        )
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).softmax(-1)


class Ensemble:
    """Predict with the mean of the probabilities that a run's snapshots give. Call it like the model.

    Args:
        model: A model of the saved kind, on the device to predict on. It is copied, and left as it is.
        folder: The folder of `Snapshots`.
        last: Use only this many of the newest snapshots.
        one_at_a_time: Hold a single member in memory, and read the others from their files as needed.
        probabilities: Turns the model's output into what is averaged. Left out, it is the softmax of
            logits shaped (samples, classes), which may be the `"logits"` of a mapping.

    Attributes:
        paths: The members' files, oldest first.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike[str],
        *,
        last: int | None = None,
        one_at_a_time: bool = False,
        probabilities: Callable[[Any], Tensor] = _class_probabilities,
    ) -> None:
        saved = list(weights.saved_in(Path(folder)).values())
        if not saved:
            raise FileNotFoundError(f"There are no snapshots in {folder}: give the folder that Snapshots wrote to.")
        self.paths = saved if last is None else saved[-arguments.count("last", last) :]
        if last is not None and last > len(saved):
            raise ValueError(f"last={last}, but {folder} holds {len(saved)} snapshots: lower it.")
        for path in self.paths:
            weights.check(path)
        self._probabilities = probabilities
        self._held = [
            weights.load(copy.deepcopy(unwrapped(model)), path).eval().requires_grad_(False)
            for path in (self.paths[:1] if one_at_a_time else self.paths)
        ]

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[nn.Module]:
        """Yield the members in evaluation mode. With `one_at_a_time`, each replaces the one before."""
        if len(self._held) == len(self.paths):
            return iter(self._held)
        return (weights.load(self._held[0], path) for path in self.paths)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the mean probabilities for one input of the model."""
        return self._mean([(args, kwargs)], lambda member, given: member(*given[0], **given[1]))[0]

    def predict(
        self, batches: Iterable[Any], forward: Callable[[Any, Any], Any] | None = None, *, together: int = 64
    ) -> Iterator[Tensor]:
        """Yield the mean probabilities of each batch, in one pass over them.

        Args:
            batches: Batches of any type.
            forward: `forward(model, batch)` returns the model's output. Left out, it is `model(batch)`.
            together: With `one_at_a_time`, the batches that are held so that one reading of a member serves them all.
        """
        stream, group = iter(batches), arguments.count("together", together) if len(self._held) < len(self) else 1
        while held := list(islice(stream, group)):
            yield from self._mean(held, forward or (lambda member, batch: member(batch)))

    @torch.no_grad()
    def _mean(self, batches: list[Any], forward: Callable[[Any, Any], Any]) -> list[Tensor]:
        totals: list[Any] = [0] * len(batches)
        for member in self:
            for index, batch in enumerate(batches):
                output = forward(member, to_device(batch, device_of(member)))
                totals[index] = totals[index] + self._probabilities(output) / len(self)
        return totals
