"""The ways of choosing a rate that are compared. Each returns its choices as `Choice`s."""

import contextlib
import io
import math
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

import stepsize as ss
from benchmarks.search.jobs import build, validation_loss
from benchmarks.search.reference import recipe


class Choice(NamedTuple):
    label: str
    peak: float | None
    cost: float
    rate: Callable | None = None
    """The schedule to judge. Left out, it is the usual recipe at `peak`."""
    details: dict | None = None


def _tune(job, seed, budget, reports=True):
    in_trials = 0.0

    def train(trial):
        nonlocal in_trials
        started = time.process_time()
        try:
            return validation_loss(job, trial.schedule, trial.seed, trial.steps, trial.report if reports else None)
        finally:
            in_trials += time.process_time() - started

    started = time.process_time()
    result = ss.tune(train, job.steps, budget, seed)
    details = {"interval": result.interval, "overhead": (time.process_time() - started) / in_trials - 1}
    label = f"stepsize tune, budget {budget}" + ("" if reports else ", no reports")
    return [Choice(label, result.peak, result.cost, result.schedule, details)]


def tune(job, seed):
    return _tune(job, seed, 1.5)


def tune_cheaply(job, seed):
    return _tune(job, seed, 0.3) if job.steps >= 500 else []


def tune_without_reports(job, seed):
    return _tune(job, seed, 1.5, reports=False)


def range_test(job, seed):
    model, optimizer = build(job, seed)
    started = time.process_time()
    result = ss.torch.range_test(
        model, optimizer, lambda model, batch: job.criterion(model(batch[0]), batch[1]), job.batches(seed), seed=seed
    )
    tested = time.process_time()
    for x, y in islice(job.batches(seed), 100):
        optimizer.param_groups[0]["lr"] = 1e-7
        job.criterion(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    details = {"time_ratio": (tested - started) / (time.process_time() - tested)}
    return [Choice("stepsize range test", result.suggestion, result.updates / job.steps, details=details)]


def _loader(job, seed):
    return DataLoader(list(islice(job.batches(seed), 120)), batch_size=None)


@contextlib.contextmanager
def _quiet_folder():
    sink = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        yield folder


def lightning(job, seed):
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.lr = build(job, seed)[0], 1e-3

        def training_step(self, batch, _):
            return job.criterion(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return job.optimizer(self.parameters(), lr=self.lr)

    with _quiet_folder() as folder:
        trainer = lightning.Trainer(default_root_dir=folder, logger=False, max_epochs=1, enable_progress_bar=False)
        finder = Tuner(trainer).lr_find(Module(), _loader(job, seed))
    return [Choice("Lightning lr_find", finder.suggestion(), len(finder.results["lr"]) / job.steps)]


def torch_lr_finder(job, seed):
    from matplotlib import pyplot
    from torch_lr_finder import LRFinder

    model, optimizer = build(job, seed)
    optimizer.param_groups[0]["lr"] = 1e-7
    with _quiet_folder():
        finder, peak = LRFinder(model, optimizer, job.criterion), None
        finder.range_test(_loader(job, seed))
        with contextlib.suppress(RuntimeError, ValueError, TypeError):  # It may have too few points to suggest from.
            _, peak = finder.plot(ax=pyplot.subplots()[1])
    pyplot.close("all")
    return [Choice("torch-lr-finder", peak, len(finder.history["lr"]) / job.steps)]


def fastai(job, seed):
    import fastai.callback.schedule  # noqa: F401  (Adds lr_find to Learner.)
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from fastai.optimizer import OptimWrapper

    model, optimizer = build(job, seed)
    with _quiet_folder() as folder:
        loaders = DataLoaders(_loader(job, seed), _loader(job, seed))
        learner = Learner(loaders, model, job.criterion, lambda *_, **__: OptimWrapper(opt=optimizer), path=folder)
        peak = learner.lr_find(show_plot=False).valley
    return [Choice("fastai lr_find", peak, len(learner.recorder.lrs) / job.steps)]


def optuna(job, seed):
    """TPE with Hyperband over five decades, pruning on validation loss. Its cost includes the run that it keeps."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    checks, spent = 9, 0

    def objective(trial):
        nonlocal spent
        rate = recipe(trial.suggest_float("peak", 3e-5, 3, log=True), job.steps)
        model, optimizer = build(job, seed)
        batches = job.batches(seed)
        for check in range(checks):
            for t in range(check * job.steps // checks, (check + 1) * job.steps // checks):
                x, y = next(batches)
                optimizer.param_groups[0]["lr"] = rate(t)
                optimizer.zero_grad()
                (loss := job.criterion(model.train()(x), y)).backward()
                optimizer.step()
                spent += 1
                if not torch.isfinite(loss):
                    return math.inf
            trial.report(score := job.validate(model), check + 1)
            if check + 1 < checks and trial.should_prune():
                raise optuna.TrialPruned
        return score if math.isfinite(score) else math.inf

    study = optuna.create_study(
        study_name=f"seed {seed}",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=checks),
    )
    choices = []
    for runs in (4, 8, 12):
        while spent < (runs - 0.5) * job.steps:
            study.optimize(objective, n_trials=1)
        choices.append(Choice(f"Optuna, {runs} runs", study.best_params["peak"], spent / job.steps))
    return choices


OURS = (tune, tune_cheaply, tune_without_reports, range_test)
METHODS = {method.__name__: method for method in (*OURS, lightning, torch_lr_finder, fastai, optuna)}
