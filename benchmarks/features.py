"""Wall time of each feature through the library and the command line, at a usual size and at ten times that.

Logs, forecasts, sharpness and the adapters have benchmarks of their own.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from itertools import count
from pathlib import Path

import torch
from torch import nn

import stepsize as ss

JOB = """
import math

def train(trial):
    rate = trial.schedule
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
    return {
        "parse, 100 points": lambda: ss.parse(str(points)),
        "load YAML, 100 points": lambda: ss.load(file),
        "tune with free updates, 10,000 steps": lambda: ss.tune(train, steps),
        "the same with a journal": lambda: ss.tune(train, steps, journal=next(names)),
        "range_test with free updates, 100 steps": lambda: ss.range_test(train, 100 * size),
        "HTML report": lambda: result.save("report.html"),
        "torch.tune, 9,000 weights, 200 steps": lambda: ss.torch.tune(*live, batches[:2], steps=200),
        "torch.range_test": lambda: ss.torch.range_test(*live),
        "torch.horizon_sweep": lambda: ss.torch.horizon_sweep(*live, batches[:2], lengths=[100, 200]),
        "torch.noise_scale": lambda: ss.torch.noise_scale(model, loss, batches),
        "`show`, 10,000 steps": lambda: cli("show", "cosine(1)", "--steps", steps),
        "`show --csv`": lambda: cli("show", "cosine(1)", "--steps", steps, "--csv", "s.csv", "--force"),
        "`show --plot`": lambda: cli("show", "cosine(1)", "--steps", steps, "--plot", "s.png", "--force"),
        "`tune FILE.py:train`": lambda: cli(*tune, "job.py:train"),
        "`tune -- COMMAND`": lambda: cli(*tune, "--metric", "val_loss", "--writes-nothing", "--", *awk),
        "`range-test`": lambda: cli("range-test", "job.py:train", "--steps", 100 * size),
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
