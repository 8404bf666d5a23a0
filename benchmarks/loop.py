"""What `fit`'s loop, a trial's loop and the guard cost beside a plain loop: `python -m benchmarks.loop [--large]`.

The device is a GPU if there is one. Each figure is the median ratio of a run to the plain runs on either side of it,
since a machine's speed drifts.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import stepsize as ss
from benchmarks.models import dense
from stepsize.search.result import TuneResult
from stepsize.search.settings import DEFAULT_RECIPE, Settings
from stepsize.torch import fitting
from stepsize.torch.jobs import LiveJob
from stepsize.torch.training.loop import Loop

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def loops(model, batches, steps):
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=sum(each.numel() for each in weights) > 1e7)  # As large jobs have it.
    schedule = DEFAULT_RECIPE.with_peak(1e-5).over(steps)
    loop = Loop(model, optimizer, loss, batches, batches[:1])
    job = LiveJob(loop, None, None)

    def plain(guarded=False):
        scheduler = ss.torch.Scheduler(optimizer, schedule)
        guard = ss.torch.Guard(model, optimizer, scheduler) if guarded else None
        for t in range(steps):
            (value := loss(model, batches[t % len(batches)])).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if guard:
                guard.check(value)

    def fit():
        result = TuneResult(Settings(steps, (DEFAULT_RECIPE.over(steps),)), (), schedule)
        with fitting.RunProgress(steps, show=False) as bar:
            fitting.FullRun(loop, result, None, may_rise=None).train(bar)

    return {"plain": plain, "guard": lambda: plain(guarded=True), "fit": fit, "trial": lambda: job(ss.Trial(schedule))}


def seconds(run):
    torch.accelerator.synchronize() if DEVICE.type != "cpu" else None
    started = time.perf_counter()
    run()
    torch.accelerator.synchronize() if DEVICE.type != "cpu" else None
    return time.perf_counter() - started


def with_lora(model):
    """Freeze all but a small last layer, as adapters leave a model."""
    model[:-1].requires_grad_(False)
    model[1].bias.requires_grad_(True)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="also 100M parameters, which is slow without a GPU")
    cases = {"35,000 parameters": (lambda: dense(196, 128, 64, 10), 196, 64, 1000, 15)}
    if parser.parse_args().large:
        work = (32, 24, 1) if DEVICE.type == "cpu" else (2048, 400, 2)  # The batch, the updates and the repeats.
        cases["100M parameters"] = lambda: dense(*[4096] * 7, 10), 4096, *work
        cases["100M, mostly frozen"] = lambda: with_lora(dense(*[4096] * 7, 10)), 4096, *work
    print(f"| On {DEVICE} | A plain update | With the guard | fit | A trial |\n|---|---|---|---|---|")
    for name, (build, width, batch, steps, repeats) in cases.items():
        batches = [
            (torch.randn(batch, width, device=DEVICE), torch.randint(10, (batch,), device=DEVICE)) for _ in range(50)
        ]
        runs = loops(build().to(DEVICE), batches, steps)
        plain, ratios = [seconds(run_plain := runs.pop("plain"))], {name: [] for name in runs}
        for other in [*runs] * repeats:
            own = seconds(runs[other])
            plain.append(seconds(run_plain))
            ratios[other].append(own / statistics.fmean(plain[-2:]))
        cells = (f"{statistics.median(own) - 1:+.1%} |" for own in ratios.values())
        print(f"| {name} | {statistics.median(plain) / steps * 1e3:.2f} ms |", *cells, flush=True)
