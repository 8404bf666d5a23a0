"""How long should I train? The final score at several lengths, from one WSD run with branches."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stepsize.schedules import Schedule, parse, wsd
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.batches import RewindableStream
from stepsize.torch.training.loop import Loop, Loss, Optimizers
from stepsize.torch.training.session import training
from stepsize.trials import TrialStopped, processes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class HorizonResult:
    """The outcome of a horizon sweep.

    Attributes:
        scores: The final score by length in updates.
        schedules: By length, the schedule with which a separate run gives that score.
        updates: The updates spent.
    """

    scores: dict[int, float]
    schedules: dict[int, Schedule]
    updates: int

    @property
    def cost(self) -> float:
        """The updates spent, as a share of what separate runs would take."""
        return self.updates / sum(self.scores)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the final score against the length."""
        from stepsize.report.tuning import draw_horizons

        return draw_horizons(self.scores, ax)

    def __repr__(self) -> str:
        rows = (f"{steps:>12,} updates: {score:.6g}" for steps, score in self.scores.items())
        return "\n".join([*rows, f"This took {self.cost:.0%} of the updates of separate runs."])


def horizon_sweep(  # noqa: D417
    model: nn.Module,
    optimizer: Optimizers,
    loss: Loss,
    train_batches: Iterable[Any],
    valid_batches: Iterable[Any] | None = None,
    *,
    lengths: Iterable[int | str],
    schedule: Schedule | str = "wsd(warmup=5%)",
    seed: int = 0,
    score: Callable[[Any], Any] | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    autocast: torch.dtype | bool = False,
) -> HorizonResult:
    """Get the final score of runs of several lengths, by branching a cooldown for each from one stable run.

    The scores equal those of separate runs that start from `torch.manual_seed(seed)`. The model and optimizer are
    left as they were. Other arguments are those of `stepsize.torch.tune`.

    Args:
        lengths: The runs' lengths, in updates or epochs (`"3ep"`).
        schedule: A `wsd` schedule; without a peak it uses the optimizer's rate. All runs share one warm-up, so a
            share refers to the shortest.
    """
    loop = Loop(model, optimizer, loss, train_batches, valid_batches, score, accumulate, clip, autocast)
    loop.check_scorable()
    if not isinstance(recipe := parse(schedule), wsd):
        raise ValueError(f"Runs can share a trunk only under a wsd() schedule, not {recipe}.")
    runs = [recipe.over(length, steps_per_epoch=loop.steps_per_epoch) for length in lengths]
    if not runs:
        raise ValueError("lengths is empty: list the lengths to compare, such as [1000, 2000, 4000].")
    warmup = min(run.warmup_steps for run in runs)
    by_length = {run.total or 0: run.replace(warmup=warmup) for run in sorted(runs, key=lambda run: run.total or 0)}

    scores, position, updates = dict.fromkeys(by_length, math.nan), 0, 0
    # A trunk that blows up ends all the longer runs.
    with processes.together(), training(loop, seed) as session, suppress(TrialStopped):
        batches = RewindableStream(train_batches)
        for length, run in by_length.items():
            scheduler = Scheduler(optimizer, run, start=position)
            for _ in range(position, run.cooldown_start):
                updates += 1
                session.update(batches, scheduler)
            position = run.cooldown_start
            with ExitStack() as back_to_trunk, suppress(TrialStopped):
                if length < max(by_length):
                    back_to_trunk.enter_context(session.branch())
                    back_to_trunk.callback(batches.mark())
                for _ in range(position, length):
                    updates += 1
                    session.update(batches, scheduler)
                if math.isfinite(final := session.evaluate()):
                    scores[length] = final
    return HorizonResult(scores, dict(by_length), updates)
