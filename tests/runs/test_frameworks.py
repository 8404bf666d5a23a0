"""Each fault is made with a real framework, and found in the log that the framework wrote."""

import csv
import logging
from itertools import count

import numpy as np
import pytest

import stepsize as ss

torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler
pytestmark = pytest.mark.filterwarnings("ignore")


def kinds(audit):
    return {finding.kind: finding.step for finding in audit.findings}


def assert_follows(audit, used):
    """The recovered schedule gives the rate that the optimizer held at each update."""
    assert np.abs(audit.schedule(range(len(used))) - used).max() <= 0.02 * max(used)


def regression(rows):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 4, generator=generator)
    return x, x.sum(1, keepdim=True) + torch.randn(rows, 1, generator=generator)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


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


# A plain loop, with TensorBoard


def run_loop(folder, make_scheduler, steps, rate=0.05, wrap=lambda optimizer, scheduler: scheduler, bad_batch=None):
    from torch.utils.tensorboard import SummaryWriter

    model, (x, y), used = Model(), regression(2048), []
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    scheduler = wrap(optimizer, make_scheduler(optimizer))
    with SummaryWriter(folder) as writer:
        for step in steps:
            rows = slice(step % 32 * 64, step % 32 * 64 + 64)
            loss = model(x[rows], y[rows] * (10 if step == bad_batch else 1))["loss"]
            used.append(optimizer.param_groups[0]["lr"])
            writer.add_scalar("Loss/train", loss.item(), step)
            writer.add_scalar("learning_rate", used[-1], step, new_style=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return used


def cosine(total, **more):
    return lambda optimizer: schedulers.CosineAnnealingLR(optimizer, total, **more)


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (cosine(200, eta_min=0.005), ss.cosine),
        (lambda optimizer: schedulers.StepLR(optimizer, 60), ss.step),
        (lambda optimizer: schedulers.MultiStepLR(optimizer, [101, 150]), ss.multistep),
        (lambda optimizer: schedulers.ExponentialLR(optimizer, 0.98), ss.exponential),
        (lambda optimizer: schedulers.PolynomialLR(optimizer, 200, power=2), ss.polynomial),
        (lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 29, 2), ss.restarts),
        (lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.05, 25, cycle_momentum=False), ss.cyclical),
    ],
)
def test_the_schedulers_of_torch_are_recovered_and_healthy(tmp_path, make, family):
    used = run_loop(tmp_path, make, range(200))
    audit = ss.runs.audit(tmp_path)
    assert (type(audit.schedule), audit.findings) == (family, ())
    assert_follows(audit, used)


def test_a_cosine_past_its_end_climbs_back(tmp_path):
    used = run_loop(tmp_path, cosine(140), range(200))
    audit = ss.runs.audit(tmp_path)
    assert kinds(audit) == {"climb": 140}
    assert_follows(audit, used)


def test_a_decay_that_ends_early_leaves_a_stretch_at_zero(tmp_path):
    run_loop(tmp_path, lambda optimizer: schedulers.LinearLR(optimizer, 1, 0, 150), range(200))
    assert kinds(ss.runs.audit(tmp_path)) == {"zero": 150}


def test_a_scheduler_that_starts_again_on_resume_jumps(tmp_path):
    used = run_loop(tmp_path, cosine(200), range(120))[:100] + run_loop(tmp_path, cosine(200), range(100, 200))
    audit = ss.runs.audit(tmp_path)
    assert kinds(audit)["jump"] == 100
    assert "where the run was resumed" in audit.findings[0].message
    assert_follows(audit, used)


def test_accelerate_steps_a_scheduler_once_for_each_process(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True)

    def prepare(optimizer, scheduler):
        prepared = accelerator.prepare(optimizer, scheduler)[1]
        monkeypatch.setitem(vars(accelerate.PartialState()), "num_processes", 2)
        return prepared

    run_loop(tmp_path, lambda optimizer: schedulers.LinearLR(optimizer, 1, 0, 200), range(200), wrap=prepare)
    monkeypatch.undo()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert kinds(ss.runs.audit(tmp_path)) == {"wrong-clock": 100, "zero": 100}


def test_a_bad_batch_is_a_spike(tmp_path):
    run_loop(tmp_path, cosine(200), range(200), bad_batch=90)
    assert kinds(ss.runs.audit(tmp_path)) == {"spike": 90}


@pytest.mark.parametrize("rate", [1.1, 30])
def test_too_high_a_rate_diverges(tmp_path, rate):
    run_loop(tmp_path, lambda optimizer: schedulers.ConstantLR(optimizer, 1), range(100), rate=rate)
    assert kinds(ss.runs.audit(tmp_path)) == {"divergence": pytest.approx(0, abs=10)}


def test_event_folders_hold_runs_splits_and_half_written_records(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for name, loss in zip("ab", count(1.0), strict=False):
        with SummaryWriter(tmp_path / name) as writer:
            writer.add_image("sample", torch.zeros(3, 4, 4))
            for step in range(5):
                writer.add_scalars("Loss", {"train": loss, "val": 2 * loss}, step)
                writer.add_scalar("lr", 0.5, step)
    (events,) = (tmp_path / "b").glob("events*")
    events.write_bytes(events.read_bytes()[:-7])
    a, b = ss.runs.read_all(tmp_path)
    assert (a.name, a.loss.values.tolist(), a.validation["val/Loss"].values.tolist()) == ("a", [1] * 5, [2] * 5)
    assert (b.steps.tolist(), "half-written" in b.notes[0]) == ([0, 1, 2, 3], True)


def test_the_event_tags_of_keras_count_epochs(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "train") as train, SummaryWriter(tmp_path / "validation") as validation:
        for epoch in range(3):
            train.add_scalar("epoch_learning_rate", 0.5, epoch, new_style=True)
            train.add_scalar("epoch_loss", 1, epoch, new_style=True)
            validation.add_scalar("epoch_loss", 2, epoch, new_style=True)
            validation.add_scalar("evaluation_loss_vs_iterations", 2, 100 * epoch, new_style=True)
    run = ss.runs.read(tmp_path)
    assert (run.unit, run.last_step, run.rates.tolist()) == ("epoch", 2, [0.5] * 3)
    assert (run.loss.name, list(run.validation)) == ("train/epoch_loss", ["validation/epoch_loss"])


def test_the_events_of_a_trainer_agree_with_its_state(tmp_path):
    run_trainer(tmp_path, report_to=["tensorboard"])
    from_events, from_state = ss.runs.audit(tmp_path / "runs"), ss.runs.audit(tmp_path)
    assert from_events.schedule == from_state.schedule
    assert from_events.run.loss.values == pytest.approx(from_state.run.loss.values)


def test_a_file_that_is_only_named_like_events_is_refused(tmp_path):
    (path := tmp_path / "events.out.tfevents.1").write_text("step,lr,loss\n0,1,2\n")
    with pytest.raises(ValueError, match="not a TensorBoard event file"):
        ss.runs.read(path)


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
