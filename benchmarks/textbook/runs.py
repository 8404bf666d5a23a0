"""Training runs, kept on disk, and the grid that gives each schedule its own peak."""

import hashlib
import json
import math
import tempfile
import time
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from statistics import mean

import torch
from torch import optim
from torch.nn import functional as F

import stepsize as ss
from benchmarks import data, models
from benchmarks.search.jobs import Job, build, momentum

CACHE = Path(__file__).parents[1] / ".cache" / "textbook"
SEEDS = (0, 1, 2)
adamw = partial(optim.AdamW, betas=(0.9, 0.99), fused=True)
JOBS = {
    "fashion": Job(data.clothes, partial(models.dense, 196, 128, 64, 10), momentum, 2000, 64),
    "small fashion": Job(
        partial(data.clothes, count=4_000), partial(models.dense, 196, 128, 64, 10), momentum, 2000, 64
    ),
    "transformer": Job(data.text, partial(models.text_transformer, True, 2), adamw, 400, 16),
    "post-norm": Job(data.text, partial(models.text_transformer, False, 6), adamw, 300, 8),
}
FIRST_PEAK = {"fashion": 0.08, "small fashion": 0.04, "transformer": 0.02, "post-norm": 0.005}
seconds_spent = {}


def cached(function):
    """Keep a function's results by the text of its arguments. Delete `CACHE` after changing a job."""

    @wraps(function)
    def look_up(*arguments):
        path = CACHE / f"{hashlib.sha256(repr((function.__name__, arguments)).encode()).hexdigest()[:24]}.json"
        if not path.exists():
            started = time.process_time()
            entry = {"result": function(*arguments), "seconds": time.process_time() - started}
            CACHE.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(entry))
        entry = json.loads(path.read_text())
        seconds_spent[path] = entry["seconds"]
        return entry["result"]

    return look_up


def fit(job, schedule, seed, *, until=None, folder=None):
    """Train at the batch size that the schedule records. Every batch size meets the samples in the same order."""
    model, optimizer = build(job, seed)
    scheduler = ss.torch.Scheduler(optimizer, schedule)
    snapshots = folder and ss.torch.Snapshots(model, scheduler, folder)
    sizes = ss.constant(schedule.span.samples_per_step or job.batch).over(schedule.total)
    x, y = job.data()[0]
    sampler = ss.torch.GrowingBatchSampler(x, schedule if isinstance(schedule, ss.grow_batch) else sizes, seed=seed)
    for rows in map(torch.tensor, islice(sampler, until)):
        loss = job.criterion(model(x[rows]), y[rows])
        if not loss.isfinite():
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if snapshots:
            snapshots.step()
    return model


@torch.no_grad()
def score(job, predict):
    """Score a function that returns logits or log-probabilities on the validation set."""
    x, y = job.data()[1]
    logits = predict(x)
    loss = F.cross_entropy(logits, y).item()
    return {
        "loss": loss if math.isfinite(loss) else math.inf,
        "accuracy": (logits.argmax(1) == y).float().mean().item(),
    }


@cached
def run(name, schedule, seed):
    return score(JOBS[name], fit(JOBS[name], schedule, seed).eval())


@cached
def ensemble_run(name, schedule, seed):
    job = JOBS[name]
    with tempfile.TemporaryDirectory() as folder:
        model = fit(job, schedule, seed, folder=folder)
        every, last_two = (
            ss.torch.Ensemble(model, folder, last=last, probabilities=lambda logits: logits.softmax(1))
            for last in (None, 2)
        )
        return {
            "ensemble": score(job, lambda x: every(x).log()),
            "its best member": min((score(job, member) for member in every), key=lambda each: each["loss"]),
            "its last two members": score(job, lambda x: last_two(x).log()),
        }


@cached
def noise_scale_at(name, schedule, share):
    job = JOBS[name]
    model = fit(job, schedule, SEEDS[0], until=round(share * schedule.total))
    found = ss.torch.noise_scale(model, lambda model, xy: job.criterion(model(xy[0]), xy[1]), job.batches(0), count=256)
    return [found.value, *found.interval]


def summary(scores):
    """Return the mean over seeds, and half the range of the loss."""
    losses = [each["loss"] for each in scores]
    spread = (max(losses) - min(losses)) / 2
    return {"loss": mean(losses), "spread": spread, "accuracy": mean(each["accuracy"] for each in scores)}


def trial(name, schedule):
    scores = [run(name, schedule, seed) for seed in SEEDS]
    return {"peak": schedule.peak, "updates": schedule.total, **summary(scores)}


def ensemble_trial(name, schedule, part="ensemble"):
    return {"peak": schedule.peak, **summary([ensemble_run(name, schedule, seed)[part] for seed in SEEDS])}


def tuned(name, schedule, start=None, judge=trial):
    """Walk a factor-2 grid to a peak whose mean loss beats both its neighbours'."""
    peak = start or FIRST_PEAK[name]
    while True:
        around = [judge(name, schedule.with_peak(peak * factor)) for factor in (0.5, 1, 2)]
        best = min(around, key=lambda each: each["loss"])
        if best is around[1]:
            return best
        peak = best["peak"]
