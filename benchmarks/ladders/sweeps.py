"""`suggest` on sweeps of real language models: the peak and batch size for a larger one, from the smaller ones' runs.

`step_law_dense.csv` is from "Predictable Scale, Part I" (Li et al., 2025), github.com/step-law/steplaw, and `marin.csv`
from "Fantastic Pretraining Optimizers" (Wen et al., 2025), github.com/WhenWen/marin.
"""

import numpy as np
import pandas as pd

import stepsize as ss
from benchmarks.search.tables import Pick

TARGETS = ((536_872_960, 2.84e10), (536_872_960, 5e10), (1_073_741_824, 2e10), (1_073_741_824, 5.69e10))
SAMPLES = 10
CURVATURE = 0.003  # The loss an octave below the best peak, in those of Marin's sweeps that reach there.


def step_law(size, tokens):
    return 1.79 * size**-0.713 * tokens**0.307, 0.58 * tokens**0.571


def regret(sweep, peak, batch):
    """Interpolate the loss along the peaks of each batch size, and then between those. Below a sweep, extend it."""
    rows = {size: runs.sort_values("peak").fillna(np.inf) for size, runs in sweep.groupby("batch_size")}
    losses = [np.interp(np.log(peak), np.log(runs.peak), runs.loss) for runs in rows.values()]
    below = max(np.log2(sweep.peak.min() / peak), 0)
    return np.interp(np.log(batch), np.log(list(rows)), losses) / sweep.loss.min() - 1 + CURVATURE * below**2


def _judged(method, group, name, sweep, advice):
    if not advice.conclusive:
        return Pick(method, name, group, 0, 1.0)
    batch = advice.values["batch_size"]
    nearest = sweep[np.abs(np.log(sweep.batch_size / batch)) == np.abs(np.log(sweep.batch_size / batch)).min()]
    best, half_a_step = (
        nearest.peak[nearest.loss.idxmin()],
        np.exp(np.median(np.diff(np.log(sorted(set(nearest.peak))))) / 2),
    )
    holds = advice.interval[0] / half_a_step <= best <= advice.interval[1] * half_a_step
    return Pick(method, name, group, 0, regret(sweep, advice.peak, batch), holds)


def dense(folder):
    """Given all smaller models' runs of at most an eighth of the compute, or a few of them at random."""
    runs = pd.read_csv(folder / "step_law_dense.csv")
    for size, tokens in TARGETS:
        name, sweep = f"{size:.3g} at {tokens:.3g}", runs[(runs["size"] == size) & (runs.tokens == tokens)]
        smaller = runs[(runs["size"] < size) & (8 * runs["size"].astype(float) * runs.tokens <= size * tokens)]
        given = {"all the smaller runs": [smaller]}
        given |= {f"{n} of them": [smaller.sample(n, random_state=seed) for seed in range(SAMPLES)] for n in (30, 10)}
        for method, tables in given.items():
            yield from (
                _judged(method, "Step Law", name, sweep, ss.suggest(each, size=size, tokens=tokens)) for each in tables
            )
        yield Pick("Step Law's formula", name, "Step Law", 0, regret(sweep, *step_law(size, tokens)))


def marin(folder):
    """Each sweep of the peak at 300M or more, given the same optimizer's smaller runs, at its own other settings."""
    runs = pd.read_csv(folder / "marin.csv")
    runs = runs[runs.change.str.match("Baseline|learning_rate|train_batch_size|weight_decay|warmup")]
    for (optimizer, size, tokens), own in runs[runs["size"] > 2e8].groupby(["optimizer", "size", "tokens"]):
        sweep = own[own.change.str.match("Baseline|learning_rate")]
        if sweep.peak.nunique() > 2 and (baseline := sweep[sweep.change == "Baseline"]).size:
            given = baseline[["batch_size", "weight_decay", "warmup"]].iloc[0].to_dict() | {"optimizer": optimizer}
            advice = ss.suggest(runs[runs["size"] < size], size=size, tokens=tokens, given=given)
            yield _judged(
                "all the smaller runs", "Marin", name := f"{optimizer}, {size:.3g} at {tokens:.3g}", sweep, advice
            )
            formula = regret(sweep, step_law(size, tokens)[0], given["batch_size"])
            yield Pick("Step Law's formula", name, "Marin", 0, formula)
