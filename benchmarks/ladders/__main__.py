"""Carrying a peak to a larger model: `python -m benchmarks.ladders [--sweeps FOLDER]`."""

import argparse
import time
import warnings
from pathlib import Path

import pandas as pd

import stepsize as ss
from benchmarks.ladders import replay, sweeps
from benchmarks.search import tables

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sweeps", type=Path, help="a folder with step_law_dense.csv and marin.csv")
options = parser.parse_args()
warnings.simplefilter("ignore")

picks = [pick for name, ladder in replay.load().items() for pick in replay.picks(name, ladder)]
tables.print_worst(picks, count=4)
tables.print_table(picks)
if options.sweeps:
    for source in (sweeps.dense, sweeps.marin):
        tables.print_table(list(source(options.sweeps)), digits=2)
    runs = pd.read_csv(options.sweeps / "step_law_dense.csv")
    for count in (2_000, 20_000):
        table, started = runs.sample(count, replace=True, random_state=0), time.perf_counter()
        ss.suggest(table, size=7e9, tokens=1e11)
        print(f"{count:,} runs take {time.perf_counter() - started:.1f} s.")
