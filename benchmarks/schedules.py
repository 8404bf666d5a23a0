"""The cost of schedules beside torch, transformers, timm and optax. Run it in the peers' environment."""

import subprocess
import sys
import time
import tracemalloc
from functools import partial

import jax
import numpy as np
import optax
import timm.scheduler
import torch
import transformers

import stepsize as ss
from benchmarks.timing import fastest

TOTAL, STEPS = 10**6, 20_000


def optimizer(groups):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)]} for _ in range(groups)], lr=0.1)


def cosine(total=TOTAL):
    return ss.cosine(0.1, warmup=100).over(total)


def stepping(groups):
    def repeat(step):
        for _ in range(STEPS):
            step()

    def with_timm():
        step = timm.scheduler.CosineLRScheduler(optimizer(groups), TOTAL, warmup_t=100, t_in_epochs=False).step_update
        for t in range(STEPS):
            step(t)

    schedulers = {
        "stepsize": ss.torch.Scheduler(optimizer(groups), cosine()),
        "torch": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer(groups), TOTAL),
        "transformers": transformers.get_cosine_schedule_with_warmup(optimizer(groups), 100, TOTAL),
    }
    for scheduler in schedulers.values():
        scheduler.optimizer.step()
    times = fastest({name: partial(repeat, item.step) for name, item in schedulers.items()} | {"timm": with_timm})
    report(f"step(), {groups} groups", {name: seconds / STEPS * 1e6 for name, seconds in times.items()}, "µs")


def stepping_one_cycle():
    ours = ss.torch.Scheduler(optimizer(1), ss.one_cycle(0.1).over(TOTAL))
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer(1), 0.1, TOTAL)
    theirs.optimizer.step()
    times = fastest(
        {
            "stepsize": lambda: [ours.step() for _ in range(STEPS)],
            "torch": lambda: [theirs.step() for _ in range(STEPS)],
        }
    )
    report("step(), one-cycle with momentum", {name: seconds / STEPS * 1e6 for name, seconds in times.items()}, "µs")


def checking_the_pace():
    """A constant schedule may go unstepped, so only the optimizer is timed."""
    alone, watched = optimizer(1), optimizer(1)
    ss.torch.Scheduler(watched, ss.constant(0.1))
    times = fastest(
        {
            "stepsize": lambda: [watched.step() for _ in range(STEPS)],
            "no scheduler": lambda: [alone.step() for _ in range(STEPS)],
        }
    )
    report("optimizer.step()", {name: seconds / STEPS * 1e6 for name, seconds in times.items()}, "µs")


def a_million_steps():
    steps = np.arange(TOTAL)
    jax.jit(lambda x: x + 1)(steps)  # JAX's own start-up is not optax's cost.
    times = fastest(
        {
            "stepsize": lambda: cosine()(steps),
            "optax": lambda: np.asarray(jax.jit(optax.warmup_cosine_decay_schedule(0, 0.1, 100, TOTAL))(steps)),
        }
    )
    report("a million steps, first call", {name: seconds * 1e3 for name, seconds in times.items()}, "ms")


def resuming():
    def build_and_resume(total):
        state = ss.torch.Scheduler(sgd, cosine(total), start=total // 2).state_dict()
        ss.torch.Scheduler(sgd, cosine(total)).load_state_dict(state)

    sgd = optimizer(1)
    for total, seconds in fastest({n: partial(build_and_resume, n) for n in (10**3, 10**12)}, 50).items():
        tracemalloc.start()
        build_and_resume(total)
        _, most = tracemalloc.get_traced_memory()
        print(f"build and resume, {total:.0e} steps: {seconds * 1e3:.2f} ms, {most / 1e3:.0f} kB")
        tracemalloc.stop()


def starting():
    def least(*arguments):
        times = []
        for _ in range(15):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            times.append(time.perf_counter() - started)
        return min(times) * 1e3

    for code in ("import numpy, stepsize", "import stepsize; stepsize.cosine(1).over(9)(0)"):
        print(f"{code}: {least('-c', code) - least('-c', 'import numpy'):.0f} ms more than importing NumPy")
    print(f"stepsize show takes {least('-m', 'stepsize', 'show', 'cosine(3e-4)', '--steps', '1e4'):.0f} ms")


def timm_parity():
    """Check the migration page's lines for timm, which the tests cannot install."""
    made = timm.scheduler
    warm = {"warmup_t": 10, "warmup_prefix": True}
    for text, theirs in {
        "cosine(0.1, warmup=10, floor=0.01).over(110)": made.CosineLRScheduler(optimizer(1), 100, 0.01, **warm),
        "restarts(0.1, 20, 2, 0.5)": made.CosineLRScheduler(optimizer(1), 20, 0, 2, 0.5, cycle_limit=9),
        "polynomial(0.1, 2, warmup=10).over(110)": made.PolyLRScheduler(optimizer(1), 100, 2, **warm),
        "step(0.1, 30, 0.5, warmup=10)": made.StepLRScheduler(optimizer(1), 30, 0.5, **warm),
        "multistep(0.1, [4, 59], 0.5)": made.MultiStepLRScheduler(optimizer(1), [5, 60], 0.5),
    }.items():
        gap = np.abs(ss.parse(text)(range(120)) - [theirs._get_lr(t)[0] for t in range(120)]).max()
        print(f"{type(theirs).__name__} differs from {text} by {gap:.0e}")


def report(title, times, unit):
    lead = min(value for name, value in times.items() if name != "stepsize") / times["stepsize"]
    print(f"{title}: {', '.join(f'{name} {value:.2f} {unit}' for name, value in times.items())}; {lead:.1f}× faster")


if __name__ == "__main__":
    stepping(1)
    stepping(50)
    stepping_one_cycle()
    checking_the_pace()
    a_million_steps()
    resuming()
    starting()
    timm_parity()
