"""Measure how jobs respond to other settings: `python -m benchmarks.settings.record [JOB...]`.

At each of five lengths, half the runs are scattered around today's values, and half around the best of those. A study
that is already stored is left alone.
"""

import csv
import math
import sys
from pathlib import Path

import numpy as np
import torch

import stepsize as ss
from benchmarks.search import corpus, jobs
from benchmarks.settings import jobs as varied

FOLDER = Path(__file__).with_name("corpus")
RUNS = {0.0256: 72, 0.064: 72, 0.16: 72, 0.4: 56, 1: 48}
# Octaves from today's value; for a momentum, those of its distance from 1.
SPANS = {
    "weight_decay": (-3, 9),
    "momentum": (-3, 3),
    "head": (-5, 4),
    "warmup": (-5, 2),
    "batch_size": (-1.5, 2),
    "beta2": (-1, 7),
}


def value_at(name, start, octaves):
    if name in ("momentum", "beta2"):
        return max(1 - (1 - start) * 2**octaves, 0.05)
    return round(start * 2**octaves) if name == "batch_size" else start * 2**octaves


def measure(job, start, share, seed, point):
    octave, *offsets = point.tolist()
    values = {name: value_at(name, value, offset) for (name, value), offset in zip(start.items(), offsets, strict=True)}
    steps = max(round(share * job.steps * job.batch / values.get("batch_size", job.batch)), 4)
    schedule = ss.linear(2.0**octave, warmup=f"{100 * values.get('warmup', 0.2):.2f}%").over(steps)
    losses = []
    score = varied.final_score(job, schedule, seed, steps, values, losses.append)
    return [score, losses[0], np.mean(losses[-max(steps // 5, 2) :])]


def record(name, start):
    job, stored, random = jobs.JOBS[name], corpus.load()[name], np.random.default_rng(0)
    low, high = np.transpose([SPANS[setting] for setting in start])
    is_sgd = isinstance(jobs.build(job, 0)[1], torch.optim.SGD)
    couplings = np.array([is_sgd * (setting == "momentum") + 0.5 * (setting == "batch_size") for setting in start])
    for share, count in RUNS.items():
        means = stored.means(min(stored.runs, key=lambda steps: abs(steps - share * job.steps)))
        runs = []
        for index in range(count):
            if index < count // 2:  # Each setting is left alone in some runs, so that its own effect shows.
                offsets = random.uniform(low, high) * (random.random(len(start)) < 0.6)
                point = np.append(min(means, key=means.get) + couplings @ offsets + random.normal(0, 1.5), offsets)
            else:
                ranked = sorted(runs, key=lambda run: math.inf if math.isnan(run[1]) else stored.sign * run[1])
                around, moves = ranked[random.integers(4)][0], random.normal(0, (high - low) / 7)
                moves = np.clip(around[1:] + moves, low - 1, np.where(high < 4, high, high + 1)) - around[1:]
                point = around + np.append(couplings @ moves + random.normal(0, 0.8), moves)
            runs.append((point := point.round(2), *measure(job, start, share, index % 3, point)))
            yield [share, index % 3, *point, *(f"{value:.6g}" for value in runs[-1][1:])]


def best_of_a_study(name):
    """The regret of the best of a study's full runs, luck and all, against the same seed at the grid's best peak."""
    stored = corpus.load()[name]
    today = {seed: stored.row(stored.steps, seed, stored.best[0])[corpus.SCORE] for seed in corpus.SEEDS}
    rows = csv.DictReader((FOLDER / f"{name}.{varied.THREE[0]}.csv").read_text().splitlines())
    gaps = [float(row["score"]) - today[int(row["seed"])] for row in rows if float(row["share"]) == 1]
    return np.nanmin(stored.sign * np.array(gaps)) / abs(stored.best[1])


def main(names):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    FOLDER.mkdir(exist_ok=True)
    for settings, studied in varied.STUDIED.items():
        for name in studied:
            path = FOLDER / f"{name}.{settings[0]}.csv"
            if path.exists() or (names and name not in names):
                continue
            rows = list(record(name, start := varied.today(jobs.JOBS[name], settings)))
            with path.open("w", newline="") as file:
                header = ["share", "seed", "octave", *start, "score", "first", "last"]
                csv.writer(file, lineterminator="\n").writerows([header, *rows])
            print(path.name, flush=True)
    print(f"The best of {RUNS[1]} full runs: {np.mean([*map(best_of_a_study, varied.STUDIED[varied.THREE])]):.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])
