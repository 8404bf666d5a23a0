"""Measure the ladders: `python -m benchmarks.ladders.record [LADDER...]`. One that is already stored is left alone.

Each size is stored as a job of the search's corpus is, with the time that its runs take.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.ladders.jobs import LADDERS
from benchmarks.search import jobs, record

CORPUS = Path(__file__).with_name("corpus")
SHARES = (0.004, 0.016, 0.064, 0.25, 1)
COARSE = range(-18, 4, 2)


def timing(job):
    """The seconds to start and score a run, and those of an update."""

    def seconds(steps):
        started = time.process_time()
        jobs.final_score(job, lambda t: 1e-4, 0, steps)
        return time.process_time() - started

    pace, fixed = np.polyfit([2, 100], [min(seconds(steps) for _ in range(3)) for steps in (2, 100)], 1)
    return {"fixed": round(max(fixed, 0), 4), "pace": round(pace, 6)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in sys.argv[1:] or LADDERS:
        for size, job in LADDERS[name].items():
            if not (path := CORPUS / name / f"{size}.csv").exists():
                record.store(path, job, record.record(job, SHARES, COARSE), kind=name, awkward=False, **timing(job))
