import pytest
import torch

import stepsize as ss
from tests.adapters.support import cosine, cycle_momenta, cycle_rates


def compiled_steps(schedule, build):
    """Return how far each compiled update moved two weights whose gradients are 1, and the graphs compiled."""
    torch.compiler.reset()
    weights, graphs, steps = [torch.nn.Parameter(torch.zeros(())) for _ in range(2)], [], []
    optimizer = build([{"params": [weight]} for weight in weights])
    scheduler = ss.torch.Scheduler(optimizer, schedule)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def update():
        optimizer.step()

    for _ in range(12):
        for weight in weights:
            weight.data.zero_()
            weight.grad = torch.ones(())
        update()
        scheduler.step()
        steps.append([-weight.item() for weight in weights])
    return steps, len(graphs)


def adam(groups):
    return torch.optim.Adam(groups, lr=torch.tensor(0.1), betas=(torch.tensor(0.9), torch.tensor(0.999)))


def test_a_tensor_rate_compiles_once():
    steps, graphs = compiled_steps("cosine(warmup=3).over(12)", adam)
    assert graphs == 1
    # Under a constant gradient, Adam's step is its rate.
    assert steps == [pytest.approx([rate, rate], rel=1e-3) for rate in cosine(0.1, 12, 3)]


def test_tensor_momentum_compiles_once_too():
    steps, graphs = compiled_steps("one_cycle().over(12)", adam)
    assert graphs == 1
    mean = 0
    for t, (rate, beta) in enumerate(zip(cycle_rates(0.1, 12), cycle_momenta(12), strict=True)):
        mean = beta * mean + (1 - beta)
        assert steps[t] == pytest.approx([rate * mean / (1 - beta ** (t + 1))] * 2, rel=1e-3)
