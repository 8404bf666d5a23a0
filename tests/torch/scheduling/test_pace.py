import pickle

import pytest
import torch

import stepsize as ss
from stepsize.torch import Scheduler
from tests.torch.scheduling.test_scheduler import resumed, run, sgd

COSINE = ss.cosine(0.1, warmup=10).over(400)


def loop(optimizer, schedulers, steps_each, rounds):
    for _ in range(rounds):
        for _ in range(steps_each):
            optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize(("epoch", "epochs"), [(10, 10), (22, 20), (300, 2)])
def test_stepping_once_an_epoch_is_an_error_before_the_run_ends(epoch, epochs):
    scheduler = Scheduler(optimizer := sgd(0.1), ss.cosine().over(epoch * epochs))
    with pytest.raises(RuntimeError, match=r"call scheduler\.step\(\) after each optimizer\.step"):
        loop(optimizer, [scheduler], epoch, epochs)


@pytest.mark.parametrize("schedule", [COSINE, ss.step(0.1, every=300)])
def test_never_stepping_is_an_error_even_if_the_scheduler_was_not_kept(schedule):
    Scheduler(optimizer := sgd(0.1), schedule)
    with pytest.raises(RuntimeError, match="never called"):
        loop(optimizer, [], 400, 1)


def test_one_forgotten_scheduler_of_two_is_an_error():
    Scheduler(critic := sgd(0.1), COSINE)
    kept = Scheduler(sgd(0.1), COSINE)
    with pytest.raises(RuntimeError, match="never called"):
        [(critic.step(), run(kept, 1)) for _ in range(400)]


@pytest.mark.parametrize("critic_steps", [5, 100])
@pytest.mark.parametrize("shared", [False, True])
def test_a_critic_may_take_many_steps_for_each_of_the_generator(critic_steps, shared):
    critic, generator = sgd(0.1), sgd(0.1)
    schedulers = [Scheduler(item, COSINE) for item in ([[critic, generator]] if shared else [critic, generator])]
    for _ in range(updates := 500 // critic_steps):
        loop(critic, [], critic_steps, 1)
        loop(generator, schedulers, 1, 1)
    assert critic.param_groups[0]["lr"] == COSINE(updates)


@pytest.mark.parametrize(("steps_each", "options"), [(8, {}), (50, {"check_pace": False})])
def test_an_update_may_be_several_steps(steps_each, options):
    loop(optimizer := sgd(0.1), [Scheduler(optimizer, COSINE, **options)], steps_each, updates := 800 // steps_each)
    assert optimizer.param_groups[0]["lr"] == COSINE(updates)


@pytest.mark.parametrize(
    ("schedule", "stepped"), [(ss.constant(0.1, warmup=5), 5), (ss.exponential(0.1, gamma=0.9).over(30), 30)]
)
def test_a_scheduler_with_nothing_left_to_do_may_rest(schedule, stepped):
    run(scheduler := Scheduler(optimizer := sgd(0.1), schedule), stepped)
    loop(optimizer, [], 450, 1)
    assert scheduler.get_last_lr() == [schedule(stepped)]


def test_another_scheduler_may_take_over():
    run(ours := Scheduler(optimizer := sgd(0.1), COSINE), 20)
    loop(optimizer, [torch.optim.swa_utils.SWALR(optimizer, 0.01)], 1, 450)
    assert ours.get_last_lr() == [pytest.approx(0.01)]


def test_going_back_to_a_checkpoint_is_no_lag():
    run(scheduler := Scheduler(optimizer := sgd(0.1), COSINE), 100)
    state = scheduler.state_dict()
    run(scheduler, 250)
    scheduler.load_state_dict(state)
    run(scheduler, 60)
    assert run(resumed(scheduler, sgd(0.1), COSINE), 220)[0] == [optimizer.param_groups[0]["lr"]] == [COSINE(160)]


def test_skipped_updates_and_the_evaluations_of_lbfgs_are_no_lag():
    optimizer, scaler = sgd(0.1, fused=True), torch.amp.GradScaler("cpu")
    scheduler = Scheduler(optimizer, "cosine().over(50)", scaler)
    for _ in range(30):
        scaler.scale(optimizer.param_groups[0]["params"][0].sum() * torch.inf).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert scheduler.last_epoch == 0

    scheduler = Scheduler(optimizer := torch.optim.LBFGS([x := torch.ones(1, requires_grad=True)]), "cosine().over(50)")
    for _ in range(30):
        optimizer.step(lambda: (optimizer.zero_grad(), (loss := x.pow(4).sum()).backward(), loss)[-1])
        scheduler.step()
    assert scheduler.last_epoch == 30


def test_a_search_on_a_scheduled_optimizer_is_no_lag():
    model = torch.nn.Linear(1, 1)
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), "cosine(0.1).over(50)")
    ss.torch.range_test(model, optimizer, lambda model, batch: model(batch).square().mean(), [torch.ones(1, 1)])
    assert run(scheduler, 50)[0] == [0.1]
    Scheduler(optimizer, COSINE)
    with pytest.raises(RuntimeError, match="never called"):
        loop(optimizer, [], 400, 1)


def test_a_scheduler_tells_a_running_trial_the_present_peak():
    with (trial := ss.Trial(COSINE, scratch=True))._watching():
        Scheduler(sgd(3e-4, 1e-4), trial.schedule)
    assert pickle.loads(pickle.dumps(trial)).present_peak == 3e-4
