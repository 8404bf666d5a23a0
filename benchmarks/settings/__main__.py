"""Regret with three other settings, on real training: `python -m benchmarks.settings [--yardstick FOLDER]`.

The jobs are those that the priors have not seen. A pick is judged by full runs on three seeds, against the best peak
of a grid at today's settings.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.search import jobs, tables
from benchmarks.settings import jobs as varied
from benchmarks.settings.methods import optuna, ours, picks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--yardstick", type=Path, help="also a folder's jobs: tasks.py and reference.json")
parser.add_argument("--peers", action="store_true", help="Optuna in place of stepsize, in the peers' environment")
parser.add_argument("--seeds", type=int, default=2)
parser.add_argument("--workers", type=int, default=2)
options = parser.parse_args()
names = [*varied.HELD_OUT, *(jobs.yardstick(options.yardstick) if options.yardstick else ())]
measure = partial(picks, optuna if options.peers else ours, folder=options.yardstick)
with ProcessPoolExecutor(options.workers) as pool:
    runs = [pool.submit(measure, seed, name) for seed in range(options.seeds) for name in names]
    tables.print_table([pick for each in runs for pick in each.result()])
