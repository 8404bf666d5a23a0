import pytest
import torch

import stepsize as ss
from stepsize.torch import Scheduler
from tests.torch.scheduling.test_scheduler import ORDERS, rates, resumed, run, sgd

CYCLE = ss.one_cycle(0.05).over(100)


def add(optimizer, **settings):
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], **settings})


def follows(scheduler, schedule, start, ratios):
    expected = [pytest.approx([ratio * schedule(t) for ratio in ratios], rel=1e-6) for t in range(start, start + 20)]
    return run(scheduler, 20) == expected


@pytest.mark.parametrize("schedule", [CYCLE, ss.constant(0.05), ss.linear(0.05).over(100)])
@pytest.mark.parametrize("base", [1e-3, 0.01, 0.05, 0.3])
def test_a_tenth_of_the_present_rate_stays_a_tenth(schedule, base):
    run(scheduler := Scheduler(optimizer := sgd(base), schedule), 40)
    add(optimizer, lr=rates(optimizer)[0] / 10)
    assert follows(scheduler, schedule, 40, [1, 0.1])


@pytest.mark.parametrize("share", [1, 0.5, 1 / 3, 0.01, 1 / 2.6**2, 4])
@pytest.mark.parametrize("number", [float, torch.tensor])
def test_any_round_share_of_a_present_rate_is_kept(share, number):
    run(scheduler := Scheduler(optimizer := sgd(number(1e-3), number(2e-3)), CYCLE), 40)
    add(optimizer, lr=optimizer.param_groups[1]["lr"] * share)
    assert follows(scheduler, CYCLE, 40, [0.5, 1, share])


@pytest.mark.parametrize("schedule", [CYCLE, ss.constant(0.05)])
@pytest.mark.parametrize("own", [{"lr": 1e-4}, {"lr": 3e-4}, {"lr": 0.02, "initial_lr": 0.02}, {"lr": 0}])
def test_a_base_of_its_own_keeps_its_ratio_to_the_other_bases(schedule, own):
    run(scheduler := Scheduler(optimizer := sgd(1e-3), schedule), 40)
    add(optimizer, **own)
    assert follows(scheduler, schedule, 40, [1, own["lr"] / 1e-3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
def test_late_groups_change_no_other_also_after_a_resume(order):
    run(first := Scheduler(optimizer := sgd(1e-3, weight_decay=0.1), CYCLE, weight_decay="constant(0.2)"), 40)
    add(optimizer, lr=rates(optimizer)[0] / 10)
    add(optimizer, lr=0.01, weight_decay=0.5)
    second = resumed(first, sgd(1, 1, 1), CYCLE, order, weight_decay="constant(0.2)")
    assert follows(second, CYCLE, 40, [1, 0.1, 10])
    assert [group["weight_decay"] for group in second.optimizer.param_groups] == [0.2, 0.2, 1]


def test_a_share_of_a_rate_of_zero_is_refused_unless_a_checkpoint_tells_it():
    scheduler = Scheduler(optimizer := sgd(0.1), "constant(warmup=2)")
    add(optimizer, lr=rates(optimizer)[0] / 10)
    with pytest.raises(RuntimeError, match="'initial_lr'"):
        scheduler.step()
    optimizer.load_state_dict(sgd(0.1, 0.01).state_dict())
    scheduler.load_state_dict({"last_epoch": 2})
    assert run(scheduler, 1) == [pytest.approx([0.1, 0.01])]


def layered(bases, scales, **defaults):
    groups = [{"params": [torch.ones(1)], "lr": base, "lr_scale": s} for base, s in zip(bases, scales, strict=True)]
    return torch.optim.SGD(groups, **defaults)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("bases", "scales", "defaults", "ratios"),
    [
        ([4e-3] * 3, [0.25, 0.5, 1], {"lr": 4e-3}, [0.25, 0.5, 1]),
        ([1e-3, 2e-3, 4e-3], [0.25, 0.5, 1], {}, [0.25, 0.5, 1]),
        ([1e-3, 4e-3], [0.25, 1], {}, [0.25, 1]),
        ([0.1, 0.1, 0.1], [0, 1, 10], {}, [0, 1, 10]),
        ([0.1, 0.1, 0.1, 1], [0.25, 0.5, 1, 1], {}, [0.025, 0.05, 0.1, 1]),
        ([0.1], [0.5], {"lr": 0.1}, [0.5]),
        ([0.05], [0.5], {"lr": 0.1}, [0.5]),
    ],
)
def test_lr_scale_is_applied_once(order, bases, scales, defaults, ratios):
    assert follows(first := Scheduler(layered(bases, scales, **defaults), CYCLE), CYCLE, 0, ratios)
    assert follows(resumed(first, layered(bases, scales, **defaults), CYCLE, order), CYCLE, 20, ratios)


@pytest.mark.parametrize("bases", [[0.1, 0.1], [0.05, 0.1]])
def test_without_a_peak_the_unscaled_base_is_the_peak(bases):
    assert Scheduler(layered(bases, [0.5, 1]), "constant").get_last_lr() == [0.05, 0.1]
    assert Scheduler(layered(bases, [0.5, 1]), ["constant", "constant(3)"]).get_last_lr() == [0.05, 3]
