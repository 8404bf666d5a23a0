import copy
import io
import itertools
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import stepsize as ss
from stepsize.torch import Plateau, Scheduler
from tests.strategies import schedules

COSINE = ss.cosine(0.1, warmup=5).over(20)
ORDERS = [
    order
    for order in itertools.permutations(["build", "load optimizer", "load scheduler"])
    if order.index("build") < order.index("load scheduler")
]


def sgd(*rates, kind=torch.optim.SGD, **options):
    return kind([{"params": [torch.ones(1, requires_grad=True)], "lr": rate} for rate in rates], **options)


def rates(*optimizers):
    return [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]


def run(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(rates(*scheduler.optimizers))
        for optimizer in scheduler.optimizers:
            optimizer.step()
        scheduler.step()
    return seen


def resumed(scheduler, optimizer, schedule, order=ORDERS[0], **options):
    torch.save([scheduler.optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())
    optimizer_state, scheduler_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for action in order:
        if action == "build":
            scheduler = Scheduler(optimizer, schedule, **options)
        elif action == "load optimizer":
            optimizer.load_state_dict(optimizer_state)
        else:
            scheduler.load_state_dict(scheduler_state)
    return scheduler


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("schedule", [COSINE, COSINE.replace(peak=None)])
def test_resume_in_any_order(order, schedule):
    run(first := Scheduler(sgd(0.1), schedule), 10)
    assert run(resumed(first, sgd(0.1), schedule, order), 2)[0] == [pytest.approx(0.075)]


@settings(max_examples=80)
@given(schedules(longest=1500), st.floats(0, 1.1), st.sampled_from(ORDERS))
def test_resuming_anywhere_gives_bit_identical_rates(schedule, share, order):
    def steps(scheduler, count):
        return [(scheduler.get_last_lr(), scheduler.step())[0] for _ in range(count)]

    stop = int(share * schedule.total)
    unbroken = steps(Scheduler(sgd(0.3, 0.07), schedule), stop + 30)
    before = steps(first := Scheduler(sgd(0.3, 0.07), schedule), stop)
    assert before + steps(resumed(first, sgd(1, 1), copy.deepcopy(schedule), order), 30) == unbroken
    assert [top for top, _ in unbroken] == schedule(range(stop + 30)).tolist()


def test_start_anywhere():
    assert Scheduler(sgd(0.1), COSINE, start=10).get_last_lr() == [pytest.approx(0.075)]


@pytest.mark.parametrize("order", ORDERS)
def test_the_schedule_in_the_code_wins_and_the_jump_is_reported(order):
    run(first := Scheduler(sgd(0.1), ss.cosine(0.1).over(100)), 50)
    with pytest.warns(UserWarning, match=r"from 0\.05 to 0\.00853"):
        second = resumed(first, sgd(0.1), ss.cosine(0.01).over(200), order)
    assert rates(second.optimizer) == [pytest.approx(0.008536, abs=1e-6)]


def test_an_extended_schedule_resumes_without_a_jump():
    run(first := Scheduler(sgd(0.1), COSINE), 10)
    with warnings.catch_warnings(action="error"):
        assert resumed(first, sgd(0.1), COSINE.extend(50, at=10)).get_last_lr() == [pytest.approx(0.075)]


def test_a_checkpoint_of_torchs_own_scheduler_resumes():
    theirs = lr_scheduler.CosineAnnealingLR(optimizer := sgd(0.1), 100)
    for _ in range(50):
        optimizer.step()
        theirs.step()
    assert resumed(theirs, sgd(0.1), ss.cosine().over(100)).get_last_lr() == [pytest.approx(0.05)]


def test_state_of_format_1_opens_and_a_later_format_is_refused():
    scheduler = Scheduler(sgd(0.1), COSINE, plateau=Plateau())
    state = {"format": 1, "last_epoch": 10, "rate": 0.0375, "plateau_multiplier": 0.5, "plateau_best": 2.0}
    scheduler.load_state_dict(state | {"plateau_waited": 1, "plateau_resting": 0})
    assert scheduler.get_last_lr() == [pytest.approx(0.0375)]
    with pytest.raises(ValueError, match="upgrade"):
        scheduler.load_state_dict(state | {"format": 2})


def test_forgetting_the_schedulers_state_is_reported():
    run(first := Scheduler(sgd(0.1), COSINE), 10)
    with pytest.warns(UserWarning, match="scheduler was not"):
        run(resumed(first, sgd(0.1), COSINE, ["build", "load optimizer"]), 1)


def test_a_second_scheduler_starts_from_the_base_and_the_first_gives_way():
    run(first := Scheduler(optimizer := sgd(0.1), ss.cosine().over(10)), 10)
    assert Scheduler(optimizer, ss.cosine().over(10)).get_last_lr() == [0.1]
    with pytest.raises(RuntimeError, match="newer Scheduler"):
        first.step()


def test_a_late_group_is_on_schedule_from_its_first_update():
    scheduler = Scheduler(optimizer := sgd(1e-3, lr=1e-3), ss.restarts(1e-3, 10))
    run(scheduler, 2)
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    seen = run(scheduler, 4)
    assert seen[0] == pytest.approx([5e-4 * (1 + math.cos(0.2 * math.pi))] * 2)
    assert seen[3] == pytest.approx([5e-4, 5e-4])


def test_groups_keep_their_ratio_across_optimizers():
    schedule = ss.cyclical(0.5, 0.05, 3)
    for t, seen in enumerate(run(Scheduler([sgd(1e-4), sgd(1e-3, 0)], schedule), 8)):
        assert seen == pytest.approx([schedule(t) / 10, schedule(t), 0])


def test_a_schedule_for_each_group():
    assert run(Scheduler(sgd(1, 2), ["linear().over(2)", ss.constant(5)]), 2) == [[1, 5], [0.5, 5]]
    optimizer = sgd(1, 2)
    optimizer.param_groups[1]["name"] = "head"
    assert Scheduler(optimizer, {"head": "constant(3)", 0: {"family": "constant"}}).get_last_lr() == [1, 3]
    with pytest.raises(ValueError, match="did you mean 'head'"):
        Scheduler(optimizer, {"haed": "constant(3)", 0: "constant"})


def test_tensor_rates_are_filled_in_place_even_when_shared():
    rate, parameters = torch.tensor(1.0), [torch.ones(1, requires_grad=True) for _ in range(3)]
    optimizer = torch.optim.Adam([{"params": [p]} for p in parameters[:2]], lr=rate)
    scheduler = Scheduler(optimizer, ["linear().over(4)", "constant(3)"])
    assert run(scheduler, 2) == [[1, 3], [0.75, 3]]
    assert optimizer.param_groups[0]["lr"] is rate
    assert optimizer.defaults["lr"] == 1


def test_momentum_and_weight_decay_follow_schedules():
    optimizer = sgd(1, 1, kind=torch.optim.AdamW, weight_decay=0.1)
    optimizer.param_groups[1]["weight_decay"] = 0.0
    run(Scheduler(optimizer, ss.constant().over(4), momentum=ss.linear(0.8), weight_decay="linear()"), 2)
    assert [(g["betas"], g["weight_decay"]) for g in optimizer.param_groups] == [((0.4, 0.999), w) for w in (0.05, 0)]
    with pytest.raises(ValueError, match="no momentum"):
        Scheduler(sgd(1, kind=torch.optim.Adagrad), "constant", momentum="constant(0.9)")


def test_plateau_waits_for_warmup_and_survives_a_resume():
    schedule, rule = ss.constant(1, warmup=5), Plateau(factor=0.5, patience=1)
    scheduler, seen = Scheduler(sgd(1), schedule, plateau=rule), []
    for _ in range(10):
        seen += run(scheduler, 1)[0]
        scheduler.observe(3.0)
        scheduler = resumed(scheduler, sgd(1), schedule, plateau=rule)
    assert seen == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1, 1, 0.5, 0.5, 0.25])


