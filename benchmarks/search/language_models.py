"""The best peak for a longer run of a real language model, given its sweeps at the two shortest lengths.

The data is `step_law_dense.csv`, from "Predictable Scale, Part I" (Li et al., 2025), github.com/step-law/steplaw.
"""

import csv
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stepsize.search.model.observations import Job, Observations
from stepsize.search.model.posterior import TrialPosterior


class Series(NamedTuple):
    """One size and batch size: the trials given, and the losses of the longest run by octave."""

    size: int
    steps: float
    given: Observations
    octaves: np.ndarray
    losses: np.ndarray

    def posterior(self):
        return TrialPosterior(Job(self.steps, passes=1), self.given, 1024)

    def regret(self, octave):
        return np.interp(octave, self.octaves, self.losses) / self.losses.min() - 1

    @property
    def last_best(self):
        """The best octave of the longer length given."""
        return self.given.octaves[self.given.leaders[-1]]


def load(folder):
    sweeps = defaultdict(lambda: defaultdict(dict))
    with (folder / "step_law_dense.csv").open() as file:
        for row in csv.DictReader(file):
            sweep = sweeps[int(row["size"]), row["batch_size"]][float(row["steps"])]
            sweep[math.log2(float(row["peak"]))] = float(row["loss"])
    for (size, _), by_length in sweeps.items():
        *shorter, steps = sorted(by_length)
        if shorter[1:] and min(len(by_length[length]) for length in (*shorter[:2], steps)) >= 5:
            runs = [(x, math.log2(n / steps), loss) for n in shorter[:2] for x, loss in by_length[n].items()]
            yield Series(
                size, steps, Observations(*np.transpose(runs)), *np.transpose(sorted(by_length[steps].items()))
            )
