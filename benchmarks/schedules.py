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
    sgd = torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)]} for _ in range(groups)], lr=0.1)
    sgd.step()
    return sgd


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
    times = fastest({name: partial(repeat, item.step) for name, item in schedulers.items()} | {"timm": with_timm})
    report(f"step(), {groups} groups", {name: seconds / STEPS * 1e6 for name, seconds in times.items()}, "µs")


def stepping_one_cycle():
    ours = ss.torch.Scheduler(optimizer(1), ss.one_cycle(0.1).over(TOTAL))
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer(1), 0.1, TOTAL)
    times = fastest(
        {
            "stepsize": lambda: [ours.step() for _ in range(STEPS)],
            "torch": lambda: [theirs.step() for _ in range(STEPS)],
        }
    )
    report("step(), one-cycle with momentum", {name: seconds / STEPS * 1e6 for name, seconds in times.items()}, "µs")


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
        print(
            f"build and resume, {total:.0e} steps: {seconds * 1e3:.2f} ms, {tracemalloc.get_traced_memory()[1] / 1e3:.0f} kB"
        )
        tracemalloc.stop()


def starting():
    def least(*arguments):
        times = []
        for _ in range(15):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            times.append(time.perf_counter() - started)
        return min(times) * 1e3

    print(f"import stepsize adds {least('-c', 'import stepsize') - least('-c', 'import numpy'):.0f} ms to NumPy's")
    print(f"stepsize show takes {least('-m', 'stepsize', 'show', 'cosine(3e-4)', '--steps', '1e4'):.0f} ms")


def report(title, times, unit):
    lead = min(value for name, value in times.items() if name != "stepsize") / times["stepsize"]
    print(
        f"{title}: {', '.join(f'{name} {value:.2f} {unit}' for name, value in times.items())}; {lead:.1f}× the best peer"
    )


if __name__ == "__main__":
    stepping(1)
    stepping(50)
    stepping_one_cycle()
    a_million_steps()
    resuming()
    starting()
