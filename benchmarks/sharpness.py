"""Time and error of `ss.torch.sharpness` beside PyHessian.

    .venv-peers/bin/python -m benchmarks.sharpness [--yardstick FOLDER] [--batches N]
    .venv/bin/python -m benchmarks.sharpness --memory

Each model is measured 100 updates into a run, in evaluation mode because PyHessian insists on it.
The truth is ARPACK in float64. The stopping rule was designed without any of `MODELS`.
"""

import argparse
import copy
import math
import multiprocessing
import resource
import statistics
import time
import warnings
from functools import partial
from itertools import islice

import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepsize as ss
from benchmarks import models
from benchmarks.search import jobs

TARGET_ERROR = 2e-3
UPDATES = (100,)
SEEDS = 2
MODELS = ("conv-sgd", "resnet-nesterov", "rnn-rmsprop", "vit-adamw", "digits-overfit-adamw", "long-layernorm-sgd")


def ours(model, criterion, batches, seed):
    return ss.torch.sharpness(
        model, lambda model, batch: criterion(model(batch[0]), batch[1]), batches, seed=seed
    ).value


def pyhessian(model, criterion, batches, seed, **options):
    from pyhessian import hessian

    torch.manual_seed(seed)
    given = {"data": batches[0]} if len(batches) == 1 else {"dataloader": batches}
    return hessian(model, criterion, cuda=False, **given).eigenvalues(**options)[0][0]


METHODS = {
    "stepsize": ours,
    "PyHessian": pyhessian,
    "PyHessian, tol=1e-4": partial(pyhessian, tol=1e-4),  # At its default it often misses the target.
}


def truth(model, criterion, batches):
    model = copy.deepcopy(model).double()
    x, y = (part.double() if part.is_floating_point() else part for part in map(torch.cat, zip(*batches, strict=True)))
    parameters = list(model.parameters())

    def flat(pieces):
        return torch.cat([piece.flatten() for piece in pieces])

    gradient = flat(torch.autograd.grad(criterion(model(x), y), parameters, create_graph=True))

    def multiply(vector):
        return flat(torch.autograd.grad(gradient, parameters, torch.tensor(vector), retain_graph=True)).numpy()

    return eigsh(LinearOperator((len(gradient),) * 2, multiply, dtype=float), k=1, which="LA", tol=1e-5)[0].item()


def compare(job, updates, batch_count):
    """Return each method's seconds and errors. Seeds change the work, so each is timed twice and the seeds averaged."""
    is_sgd = isinstance(jobs.build(job, 0)[1], torch.optim.SGD)
    model = jobs.fit(job, lambda t: 0.03 if is_sgd else 2e-3, seed=0, steps=updates).eval()
    stream = job.batches(1)
    batches = [tuple(map(torch.cat, zip(*islice(stream, 8), strict=True))) for _ in range(batch_count)]
    exact = truth(model, job.criterion, batches)
    seconds, errors = {name: [math.inf] * SEEDS for name in METHODS}, {name: [] for name in METHODS}
    for round_ in range(2):
        for seed in range(SEEDS):
            for name, method in METHODS.items():
                fresh = copy.deepcopy(model)  # The peers leave things behind in a model.
                started = time.process_time()
                value = method(fresh, job.criterion, batches, seed)
                seconds[name][seed] = min(seconds[name][seed], time.process_time() - started)
                errors[name] += [] if round_ else [abs(value / exact - 1)]
    return {name: statistics.mean(each) for name, each in seconds.items()}, errors


def speed(chosen, batch_count):
    print("| Model |", " | ".join(METHODS), "| Worst errors |\n" + "|---" * (len(METHODS) + 2) + "|")
    ratios, errors = {name: [] for name in METHODS}, {name: [] for name in METHODS}
    for title, job in chosen.items():
        cases = [compare(job, updates, batch_count) for updates in UPDATES]
        seconds = {name: statistics.mean(times[name] for times, _ in cases) for name in METHODS}
        found = {name: [error for _, each in cases for error in each[name]] for name in METHODS}
        for name in METHODS:
            ratios[name].append(seconds[name] / seconds["stepsize"])
            errors[name] += found[name]
        slower = " | ".join(f"{ratios[name][-1]:.1f}×" for name in list(METHODS)[1:])
        worst = ", ".join(f"{max(found[name]):.2%}" for name in METHODS)
        print(f"| {title} | {1000 * seconds['stepsize']:.0f} ms | {slower} | {worst} |", flush=True)
    for name in METHODS:
        misses = sum(error > TARGET_ERROR for error in errors[name])
        print(
            f"{name}: {statistics.geometric_mean(ratios[name]):.2f}× the time (geometric mean); "
            f"{misses} of {len(errors[name])} values off by over {TARGET_ERROR:.1%}"
        )


def cost_of(task, kind, batch_count):
    """Return the growth of peak memory in MB and the CPU seconds. It needs a fresh process."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if kind == "transformer":
        model, x = models.text_transformer(depth=4, width=256), torch.randint(128, (batch_count, 128, 20))
        batches = [(rows, rows.roll(1, 1)) for rows in x]
    else:
        model = models.dense(784, 3000, 3000, 3000, 10)
        batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(batch_count)]
    measure = ss.torch.sharpness

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if task == "backward":
        loss(model, batches[0]).backward()
    else:
        measure(model, loss, batches)
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    return weights + (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, time.process_time() - started


def memory():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in ("transformer", "wide dense"):
            plain, _ = pool.apply(cost_of, ("backward", kind, 1))
            print(f"{kind}: {plain:.0f} MB for the weights and one backward pass")
            for batch_count in (1, 3):
                used, seconds = pool.apply(cost_of, ("sharpness", kind, batch_count))
                print(f"  sharpness over {batch_count}: {used / plain:.1f}× that, {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--yardstick", help="measure the jobs of this folder's tasks.py")
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="names of jobs")
    parser.add_argument("--memory", action="store_true", help="measure memory on large models instead")
    options = parser.parse_args()
    if options.memory:
        return memory()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch|pyhessian")
    known = jobs.yardstick(options.yardstick) if options.yardstick else jobs.JOBS
    known = {name: job for name, job in known.items() if job.criterion}
    names = options.only or (known if options.yardstick else MODELS)
    with sdpa_kernel(SDPBackend.MATH):  # Without this the peers fail on attention.
        return speed({name: known[name] for name in names}, options.batches)


if __name__ == "__main__":
    main()
