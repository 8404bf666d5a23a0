"""A live model, or a function that builds one, as a training function for a search."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from stepsize.search.journal.identity import digest
from stepsize.torch.also import configure, rebatched
from stepsize.torch.scheduling.layout import Layout
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.batches import Stream
from stepsize.torch.training.loop import Loop, Optimizers
from stepsize.torch.training.restoring import SavedState, untouched
from stepsize.torch.training.session import starting_state, training
from stepsize.trials import Trial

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
class LiveJob:
    """Trains a loop from its present state, which is copied once for all trials."""

    loop: Loop
    metric: str | None
    layout: Layout | None
    _start: SavedState | None = field(default=None, init=False)

    def __call__(self, trial: Trial) -> float:
        """Run a trial, and return its score."""
        self._start = self._start or starting_state(self.loop)
        with training(self.loop, trial.seed, self._start) as session:
            configure(self.loop.optimizers, self.layout, values := dict(trial.values))
            batches = Stream(rebatched(self.loop.train_batches, values.get("batch_size")))
            scheduler = Scheduler(self.loop.optimizer, trial.schedule)
            for _ in range(trial.steps):
                trial.report(session.update(batches, scheduler))
            return session.evaluate(self.metric)

    def identity(self) -> dict[str, str]:
        """Digest the options, since one such as clipping may not show in the short trial that checks a journal."""
        return {name: digest(getattr(self.loop, name)) for name in ("accumulate", "clip", "autocast")}


@dataclass
class BuiltJob(LiveJob):
    """Trains a new model in each trial, with the rest of a loop."""

    build: Build = field(kw_only=True)

    def __call__(self, trial: Trial) -> float:
        """Run a trial, and return its score."""
        with built(self.build, trial.size, trial.seed) as (model, optimizer):
            loop = replace(self.loop, model=model, optimizer=optimizer)
            return LiveJob(loop, self.metric, self.layout and self.layout.for_model(model, loop.groups))(trial)
