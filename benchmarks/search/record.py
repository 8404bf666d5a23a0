"""Measure the corpus: `python -m benchmarks.search.record [JOB...]`. A job that is already stored is left alone.

Each job is run under the default schedule over a grid of peaks, lengths and seeds. Peaks are a factor of 2 apart near
the best one, and a factor of 4 apart elsewhere. The two longest lengths try far peaks on one seed only.
"""

import csv
import json
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import stepsize as ss
from benchmarks.search import jobs

CORPUS = Path(__file__).with_name("corpus")
SEEDS = (0, 1, 2)
SHARES = (0.004, 0.01, 0.0256, 0.064, 0.16, 0.4, 1)
STRETCHES = 10
COARSE = range(-22, 8, 2)
SCHEDULE = ss.linear(warmup="20%")


def measure(job, seed, steps, octave):
    """One run: its score, its scores after a ninth and a third (for pruners), and a summary of its losses."""
    schedule = SCHEDULE.over(job.steps).with_peak(2.0**octave).shrink(steps)
    model, optimizer = jobs.build(job, seed)
    checks = dict.fromkeys((steps // 9, steps // 3), math.nan)
    losses = []
    for loss in jobs.updates(job, model, optimizer, schedule, seed, steps):
        losses.append(loss)
        if steps == job.steps and len(losses) in checks:
            checks[len(losses)] = job.validate(model)
    score = job.validate(model) if math.isfinite(losses[-1]) else math.nan
    padded = np.pad(losses, (0, steps - len(losses)), constant_values=math.nan).repeat(STRETCHES)
    early, middle = checks.values() if steps == job.steps else (math.nan, math.nan)
    return {
        "score": score if math.isfinite(score) else math.nan,
        "early": early,
        "middle": middle,
        "updates": len(losses),
        "first": losses[0],
        **{f"loss{i}": mean for i, mean in enumerate(padded.reshape(STRETCHES, -1).mean(1))},
    }


def record(job, shares=SHARES, coarse=COARSE):
    runs, best = {}, 0

    def best_of(steps, seeds, octaves):
        def cost(octave):
            for seed in seeds:
                if (steps, octave, seed) not in runs:
                    runs[steps, octave, seed] = measure(job, seed, steps, octave)
            mean = np.mean([runs[steps, octave, seed]["score"] for seed in seeds])
            return math.inf if math.isnan(mean) else -mean if job.maximize else mean

        return min(octaves, key=cost)

    def settle(steps, seeds, best, offsets):
        """Widen a window until the best peak has all of it around it."""
        while (moved := best_of(steps, seeds, [best + offset for offset in (0, *offsets)])) != best and -30 < moved < 9:
            best = moved
        return best

    for steps in sorted({max(round(share * job.steps), 2) for share in shares}):
        if steps < job.steps:
            best = best_of(steps, SEEDS if steps < job.steps / 4 else SEEDS[:1], coarse)
        else:
            best = settle(steps, SEEDS[:1], best - best % 2, (-6, -4, -2, 2, 4, 6))
        best = settle(steps, SEEDS, best, (-2, -1, 1, 2))
    return runs


def sweep(job, seed):
    """A range test's curve, from 1e-7 upward in equal ratios."""
    model, optimizer = jobs.build(job, seed)
    with warnings.catch_warnings(action="ignore"):
        result = ss.torch.range_test(model, optimizer, job.loss, job.batches(seed), seed=seed, clip=job.clip)
    return [float(f"{loss:.5g}") for loss in result.losses]


def store(path, job, runs, **about):
    about |= {"maximize": job.maximize, "steps": job.steps, "steps_per_epoch": job.steps_per_epoch}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        print("#", json.dumps(about | {"usual": jobs.build(job, 0)[1].defaults["lr"]}), file=file)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["steps", "octave", "seed", *next(iter(runs.values()))])
        writer.writerows([*key, *(f"{value:.6g}" for value in run.values())] for key, run in sorted(runs.items()))
    print(f"{path}: {len(runs)} runs", flush=True)


def main(names):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in names or jobs.JOBS:
        if not (path := CORPUS / f"{name}.csv").exists():
            job, kind = jobs.JOBS[name], next(kind for kind, members in jobs.KINDS.items() if name in members)
            sweeps = [sweep(job, seed) for seed in SEEDS]
            store(path, job, record(job), kind=kind, awkward=kind in jobs.AWKWARD, sweeps=sweeps)


if __name__ == "__main__":
    main(sys.argv[1:])