@given(st.lists(st.floats(0.1, 2), max_size=30), st.integers(0, 3), st.integers(0, 2), st.booleans())
def test_plateau_cuts_when_torchs_does(metrics, patience, cooldown, maximize):
    ours = Scheduler(sgd(1), "constant", plateau=Plateau(0.5, patience, cooldown=cooldown, maximize=maximize))
    theirs = lr_scheduler.ReduceLROnPlateau(
        sgd(1), "max" if maximize else "min", 0.5, patience, cooldown=cooldown, eps=0
    )
    for metric in metrics:
        ours.step()
        ours.observe(metric)
        theirs.step(metric)
        assert rates(ours.optimizer) == rates(theirs.optimizer)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("update_first", [False, True])
def test_skipped_updates_do_not_advance_the_clock(fused, update_first):
    optimizer, scaler = sgd(0.1, fused=fused), torch.amp.GradScaler("cpu")
    scheduler, seen = Scheduler(optimizer, ss.exponential(0.1, gamma=0.5), scaler), []
    for factor in (math.inf, math.inf, math.inf, 1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(optimizer.param_groups[0]["params"][0].sum() * factor).backward()
        scaler.step(optimizer)
        for action in (scaler.update, scheduler.step)[:: 1 if update_first else -1]:
            action()
        seen += rates(optimizer)
    assert seen == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.05, 0.025])


def test_a_copy_goes_on_by_itself():
    run(scheduler := Scheduler(sgd(0.1), COSINE), 7)
    assert isinstance(scheduler, lr_scheduler.LRScheduler)
    assert run(copy.deepcopy(scheduler), 5) == run(scheduler, 5)


def test_momentum_stays_in_step_over_many_blocks_and_a_plateau_cut():
    cycle, optimizer = ss.one_cycle(1).over(2500), sgd(1, kind=torch.optim.Adam)
    scheduler = Scheduler(optimizer, cycle, plateau=Plateau(0.5, patience=0))
    momenta, cuts = cycle.momentum(range(2500)), 0
    for t in range(2500):
        assert rates(optimizer) == [cycle(t) * 0.5**cuts]
        assert optimizer.param_groups[0]["betas"] == (momenta[t], 0.999)
        scheduler.step()
        if t in (900, 1100):
            scheduler.observe(1.0)
            cuts = int(t == 1100)
