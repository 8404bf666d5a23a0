"""The best loss of a factor-2 grid of full runs, against which regret is measured."""

import json
import math
import statistics
from pathlib import Path

from benchmarks.search.jobs import validation_loss

GRIDS = Path(__file__).with_name("grids.json")
SEEDS = (0, 1, 2)


def recipe(peak, steps):
    """The usual recipe: a 5% ramp that starts above zero, then a cosine to zero."""
    ramp = max(round(steps / 20), 1)
    return lambda t: peak * ((t + 1) / ramp if t < ramp else math.cos(math.pi / 2 * (t - ramp) / (steps - ramp)) ** 2)


def _measure(job):
    """Mean loss by log2(peak), out to two points on either side of the best."""

    def loss(exponent, seeds, steps):
        return statistics.fmean(validation_loss(job, recipe(2.0**exponent, steps), seed, steps) for seed in seeds)

    best = min(range(-22, 4, 2), key=lambda exponent: loss(exponent, SEEDS[:1], job.steps // 10))
    grid = {}
    while missing := [exponent for exponent in range(best - 2, best + 3) if exponent not in grid]:
        grid |= {exponent: loss(exponent, SEEDS, job.steps) for exponent in missing}
        best = min(grid, key=grid.get)
    return dict(sorted(grid.items()))


def _stored():
    return json.loads(GRIDS.read_text()) if GRIDS.exists() else {}


def grid(name, job):
    """Mean loss by peak; measured once, then read from `grids.json`."""
    if name not in _stored():
        measured = {key: loss if math.isfinite(loss) else None for key, loss in _measure(job).items()}
        GRIDS.write_text(json.dumps(_stored() | {name: measured}, indent=1) + "\n")
    return {2.0 ** int(exponent): loss or math.inf for exponent, loss in _stored()[name].items()}
