"""Runs of the corpus's jobs that go wrong, each under one kind of protection."""

import logging
import math
import statistics
import warnings
from collections import deque

import torch
from torch import nn

import stepsize as ss
from benchmarks.search import corpus, jobs
from benchmarks.search.tables import Pick

MISHAPS = {"8×": 8, "16×": 16, "32×": 32, "a NaN batch": 1}
SKIPPED_DEVIATIONS, SKIPPING_WINDOW = 6, 128


def run(job, peak, seed, protection, spoilt=None):
    """Return the final score and the rescues. The update `spoilt` has a loss of NaN."""
    model, optimizer = jobs.build(job, seed)
    weights = optimizer.param_groups[0]["params"]
    scheduler = ss.torch.Scheduler(optimizer, ss.linear(peak, warmup="20%").over(job.steps))
    guard = ss.torch.Guard(model, optimizer, scheduler) if protection == "Guard" else None
    norms, clip = deque(maxlen=SKIPPING_WINDOW), 1.0 if protection == "clipping at 1" else job.clip
    try:
        for update, batch in zip(range(job.steps), job.batches(seed), strict=False):
            loss = job.loss(model, batch) * (math.nan if update == spoilt else 1)
            loss.backward()
            if clip or protection == "skipping outliers":
                norm = nn.utils.clip_grad_norm_(weights, clip or math.inf).item()
            if protection != "skipping outliers" or _is_usual(norm, norms):
                optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if guard:
                guard.check(loss)
            elif not weights[0].isfinite().all():
                return math.nan, []
    except ss.torch.RunLostError:
        pass
    except RuntimeError, ValueError:  # A loss that rejects NaN.
        return math.nan, []
    return job.validate(model), guard.rescues if guard else []


def _is_usual(norm, earlier):
    """Whether a gradient's norm is within six deviations of the recent ones, as OLMo's skip-step optimizer asks."""
    if not math.isfinite(norm):
        return False
    limit = math.inf
    if len(earlier) > SKIPPING_WINDOW // 8:
        mean = statistics.fmean(earlier)
        limit = mean + SKIPPED_DEVIATIONS * math.sqrt(max(math.sumprod(earlier, earlier) / len(earlier) - mean**2, 0))
    earlier.append(norm)
    return norm <= limit


def _quietly():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def mishaps(name, protections):
    _quietly()
    job, stored, picks = jobs.JOBS[name], corpus.load()[name], []
    for seed, (mishap, factor) in enumerate(MISHAPS.items()):
        for protection in protections:
            spoilt = job.steps // 2 if factor == 1 else None
            score, rescues = run(job, factor * 2.0 ** stored.best[0], seed % 3, protection, spoilt)
            picks.append(Pick(protection, name, mishap, len(rescues), stored.regret_of(score)))
    return picks


def false_rescues(name):
    """The rescues of runs at the best peak, on seeds that the guard's design has not seen."""
    _quietly()
    return [run(jobs.JOBS[name], 2.0 ** corpus.load()[name].best[0], seed, "Guard")[1] for seed in (3, 4)]


class Epochs:
    """A job's endless batches, with the length of one pass."""

    def __init__(self, job, seed):
        self.job, self.seed = job, seed

    def __len__(self):
        return self.job.steps_per_epoch

    def __iter__(self):
        return self.job.batches(self.seed)


def fitted(name, seed):
    _quietly()
    job, stored = jobs.JOBS[name], corpus.load()[name]
    model, optimizer = jobs.build(job, seed)
    try:
        run = ss.torch.fit(
            model, optimizer, job.loss, Epochs(job, seed), steps=job.steps, seed=seed, score=job.validate, clip=job.clip
        )
        regret, rescues = stored.regret_of(run.score), len(run.rescues)
    except ValueError, ss.torch.RunLostError:
        regret, rescues = 1.0, 0
    return Pick("fit", name, "awkward" if stored.awkward else "supervised", rescues, regret)
