import copy
import json
import math

import pytest
import torch
from torch import nn

import stepsize as ss
from tests.torch.digits import build, data, loss

BATCHES = list(torch.utils.data.DataLoader(data()[0], 64))
STEPS = 400


class Job:
    def __init__(self, peak=0.3, guarded=True, scaler=None, **options):
        self.model, _ = build(0, nn.BatchNorm1d(32)) if options.pop("norm", False) else build()
        self.optimizer, self.scaler = torch.optim.SGD(self.model.parameters(), momentum=0.9), scaler
        self.scheduler = ss.torch.Scheduler(self.optimizer, ss.linear(peak, warmup="20%").over(STEPS), scaler)
        self.guard = ss.torch.Guard(self.model, self.optimizer, self.scheduler, **options) if guarded else None

    def train(self, until=STEPS, spoil=lambda t, batch: batch, start=0):
        for t in range(start, until):
            value = loss(self.model, spoil(t, BATCHES[t % len(BATCHES)]))
            (self.scaler.scale(value) if self.scaler else value).backward()
            (self.scaler.step(self.optimizer), self.scaler.update()) if self.scaler else self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            if self.guard:
                self.guard.check(value)
        return self

    @property
    def score(self):
        return loss(copy.deepcopy(self.model).eval(), data()[1][0]).item()

    @property
    def tensors(self):
        state = [tensor for entry in self.optimizer.state.values() for tensor in entry.values()]
        return [tensor.tolist() for tensor in (*self.model.state_dict().values(), *state)]


def nan_at(*updates):
    return lambda t, batch: (batch[0] * math.nan, batch[1]) if t in updates else batch


def test_a_healthy_run_is_the_same_to_the_bit():
    guarded = Job().train()
    assert (guarded.tensors, guarded.guard.rescues) == (Job(guarded=False).train().tensors, [])


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_nan_batch_takes_back_weights_buffers_and_momentum_and_costs_no_rate(on_disk, tmp_path, caplog):
    job = Job(norm=True, folder=tmp_path if on_disk else None).train(201, nan_at(200))
    [rescue] = job.guard.rescues
    assert (rescue.update, rescue.cause, rescue.factor) == (201, "not finite", 1)
    assert job.tensors == Job(norm=True, guarded=False).train(rescue.back_to).tensors
    assert job.scheduler.get_last_lr() == [job.scheduler.schedule(201)]
    assert str(rescue) in caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("spoilt", [0, STEPS - 1])
def test_also_at_the_very_first_and_last_update(spoilt):
    assert Job(norm=True).train(spoil=nan_at(spoilt)).score < 0.2


def test_bad_batches_far_apart_cost_no_rate():
    assert [rescue.factor for rescue in Job().train(spoil=nan_at(100, 200, 300)).guard.rescues] == [1, 1, 1]


def test_buffers_that_a_skipped_update_has_spoilt_come_back():
    job = Job(norm=True, scaler=torch.amp.GradScaler("cpu")).train(spoil=nan_at(200))
    assert (len(job.guard.rescues), job.score < 0.2) == (1, True)
    assert not Job(scaler=torch.amp.GradScaler("cpu")).train(spoil=nan_at(200)).guard.rescues


def test_a_rate_far_too_high_is_lowered_and_the_cut_survives_a_resume():
    assert not Job(4, guarded=False).train().score < 1
    job = Job(4).train(200)
    factors = [rescue.factor for rescue in job.guard.rescues]
    assert factors[0] == 1 > factors[1]

    resumed = Job(4)
    for name in ("model", "optimizer", "scheduler"):
        getattr(resumed, name).load_state_dict(copy.deepcopy(getattr(job, name).state_dict()))
    resumed.guard.load_state_dict(json.loads(json.dumps(job.guard.state_dict())))
    assert resumed.scheduler.get_last_lr() == [pytest.approx(math.prod(factors) * job.scheduler.schedule(200))]
    resumed.train(spoil=nan_at(202), start=200)
    assert resumed.guard.rescues[len(factors)].back_to == 200  # Not to the fresh weights that it was built beside.
    assert resumed.score < 0.25


def test_harder_data_costs_no_rate():
    def harder(t, batch):
        return (batch[0], batch[1].where(torch.arange(64) % 3 > 0, (batch[1] + t) % 10)) if t >= 200 else batch

    assert {rescue.factor for rescue in Job(0.05).train(spoil=harder).guard.rescues} == {1}


def test_sources_that_take_turns_cost_no_rate_and_few_rescues():
    def in_turns(t, batch):
        noisy = torch.rand(64, generator=torch.Generator().manual_seed(t)) < (0.6 if t // 60 % 2 else 0.1)
        return batch[0], torch.where(noisy, torch.arange(64) % 10, batch[1])

    job = Job(0.05).train(spoil=in_turns)
    assert len(job.guard.rescues) <= 2
    assert job.scheduler.state_dict()["plateau_multiplier"] == pytest.approx(1)


@pytest.mark.parametrize("habit", ["unfrozen late", "frozen between updates"])
def test_weights_that_were_frozen_when_the_copy_was_taken_come_back(habit):
    model, _ = build()
    model[0].requires_grad_(habit != "unfrozen late")
    model.register_buffer("best_score", torch.tensor(math.nan))  # A mark, and no fault.
    optimizer = torch.optim.Adam(model.parameters())
    guard = ss.torch.Guard(model, optimizer, scheduler := ss.torch.Scheduler(optimizer, "linear(0.01).over(200)"))
    for t in range(200):
        model[0].requires_grad_(t >= 100 or habit != "unfrozen late")
        (value := loss(model, nan_at(101)(t, BATCHES[t % 20]))).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        model[0].requires_grad_(False)
        guard.check(value)
    assert (len(guard.rescues), value < 1) == (1, True)


def test_a_check_in_the_wrong_place_or_of_the_wrong_thing_is_refused():
    with pytest.raises(ValueError, match=r"after scheduler\.step"):
        (job := Job()).guard.check(loss(job.model, BATCHES[0]))
    with pytest.raises(TypeError, match="mean loss"):
        Job().guard.check(torch.ones(3))


def test_it_gives_up_with_healthy_weights_and_names_the_cause():
    job = Job(max_rescues=3)
    with pytest.raises(ss.torch.RunLostError, match=r"after 3 rescues.*look for NaN in the data"):
        job.train(spoil=nan_at(100, 180, 260, 340))
    assert job.score < 0.3


def test_frozen_weights_are_not_copied():
    model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 1))
    optimizer = torch.optim.Adam(model.parameters())
    guard = ss.torch.Guard(model, optimizer, ss.torch.Scheduler(optimizer, "linear(0.1).over(10)"))
    assert sum(tensor.numel() for each in guard._rescuer._copies for tensor in each.contents.tensors.values()) == 501


def test_in_a_trial_it_lets_a_run_diverge():
    def train(trial):
        return Job(trial.peak * 0 + 1e4).train(trial.steps, nan_at(2)).score

    with pytest.warns(UserWarning, match="every trial diverged"):
        ss.tune(train, 400)


def test_a_second_moment_that_has_overflowed_is_put_back():
    model, _ = build()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = ss.torch.Scheduler(optimizer, "linear(0.01).over(100)")
    guard = ss.torch.Guard(model, optimizer, scheduler)
    for t in range(60):
        (value := loss(model, BATCHES[t % len(BATCHES)]) * (1e30 if t == 50 else 1)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        guard.check(value)
    assert [(rescue.update, rescue.factor) for rescue in guard.rescues] == [(51, 1)]
    assert all(state["exp_avg_sq"].isfinite().all() for state in optimizer.state.values())
