"""How well forecasts match real runs, and how long a fit takes.

    python -m benchmarks.forecast CURVES [--yardstick FOLDER]

CURVES holds a folder for each model size, with the CSV files of github.com/thu-yao-01-luo/MultiPowerLaw.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import stepsize as ss
from benchmarks.logs import command_seconds, cpu_seconds

AUTHORS = {"25M": 0.00376, "100M": 0.00435}
PEAK, WARMUP, FLOOR = 3e-4, 2160, 3e-5
PUBLISHED = {
    **{f"constant_{n}": ss.constant(PEAK, warmup=WARMUP).over(n) for n in (24_000, 72_000)},
    **{f"cosine_{n}": ss.cosine(PEAK, warmup=WARMUP, floor=FLOOR).over(n) for n in (24_000, 72_000)},
    **{f"wsdcon_{n}": ss.multistep(PEAK, [8000], n / 30, warmup=WARMUP).over(16_000) for n in (3, 9, 18)},
    "wsd_20000_24000": ss.wsd(PEAK, WARMUP, 4000, "exponential", floor=FLOOR).over(24_000),
    "wsdld_20000_24000": ss.wsd(PEAK, WARMUP, 4000, floor=FLOOR).over(24_000),
}
SPLIT = ("constant_24000", "cosine_24000", "wsdcon_9")
OTHER_SPLITS = (
    ("constant_24000", "wsd_20000_24000", "wsdcon_18"),
    ("constant_24000", "cosine_24000"),
    ("cosine_24000", "wsdcon_3"),
    ("wsdld_20000_24000",),
    ("cosine_24000",),
)


def published(folder):
    tables = {name: np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1) for name in PUBLISHED}
    return {name: (PUBLISHED[name], table[:, 0], table[:, 2]) for name, table in tables.items()}


def score(runs, fitted):
    """Fit some runs. Return, as means over the others, the absolute error, the relative one and the band's cover."""
    law = ss.runs.fit([runs[name] for name in fitted])
    rows = []
    for schedule, steps, losses in (run for name, run in runs.items() if name not in fitted):
        miss, (low, high) = np.abs(law.predict(schedule, steps) - losses), law.band(schedule, steps)
        rows.append((miss.mean(), (miss / losses).mean(), np.mean((low <= losses) & (losses <= high))))
    return law, *np.mean(rows, axis=0)


def language_models(folder):
    for size in sorted(path for path in folder.iterdir() if path.is_dir()):
        runs = published(size)
        for fitted in (SPLIT, *OTHER_SPLITS):
            _, error, _, cover = score(runs, fitted)
            peer = f" (authors: {AUTHORS.get(size.name)})" if fitted is SPLIT else ""
            print(f"{size.name:5} error {error:.5f}{peer}, {cover:.0%} in the band; fitted {', '.join(fitted)}")
        seconds = cpu_seconds(ss.runs.fit, [runs[name] for name in SPLIT])
        command = command_seconds("forecast", *(size / f"{name}.csv" for name in SPLIT), "--warmup", WARMUP)
        print(f"{size.name:5} fit {seconds:.3f} s; the command, from the CSV files, {command:.2f} s")
    longer = [
        (schedule.over(schedule.total * 10), np.repeat(steps * 10, 10), np.repeat(losses, 10))
        for schedule, steps, losses in (runs[name] for name in SPLIT[:2])
    ]
    print(f"Runs ten times as long, with ten times the losses: fit {cpu_seconds(ss.runs.fit, longer):.3f} s")


def train(job, schedule, every):
    """Return the schedule, with validation losses from a tenth of the job's usual length on."""
    from benchmarks.search import jobs

    model, optimizer = jobs.build(job, seed=0)
    losses = {}
    for t, (x, y) in zip(range(schedule.total), job.batches(0), strict=False):
        optimizer.param_groups[0]["lr"] = schedule(t)
        optimizer.zero_grad()
        job.criterion(model.train()(x), y).backward()
        optimizer.step()
        if (t + 1) % every == 0 and t + 1 >= job.steps / 10:
            losses[t + 1] = job.validate(model)
    return schedule, np.array(list(losses)), np.array(list(losses.values()))


def small_jobs(folder):
    from benchmarks.search import jobs

    best = json.loads((folder / "reference.json").read_text())
    for name, job in jobs.yardstick(folder).items():
        common = {"peak": best[name]["best_peak"], "warmup": job.steps // 20}
        shapes = {
            "constant": ss.constant(**common),
            "cosine": ss.cosine(**common),
            "drop": ss.multistep(milestones=["50%"], gamma=0.3, **common),
            "linear": ss.linear(**common),
            "wsd": ss.wsd(**common),
            "floor": ss.cosine(floor="30%", **common),
        }
        schedules = {key: shape.over(job.steps) for key, shape in shapes.items()}
        schedules["twice as long"] = shapes["cosine"].over(2 * job.steps)
        runs = {key: train(job, schedule, job.steps // 40) for key, schedule in schedules.items()}
        try:
            law, _, error, cover = score(runs, ("constant", "cosine", "drop"))
        except ss.runs.UnsupportedForecastError as refusal:
            print(f"{name:18} refused: {refusal}")
            continue
        forecast, real = np.array([(law.predict(schedule), losses[-1]) for schedule, _, losses in runs.values()]).T
        regret = real[np.argmin(forecast[:-1])] / real[:-1].min() - 1
        print(
            f"{name:18} error {error:.2%}, {cover:.0%} in the band; twice as long {forecast[-1] / real[-1] - 1:+.1%}; "
            f"rank correlation {spearmanr(forecast[:-1], real[:-1])[0]:.2f}, first choice {regret:.1%} above the best",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--yardstick", type=Path, help="a folder with tasks.py and reference.json")
    given = parser.parse_args()
    language_models(given.curves)
    if given.yardstick:
        small_jobs(given.yardstick)
