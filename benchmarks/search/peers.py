"""Other ways of choosing a rate, at their defaults. Every peak is judged under the same schedule as stepsize's."""

import contextlib
import io
import json
import logging
import math
import tempfile
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.search import corpus, jobs, replay
from benchmarks.search.record import SCHEDULE
from benchmarks.search.tables import Pick

CACHE = Path(__file__).parents[1] / ".cache" / "peers"


class Wrapped(nn.Module):
    """A job as the finders want it: a model, and a criterion that takes its output. The criterion does all the work."""

    def __init__(self, job, seed):
        super().__init__()
        self.job, (self.model, self.optimizer) = job, jobs.build(job, seed)
        self.loader = DataLoader(list(islice(job.batches(seed), 120)), batch_size=None)

    def forward(self, x):
        return x

    def criterion(self, x, y):
        return self.job.loss(self.model, (x, y))


def lightning(wrapped, folder):
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.lr = wrapped.model, 1e-3

        def training_step(self, batch, _):
            return wrapped.criterion(*batch)

        def configure_optimizers(self):
            return wrapped.job.optimizer(wrapped.optimizer.param_groups[0]["params"], lr=self.lr)

    trainer = lightning.Trainer(default_root_dir=folder, logger=False, max_epochs=1, enable_progress_bar=False)
    finder = Tuner(trainer).lr_find(Module(), wrapped.loader)
    return finder.suggestion(), len(finder.results["lr"])


def torch_lr_finder(wrapped, folder):
    from matplotlib import pyplot
    from torch_lr_finder import LRFinder

    wrapped.optimizer.param_groups[0]["lr"] = 1e-7
    finder, peak = LRFinder(wrapped, wrapped.optimizer, wrapped.criterion), None
    finder.range_test(wrapped.loader)
    with contextlib.suppress(RuntimeError, ValueError, TypeError):  # It may have too few points to suggest from.
        _, peak = finder.plot(ax=pyplot.subplots()[1])
    pyplot.close("all")
    return peak, len(finder.history["lr"])


def fastai(wrapped, folder):
    import fastai.callback.schedule  # noqa: F401  (Adds lr_find to Learner.)
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner

    loaders = DataLoaders(wrapped.loader, wrapped.loader)
    learner, peak = Learner(loaders, wrapped, wrapped.criterion, wrapped.optimizer, path=folder), None
    with contextlib.suppress(IndexError):  # Likewise.
        peak = learner.lr_find(show_plot=False).valley
    return peak, len(learner.recorder.lrs)


def prodigy(job, seed):
    from prodigyopt import Prodigy

    model, _ = jobs.build(job, seed)
    optimizer = Prodigy([weight for weight in model.parameters() if weight.requires_grad])
    list(jobs.updates(job, model, optimizer, SCHEDULE.with_peak(1).over(job.steps), seed, job.steps))
    return job.validate(model)


def schedule_free(job, seed):
    """It needs no decay, gets the same warm-up, and has its batch norms refreshed as its authors ask."""
    from schedulefree import AdamWScheduleFree

    model, _ = jobs.build(job, seed)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = AdamWScheduleFree(weights, warmup_steps=job.steps // 5)
    optimizer.train()
    list(jobs.updates(job, model, optimizer, lambda t: optimizer.defaults["lr"], seed, job.steps))
    optimizer.eval()
    with torch.no_grad():
        for batch in islice(job.batches(seed), 50):
            job.loss(model, batch)
    return job.validate(model)


def optuna(stored, seed):
    """TPE with Hyperband over five decades, replayed. It prunes at a ninth and a third, and keeps its best run."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spent = 0.0

    def objective(trial):
        nonlocal spent
        row = stored.row(stored.steps, seed, math.log2(trial.suggest_float("peak", 3e-5, 3, log=True)))
        for ninths, score in ((1, row[corpus.EARLY]), (3, row[corpus.MIDDLE]), (9, row[corpus.SCORE])):
            if not math.isfinite(score):
                spent += row[corpus.UPDATES] / stored.steps
                return math.inf
            trial.report(stored.sign * score, ninths)
            if ninths < 9 and trial.should_prune():
                spent += ninths / 9
                raise optuna.TrialPruned
        spent += 1
        return stored.sign * score

    pruner, sampler = optuna.pruners.HyperbandPruner(1, 9), optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(study_name=f"seed {seed}", sampler=sampler, pruner=pruner)
    for runs in (4, 8, 12):
        while spent < runs - 0.5:
            study.optimize(objective, n_trials=1)
        yield replay.pick(f"Optuna, {runs} runs", stored, study.best_params["peak"], spent)


FINDERS = {"Lightning lr_find": lightning, "torch-lr-finder": torch_lr_finder, "fastai lr_find": fastai}
OPTIMIZERS = {"Prodigy": prodigy, "Schedule-Free AdamW": schedule_free}


def _measure(stored):
    """The optimizers, which take a whole run each, get one seed."""
    job, sink = jobs.JOBS[stored.name], io.StringIO()
    for seed in corpus.SEEDS:
        for method, finder in FINDERS.items():
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.redirect_stdout(sink),
                contextlib.redirect_stderr(sink),
            ):
                peak, updates = finder(Wrapped(job, seed), folder)
            yield replay.pick(method, stored, peak, 1 + updates / job.steps)
        yield from optuna(stored, seed)
    for method, run in OPTIMIZERS.items():
        yield replay.pick(method, stored, None, 1)._replace(regret=stored.regret_of(run(job, 0)))


def picks(stored):
    """All peers' picks on a job; measured once, and then read from the cache."""
    if not (path := CACHE / f"{stored.name}.json").exists():
        torch.set_num_threads(1)
        logging.disable(logging.ERROR)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(list(_measure(stored))))
    return [Pick(*fields) for fields in json.loads(path.read_text())]
