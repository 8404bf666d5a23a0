"""`tune` and `range_test` on a live model and optimizer."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Unpack, cast

import torch
from torch import nn

from stepsize import search
from stepsize.search import RangeTestResult
from stepsize.search.also.sizes import read_sizes
from stepsize.search.ranging import planned_run, read_curve, sweep_schedule
from stepsize.search.settings import DEFAULT_RECIPE
from stepsize.search.tuning import TuneOptions
from stepsize.torch.also import TorchResult, todays_values
from stepsize.torch.jobs import Build, BuiltJob, LiveJob, built
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.batches import Stream
from stepsize.torch.training.loop import Loop, Loss, Optimizers
from stepsize.torch.training.optimizers import check_rate_sets_step
from stepsize.torch.training.processes import mean
from stepsize.torch.training.session import training
from stepsize.trials import Trial, TrialStopped, processes

_PROBE_BATCHES = 4
_PROBES = 50  # Four forward passes at every second update cost about half as much as the updates.
_LEAST_FALL = 0.05  # Of the spread between batches.


def tune(
    model: nn.Module | Build,
    optimizer: Optimizers | Loss | None = None,
    loss: Loss | Iterable[Any] | None = None,
    train_batches: Iterable[Any] | None = None,
    valid_batches: Iterable[Any] | None = None,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    budget: float | None = None,
    seed: int = 0,
    score: Callable[[Any], Any] | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    autocast: torch.dtype | bool = False,
    dry_run: bool = False,
    **options: Unpack[TuneOptions],
) -> TorchResult:
    """Find the best peak rate for training a model from its present state, and leave that state as it was.

    With `sizes`, one function takes the place of the first two arguments: `tune(build, loss, train_batches, ...)`.
    `build(size)` returns a new model and its optimizer.

    With several processes, as under DDP or FSDP, call it in each.

    Args:
        model: The model, on its device.
        optimizer: Its optimizer, or a list of them. The groups keep the ratios between their rates.
        loss: `loss(model, batch)` returns the batch's mean loss. Batches are moved to the model's device first.
        train_batches: A `DataLoader`, a list or an endless iterator of batches of any type.
        valid_batches: Batches whose mean loss is a trial's score.
        epochs: The length of the full run, in passes over `train_batches`.
        steps: The length of the full run in updates, in place of `epochs`.
        budget: The most that all trials may cost together, in full runs: by default, as for `stepsize.tune`.
        seed: Seeds data order and dropout in every trial.
        score: `score(model)` in place of the validation loss. It is called in eval mode, without gradients.
        accumulate: Batches in an update.
        clip: The largest gradient norm.
        autocast: `torch.bfloat16` (or True), or `torch.float16`, which brings a gradient scaler.
        dry_run: Return the `Plan` and run nothing.
        **options: Those of `stepsize.tune`: `schedule`, `maximize`, `metric`, `journal`, `workers` and so on. `also`
            needs only names: `"weight_decay"`, `"momentum"`, `"beta2"` or another of the optimizer's, `"warmup"`,
            `"batch_size"`, and `"groups"` for the ratios between the groups' rates.
    """
    build, given = None, [model, optimizer, loss, train_batches, valid_batches]
    if callable(model) and not isinstance(model, nn.Module):
        build, sizes = model, read_sizes(options.get("sizes"))
        if not sizes:
            raise ValueError("A function that builds the model needs sizes=, as in sizes={'small': 3e7, 'xl': 1.3e9}.")
        with built(build, sizes[0].label, seed) as smallest:
            given = [*smallest, *(each for each in given[1:] if each is not None), None, None]
    elif len(options.get("sizes") or ()) > 1:
        raise ValueError("With sizes=, give a function in place of the model and optimizer: build(size) returns both.")
    loop = Loop(*cast("list[Any]", given[:5]), score, accumulate, clip, autocast)  # type: ignore[call-arg]
    return tune_loop(loop, options, epochs=epochs, steps=steps, budget=budget, seed=seed, build=build, dry_run=dry_run)


def tune_loop(
    loop: Loop,
    options: TuneOptions,
    *,
    epochs: float | None,
    steps: int | None,
    budget: float | None,
    seed: int,
    build: Build | None = None,
    dry_run: bool = False,
    is_guarded: bool = False,
) -> TorchResult:
    """Run the search for `tune` or `fit`."""
    loop.check_scorable()
    if loop.score is None and (options.get("metric") or options.get("maximize")):
        raise ValueError("metric= and maximize= describe a score of your own: pass score=lambda model: ... too.")
    per_epoch = loop.steps_per_epoch
    if (epochs is None) == (steps is None):
        raise ValueError("Give the length of the full run as either epochs= or steps=.")
    if epochs is not None and per_epoch is None:
        raise ValueError("The training batches have no length, so an epoch has none: pass steps=.")
    total = DEFAULT_RECIPE.over(steps, epochs=epochs, steps_per_epoch=per_epoch).total or 0
    options["steps_per_epoch"] = options.get("steps_per_epoch") or per_epoch
    if loop.score is None:
        options["maximize"] = False
    options["also"], layout = todays_values(loop, also := options.get("also"))
    if isinstance(options.get("executor"), ThreadPoolExecutor):
        raise ValueError("Threads would train one model at once: use workers=, or an executor of processes.")
    metric = options.get("metric")
    job = BuiltJob(loop, metric, layout, build=build, also=also) if build else LiveJob(loop, metric, layout, is_guarded)
    result: Any = search.tune(job, total, budget, seed, dry_run=dry_run, **options)
    return result if dry_run else TorchResult(**vars(result), layout=layout)


def range_test(
    model: nn.Module,
    optimizer: Optimizers,
    loss: Loss,
    batches: Iterable[Any],
    steps: int = 100,
    *,
    start: float = 1e-7,
    end: float = 10.0,
    mode: str = "exponential",
    seed: int = 0,
    run_steps: int | None = None,
    steps_per_epoch: int | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    autocast: torch.dtype | bool = False,
) -> RangeTestResult:
    """Train briefly at a rising rate, suggest a peak, and leave the model and optimizer as they were.

    The loss is followed on the same four batches throughout, so the curve is free of batch noise. The arguments
    are those of `stepsize.range_test` and of `stepsize.torch.tune`; `steps_per_epoch` comes from `batches`.
    """
    loop = Loop(model, optimizer, loss, batches, accumulate=accumulate, clip=clip, autocast=autocast)
    for each in loop.optimizers:
        check_rate_sets_step(each)
    trial = Trial(schedule := sweep_schedule(steps, start, end, mode), scratch=True)
    job = planned_run(trial.steps, run_steps, steps_per_epoch or loop.steps_per_epoch)
    every = max(trial.steps // _PROBES, 1)
    rates, curve = [], []
    with processes.together(), training(loop, seed) as session, suppress(TrialStopped):
        stream, scheduler = Stream(batches), Scheduler(optimizer, schedule)
        probes = [next(stream) for _ in range(_PROBE_BATCHES)]
        for t in range(trial.steps):
            try:
                training_loss = mean(session.update(stream, scheduler).item())
                if (trial.steps - 1 - t) % every == 0:
                    session.seed(seed)  # The same dropout masks each time.
                    curve.append(session.mean_loss(probes))
                    rates.append(schedule(t))
                    session.seed(seed + t + 1)
            except TrialStopped:  # The loss raised an error in place of returning NaN.
                curve.append(math.nan)
                rates.append(schedule(t))
                break
            trial.report(training_loss)
    early = [value for value in trial.losses[: trial.steps // 10] if math.isfinite(value)]
    with warnings.catch_warnings(action="ignore" if processes.rank() else None):
        return read_curve(
            rates,
            curve,
            job,
            run_steps=run_steps,
            planned=math.ceil(trial.steps / every),
            updates=len(trial.losses),
            least_fall=_LEAST_FALL * statistics.pstdev(early) if early else 0.0,
        )
