"""The stored runs of each job, and searches replayed on them in no time."""

import csv
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

import stepsize as ss
from stepsize.trials.breakdown import is_lost
from stepsize.trials.record import Outcome

FOLDER = Path(__file__).with_name("corpus")
SEEDS = (0, 1, 2)
SCORE, EARLY, MIDDLE, UPDATES, FIRST = range(5)
LOSSES = slice(5, None)
SWEPT = np.geomspace(1e-7, 10, 100)[1::2].tolist()
"""The rates at which a range test measures its loss."""


@dataclass(frozen=True, eq=False)
class Stored:
    """One job's runs: `runs[steps][seed][octave]` is a row of the columns above."""

    name: str
    kind: str
    awkward: bool
    maximize: bool
    steps: int
    steps_per_epoch: int
    usual: float
    """The default rate of the job's optimizer."""
    runs: dict
    sweeps: list = ()
    """The losses of a range test, for each seed."""
    fixed: float = 0.0
    """The seconds to start and score a run."""
    pace: float = 0.0
    """The seconds of an update."""

    @property
    def sign(self):
        return -1 if self.maximize else 1

    def means(self, steps):
        """Mean score by octave, signed so that lower is better, over the peaks that all seeds have."""
        by_seed = self.runs[steps]
        shared = sorted(set.intersection(*(set(by_seed[seed]) for seed in SEEDS)))
        means = [self.sign * np.mean([by_seed[seed][octave][SCORE] for seed in SEEDS]) for octave in shared]
        return dict(zip(shared, np.nan_to_num(means, nan=math.inf).tolist(), strict=True))

    @cached_property
    def best(self):
        """The best octave at full length, and its mean score, signed."""
        return min(self.means(self.steps).items(), key=lambda item: item[1])

    def regret_of(self, score):
        """How much worse a score is than the best mean, as a share of that; a run that diverged counts 100%."""
        return 1.0 if math.isnan(score) else (self.sign * score - self.best[1]) / abs(self.best[1])

    def regret(self, peak):
        """The regret of a full run at this peak, as the mean of all seeds."""
        if peak is None:
            return 1.0
        return float(np.mean([self.regret_of(self.row(self.steps, seed, math.log2(peak))[SCORE]) for seed in SEEDS]))

    def _stored_row(self, steps, seed, octave):
        """Interpolate between peaks. Where a seed has no runs nearby, the first seed's stand in."""
        rows = self.runs[steps][0] | self.runs[steps][seed]
        below, above = [o for o in rows if o <= octave], [o for o in rows if o > octave]
        shorter = max((length for length in self.runs if length < steps), default=None)
        if not below and shorter:  # Far below the best peak, only peak × length matters.
            return self._stored_row(shorter, seed, octave + math.log2(steps / shorter))
        if not (below and above):
            return rows[max(below) if below else min(above)]
        low, high = max(below), min(above)
        return _between(rows[low], rows[high], (octave - low) / (high - low))

    def row(self, steps, seed, octave):
        """Interpolate between lengths too, along the line on which the best peak moves."""
        lengths = sorted(self.runs)
        steps = min(max(steps, lengths[0]), lengths[-1])
        if steps in self.runs:
            return self._stored_row(steps, seed, octave)
        short, long = max(n for n in lengths if n < steps), min(n for n in lengths if n > steps)
        share, shift = math.log(steps / short) / math.log(long / short), self._shift(short, long)
        first = self._stored_row(short, seed, octave - share * shift)
        second = self._stored_row(long, seed, octave + (1 - share) * shift)
        return _between(first, second, share)

    @cache  # noqa: B019  (The corpus lives as long as the process.)
    def _shift(self, short, long):
        best = [min(means := self.means(steps), key=means.get) for steps in (short, long)]
        return float(np.clip(best[1] - best[0], -math.log2(long / short), 0))

    def tune(self, seed, budget, *, reports=True, start_up=0.0, **options):
        """Replay a search, in which starting a trial takes `start_up` of a run. None if the budget is too small."""
        try:
            search = ss.Search(self.steps, budget, seed, **{"steps_per_epoch": self.steps_per_epoch, **options})
        except ValueError:
            return None
        with search:
            while trials := search.ask():
                for trial in trials:
                    row = self.row(trial.steps, seed, math.log2(trial.peak))
                    seconds = 100 * (start_up + (1 - start_up) * trial.steps / self.steps)
                    search.tell(trial, outcome(row, trial.steps, seconds, reports))
            return search.result()


def outcome(row, steps, seconds, reports=True):
    """A run that diverged is charged in full, although a live one would often stop early."""
    losses = row[LOSSES].tolist()
    is_stopped = reports and any(is_lost([row[FIRST], *losses[:end]], 3) for end in range(len(losses) + 1))
    if is_stopped or not math.isfinite(row[SCORE]):
        return Outcome(None, steps, seconds)
    return Outcome(float(row[SCORE]), steps, seconds, *([tuple(losses), sum(losses[-2:]) / 2] if reports else []))


def _between(first, second, share):
    """Interpolate two runs. Across an edge, the nearer one stands."""
    low, high = np.sort(np.abs([first[SCORE], second[SCORE]]))
    if not high <= 100 * low:
        return first if share < 0.5 else second
    with np.errstate(invalid="ignore"):
        return first + share * (second - first)


@cache
def load(folder=FOLDER):
    """Return all stored jobs by name."""
    stored = {}
    for path in sorted(folder.glob("*.csv")):
        about, _, *lines = path.read_text().splitlines()
        runs = defaultdict(lambda: defaultdict(dict))
        for steps, octave, seed, *values in csv.reader(lines):
            runs[int(steps)][int(seed)][int(octave)] = np.array(values, float)
        stored[path.stem] = Stored(path.stem, **json.loads(about[1:]), runs={n: dict(r) for n, r in runs.items()})
    return stored
