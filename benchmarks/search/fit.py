"""Fit the model's priors to the corpus: `python -m benchmarks.search.fit [--sweeps FOLDER]` rewrites `priors.json`.

There are three parts. The valley's priors come from expectation-maximisation on the stored runs. The forecast comes
from searches replayed at three budgets, as the likeliest way from their anchors to each job's true best peak. The range
test's offsets are measured against the best peak of runs as long as a sweep. `errors`, `guess` and the prior of sizes
are chosen, not fitted.
"""

import argparse
import json
import math
import warnings
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import optimize

from benchmarks.search import corpus, language_models
from stepsize.search import ranging
from stepsize.search.judging import evidence
from stepsize.search.model.likelihood import student
from stepsize.search.model.posterior import LOWEST
from stepsize.search.model.prior import TREND_STEPS, Belief, priors
from stepsize.search.model.valley import valleys
from stepsize.search.settings import DEFAULT_RECIPE, Settings
from stepsize.trials import TrialRecord

NOT_BY_VALLEYS = ("place", "untrained", "luck", "onset", "jump")
# Users' jobs vary more than the corpus does, whose jobs are small and mostly seeded.
LEAST_SPREAD = {"noise": 2.3, "misfit": 0.55, "left": 0.45, "width": 0.5, "widening": 0.08, "drift": 0.22, "bend": 0.15}
BUDGETS = (1.5, 0.5, 0.2)
# What is fitted of the forecast, with the spread of a normal prior around its starting value.
FORECAST = {"shift": 0.3, "carry": 0.3, "persistence": 0.15, "doubt": 0.2, "wander": 0.2}
TREND = 0.15
SERIES_WEIGHT = 0.25  # The language models share their code and data, so they are no 39 separate jobs.
ONSET = {"passes": 0.3, "gap": 8, "passes without a gap": 0.5, "maximized": 1.5, "contrary": 1.5}


class Case(NamedTuple):
    """A posterior, and where the best peak of the full run really lies."""

    posterior: object
    best: float
    doubt: float
    weight: float = 1.0


def centre(octaves, regrets, tolerance):
    """The middle and the spread of the peaks whose regret is near the least."""
    weights = np.exp(-(regrets - np.nanmin(regrets)) / tolerance)
    weights = np.nan_to_num(weights) / np.nansum(weights)
    return (middle := weights @ octaves), math.sqrt(weights @ (octaves - middle) ** 2)


def design(job, seed, top):
    """Stored runs up to one length: all peaks near the best at that length, and every second one at shorter lengths."""
    lengths = sorted(job.runs)
    runs = [(lengths[0], LOWEST)]
    for steps in lengths[top :: -2 if top > 3 else -1][:3]:
        best = min(means := job.means(steps), key=means.get)
        near = range(best - 4, best + 4) if steps == lengths[top] else range(best - 8 - best % 2, best + 8, 2)
        runs += [(steps, octave) for octave in near if octave in job.runs[steps][0] | job.runs[steps][seed]]
    trials = []
    for number, (steps, octave) in enumerate(runs):
        row = job.row(steps, seed, octave)
        score, losses = row[corpus.SCORE] if math.isfinite(row[corpus.SCORE]) else None, row[corpus.LOSSES].tolist()
        curve, last = tuple(loss if math.isfinite(loss) else None for loss in losses), score and np.mean(losses[-2:])
        trials.append(TrialRecord(number, 0, 2.0**octave, steps, score, steps, 0.0, curve, last))
    settings = Settings(job.steps, (DEFAULT_RECIPE,), start=2.0 ** job.best[0], steps_per_epoch=job.steps_per_epoch)
    return settings, tuple(trials), job.maximize


def fit_valleys(jobs, rounds):
    designs = [
        design(job, (index + seed) % 3, len(job.runs) - 1 - back)
        for index, job in enumerate(jobs)
        for seed, back in enumerate((0, 1 + index % 2, 3 + index % 2))
    ]
    for _ in range(rounds):
        evidence.posterior.cache_clear()
        posteriors = [evidence.posterior(*each, draws=384) for each in designs]
        for row, (name, belief) in enumerate(priors().valley.items()):
            if name in NOT_BY_VALLEYS:
                continue
            facts = np.array([[1, *map(each.prior.facts.get, belief.weights)] for each in posteriors], float)
            normal = np.array([each.normal[row] for each in posteriors])
            moves = np.linalg.solve(facts.T @ facts + 3 * np.eye(facts.shape[1]), facts.T @ normal.mean(1))
            belief.mean += moves[0] * belief.spread
            for fact, move in zip(belief.weights, moves[1:], strict=True):
                belief.weights[fact] += move * belief.spread
            # A short chain's draws lie a little closer together than the posterior's.
            belief.spread *= math.sqrt(np.mean((normal.mean(1) - facts @ moves) ** 2 + 1.2 * normal.var(1)))
            belief.spread = max(belief.spread, LEAST_SPREAD.get(name, 0))


