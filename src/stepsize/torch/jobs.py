"""A live model, or a function that builds one, as a training function for a search."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import cloudpickle
import torch
from torch import nn

from stepsize.search.also.setting import Also
from stepsize.search.journal.identity import Identified, digest
from stepsize.torch.also import configure, rebatched, todays_values
from stepsize.torch.scheduling.layout import Layout
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.batches import Stream
from stepsize.torch.training.loop import Loop, Optimizers
from stepsize.torch.training.restoring import SavedState, untouched
from stepsize.torch.training.session import starting_state, training
from stepsize.trials import Trial, TrialNotObeyedError, TrialStopped

_MOST_GPUS = 64
_USUAL_RISE = 3  # Times the first loss.
type Build = Callable[[Any], tuple[nn.Module, Optimizers]]


@contextmanager
def built(build: Build, size: Any, seed: int) -> Iterator[tuple[nn.Module, Optimizers]]:
    """Build a model and its optimizer from a seed, and leave the global random state as it was."""
    with untouched() as saved:
        saved.seed(seed)
        pair = build(size)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"The function for a size returned {pair!r:.80}: end it with `return model, optimizer`.")
        yield pair


@dataclass
class LiveJob(Identified):
    """Trains a loop from its present state, which is copied once for all trials.

    Attributes:
        is_guarded: Whether the full run will be. A trial that meets a lone bad batch then runs again without it.
    """

    loop: Loop
    metric: str | None
    layout: Layout | None
    is_guarded: bool = False
    _start: SavedState | None = field(default=None, init=False)

    def __call__(self, trial: Trial) -> float:
        """Run a trial, and return its score."""
        if not self.is_guarded:
            return self._run(trial)
        score = math.nan
        with suppress(TrialStopped):
            score = self._run(trial)
        if not _broke_without_warning(trial.losses):
            return score
        trial.losses.clear()
        trial.stopped = False
        return self._run(trial, skips_bad_batches=True)

    def _run(self, trial: Trial, *, skips_bad_batches: bool = False) -> float:
        self._start = self._start or starting_state(self.loop)
        with training(self.loop, trial.seed, self._start) as session:
            session.skips_bad_batches = skips_bad_batches
            configure(self.loop.optimizers, self.layout, values := dict(trial.values))
            batches = Stream(rebatched(self.loop.train_batches, values.get("batch_size")))
            scheduler = Scheduler(self.loop.optimizer, trial.schedule)
            trial._stopping = None  # These losses are the same in every process already.
            for loss in session.losses(batches, scheduler, trial.steps):
                trial.report(loss)
            return session.evaluate(self.metric)

    def __reduce__(self) -> tuple[Any, ...]:
        """Go to a worker whole. An optimizer's own pickling drops the attributes that its subclass has added."""
        added = [
            {name: value for name, value in vars(each).items() if not name.endswith("_hooks")}
            for each in self.loop.optimizers
        ]
        added = [{name: value for name, value in own.items() if not callable(value)} for own in added]
        torch.save((vars(self) | {"_start": None}, added), parcel := io.BytesIO(), pickle_module=cloudpickle)
        return _received, (type(self), parcel.getvalue())

    def identity(self) -> dict[str, str]:
        """Digest the options, since one such as clipping may not show in the short trial that checks a journal."""
        return {name: digest(getattr(self.loop, name)) for name in ("accumulate", "clip", "autocast")}


def _broke_without_warning(losses: Sequence[float]) -> bool:
    finite = [abs(loss) for loss in takewhile(math.isfinite, losses)]
    return len(finite) < len(losses) and max(finite[-1:], default=0) <= _USUAL_RISE * max(finite[:1], default=0)


def _received(kind: type[LiveJob], parcel: bytes) -> LiveJob:
    """A worker sees only its own GPUs, under numbers of their own."""
    devices = {f"cuda:{index}": "cuda:0" for index in range(torch.cuda.device_count(), _MOST_GPUS)}
    attributes, added = torch.load(io.BytesIO(parcel), devices, weights_only=False)
    vars(job := kind.__new__(kind)).update(attributes)
    for optimizer, own in zip(job.loop.optimizers, added, strict=True):
        vars(optimizer).update(own | vars(optimizer))
    return job


@dataclass
class BuiltJob(LiveJob):
    """Trains a new model in each trial, with the rest of a loop."""

    build: Build = field(kw_only=True)
    also: Also | None = field(kw_only=True)

    def __call__(self, trial: Trial) -> float:
        """Run a trial, and return its score."""
        with built(self.build, trial.size, trial.seed) as (model, optimizer):
            loop = replace(self.loop, model=model, optimizer=optimizer)
            self._check_alike(loop, trial.size)
            return LiveJob(loop, self.metric, self.layout and self.layout.for_model(model, loop.groups))(trial)

    def _check_alike(self, loop: Loop, size: Any) -> None:
        """One value of a setting serves all sizes, which would undo a scaling that `build` gives it, as muP's."""
        first, own = (todays_values(each, self.also)[0] for each in (self.loop, loop))
        if differing := [name for name in first if first[name] != own.get(name, first[name])]:
            name = "groups" if self.layout and differing[0] in self.layout.ratios else differing[0]
            raise TrialNotObeyedError(
                f"Size {size!r} has another {differing[0]!r} than the smallest size, so no one value suits both: "
                f"leave {name!r} out of also=, which keeps each size's own."
            )
