"""A user's batches as an endless stream."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from stepsize.torch.training.restoring import SavedState

NO_BATCHES = "There are no training batches: check the data set's size, and drop_last."
_NOTHING = object()


def samples_in(batch: Any) -> int | None:
    """Return the first dimension of a batch's tensors, or None unless they agree on it."""
    lengths = set(_first_dimensions(batch))
    return lengths.pop() if len(lengths) == 1 else None


def _first_dimensions(item: Any) -> Iterator[int]:
    if hasattr(item, "shape"):
        yield from item.shape[:1]
    elif isinstance(item, Mapping):
        yield from _first_dimensions(list(item.values()))
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _first_dimensions(part)
    elif hasattr(item, "__dataclass_fields__"):
        yield from _first_dimensions([getattr(item, name) for name in item.__dataclass_fields__])


class Stream(Iterator[Any]):
    """Batches without end: a loader starts again when it runs out."""

    def __init__(self, source: Iterable[Any]) -> None:
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"The training batches must be a DataLoader, a list or an iterator, not {source!r:.80}.")
        self._source = source
        self._pass: Iterator[Any] = iter(())
        self._passes = self._taken = 0

    def __next__(self) -> Any:
        if (batch := next(self._pass, _NOTHING)) is _NOTHING:
            self._start_pass()
            batch = next(self._pass, _NOTHING)
        if batch is _NOTHING:
            if isinstance(self._source, Iterator) or self._passes > 1:
                raise ValueError(
                    "The training batches ran dry, and cannot start again as a generator or iter(...) can be read "
                    "only once: pass the DataLoader or a list itself, or an endless iterator."
                )
            raise ValueError(NO_BATCHES)
        self._taken += 1
        return batch

    def _start_pass(self) -> None:
        for sampler in (getattr(self._source, name, None) for name in ("sampler", "batch_sampler")):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(self._passes)
        self._pass, self._passes, self._taken = iter(self._source), self._passes + 1, 0


class RewindableStream(Stream):
    """A stream that can go back to a mark, and then gives the same batches and random numbers again."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(source)
        self._at_pass_start: SavedState | None = None
        self._kept: Iterator[tuple[Any, SavedState]] | None = None
        can_reread = not source.persistent_workers if isinstance(source, DataLoader) else isinstance(source, Sequence)
        if not can_reread:  # What cannot be read twice is held in memory from a mark on.
            self._kept = ((batch, SavedState()) for batch in Stream(source))

    def __next__(self) -> Any:
        if self._kept is None:
            return super().__next__()
        batch, random_state = next(self._kept)
        random_state.restore()
        return batch

    def _start_pass(self) -> None:
        self._at_pass_start = SavedState(sources=[self._source])
        super()._start_pass()

    def mark(self) -> Callable[[], None]:
        """Return a function that comes back here. It leaves the random state for the caller to restore."""
        if self._kept is not None:
            self._kept, spare = itertools.tee(self._kept)
            return lambda: setattr(self, "_kept", spare)
        at_pass_start, passes, taken = self._at_pass_start, self._passes, self._taken

        def rewind() -> None:
            self._pass, self._passes = iter(()), max(passes - 1, 0)
            if at_pass_start:
                at_pass_start.restore()
            for _ in range(taken):
                next(self)

        return rewind
