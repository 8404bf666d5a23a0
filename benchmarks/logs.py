"""How fast logs are read and audited, and what the audit makes of real ones.

python -m benchmarks.logs [LOGS] [--rows N]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import stepsize as ss


def cpu_seconds(function, *arguments, repeats=3):
    def once():
        start = time.process_time()
        function(*arguments)
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def command_seconds(*arguments, repeats=3):
    def once():
        start = os.times()
        subprocess.run([sys.executable, "-m", "stepsize", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        end = os.times()
        return end.children_user + end.children_system - start.children_user - start.children_system

    return min(once() for _ in range(repeats))


def samples(count):
    """Yield the step, rate and loss of each update of a healthy run."""
    schedule, rng = ss.cosine(3e-4, warmup="2%").over(count), np.random.default_rng(0)
    for first in range(0, count, 100_000):
        steps = np.arange(first, min(first + 100_000, count))
        losses = 2 + 8 / np.sqrt(steps + 1) + rng.normal(0, 0.05, len(steps))
        yield from zip(steps.tolist(), schedule(steps).tolist(), losses.tolist(), strict=True)


def plain(rows):
    yield "step,lr,loss\n"
    yield from (f"{step},{rate},{loss}\n" for step, rate, loss in samples(rows))


def lightning(rows):
    yield "epoch,lr-AdamW,step,train_acc,train_loss,val_acc,val_loss\n"
    for step, rate, loss in samples(rows // 2):
        yield f",{rate},{step},,,,\n{step // 5000},,{step},{1 / loss},{loss},,\n"


def spreadsheet(rows):
    return (line.replace(",", ";").replace(".", ",") for line in plain(rows))


def crashed(rows):
    yield from plain(rows)
    yield f"step,lr,loss\n{rows},0.0,nan\n{rows + 1},0."


def json_lines(rows):
    return (json.dumps({"step": step, "lr": rate, "loss": loss}) + "\n" for step, rate, loss in samples(rows))


def mixed_json(rows):
    """Rows of validation in between keep every block off the quick way."""
    for step, line in enumerate(json_lines(rows)):
        yield line + (f'{{"step": {step}, "val_loss": 2.5}}\n' if step % 500 == 0 else "")


def console(rows):
    for step, rate, loss in samples(rows):
        yield f"12:00:{step % 60:02} INFO step {step}/{rows} | loss {loss:.4f} | lr {rate:.4e} | {1 / loss:.2f} s\n"
        if step % 1000 == 0:
            yield f"12:00:{step % 60:02} INFO val loss {loss + 0.1:.4f}\nSaving a checkpoint to out/{step}\n"


def write_events(folder, rows):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, max_queue=10_000) as writer:
        for step, rate, loss in samples(rows // 2):
            writer.add_scalar("lr", rate, step)
            writer.add_scalar("loss", loss, step)


def measure(name, path, rows):
    run = ss.runs.read(path)
    times = cpu_seconds(ss.runs.read, path), cpu_seconds(ss.runs.audit, run), command_seconds("inspect", path)
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{name:12} {rows:>11,} {times[0]:6.2f} {times[1]:6.2f} {times[2]:8.2f} {memory:15.2f}", flush=True)


def speed(rows, only_plain):
    print(f"{'':12} {'rows':>11} {'read':>6} {'audit':>6} {'command':>8} {'most GB so far':>15}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.txt")
        others = () if only_plain else (lightning, spreadsheet, crashed, json_lines, mixed_json, console)
        for lines in (plain, *others):
            with path.open("w") as file:
                file.writelines(lines(rows))
            measure(lines.__name__, path, rows)
        if not only_plain:
            write_events(folder, rows // 10)
            measure("tensorboard", folder, rows // 10)


def real_logs(folder):
    for path in sorted(folder.iterdir()):
        for audit in map(ss.runs.audit, ss.runs.read_all(path)):
            miss = "" if audit.error is None else f", within {audit.error:.2%}"
            print(f"{audit.run.name}: {audit.verdict}{miss}; findings: {[finding.kind for finding in audit.findings]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path, nargs="?", help="a folder of real logs")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only-plain", action="store_true", help="time plain CSV alone")
    given = parser.parse_args()
    if given.logs:
        real_logs(given.logs)
    speed(given.rows, given.only_plain)
