"""The guard and `fit` on the corpus's jobs: `python -m benchmarks.guard [mishaps] [peers] [healthy] [fit]`.

In these tables, the cost is the number of rescues.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.guard import runs
from benchmarks.search import corpus, tables

PARTS = ("mishaps", "peers", "healthy", "fit")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", choices=PARTS)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--every", type=int, default=1, help="take only every so many jobs")
options = parser.parse_args()
parts, stored = options.parts or PARTS, list(corpus.load().values())[:: options.every]
names, supervised = [job.name for job in stored], [job.name for job in stored if not job.awkward]

with ProcessPoolExecutor(options.workers) as pool:
    protections = ["Guard"] * ("mishaps" in parts) + ["none", "clipping at 1", "skipping outliers"] * ("peers" in parts)
    if protections:
        picks = [pick for own in pool.map(partial(runs.mishaps, protections=protections), supervised) for pick in own]
        tables.print_worst(picks)
        tables.print_table(picks)
        tables.print_table([pick._replace(group="all") for pick in picks])
    if "healthy" in parts:
        found = [
            (name, each) for name, own in zip(names, pool.map(runs.false_rescues, names), strict=True) for each in own
        ]
        print(f"Of {len(found)} healthy runs, these were rescued:", [(name, each) for name, each in found if each])
    if "fit" in parts:
        picks = list(pool.map(partial(runs.fitted, seed=0), names))
        tables.print_worst(picks)
        tables.print_table(picks)
