"""Regret against cost: `python -m benchmarks.search [METHOD...]`, in the peers' environment for all methods.

Regret is the validation loss of a full run with the chosen schedule over the best of the reference grid, minus 1.
Results are cached in benchmarks/.cache/; stepsize's own are measured again when its search changes.
"""

import argparse
import hashlib
import json
import logging
import math
import statistics
import warnings
from functools import cache
from pathlib import Path

import torch

import stepsize as ss
from benchmarks.search import jobs, reference
from benchmarks.search.methods import METHODS, OURS
from stepsize.schedules import picture

CACHE = Path(__file__).parents[1] / ".cache" / "search"
DECIDING = dict.fromkeys(OURS, ("valley", "drift", "planner", "points", "settings", "verdict")) | {
    METHODS["range_test"]: ("ranging",)
}


@cache
def version(method):
    sources = (Path(ss.__file__).parent / "search" / f"{module}.py" for module in DECIDING.get(method, ()))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8] if method in OURS else "peer"


def measure(method, name, job, seed):
    path = CACHE / f"{method.__name__}-{version(method)}" / f"{name}-{seed}.json"
    if not path.exists():
        jobs.fit(job, lambda t: 0.0, seed, steps=2)  # Loads the data outside the timings.
        rows = []
        for choice in method(job, seed):
            rate = choice.rate or reference.recipe(choice.peak or 0, job.steps)
            loss = jobs.validation_loss(job, rate, seed, job.steps) if choice.peak else math.inf
            rows.append({"label": choice.label, "peak": choice.peak, "cost": choice.cost, "loss": loss})
            rows[-1] |= choice.details or {}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows))
    return json.loads(path.read_text())


def grouped(rows, key):
    return {value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)}


def mean(rows, key):
    return statistics.fmean(min(row[key], 1) if key == "regret" else row[key] for row in rows)


def print_tables(rows):
    for part, some in {**grouped(rows, "part"), "all": rows}.items():
        print(f"\n{part}\n\n| Method | Cost | Mean regret | Median | Worst | Also |\n|---|---|---|---|---|---|")
        for label, picks in grouped(some, "label").items():
            regrets, also = [pick["regret"] for pick in picks], ""
            if "interval" in picks[0]:
                held = [p["interval"] is not None and p["interval"][0] <= p["best"] <= p["interval"][1] for p in picks]
                also = f"interval holds {statistics.fmean(held):.0%}, own time {mean(picks, 'overhead'):.1%}"
            if "time_ratio" in picks[0]:
                also = f"{mean(picks, 'time_ratio'):.2f}× the time of 100 updates"
            figures = f"{mean(picks, 'regret'):.1%} | {statistics.median(regrets):.1%} | {max(regrets):.1%}"
            print(f"| {label} | {mean(picks, 'cost'):.2f} | {figures} | {also} |")
    for label, picks in grouped(rows, "label").items():
        if label.startswith("stepsize"):
            print(f"\n{label}: regret, and chosen peak over the best, by seed")
            for name, seeds in grouped(picks, "job").items():
                cells = (f"{pick['regret']:7.1%} {(pick['peak'] or 0) / pick['best']:5.2f}" for pick in seeds)
                print(f"  {name:<22}", " |".join(cells))


def plot(rows, ax):
    points = {
        label: (mean(picks, "cost"), 100 * mean(picks, "regret")) for label, picks in grouped(rows, "label").items()
    }
    points = {label: point for label, point in points.items() if "no reports" not in label}
    for prefix, colour in (("stepsize tune", "#c2410c"), ("Optuna", "#5b6472")):
        line = sorted(point for label, point in points.items() if label.startswith(prefix))
        ax.plot([x for x, _ in line], [y for _, y in line], color=colour, lw=1)
    for label, point in points.items():
        colour = "#c2410c" if label.startswith("stepsize") else "#5b6472"
        ax.plot(*point, "o", color=colour)
        ax.annotate(label, point, xytext=(6, 3), textcoords="offset points", color=colour, fontsize="small")
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=2)
    ax.set_xticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10"])
    ax.set_yticks([0, 1, 2, 5, 10, 20, 50], ["0%", "1%", "2%", "5%", "10%", "20%", "50%"])
    ax.set(xlim=(0.04, 35), ylim=(-1, 80))
    picture.tidy(ax, "cost of tuning, in full runs", "mean loss above the best of a full grid")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS), help=", ".join(METHODS))
    parser.add_argument("--yardstick", type=Path, help="a folder with further jobs: tasks.py and reference.json")
    parser.add_argument("--parts", nargs="+", default=["yardstick", "design", "held-out"])
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    parts = {"yardstick": jobs.yardstick(options.yardstick) if options.yardstick else {}}
    parts |= {"design": jobs.DESIGN, "held-out": jobs.HELD_OUT}
    rows = []
    for part in options.parts:
        for name, job in parts[part].items():
            if part == "yardstick":
                given = json.loads((options.yardstick / "reference.json").read_text())[name]
                best, best_loss = given["best_peak"], given["best_loss"]
            else:
                best, best_loss = min(reference.grid(name, job).items(), key=lambda item: item[1])
            rows += [
                row | {"part": part, "job": name, "best": best, "regret": row["loss"] / best_loss - 1}
                for method in options.methods
                for seed in reference.SEEDS
                for row in measure(METHODS[method], name, job, seed)
            ]
    print_tables(rows)
    if options.plot:
        picture.save(lambda ax: plot(rows, ax), options.plot, (7.5, 4.2))


main()
