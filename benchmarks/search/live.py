"""Searches on real training, to confirm the replays: `python -m benchmarks.search.live [--yardstick FOLDER]`.

Each job of the corpus gets one seed. The jobs in a yardstick folder, which the priors have not seen, get three.
"""

import argparse
import json
import math
import statistics
import time
import warnings
from pathlib import Path

import torch

import stepsize as ss
from benchmarks.search import corpus, jobs, replay, tables


def choices(job, seed, own_times):
    """Yield each method's name, schedule, cost and interval."""
    for method, options in replay.SEARCHES.items():
        in_trials = 0.0

        def train(trial):
            nonlocal in_trials
            started = time.process_time()
            try:
                return jobs.final_score(job, trial.schedule, trial.seed, trial.steps, trial.report)
            finally:
                in_trials += time.process_time() - started

        started = time.process_time()
        result = ss.tune(train, job.steps, seed=seed, steps_per_epoch=job.steps_per_epoch, **options)
        own_times.setdefault(method, []).append((time.process_time() - started) / in_trials - 1)
        yield method, result.schedule, result.cost, result.interval
    model, optimizer = jobs.build(job, seed)
    run = {"run_steps": job.steps, "steps_per_epoch": job.steps_per_epoch, "clip": job.clip}
    result = ss.torch.range_test(model, optimizer, job.loss, job.batches(seed), seed=seed, **run)
    yield "range test", result.schedule, result.updates / job.steps, None


def picks(name, job, group, seeds, best_peak, best_score, own_times):
    jobs.fit(job, lambda t: 0.0, 0, steps=2)  # Loads the data outside the timings.
    for seed in seeds:
        for method, schedule, cost, interval in choices(job, seed, own_times):
            score = jobs.final_score(job, schedule, seed, job.steps) if schedule else math.nan
            regret = 1 if math.isnan(score) else (score / best_score - 1) * (-1 if job.maximize else 1)
            holds = interval and interval[0] / 2**0.5 <= best_peak <= interval[1] * 2**0.5
            print(f"{name}, seed {seed}, {method}: {schedule and schedule.peak}, {score:.6g}, {regret:.1%}", flush=True)
            yield tables.Pick(method, name, group, 1 + cost, regret, holds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--yardstick", type=Path, help="judge a folder's jobs instead: tasks.py and reference.json")
    folder = parser.parse_args().yardstick
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    found, own_times = [], {}
    if folder:
        reference = json.loads((folder / "reference.json").read_text())
        for name, job in jobs.yardstick(folder).items():
            best = reference[name]["best_peak"], reference[name]["best_loss"]
            found += picks(name, job, "yardstick", corpus.SEEDS, *best, own_times)
    else:
        for index, (name, stored) in enumerate(corpus.load().items()):
            group, best = "awkward" if stored.awkward else "supervised", (2.0 ** stored.best[0], abs(stored.best[1]))
            found += picks(name, jobs.JOBS[name], group, [index % 3], *best, own_times)
    tables.print_table(found)
    for method, shares in own_times.items():
        print(f"{method}: the search's own time is {statistics.fmean(shares):.1%} of its trials'.")


if __name__ == "__main__":
    main()
