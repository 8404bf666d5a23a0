"""Wall time of each feature through the library and the command line, at a usual size and at ten times that.

Logs, forecasts, sharpness and the adapters have benchmarks of their own.
"""

import copy
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from itertools import count
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import stepsize as ss

JOB = """
import math

def train(trial):
    rate, _ = trial.schedule, (trial.size, [trial.values[name] for name in trial.values])
    for t in range(trial.steps):
        trial.report(1 / (1 + rate(t) / 1e-3) + (rate(t) / 1e3) ** 2)
    return trial.steps**-0.3 + 0.002 * math.log2(trial.peak / 3e-3) ** 2
"""
AWK = 'BEGIN { for (i = 0; i < n; i++) print "loss", i; print "val_loss", n ^ -0.3 + 0.004 * log(lr / 0.02) ^ 2 }'
names = (f"file{number}" for number in count())


def cli(*words):
    subprocess.run([sys.executable, "-m", "stepsize", *map(str, words)], check=True, capture_output=True)


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def features(size):
    from job import train

    steps, journal = 10_000 * size, next(names)
    result = ss.tune(train, steps, journal=journal)
    points = ss.piecewise([(t, 1 + t % 7) for t in range(100 * size)])
    ss.save(points, file := f"{next(names)}.yaml")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256 * size), nn.Tanh(), nn.Linear(256 * size, 1))
    batches = [(x := torch.randn(32, 32), x[:, :4].sin().sum(1, keepdim=True)) for _ in range(40)]
    live = (model, torch.optim.Adam(model.parameters()), loss, batches)
    tune, awk = ("tune", "--steps", steps, "--no-journal"), ("awk", "-vlr={peak}", "-vn={steps}", AWK)
    runs = [
        {
            "size": 1e7 * 2 ** (n % 3),
            "steps": 1000,
            "lr": 2 ** (n % 7 - 12),
            "loss": 3 + (n % 7 - 3) ** 2 / 50 + n / 1e6,
        }
        for n in range(200 * size)
    ]
    pd.DataFrame(runs).to_csv(table := f"{next(names)}.csv")
    return {
        "parse, 100 points": lambda: ss.parse(str(points)),
        "load YAML, 100 points": lambda: ss.load(file),
        "tune with free updates, 10,000 steps": lambda: ss.tune(train, steps),
        "the same with a journal": lambda: ss.tune(train, steps, journal=next(names)),
        "the same, logged to TensorBoard": lambda: ss.tune(train, steps, log_to="tensorboard"),
        "the same with 3 other settings": lambda: ss.tune(train, steps, also={"a": 1.0, "b": 2.0, "c": 3.0}),
        "the same with 3 sizes": lambda: ss.tune(train, steps, sizes={"s": 1e6, "m": 4e6, "l": 4e7}),
        "suggest, 200 runs": lambda: ss.suggest(runs, size=1e8),
        "range_test with free updates, 100 steps": lambda: ss.range_test(train, 100 * size),
        "HTML report": lambda: result.save("report.html"),
        "torch.tune, 9,000 weights, 200 steps": lambda: ss.torch.tune(*live, batches[:2], steps=200),
        "torch.fit": lambda: ss.torch.fit(*copy.deepcopy(live[:2]), *live[2:], batches[:2], steps=200),
        "torch.range_test": lambda: ss.torch.range_test(*live),
        "torch.horizon_sweep": lambda: ss.torch.horizon_sweep(*live, batches[:2], lengths=[100, 200]),
        "torch.noise_scale": lambda: ss.torch.noise_scale(model, loss, batches),
        "`show`, 10,000 steps": lambda: cli("show", "cosine(1)", "--steps", steps),
        "`show --csv`": lambda: cli("show", "cosine(1)", "--steps", steps, "--csv", "s.csv", "--force"),
        "`show --plot`": lambda: cli("show", "cosine(1)", "--steps", steps, "--plot", "s.png", "--force"),
        "`tune FILE.py:train`": lambda: cli(*tune, "job.py:train"),
        "`tune -- COMMAND`": lambda: cli(*tune, "--metric", "val_loss", "--writes-nothing", "--", *awk),
        "`range-test`": lambda: cli("range-test", "job.py:train", "--steps", 100 * size),
        "`suggest`": lambda: cli("suggest", table, "--size", "100M"),
        "`report`": lambda: cli("report", journal),
    }


def least(function):
    times = []
    for _ in range(3):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("job.py").write_text(JOB)
        sys.path.insert(0, folder)
        usual, large = features(1), features(10)
        print("| Feature, and its usual size | Usual | Ten times |\n|---|---|---|")
        for name in usual:
            print(f"| {name} | {least(usual[name]) * 1e3:,.0f} ms | {least(large[name]) * 1e3:,.0f} ms |", flush=True)
