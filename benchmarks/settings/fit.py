"""Fit the priors of the other settings: `python -m benchmarks.settings.fit` rewrites the surface's `priors.json`.

They maximise the evidence of samples of the stored studies, each about as large as a search, on the valley that a
replayed search finds. The role "other", the `mistakes`, and the couplings that theory gives, are chosen and not fitted.
"""

import csv
import math

import numpy as np
from scipy import optimize

from benchmarks.search import corpus, fit, jobs
from benchmarks.settings import jobs as varied
from benchmarks.settings.record import FOLDER, value_at
from stepsize.search.also.setting import read_also
from stepsize.search.judging import evidence
from stepsize.search.model.surface.prior import Role, priors
from stepsize.search.model.surface.process import Surface

SHORTEST = 0.1  # A search seldom varies a setting in shorter trials.
SAMPLE = 28
# The spread of a normal prior around each starting value: of its logarithm, or for a slope of the value itself.
SPREADS = {"reach": 0.4, "size": 0.4, "bowl": 0.6, "moving": 0.15, "coupling": 0.1, "sgd_coupling": 0.1}
SHARED = ("joint", "length_reach", "overfitting_reach", "slope", "fading", "noise", "dose")
POWERS = ("decay_by_peak", "decay_by_length")
SLOPES = ("moving", "coupling", "sgd_coupling")


def samples(path):
    """Yield the arguments of a `Surface` for each seed of a study. As in a search, one seed serves all its trials."""
    stored = corpus.load()[name := path.name.partition(".")[0]]
    rows = [row for row in csv.DictReader(path.open()) if float(row["share"]) > SHORTEST]
    for seed in corpus.SEEDS:
        found = stored.tune(seed, 1.5, maximize=stored.maximize)
        ground = evidence.posterior(found.settings, found.trials, stored.maximize, 512).ground(found.settings.bounds[0])
        also = read_also(varied.today(jobs.JOBS[name], list(rows[0])), found.settings.recipes)
        own = np.random.default_rng(seed).permutation([row for row in rows if int(row["seed"]) == seed])[:SAMPLE]
        lengths, octaves, scores = (np.array([float(row[key]) for row in own]) for key in ("share", "octave", "score"))
        positions = [
            [each.position(value_at(each.name, each.today, float(row[each.name]))) for each in also] for row in own
        ]
        axes, points = [each.axis(each.today) for each in also], np.column_stack([octaves, positions])
        yield axes, ground, np.log2(lengths), points, stored.sign * scores


def free_numbers():
    known = priors()
    yield from ((known, name, 0.5) for name in SHARED)
    yield from ((known, name, 0.25) for name in POWERS)
    yield from ((known.spreads, name, 0.3) for name in known.spreads.__struct_fields__)
    yield from ((known.peak, name, SPREADS[name]) for name in ("reach", "size", "bowl"))
    for role_name, role in known.roles.items():
        by_theory = {"other": Role.__struct_fields__, "momentum": ["sgd_coupling"], "beta2": ["sgd_coupling"]}
        yield from ((role, name, SPREADS[name]) for name in SPREADS if name not in by_theory.get(role_name, ()))


def fit_surface(cases):
    free = [(owner, name, spread, getattr(owner, name)) for owner, name, spread in free_numbers()]

    def surprise(normal):
        for (owner, name, spread, start), z in zip(free, normal.tolist(), strict=True):
            setattr(owner, name, start + spread * z if name in SLOPES else start * math.exp(spread * z))
        # The seeds of one job are no separate jobs.
        return normal @ normal / 2 - sum(Surface(*case).log_evidence for case in cases) / len(corpus.SEEDS)

    surprise(optimize.minimize(surprise, np.zeros(len(free)), method="L-BFGS-B", options={"maxiter": 10}).x)


if __name__ == "__main__":
    fit_surface([case for path in sorted(FOLDER.glob("*.csv")) for case in samples(path)])
    fit.save(priors(), "stepsize.search.model.surface")
