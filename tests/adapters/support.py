"""Formulas for the expected rates, and ways to watch what optimizers really do."""

import math
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import stepsize as ss

ROOT = Path(__file__).parents[2]
LOOPBACK = socket.if_indextoname(1)


def between(start, end, share):
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def cosine(peak, total, warmup=0):
    return [
        peak * t / warmup if t < warmup else between(peak, 0, (t - warmup) / (total - warmup)) for t in range(total)
    ]


def linear(peak, total):
    return [peak * (1 - t / total) for t in range(total)]


def one_cycle(start, middle, end, total):
    turn = round(0.3 * total)
    return [
        between(start, middle, t / turn) if t < turn else between(middle, end, (t - turn) / (total - turn))
        for t in range(total)
    ]


def cycle_rates(peak, total):
    return one_cycle(0.04 * peak, peak, 0, total)


def cycle_momenta(total):
    return one_cycle(0.95, 0.85, 0.95, total)


def close_to(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-15)


def experiment(schedule, folder, stop_after=math.inf, seed=0):
    """A trial as a search would make it, which turns hopeless after some reports."""
    trial = ss.Trial(schedule, seed, folder, scratch=True)
    if stop_after < math.inf:
        report = trial.report
        trial.report = lambda loss: report(math.nan if len(trial.losses) >= stop_after - 3 else loss)
    return trial


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


class Updates:
    """The settings that PyTorch optimizers held at each update that they really made."""

    def __init__(self):
        self.groups = []

    def note(self, optimizer, *_):
        if not getattr(optimizer, "found_inf", False):
            self.groups.append([{**group, "lr": float(group["lr"])} for group in optimizer.param_groups])

    @property
    def rates(self):
        return [groups[0]["lr"] for groups in self.groups]

    @property
    def momenta(self):
        return [first["betas"][0] if "betas" in first else first["momentum"] for first, *_ in self.groups]

    def take_rates(self):
        rates, self.groups = self.rates, []
        return rates


@contextmanager
def watching_updates():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates = Updates()
    with register_optimizer_step_post_hook(updates.note):
        yield updates


def run_python(*arguments, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, **environment},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout
