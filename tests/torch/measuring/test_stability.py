import math
from functools import partial

import pytest
import torch
from torch import nn, optim

import stepsize as ss

ROOT = torch.randn(6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
HESSIAN = ROOT @ ROOT.T + torch.eye(6)
TOP = torch.linalg.eigvalsh(HESSIAN)[-1].item()


def bowl():
    return nn.ParameterList(torch.linspace(1, 2, 6, dtype=torch.float64).reshape(2, 3).unbind())


def loss(model, _=None):
    point = torch.cat(list(model))
    return point @ HESSIAN @ point / 2


def update(model, optimizer):
    optimizer.zero_grad()
    loss(model).backward()
    optimizer.step()


def measure(model, optimizer):
    return ss.torch.sharpness(model, loss, [None], optimizer, tolerance=1e-9)


@pytest.mark.parametrize(
    ("options", "bound"),
    [({}, 2), ({"momentum": 0.9}, 2 * 1.9), ({"momentum": 0.9, "nesterov": True}, 2 * 1.9 / 2.8)],
)
def test_the_textbook_bounds_of_sgd(options, bound):
    model = bowl()
    found = measure(model, optim.SGD(model.parameters(), **options))
    assert (found.value, found.stable_rate) == pytest.approx((TOP, bound / TOP))
    assert found.products == measure(model, None).products


def test_the_preconditioned_bound_of_adam():
    model = bowl()
    optimizer = optim.Adam(model.parameters())
    for _ in range(3):
        update(model, optimizer)
    second = torch.cat([optimizer.state[parameter]["exp_avg_sq"] for parameter in model]) / (1 - 0.999**3)
    top = torch.linalg.eigvals(HESSIAN / (second.sqrt() + 1e-8)[:, None]).real.max().item()
    found = measure(model, optimizer)
    assert (found.value, found.preconditioned, found.stable_rate) == pytest.approx((TOP, top, 38 / top))


def two_groups(kind, **second):
    return lambda parameters: kind([{"params": parameters[:1], "lr": 3e-4}, {"params": parameters[1:], **second}])


SLOW = 1 - 1e-12
OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "dampened, with decay": partial(optim.SGD, momentum=0.5, dampening=0.3, weight_decay=5),
    "sgd groups": two_groups(optim.SGD, momentum=0.8, weight_decay=2),
    "one part only": lambda parameters: optim.SGD(parameters[:1]),
    "adam": partial(optim.Adam, betas=(0.9, SLOW)),
    "adam with decay": partial(optim.Adam, betas=(0.8, SLOW), weight_decay=5, amsgrad=True),
    "adamw groups": two_groups(partial(optim.AdamW, betas=(0.9, SLOW)), weight_decay=5e-5),
    "rmsprop": partial(optim.RMSprop, alpha=SLOW, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=1e18),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("share", [0.98, 1.02])
def test_training_converges_just_under_the_bound_and_diverges_just_over(name, share):
    """The optimizers are PyTorch's own. A second moment with a very long memory is a frozen preconditioner."""
    model = bowl()
    optimizer = OPTIMIZERS[name](list(model))
    update(model, optimizer)
    model.load_state_dict(bowl().state_dict())
    for state in optimizer.state.values():
        state.get("momentum_buffer", torch.zeros(())).zero_()
        for key in state.keys() & {"exp_avg_sq", "max_exp_avg_sq", "square_avg"}:
            state[key].copy_(torch.tensor([1e6, 4e6, 2.5e7]))
            state["step"] = torch.tensor(1e15, dtype=torch.float64)
    ss.torch.Scheduler(optimizer, ss.constant(share * measure(model, optimizer).stable_rate))
    moves = []
    for _ in range(250):
        before = torch.cat(list(model)).detach()
        update(model, optimizer)
        moves.append((torch.cat(list(model)) - before).norm().item())
    if share < 1:
        assert max(moves[-10:]) < 0.05 * moves[0]
    else:
        assert max(moves) > 1000 * moves[0]


def test_ratios_are_known_at_the_start_of_a_warmup():
    model = bowl()
    optimizer = two_groups(optim.SGD)(list(model))
    scale = torch.tensor([0.3] * 3 + [1] * 3)[:, None]
    ss.torch.Scheduler(optimizer, ss.constant(warmup=10))
    assert measure(model, optimizer).stable_rate == pytest.approx(2 / torch.linalg.eigvals(scale * HESSIAN).real.max())


def test_a_weight_without_history_is_not_divided_by_epsilon():
    model = nn.ParameterList([torch.tensor([1.0, 2.0])])
    optimizer = optim.Adam(model.parameters(), lr=0)
    (model[0][0] ** 2 / 2).backward()
    optimizer.step()
    found = ss.torch.sharpness(model, lambda model, _: (model[0] ** 2).sum() / 2, [None], optimizer)
    assert found.preconditioned == pytest.approx(1, rel=1e-3)


def test_nothing_limits_the_rate_on_a_dome():
    model = bowl()
    found = ss.torch.sharpness(model, lambda model, _: -loss(model), [None], optim.SGD(model.parameters()))
    assert found.stable_rate == math.inf


@pytest.mark.parametrize(
    ("kind", "message"),
    [(optim.Adam, "first update"), (optim.LBFGS, "not for LBFGS"), (partial(optim.SGD, maximize=True), "maximize")],
)
def test_no_rate_is_guessed(kind, message):
    model = bowl()
    with pytest.raises((ValueError, TypeError), match=message):
        measure(model, kind(model.parameters()))
