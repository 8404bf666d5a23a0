"""Each fault is made with a real framework, and found in the log that the framework wrote."""

import csv
import logging

import pytest

import stepsize as ss
from tests.runs.training import Model, assert_follows, kinds, regression, torch

schedulers = torch.optim.lr_scheduler
pytestmark = pytest.mark.filterwarnings("ignore")


# transformers


def run_trainer(folder, resume=None, stop_at=None, **settings):
    transformers = pytest.importorskip("transformers")
    used = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            used.append(optimizer.param_groups[0]["lr"])

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop_at

    defaults = {"max_steps": 100, "learning_rate": 0.05, "warmup_steps": 10, "logging_steps": 2, "save_steps": 50}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=32, disable_tqdm=True, use_cpu=True, **defaults | settings
    )
    data = [{"x": x, "labels": y} for x, y in zip(*regression(320), strict=True)]
    trainer = transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[Watch()])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_state()
    return used


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("linear", ss.linear(0.05, warmup=10).over(100)),
        ("cosine", ss.cosine(0.05, warmup=10).over(100)),
        ("constant_with_warmup", ss.constant(0.05, warmup=10)),
        ("inverse_sqrt", ss.inverse_sqrt(0.05, warmup=10)),
    ],
)
def test_a_healthy_trainer_run_gives_back_its_settings(tmp_path, kind, expected):
    used = run_trainer(tmp_path, lr_scheduler_type=kind)
    audit = ss.runs.audit(tmp_path)
    assert (audit.schedule, audit.findings) == (expected, ())
    assert_follows(audit, used)
    assert audit.schedule(audit.run.steps) == pytest.approx(audit.run.rates)


def test_a_clean_resume_of_a_trainer_is_no_fault(tmp_path):
    run_trainer(tmp_path, stop_at=70)
    run_trainer(tmp_path, resume=True)
    assert ss.runs.audit(tmp_path).findings == ()


def test_a_trainer_resumed_with_a_new_total_jumps(tmp_path):
    run_trainer(tmp_path, stop_at=70, lr_scheduler_type="cosine")
    run_trainer(tmp_path, resume=True, max_steps=200, lr_scheduler_type="cosine")
    assert kinds(ss.runs.audit(tmp_path)) == {"jump": pytest.approx(51, abs=2)}


def test_a_trainer_stopped_early_is_unfinished(tmp_path):
    run_trainer(tmp_path, stop_at=60)
    audit = ss.runs.audit(tmp_path)
    assert kinds(audit) == {"unfinished": 60}
    assert audit.schedule == ss.linear(0.05, warmup=10).over(100)


def test_divergence_is_found_though_the_trainer_hides_nan(tmp_path):
    run_trainer(tmp_path, learning_rate=1e3, optim="sgd", max_grad_norm=0, logging_steps=5)
    audit = ss.runs.audit(tmp_path)
    assert audit.run.loss.values[-1] == 0
    assert kinds(audit).keys() == {"divergence"}


def test_the_events_of_a_trainer_agree_with_its_state(tmp_path):
    run_trainer(tmp_path, report_to=["tensorboard"])
    from_events, from_state = ss.runs.audit(tmp_path / "runs"), ss.runs.audit(tmp_path)
    assert from_events.schedule == from_state.schedule
    assert from_events.run.loss.values == pytest.approx(from_state.run.loss.values)


# Lightning


def run_lightning(folder, make_scheduler, interval, logger="CSVLogger", monitor="step", every=2):
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    used = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            used.append(self.optimizers().param_groups[1]["lr"])
            self.log("train_loss", loss := self.model(*batch)["loss"], on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.model(*batch)["loss"])

        def configure_optimizers(self):
            groups = [{"params": self.model.layer.bias, "lr": 0.01}, {"params": self.model.layer.weight}]
            optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.5)
            return [optimizer], [{"scheduler": make_scheduler(optimizer), "interval": interval}]

    batches = list(zip(*(part.split(32) for part in regression(640)), strict=True))
    lightning.Trainer(
        max_epochs=5,
        accelerator="cpu",
        logger=getattr(lightning.pytorch.loggers, logger)(folder),
        callbacks=[lightning.pytorch.callbacks.LearningRateMonitor(monitor, log_momentum=True, log_weight_decay=True)],
        log_every_n_steps=every,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(batches, None), torch.utils.data.DataLoader(batches[:1], None))
    return used


def one_cycle(optimizer):
    return schedulers.OneCycleLR(optimizer, [0.01, 0.1], total_steps=100, cycle_momentum=False)


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_a_healthy_lightning_run(tmp_path, logger):
    used = run_lightning(tmp_path, one_cycle, "step", logger)
    audit = ss.runs.audit(tmp_path)
    assert (audit.run.rate.name, audit.run.loss.name) == ("lr-SGD/pg2", "train_loss_step")
    assert sorted(audit.run.groups) == ["lr-SGD/pg1", "lr-SGD/pg2"]
    assert len(audit.run.validation["val_loss"]) == 5
    assert isinstance(audit.schedule, ss.one_cycle)
    assert audit.findings == ()
    assert_follows(audit, used)


def test_a_cosine_over_epochs_stepped_each_epoch_is_healthy(tmp_path):
    used = run_lightning(tmp_path, lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 5), "epoch", every=1)
    audit = ss.runs.audit(tmp_path)
    assert audit.findings == ()
    assert_follows(audit, used)


@pytest.mark.parametrize("monitor", ["step", None])
@pytest.mark.parametrize(
    "make",
    [
        one_cycle,
        lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 100),
        lambda optimizer: schedulers.LinearLR(optimizer, 1, 0, 100),
    ],
)
def test_a_schedule_of_updates_stepped_each_epoch_is_on_the_wrong_clock(tmp_path, make, monitor):
    run_lightning(tmp_path, make, "epoch", monitor=monitor)
    (finding,) = ss.runs.audit(tmp_path).findings
    assert finding.kind == "wrong-clock"
    assert '"interval": "step"' in finding.fix


@pytest.mark.parametrize(
    ("make", "symptom"),
    [
        (lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 5), "climb"),
        (lambda optimizer: schedulers.StepLR(optimizer, 2), "zero"),
    ],
)
def test_a_schedule_of_epochs_stepped_each_update_is_on_the_wrong_clock(tmp_path, make, symptom):
    run_lightning(tmp_path, make, "step", every=1)
    assert kinds(ss.runs.audit(tmp_path)).keys() == {"wrong-clock", symptom}


# Keras


def test_keras_with_a_resume_and_validation_every_other_epoch(tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(), "mse")
    x, y = (part.numpy() for part in regression(64))
    log = tmp_path / "training.log"

    def fit(first, last, rate):
        callbacks = [keras.callbacks.LearningRateScheduler(rate), keras.callbacks.CSVLogger(log, append=True)]
        validation = {"validation_data": (x, y), "validation_freq": 2}
        model.fit(x, y, epochs=last, initial_epoch=first, callbacks=callbacks, verbose=0, **validation)

    fit(0, 12, lambda epoch: 0.1 * 0.5 ** (epoch // 4))
    audit = ss.runs.audit(log)
    assert (audit.run.unit, audit.schedule, audit.findings) == ("epoch", ss.step(0.1, every=4, gamma=0.5), ())
    with log.open() as file:
        logged = [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"] not in ("NA", "nan")]
    assert audit.run.validation["val_loss"].values == pytest.approx(logged)

    fit(12, 24, lambda epoch: 0.1 * 0.5 ** ((epoch - 12) // 4))
    assert kinds(ss.runs.audit(log)) == {"jump": 12}
