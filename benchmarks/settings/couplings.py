"""How the best settings of real language models go together: `python -m benchmarks.settings.couplings FOLDER`.

The data is `marin.csv`, from "Fantastic Pretraining Optimizers" (Wen et al., 2025), github.com/WhenWen/marin. Its runs
vary one setting at a time around a baseline, so a coupling shows only in how the best values differ between baselines.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.search.fit import centre

TOLERANCE = 0.001  # The regret within which values count as alike.


def best_along(runs, change, column):
    """The middle of the good values, as an octave; NaN unless worse ones lie on both sides."""
    line = runs[runs.change.str.match(f"Baseline|{change}=")].sort_values(column)
    regrets, values = (line.loss / line.loss.min() - 1).to_numpy(), line[column].to_numpy()
    if not 0 < regrets.argmin() < len(line) - 1:
        return np.nan
    return centre(np.log2(values[values > 0]), regrets[values > 0], TOLERANCE)[0]


def baselines(folder):
    for _, runs in pd.read_csv(folder / "marin.csv").groupby(["optimizer", "size", "tokens"]):
        for base in runs[runs.change == "Baseline"].itertuples():
            octaves = {name: np.log2(getattr(base, name)) for name in ("size", "tokens", "steps", "batch_size", "peak")}
            best = {"best peak": best_along(runs, "learning_rate", "peak")}
            best["best decay"] = best_along(runs, "weight_decay", "weight_decay")
            yield {"optimizer": base.optimizer, **octaves, **best}


def exponents(table, target, causes):
    """Least squares within each optimizer, as text with standard errors."""
    table = table.dropna(subset=target)
    centred = table[[target, *causes]] - table.groupby("optimizer")[[target, *causes]].transform("mean")
    x, y = centred[causes].to_numpy(), centred[target].to_numpy()
    slopes, (squares,), *_ = np.linalg.lstsq(x, y)
    freedom = len(y) - len(causes) - table.optimizer.nunique()
    errors = np.sqrt(np.linalg.inv(x.T @ x).diagonal() * squares / freedom)
    terms = (f"{cause}^({slope:.2f} ± {error:.2f})" for cause, slope, error in zip(causes, slopes, errors, strict=True))
    return f"{target} ~ {' × '.join(terms)}, from {len(y)} baselines"


if __name__ == "__main__":
    table = pd.DataFrame(baselines(Path(sys.argv[1])))
    print(exponents(table, "best decay", ["peak", "steps", "size"]))
    print(exponents(table, "best peak", ["batch_size", "tokens", "size"]))