def replayed_cases(job, index):
    octaves = np.arange(job.best[0] - 4, job.best[0] + 3.1, 0.25)
    truth = centre(octaves, np.array([job.regret(2.0**octave) for octave in octaves]), tolerance=0.004)
    for seed, budget in enumerate(BUDGETS):
        result = job.tune((index + seed) % 3, budget, maximize=job.maximize)
        if result and result.conclusive:
            yield Case(evidence.posterior(result.settings, result.trials, job.maximize, 256), *truth)


def language_model_cases(folder):
    for series in language_models.load(folder):
        octaves = np.arange(series.octaves[0], series.octaves[-1], 0.25)
        yield Case(series.posterior(), *centre(octaves, series.regret(octaves), tolerance=0.0004), SERIES_WEIGHT)


def fit_forecast(cases):
    known, onset = priors(), priors().valley["onset"]

    def column(values):
        return np.array(list(values), float)[:, None]

    draws = {name: np.array([case.posterior.draws[name][:256:4] for case in cases]) for name in known.valley}
    facts = {name: column(case.posterior.prior.facts[name] for case in cases) for name in ("length", *ONSET)}
    longer, asleep = column(-case.posterior.anchor[0] for case in cases), column(c.posterior.asleep for c in cases)
    best, doubt = column(case.best for case in cases), column(case.doubt for case in cases)
    counts = [case.weight for case in cases]
    midway = column(math.log2(case.posterior.job.steps) for case in cases) - longer / 2
    start = np.array([*(getattr(known.forecast, name) for name in FORECAST), known.waking.rate, 0, 0])
    start = np.concatenate([start, np.zeros(len(ONSET) + len(TREND_STEPS))])
    spreads = np.array([*FORECAST.values(), 0.3, 1, 1.5, *ONSET.values(), *[TREND] * len(TREND_STEPS)])

    def surprise(normal):
        shift, carry, persistence, own_doubt, wander, rate, jump, later, *rest = start + spreads * normal
        weights, trend = rest[: len(ONSET)], np.interp(midway, np.log2(TREND_STEPS), rest[len(ONSET) :])
        moved = draws | {
            "drift": (carry + persistence * facts["length"]) * draws["drift"] + trend,
            "bend": 0,
            "jump": draws["jump"] + jump,
            "onset": draws["onset"] + later + sum(w * facts[fact] for fact, w in zip(ONSET, weights, strict=True)),
        }
        valley = valleys(moved, longer, asleep * (1 - 2 ** (-rate * longer)))
        places = np.minimum(valley.place + shift, valley.edge - 1)
        variance = (own_doubt**2 + wander**2 * longer + doubt**2) / 2  # Student's t has a wider spread than its scale.
        return normal @ normal / 2 - counts @ np.log(student((best - places) ** 2, variance).mean(1))

    found = optimize.minimize(surprise, 0 * start, method="L-BFGS-B", options={"eps": 1e-3, "maxiter": 25}).x
    values = iter(start + spreads * found)
    for name in FORECAST:
        setattr(known.forecast, name, next(values))
    known.waking.rate = next(values)
    known.valley["jump"].mean += next(values)
    onset.mean += next(values)
    for fact in ONSET:
        onset.weights[fact] += next(values)
    known.forecast.trend = list(values)


def fit_sweeps(jobs):
    offsets = {name: [] for name in priors().sweep}
    for job in jobs:
        octaves = np.arange(-24, 7, 0.25)
        scores = job.sign * np.mean(
            [[job.row(100, seed, x)[corpus.SCORE] for x in octaves] for seed in corpus.SEEDS], 0
        )
        heights = np.nan_to_num((scores - np.nanmin(scores)) / (scores[0] - np.nanmin(scores) + 1e-12), nan=1)
        place = centre(octaves, heights, tolerance=0.01)[0]
        edge = min(octaves[(octaves > place) & (heights > 0.9)], default=None)
        for losses in job.sweeps:
            found = ranging.landmarks(corpus.SWEPT[: len(losses)], losses, len(corpus.SWEPT))
            if not isinstance(found, str):
                offsets["knee"].append(found.knee - place)
                offsets["relapse"] += [found.relapse - place] if found.relapse is not None else []
                offsets["edge"] += [found.relapse - edge] if None not in (found.relapse, edge) else []
    for name, values in offsets.items():
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
        priors().sweep[name] = Belief(middle, (high - low) / 1.53)  # The quartiles of Student's t.


def fit(jobs, sweeps=None, rounds=2):
    """Move the package's priors, in this process, to fit some jobs."""
    with warnings.catch_warnings(action="ignore"):
        fit_valleys(jobs, rounds)
        evidence.posterior.cache_clear()
        cases = [case for index, job in enumerate(jobs) for case in replayed_cases(job, index)]
        fit_forecast([*cases, *(language_model_cases(sweeps) if sweeps else ())])
        fit_sweeps(jobs)
    evidence.posterior.cache_clear()


def save(known, package):
    fitted = json.loads(msgspec.json.encode(known, enc_hook=float), parse_float=lambda x: float(f"{float(x):.3g}"))
    Path(resources.files(package) / "priors.json").write_text(json.dumps(fitted, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=Path, help="a folder with step_law_dense.csv, for the drift of long runs")
    fit(list(corpus.load().values()), parser.parse_args().sweeps)
    save(priors(), "stepsize.search.model")
