"""The adapters apply a trial's standard settings themselves."""

import pytest
import torch
from torch.utils.data import DataLoader

import stepsize as ss
from stepsize.trials import TrialNotObeyedError
from stepsize.trials.running import run_trial
from tests.adapters import test_accelerate, test_lightning, test_transformers

VALUES = {"weight_decay": 0.3, "momentum": 0.7, "beta2": 0.8}
pytestmark = test_lightning.pytestmark


def with_lightning(trial, optimizer=torch.optim.AdamW):
    trainer = test_lightning.trainer_for(trial)
    trainer.fit(test_lightning.Module(optimizer), DataLoader(range(10)))
    return trainer.optimizers[0]


def with_accelerate(trial):
    (job := test_accelerate.Job().schedule(trial)).train()
    return job.optimizer


def with_transformers(trial):
    (trainer := test_transformers.attached(trial, model=with_bias(test_transformers.Model()))).train()
    return trainer.optimizer


def with_bias(model):
    model.bias = torch.nn.Parameter(torch.zeros(1))
    return model


def run(job, values, today=None):
    trial, kept = ss.Trial("linear(0.1).over(4)", scratch=True, values=values), []
    trial._today = today or values
    run_trial(lambda trial: kept.append(job(trial)) or 1.0, trial, None)
    return kept[0]


@pytest.mark.parametrize("job", [with_lightning, with_accelerate, with_transformers])
def test_the_optimizer_runs_at_the_trials_values(job):
    group = run(job, VALUES).param_groups[0]
    assert (group["weight_decay"], tuple(group["betas"])) == (0.3, (0.7, 0.8))


def test_trainer_still_spares_biases_although_its_own_weight_decay_is_zero():
    assert [group["weight_decay"] for group in run(with_transformers, VALUES).param_groups] == [0.3, 0]


def test_trainer_takes_the_batch_size_and_its_arguments_come_back():
    def job(trial):
        trainer = test_transformers.InOrder(*parts, train_dataset=test_transformers.rows(12))
        ss.transformers.attach(trainer, trial)
        trainer.train()
        return trial.losses

    parts = test_transformers.Model(), test_transformers.arguments(per_device_train_batch_size=2)
    assert run(job, {"batch_size": 3}, today={"batch_size": 2}) == [1, 4, 7, 10]
    assert parts[1].per_device_train_batch_size == 2


def test_a_setting_that_no_adapter_can_apply_is_an_error():
    with pytest.raises(TrialNotObeyedError, match=r"never read trial.values\['beta2'\]"):
        run(lambda trial: with_lightning(trial, torch.optim.SGD), VALUES)
    with pytest.raises(TrialNotObeyedError, match=r"never read trial.values\['batch_size'\]"):
        run(with_transformers, {"batch_size": 32}, today={"batch_size": 16})
