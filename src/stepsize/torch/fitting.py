"""`fit`: from a model to a trained model, in one call."""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from stepsize.search.judging import evidence
from stepsize.search.progress import RunProgress
from stepsize.search.result import FINAL_DRAWS, TuneResult
from stepsize.search.tuning import TuneOptions
from stepsize.torch.also import TorchResult, rebatched
from stepsize.torch.guarding.folder import FitFolder
from stepsize.torch.guarding.guard import MAX_RESCUES
from stepsize.torch.guarding.position import PlacedStream
from stepsize.torch.guarding.rescuer import Rescue, Rescuer
from stepsize.torch.guarding.state import State
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.searches import tune_loop
from stepsize.torch.training.loop import Loop, Loss, Optimizers, device_of
from stepsize.torch.training.processes import Readback, anywhere
from stepsize.torch.training.session import Session
from stepsize.trials import TrialStopped, processes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRETCH = 32  # Updates between two looks at the clock.
_LEAST_SECONDS, _SHARE_OF_TIME = 2.0, 0.01  # Between checkpoints, and for them.
_AT_ONCE = 1e-9  # Seconds.


@dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """A finished run. Print it for a summary.

    Attributes:
        search: The search that chose its settings.
        losses: The training loss of each update.
        score: That of the trained model.
        rescues: Each time that the guard went back.
    """

    search: TorchResult
    losses: NDArray[np.float64]
    score: float
    rescues: tuple[Rescue, ...]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the training loss, and the rescues."""
        from stepsize.report.tuning import draw_fit

        return draw_fit(self.losses, [(each.back_to, each.update) for each in self.rescues], ax)

    def __repr__(self) -> str:
        search = str(self.search).removesuffix(f"\n{self.search.code}")
        trained = f"Trained for {len(self.losses):,} updates, to a {self.search.metric or 'score'} of {self.score:.6g}."
        return "\n".join([search, *map(str, self.rescues), trained])


def fit(  # noqa: D417
    model: nn.Module,
    optimizer: Optimizers,
    loss: Loss,
    train_batches: Iterable[Any],
    valid_batches: Iterable[Any] | None = None,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    seed: int = 0,
    score: Callable[[Any], Any] | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    autocast: torch.dtype | bool = False,
    **options: Unpack[TuneOptions],
) -> FitResult:
    """Search, apply the result, and train the model in place under a `Guard`. It is left in eval mode.

    The arguments are those of `stepsize.torch.tune` for a live model. With several processes, call it in each.

    Args:
        folder: Where the journal and checkpoints go. The same call then goes on from there, after any crash.

    Raises:
        ValueError: The search was inconclusive. The model is then as it was.
        RunLostError: The run kept breaking down.
    """
    if options.keys() & {"dry_run", "max_size"} or len(options.get("sizes") or ()) > 1:
        raise ValueError(
            "fit trains one model: for sizes= or dry_run=, call ss.torch.tune, and pass its result as past=."
        )
    loop = Loop(model, optimizer, loss, train_batches, valid_batches, score, accumulate, clip, autocast)
    loop.check_scorable()
    with nullcontext(None) if folder is None else FitFolder(Path(folder), loop) as kept:
        if kept:
            options["journal"] = options.get("journal") or kept.journal
            if kept.done:  # The search only checks that the job is the same: more trials would change the run.
                options["time_limit"] = _AT_ONCE
        search = tune_loop(loop, options, epochs=epochs, steps=steps, budget=budget, seed=seed, is_guarded=True)
        if search.cancelled:
            raise KeyboardInterrupt
        if not search.conclusive:
            raise ValueError(f"Nothing was trained, since the search is inconclusive: {search.reason}")
        if kept:
            kept.settle({"schedule": str(search.schedule), "values": search.values, "budget": budget})
    search.apply(optimizer)
    with processes.together(), torch.enable_grad():
        run = FullRun(loop, search, kept, may_rise=_may_rise(search))
        with RunProgress(run.total, options.get("progress")) as bar:
            run.train(bar)
        final = run.session.evaluate(options.get("metric"))
    return FitResult(search, np.array(run.losses), final, tuple(run.rescuer.rescues))


def _may_rise(search: TuneResult) -> bool:
    """Whether the trials' training loss rose as their score improved."""
    own = evidence.by_recipe(search.settings, search.trials)[search.recipe]
    return evidence.posterior(search.settings, own, search.maximize, FINAL_DRAWS).job.contrary


class FullRun:
    """Trains under a guard. With a folder, it saves checkpoints there, and goes on from the latest."""

    def __init__(self, loop: Loop, search: TuneResult, folder: FitFolder | None, *, may_rise: bool | None) -> None:
        schedule, batches = search.trial().schedule, rebatched(loop.train_batches, search.values.get("batch_size"))
        self.total, self.losses = schedule.total or 0, list[float]()
        self.session, self._readback, self._folder = Session(loop), Readback(), folder
        self.session.seed(search.settings.seed)
        self._batches = PlacedStream(batches, device_of(loop.model))
        self._scheduler = Scheduler(loop.optimizer, schedule, check_pace=False)
        self._state = State(loop.model, loop.optimizers, self.session.scaler)
        self.rescuer = Rescuer(self._state, self._scheduler, None, MAX_RESCUES, may_rise)
        self._next_save = time.monotonic() + _LEAST_SECONDS
        if folder and (saved := folder.begin_run(self._state)):
            self.losses, parts = saved
            self._scheduler.load_state_dict(parts["scheduler"])
            self.rescuer.load_state_dict(parts["guard"])
            self._beware()
            if len(self.losses) < self.total:
                self._batches.go_to(parts["position"])

    def train(self, bar: RunProgress) -> None:
        """Take the updates that remain."""
        while (done := len(self.losses)) < self.total:
            self._train(min(_STRETCH, self.total - done))
            bar.count(len(self.losses), self.losses[-_STRETCH:])
            is_due = self._folder and anywhere(time.monotonic() > self._next_save) and self.rescuer.is_calm
            if is_due or len(self.losses) == self.total:
                self.rescuer.take([], with_weights=True)
                self._save()

    def _train(self, count: int) -> None:
        update, add, judge = self.session.update, self._readback.add, self._judge
        for _ in range(count):
            try:
                judge(add(update(self._batches, self._scheduler)))
            except TrialStopped:  # The loss raised an error in place of returning NaN.
                self.losses += [*self._readback.flush(), math.nan]
                self._scheduler.step()
                self.rescuer.after_an_error()
        judge(self._readback.flush())

    def _judge(self, losses: list[float]) -> None:
        if losses:
            self.losses += losses
            if self.rescuer.take(losses):
                self._beware()

    def _beware(self) -> None:
        """Data that had one bad batch may have one in each epoch, which would use up the rescues."""
        self.session.skips_bad_batches = any(each.cause == "not finite" for each in self.rescuer.rescues)

    def _save(self) -> None:
        if self._folder:
            started = time.monotonic()
            parts = {"scheduler": self._scheduler.state_dict(), "guard": self.rescuer.state_dict()}
            self._folder.save(self._state, self.losses, parts | {"position": self._batches.position()})
            self._next_save = (now := time.monotonic()) + max((now - started) / _SHARE_OF_TIME, _LEAST_SECONDS)
