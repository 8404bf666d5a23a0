"""`guard=True` in each adapter, on a job whose 31st batch is NaN."""

import math

import lightning.pytorch as pl
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer

import stepsize as ss
from tests.adapters.test_transformers import InOrder, arguments

ROWS = [{"labels": torch.tensor(math.nan if n == 30 else 1.0)} for n in range(60)]
SCHEDULE = "linear(0.2).over(60)"


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": 0.1 + (self.weight - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(model, guard):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callback = ss.lightning.Callback(SCHEDULE, guard=guard)
    (trainer := pl.Trainer(max_epochs=1, callbacks=[callback], **quiet)).fit(model, DataLoader(ROWS))
    resumed = ss.lightning.Callback(SCHEDULE, guard=guard)
    path = trainer.checkpoint_callback.best_model_path
    pl.Trainer(max_steps=61, callbacks=[resumed], **quiet).fit(Model(), DataLoader(ROWS[:5]), ckpt_path=path)
    assert resumed.rescues == callback.rescues
    return callback.rescues


def with_transformers(model, guard):
    trainer: Trainer = InOrder(model, arguments(optim="sgd"), train_dataset=ROWS)
    rescues = ss.transformers.attach(trainer, SCHEDULE, guard=guard)
    trainer.train()
    return rescues


def with_accelerate(model, guard):
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), DataLoader(ROWS))
    scheduler = ss.accelerate.Scheduler(accelerator, optimizer, SCHEDULE, loader, guard=guard)
    for batch in scheduler.batches():
        accelerator.backward(loss := model(**batch)["loss"])
        optimizer.step()
        scheduler.step(loss)
        optimizer.zero_grad()
    return scheduler.rescues


@pytest.mark.parametrize("train", [with_lightning, with_transformers, with_accelerate])
@pytest.mark.parametrize("guard", [True, {"max_rescues": 1}, False])
def test_a_nan_batch_is_undone_only_under_the_guard(train, guard):
    rescues = train(model := Model(), guard)
    assert [(rescue.update, rescue.factor) for rescue in rescues] == [(31, 1)] * bool(guard)
    assert model.weight.item() == pytest.approx(1 if guard else math.nan, abs=0.02, nan_ok=True)
