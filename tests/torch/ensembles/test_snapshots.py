import copy
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import stepsize as ss

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
SCHEDULE = ss.restarts(0.5, period=2, period_mult=2).over(15)
ENDS = [2, 6, 14]


class Run:
    def __init__(self, folder, schedule=SCHEDULE):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.SGD(self.model.parameters(), momentum=0.5)
        self.scheduler = ss.torch.Scheduler(self.optimizer, schedule)
        self.snapshots = ss.torch.Snapshots(self.model, self.scheduler, folder)
        self.history = {}

    def train(self, until, *, save=True):
        while self.scheduler.last_epoch < until:
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(X), X.argmax(1)).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.history[self.scheduler.last_epoch] = copy.deepcopy(self.model)
            if save:
                self.snapshots.step()
        return self

    def checkpoint(self):
        return copy.deepcopy([part.state_dict() for part in (self.scheduler, self.optimizer, self.model)])

    def resume(self, checkpoint):
        for part, state in zip((self.scheduler, self.optimizer, self.model), checkpoint, strict=True):
            part.load_state_dict(state)
        return self

    def saved(self):
        return [load_file(path) for path in self.snapshots.paths]


@pytest.fixture
def whole(tmp_path):
    return Run(tmp_path / "whole").train(15)


def test_the_model_is_saved_after_the_last_update_of_each_cycle(whole):
    torch.testing.assert_close(whole.saved(), [whole.history[end].state_dict() for end in ENDS], rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stop", [1, 2, 5, 6, 7])
def test_a_resumed_run_has_the_same_snapshots(whole, tmp_path, stop):
    checkpoint = Run(tmp_path).train(stop).checkpoint()
    torch.testing.assert_close(Run(tmp_path).resume(checkpoint).train(15).saved(), whole.saved(), rtol=0, atol=0)


def test_a_crash_between_checkpoint_and_snapshot_loses_no_member(whole, tmp_path):
    checkpoint = Run(tmp_path).train(5).train(6, save=False).checkpoint()
    resumed = Run(tmp_path).resume(checkpoint).train(15)
    assert len(resumed.saved()) == 3
    assert torch.equal(resumed.saved()[1]["0.weight"], whole.saved()[1]["0.weight"])


def test_snapshots_of_an_abandoned_future_are_neither_used_nor_lost(tmp_path):
    first = Run(tmp_path).train(3)
    checkpoint = first.checkpoint()
    first.train(15)
    with pytest.warns(UserWarning, match="2 later snapshots"):
        second = Run(tmp_path).resume(checkpoint).train(4)
    assert len(ss.torch.Ensemble(second.model, tmp_path)) == 1
    assert len(ss.torch.Ensemble(second.model, tmp_path / "superseded-1")) == 2
    with pytest.warns(UserWarning, match="superseded-2"):
        assert Run(tmp_path).train(1).saved() == []


def test_a_cycle_that_was_not_saved_is_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"updates \[6\]"):
        Run(tmp_path).train(3).train(8, save=False).train(9)


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    run = Run(tmp_path).train(5)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        run.train(6)
    assert [path.name for path in tmp_path.iterdir()] == ["snapshot-000000002.safetensors"]


@pytest.mark.parametrize("one_at_a_time", [False, True])
@pytest.mark.parametrize("last", [None, 2])
def test_probabilities_are_averaged(whole, one_at_a_time, last):
    before = copy.deepcopy(whole.model.state_dict())
    ensemble = ss.torch.Ensemble(whole.model, whole.snapshots.folder, last=last, one_at_a_time=one_at_a_time)
    expected = torch.stack([whole.history[end].eval()(X).softmax(1) for end in ENDS[-(last or 3) :]]).mean(0)
    torch.testing.assert_close(ensemble(X), expected)
    once = ({"x": x} for x in X.split(3))
    predicted = ensemble.predict(once, lambda model, batch: {"logits": model(batch["x"])}, together=4)
    torch.testing.assert_close(torch.cat(list(predicted)), expected)
    assert len({id(member) for member in list(ensemble)}) == (1 if one_at_a_time else last or 3)
    assert whole.model.training
    torch.testing.assert_close(whole.model.state_dict(), before, rtol=0, atol=0)


def test_other_outputs_need_their_own_probabilities(whole):
    def one_logit(model, x):
        return model(x)[:, :1]

    with pytest.raises(ValueError, match=r"shape \(16, 1\)"):
        next(ss.torch.Ensemble(whole.model, whole.snapshots.folder).predict([X], one_logit))
    ensemble = ss.torch.Ensemble(whole.model, whole.snapshots.folder, last=1, probabilities=torch.sigmoid)
    torch.testing.assert_close(next(ensemble.predict([X], one_logit)), one_logit(whole.history[14].eval(), X).sigmoid())


def test_mistakes_are_named(whole, tmp_path):
    folder, newest = whole.snapshots.folder, whole.snapshots.paths[-1]
    with pytest.raises(ValueError, match="No cycle"):
        Run(tmp_path, ss.cosine(0.1).over(9))
    with pytest.raises(TypeError, match=r"its ss\.torch\.Scheduler"):
        ss.torch.Snapshots(whole.model, SCHEDULE, tmp_path)
    with pytest.raises(FileNotFoundError, match="no snapshots"):
        ss.torch.Ensemble(whole.model, tmp_path / "nowhere")
    with pytest.raises(ValueError, match="holds 3 snapshots"):
        ss.torch.Ensemble(whole.model, folder, last=4)
    with pytest.raises(ValueError, match="does not fit this model"):
        ss.torch.Ensemble(nn.Linear(3, 3), folder)
    save_file(whole.history[14][0].state_dict(), newest, metadata={"stepsize_format": "2"})
    with pytest.raises(ValueError, match="upgrade stepsize"):
        ss.torch.Ensemble(whole.model, folder, one_at_a_time=True)
    newest.write_bytes(newest.read_bytes()[:-8])
    with pytest.raises(ValueError, match="is damaged"):
        ss.torch.Ensemble(whole.model, folder, one_at_a_time=True)
