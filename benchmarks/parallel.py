"""Wall time of a search: measured with 1 and 2 workers, and simulated for more. Run it on an idle machine."""

import dataclasses
import itertools
import math
import time

import torch

import stepsize as ss
from benchmarks.search import jobs

STEPS = 70_000


def train(trial):
    torch.set_num_threads(1)
    job = dataclasses.replace(jobs.JOBS["tanh-rmsprop"], steps=STEPS)
    return jobs.final_score(job, trial.schedule, trial.seed, trial.steps, trial.report)


def simulate(workers, best, **options):
    """Return the rounds, and the wall time in full runs when time is proportional to updates."""
    rounds = wall = 0
    with ss.Search(STEPS, workers=workers, **options) as search:
        while trials := search.ask():
            rounds += 1
            wall += math.ceil(len(trials) / workers) * trials[0].steps / STEPS
            for trial in trials:
                octaves = math.log2(trial.peak / best), *(math.log2(value / 2) for value in trial.values.values())
                search.tell(trial, trial.steps**-0.3 + 0.002 * math.sumprod(octaves, octaves))
    return rounds, wall


if __name__ == "__main__":
    for workers in (1, 2, 8, 32):
        rounds, walls = zip(*(simulate(workers, 10.0**exponent) for exponent in range(-6, 1)), strict=True)
        print(
            f"{workers:>2} workers, simulated: {sum(rounds) / 7:.1f} rounds, {sum(walls) / 7:.2f} of a full run's time"
        )
    for budget, workers in itertools.product((4.5, 8, 32), (8, 32)):
        _, wall = simulate(workers, 1e-3, budget=budget, also=dict.fromkeys("abc", 1.0), maximize=False)
        print(f"{workers:>2} workers, three settings at budget {budget}, simulated: {wall:.2f} of a full run's time")
    seconds = {}
    for workers in (1, 2):
        started = time.perf_counter()
        result = ss.tune(train, STEPS, workers=workers)
        seconds[workers] = time.perf_counter() - started
        print(f"{workers:>2} workers, measured: {seconds[workers]:.1f} s, peak {result.peak:g}, cost {result.cost:.2f}")
    print(f"Two workers are {seconds[1] / seconds[2]:.2f}× as fast as one.")
