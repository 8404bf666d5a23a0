"""A batch sampler whose batch size follows a schedule."""

import operator
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import distributed
from torch.utils.data import Sampler

from stepsize.schedules import Schedule, arguments, grow_batch, parse

FORMAT = 1


class GrowingBatchSampler(Sampler[list[int]]):
    """Yield the batches of a whole run, one for each update: `DataLoader(dataset, batch_sampler=...)`.

    The samples are one stream of shuffled epochs, which the batches cut up. So none is dropped, every
    batch has its full size, and a batch may span two epochs. Under DDP each process takes an equal
    part of the batch that a single process would have had.

    Args:
        dataset: The dataset, or its length.
        schedule: The result of `stepsize.grow_batch`, or any schedule of batch sizes with a total.
            Sizes count all processes; those of a plain schedule are rounded to divide among them.
        start: The number of updates already finished.
        shuffle: Whether each epoch has an order of its own.
        seed: The seed of those orders. It must be the same in every process.
        num_replicas: The number of processes. Left out, it is that of the process group, or 1.
        rank: This process's rank, likewise.

    Examples:
        >>> list(GrowingBatchSampler(5, "piecewise({0: 1, 2: 3}).over(3)", shuffle=False))
        [[0], [1, 2], [3, 4, 0]]
    """

    def __init__(
        self,
        dataset: Sized | int,
        schedule: Schedule | str,
        start: int = 0,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        in_group = distributed.is_available() and distributed.is_initialized()
        if num_replicas is None:
            num_replicas = distributed.get_world_size() if in_group else 1
        self._replicas = arguments.count("num_replicas", num_replicas)
        if rank is None and self._replicas > 1 and not in_group:
            raise ValueError(f"num_replicas={num_replicas} needs rank= too, since there is no process group to ask.")
        self._rank = rank if rank is not None else distributed.get_rank() if self._replicas > 1 else 0
        if not 0 <= self._rank < self._replicas:
            raise ValueError(f"rank={self._rank} must be from 0 to {self._replicas - 1}.")
        self._length = arguments.count("len(dataset)", len(dataset) if isinstance(dataset, Sized) else dataset)
        self._shuffle, self._seed = bool(shuffle), operator.index(seed)
        self._sizes = _batch_sizes(parse(schedule), self._replicas)
        self._start = self._checked("start", start, 0)
        self._samples_before = int(self._sizes[: self._start].sum())
        self._was_finished = False

    def __len__(self) -> int:
        return len(self._sizes) - self._start

    def __iter__(self) -> Iterator[list[int]]:
        if self._was_finished:
            warnings.warn(
                "One pass over a GrowingBatchSampler is the whole run, and this one starts it again with the same "
                "batches: drop the loop over epochs.",
                stacklevel=2,
            )
        epoch, used = divmod(self._samples_before, self._length)
        ahead = self._order(epoch)[used:]
        for size in self._sizes[self._start :]:
            while len(ahead) < size:
                epoch += 1
                ahead = np.concatenate([ahead, self._order(epoch)])
            yield ahead[self._rank : size : self._replicas].tolist()
            ahead = ahead[size:]
        self._was_finished = True

    def state_dict(self, updates: int) -> dict[str, Any]:
        """Return the position after `updates` updates of the run, such as `scheduler.last_epoch`.

        The sampler cannot count them itself: a loader's workers fetch batches ahead of training.
        """
        updates = self._checked("updates", updates, self._start)
        samples = self._samples_before + int(self._sizes[self._start : updates].sum())
        return {"format": FORMAT, "updates": updates, "samples": samples, **self._stream()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the next unseen sample, even with other batch sizes or another number of processes."""
        if (version := state_dict.get("format")) != FORMAT:
            raise ValueError(
                f"This state has format {version}, and GrowingBatchSampler reads {FORMAT}: "
                "check that it is the sampler's, or upgrade stepsize."
            )
        for name, value in self._stream().items():
            if state_dict[name] != value:
                raise ValueError(
                    f"The run was saved with {name}={state_dict[name]}, and this sampler has {value}, so samples would "
                    f"repeat or be missed: make them agree, or pass start={state_dict['updates']} to accept that."
                )
        self._start = self._checked("updates", state_dict["updates"], 0)
        self._samples_before, self._was_finished = int(state_dict["samples"]), False

    def _stream(self) -> dict[str, int]:
        return {"dataset_length": self._length, "shuffle": self._shuffle, "seed": self._seed}

    def _checked(self, name: str, updates: int, first: int) -> int:
        if not first <= operator.index(updates) <= len(self._sizes):
            raise ValueError(
                f"{name}={updates} must count the updates finished since the run began: "
                f"from {first:,} to {len(self._sizes):,}."
            )
        return int(updates)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if not self._shuffle:
            return np.arange(self._length)
        return np.random.default_rng([self._seed % 2**64, epoch]).permutation(self._length)


def _batch_sizes(schedule: Schedule, replicas: int) -> NDArray[np.int64]:
    """Return the size of every batch. Processes need equal parts, since DDP weighs their gradients alike."""
    if schedule.total is None:
        raise ValueError(f"The sampler needs the length of the run: call .over(steps) on {schedule}.")
    sizes = (schedule.batch_sizes if isinstance(schedule, grow_batch) else schedule)(np.arange(schedule.total))
    if sizes.min() < 1:
        raise ValueError(
            f"{schedule} gives a batch size of {sizes.min():.3g}. If it is a schedule of the rate, "
            "pass it through stepsize.grow_batch() first; otherwise keep it at 1 or more."
        )
    if isinstance(schedule, grow_batch) and (sizes % replicas).any():
        raise ValueError(
            f"Not every batch divides among {replicas} processes: call grow_batch(..., multiple_of={replicas})."
        )
    shares: NDArray[np.int64] = np.floor(sizes / replicas + 0.5).astype(np.int64).clip(min=1)
    return shares * replicas
