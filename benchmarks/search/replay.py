"""stepsize's searches, replayed on the corpus."""

import math
import warnings

import numpy as np

import stepsize as ss
from benchmarks.search import corpus
from benchmarks.search.tables import Pick
from stepsize.search import ranging

SEARCHES = {
    "tune, budget 1.5": {"budget": 1.5},
    "tune, budget 0.5": {"budget": 0.5},
    "tune, budget 0.2": {"budget": 0.2},
}
CONDITIONS = {
    "scores alone": {"budget": 1.5, "reports": False, "steps_per_epoch": None},
    "start-up a tenth of a run": {"budget": 1.5, "start_up": 0.1},
    "from the optimizer's default rate": {"budget": 1.5, "start": True},
}


def pick(method, job, peak, cost, interval=None):
    """Judge a peak by the stored full runs. An interval is allowed the half octave to which the best is known."""
    holds = interval and math.log2(interval[0]) - 0.5 <= job.best[0] <= math.log2(interval[1]) + 0.5
    return Pick(method, job.name, "awkward" if job.awkward else "supervised", cost, job.regret(peak), holds)


def searches(job, methods=SEARCHES):
    """The direction of the score is never given, and a search that declines counts as a regret of 100%."""
    for method, options in methods.items():
        for seed in corpus.SEEDS:
            if result := job.tune(seed, **options | ({"start": job.usual} if options.get("start") else {})):
                yield pick(method, job, result.peak, 1 + result.cost, result.interval)


def range_tests(job):
    for losses in job.sweeps:
        run = ranging.planned_run(100, job.steps, job.steps_per_epoch)
        rates, updates = corpus.SWEPT[: len(losses)], 2 * len(losses)
        with warnings.catch_warnings(action="ignore"):
            result = ranging.read_curve(rates, losses, run, run_steps=job.steps, planned=50, updates=updates)
        yield pick("range test", job, result.suggestion, 1 + updates / job.steps)


def peaks_named_in_noise(count=200):
    """The share of searches that name a peak although the score is noise, normal or heavy-tailed, around a trend."""
    named = 0
    for seed in range(count):
        random = np.random.default_rng(seed)

        def train(trial, random=random, trend=(0, 0.3, 30)[seed % 3], heavy=seed % 2):
            noise = random.standard_t(3) if heavy else random.normal()
            return 0 * trial.peak + 1 + trend * trial.steps**-0.3 + 0.03 * noise

        with warnings.catch_warnings(action="ignore"):
            named += ss.tune(train, 2000).conclusive
    return named / count
