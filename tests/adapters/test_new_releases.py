"""A release of a framework that changes what an adapter relies on gets an error, and no update at a wrong rate."""

import keras
import lightning.pytorch as pl
import pytest
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector

import stepsize as ss
from tests.adapters import test_accelerate, test_keras, test_lightning, test_transformers


def refused(what, framework):
    return pytest.raises(RuntimeError, match=f"relies on .*{what}.*install an earlier {framework}")


def test_a_changed_transformers_is_refused():
    trainer = test_transformers.attached("linear(0.1)")
    del trainer._created_lr_scheduler
    with refused("_created_lr_scheduler", "transformers"):
        ss.transformers.attach(trainer, "linear(0.1)")


def test_a_changed_accelerate_is_refused(monkeypatch):
    job = test_accelerate.Job()
    monkeypatch.setattr(Accelerator, "prepare_scheduler", lambda _, item: AcceleratedScheduler(item, job.optimizer))
    with refused("_is_accelerate_prepared", "accelerate"):
        job.schedule("linear(0.1)", epochs=1)
    del job.accelerator._schedulers
    with refused("_schedulers", "accelerate"):
        job.schedule("linear(0.1)", epochs=1)


@pytest.mark.parametrize(
    ("owner", "name", "changed", "what"),
    [
        (pl.Trainer, "lr_scheduler_configs", property(lambda self: []), "live list"),
        (_CallbackConnector, "_attach_model_logging_functions", lambda self: None, r"Callback\.log"),
    ],
)
def test_a_changed_lightning_is_refused(monkeypatch, updates, owner, name, changed, what):
    monkeypatch.setattr(owner, name, changed)
    with refused(what, "lightning"):
        test_lightning.trainer_for("linear(0.1)", max_epochs=1).fit(test_lightning.Module(), test_lightning.loader(2))
    assert not updates.rates


def test_a_changed_keras_is_refused(monkeypatch):
    model = test_keras.compiled()
    counts_updates = property(lambda self: self._learning_rate(self.iterations))
    monkeypatch.setattr(keras.optimizers.Optimizer, "learning_rate", counts_updates)
    with refused("_iterations", "keras"):
        ss.keras.Schedule("constant(0.1)")
    with refused("_iterations", "keras"):
        test_keras.train(model, "constant(0.1)")
