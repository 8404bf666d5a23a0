import csv
import itertools
import math
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader, IterableDataset

import stepsize as ss
from stepsize.trials.trial import TrialNotObeyedError, TrialStopped
from tests.adapters.support import (
    close_to,
    cosine,
    cycle_momenta,
    cycle_rates,
    experiment,
    files_in,
    linear,
    run_python,
)

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(pl.LightningModule):
    """Its loss is the mean of the batch, and its gradient overflows in the chosen batches."""

    def __init__(self, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5), overflows=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.build, self.overflows = optimizer, overflows

    def loss(self, batch):
        return batch.float().mean() + self.weight - self.weight.detach()

    def training_step(self, batch, index):
        return self.loss(batch) * (math.inf if index in self.overflows else 1)

    def validation_step(self, batch, index):
        self.log("weight", self.weight.item(), batch_size=1)

    def configure_optimizers(self):
        return self.build(self.parameters())


class TwoOptimizers(Module):
    """Manual optimization, with an update in every second batch."""

    def __init__(self):
        super().__init__()
        self.other = torch.nn.Parameter(torch.zeros(()))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(loss := self.loss(batch) + self.other * 0)
        if index % 2:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD([self.weight], lr=0.1), torch.optim.SGD([self.other], lr=0.4)]


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


def loader(batches, size=1):
    return DataLoader(range(batches * size), batch_size=size)


def trainer_for(schedule, *callbacks, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    quiet["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    ours = [] if schedule is None else [ss.lightning.Callback(schedule)]
    return pl.Trainer(callbacks=[*callbacks, *ours], **quiet | arguments)


def test_one_cycle_reaches_its_peak_moves_momentum_and_is_logged_as_applied(updates):
    logger = CSVLogger(".")
    trainer = trainer_for(ss.one_cycle(0.1), LearningRateMonitor(), max_epochs=5, logger=logger, log_every_n_steps=1)
    trainer.fit(Module(torch.optim.Adam), loader(20))
    assert max(updates.rates) == 0.1
    assert updates.rates == close_to(cycle_rates(0.1, 100))
    assert updates.momenta == close_to(cycle_momenta(100))
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [(int(row["step"]), float(row["lr-Adam"])) for row in rows] == list(enumerate(updates.rates))


@pytest.mark.parametrize(
    ("schedule", "arguments", "expected"),
    [
        ("cosine(0.1, warmup=1ep)", {"max_epochs": 3, "accumulate_grad_batches": 3}, cosine(0.1, 12, 4)),
        ("cosine(0.1, warmup=12 samples)", {"max_epochs": 2, "accumulate_grad_batches": 2}, cosine(0.1, 10, 3)),
        ("cosine(0.1, warmup=1ep)", {"max_steps": 13}, cosine(0.1, 13, 10)),
        ("linear(0.1)", {"max_steps": 13, "max_epochs": 1}, linear(0.1, 10)),
        ("linear(0.1)", {"max_epochs": 2, "limit_train_batches": 0.5}, linear(0.1, 10)),
        ("linear(0.1).over(40)", {"max_epochs": 1}, linear(0.1, 40)[:10]),
        ("linear()", {"max_epochs": 1}, linear(0.5, 10)),
        ({"family": "linear", "peak": 0.1}, {"max_epochs": 1}, linear(0.1, 10)),
        ("cosine(0.1, warmup=500)", {"fast_dev_run": 2}, [0, 0.1 / 500]),
    ],
)
def test_the_run_comes_from_the_trainer(updates, schedule, arguments, expected):
    trainer_for(schedule, **arguments).fit(Module(), loader(10, size=2))
    assert updates.rates == close_to(expected)


def test_accumulation_may_change_between_epochs(updates):
    trainer_for("linear(0.1)", GradientAccumulationScheduler({0: 4, 1: 2}), max_epochs=3).fit(Module(), loader(10))
    assert updates.rates == close_to(linear(0.1, 3 + 5 + 5))


def test_an_epoch_cut_short_makes_no_update(updates):
    module = Module()
    module.on_train_batch_start = lambda batch, index: -1 if index == 2 else None
    trainer_for("linear(0.1).over(4)", max_epochs=2).fit(module, loader(5))
    assert updates.rates == close_to(linear(0.1, 4))


def test_an_endless_loader_needs_max_steps(updates):
    with pytest.raises(ValueError, match=r"\.over\(steps\).*max_steps"):
        trainer_for("linear(0.1)", max_epochs=2).fit(Module(), DataLoader(Endless()))
    with pytest.raises(ValueError, match="steps_per_epoch"):
        trainer_for("linear(0.1, warmup=1ep)", max_steps=5).fit(Module(), DataLoader(Endless()))
    trainer_for("linear(0.1)", max_steps=5).fit(Module(), DataLoader(Endless()))
    assert updates.rates == close_to(linear(0.1, 5))


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_updates_do_not_advance_the_schedule(updates, fused):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    module = Module(lambda parameters: torch.optim.Adam(parameters, fused=fused), overflows=(0, 1, 2, 4))
    trainer_for("exponential(0.1, gamma=0.5)", max_epochs=1, plugins=[precision]).fit(module, loader(7))
    assert updates.rates == close_to([0.1, 0.05, 0.025])


def test_manual_optimization_shares_one_clock(updates):
    with pytest.raises(ValueError, match=r"\.over\(steps\).*manual optimization"):
        trainer_for("linear()", max_epochs=1).fit(TwoOptimizers(), loader(8))
    trainer_for("linear().over(4)", max_epochs=1).fit(TwoOptimizers(), loader(8))
    assert updates.rates[::2] == close_to(linear(0.1, 4))
    assert updates.rates[1::2] == close_to(linear(0.4, 4))


def test_options_reach_the_scheduler(updates):
    class Observing(Module):
        def on_train_epoch_end(self):
            self.lr_schedulers().observe(1.0)

    options = {"plateau": ss.torch.Plateau(0.5, patience=0), "weight_decay": "linear(0.3)"}
    trainer_for(None, ss.lightning.Callback("constant(1)", **options), max_epochs=3).fit(Observing(), loader(2))
    assert updates.rates == [1, 1, 1, 1, 0.5, 0.5]
    assert [first["weight_decay"] for (first,) in updates.groups] == close_to(linear(0.3, 6))


def test_a_second_scheduler_is_an_error():
    def scheduled(parameters):
        optimizer = torch.optim.SGD(parameters)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ValueError, match=r"StepLR also sets.*configure_optimizers"):
        trainer_for("linear(0.1)", max_epochs=1).fit(Module(scheduled), loader(4))

    module = Module()
    module.on_train_batch_start = lambda *_: module.trainer.optimizers[0].param_groups[0].update(lr=0.3)
    with pytest.raises(ValueError, match="would fight"):
        trainer_for("linear(0.1)", max_epochs=1).fit(module, loader(4))


def test_weight_averaging_takes_over_as_from_any_scheduler(updates):
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=3, annealing_epochs=1, device=None)
    trainer_for("linear(0.1)", averaging, max_epochs=4).fit(Module(), loader(2))
    assert updates.rates[:4] == close_to(linear(0.1, 8)[:4])
    assert updates.rates[-2:] == close_to([0.01, 0.01])


def checkpoint_at(update, schedule, **arguments):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=update, save_top_k=-1)
    trainer_for(schedule, saver, **arguments).fit(Module(), loader(10))
    return f"saved/step={update}.ckpt"


@pytest.mark.filterwarnings("error:The learning rate jumps", "error:The optimizer was resumed")
@pytest.mark.parametrize("update", [5, 7])
def test_a_checkpoint_resumes_to_the_rates_of_an_unbroken_run(updates, update):
    arguments = {"max_epochs": 4, "accumulate_grad_batches": 2}
    path = checkpoint_at(update, "cosine(0.1, warmup=5)", **arguments)
    updates.take_rates()
    assert torch.load(path, weights_only=True)["callbacks"]["stepsize"]["last_epoch"] == update
    trainer_for("cosine(0.1, warmup=5)", **arguments).fit(Module(), loader(10), ckpt_path=path)
    assert updates.rates == close_to(cosine(0.1, 20, 5)[update:])


def test_a_resumed_run_takes_a_new_peak_and_length(updates):
    path = checkpoint_at(50, "cosine(0.1)", max_epochs=10)
    updates.take_rates()
    with pytest.warns(UserWarning, match=r"jumps from 0\.05 to 0\.008535"):
        trainer_for("cosine(0.01)", max_epochs=20).fit(Module(), loader(10), ckpt_path=path)
    assert updates.rates == close_to(cosine(0.01, 200)[50:])


def test_a_checkpoint_made_without_the_callback_gives_the_position(updates):
    path, callback = checkpoint_at(10, None, max_epochs=1), ss.lightning.Callback("cosine(0.1, warmup=5)")
    trainer_for(None, callback, max_epochs=2).fit(Module(), loader(10))
    updates.take_rates()
    trainer_for(None, callback, max_epochs=2).fit(Module(), loader(10), ckpt_path=path)
    assert updates.rates[0] == close_to(0.075)


def test_a_second_fit_goes_on_and_a_second_trainer_starts_again(updates):
    callback = pickle.loads(pickle.dumps(ss.lightning.Callback("linear(0.1).over(8)")))
    trainer, module = trainer_for(None, callback, max_epochs=1), Module()
    trainer.fit(module, loader(4))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(4))
    trainer_for(None, callback, max_epochs=2).fit(Module(), loader(4))
    assert updates.rates == close_to(linear(0.1, 8) * 2)


def test_a_trial_sets_the_length_reports_raw_losses_and_ends_with_a_validation(updates, tmp_path):
    trial, module = experiment("linear(0.1).over(8)", tmp_path / "trial"), Module()
    stopper = EarlyStopping("weight", mode="max", patience=0)
    trainer = trainer_for(trial, stopper, max_epochs=1, min_steps=50, accumulate_grad_batches=2)
    trainer.fit(module, loader(5), loader(1))
    assert updates.rates == close_to(linear(0.1, 8))
    assert trial.losses == [0.5, 2.5, 4, 0.5, 2.5, 4, 0.5, 2.5]
    assert trainer.callback_metrics["weight"] == module.weight


def test_a_trial_under_manual_optimization(updates, tmp_path):
    trial = experiment("linear(0.4).over(3)", tmp_path / "trial")
    trainer_for(trial, max_epochs=1).fit(TwoOptimizers(), loader(4))
    assert updates.rates[1::2] == close_to(linear(0.4, 3))
    assert trial.losses == [0.5, 2.5, 0.5]


def test_a_batch_without_a_loss_repeats_its_neighbour(tmp_path):
    class Gaps(Module):
        def training_step(self, batch, index):
            return self.loss(batch) if index % 2 else None

    trial = experiment("linear(0.1).over(5)", tmp_path / "trial")
    trainer_for(trial).fit(Gaps(), loader(5))
    assert trial.losses == [1, 1, 1, 3, 3]


def test_a_trial_on_data_that_runs_dry_ends_with_the_cause(tmp_path):
    with pytest.raises(TrialNotObeyedError, match="no batches in epoch 1"):
        trainer_for(experiment("linear(0.1).over(8)", tmp_path / "trial")).fit(Module(), iter(torch.arange(3)))


def test_a_hopeless_trial_stops(updates, tmp_path):
    with pytest.raises(TrialStopped):
        trainer_for(experiment("linear(0.1).over(50)", tmp_path / "trial", stop_after=3)).fit(Module(), loader(10))
    assert len(updates.rates) == 3


def test_a_trial_leaves_the_users_files_and_callbacks_alone(tmp_path):
    saver = ModelCheckpoint("mine", monitor="weight", save_last=True)
    trainer_for("constant(0.001)", saver, max_epochs=1).fit(Module(), loader(3), loader(1))
    files, state = files_in("."), dict(saver.state_dict())

    earlier = TensorBoardLogger(".")
    with (trial := experiment("linear(0.1).over(8)", tmp_path / "trial"))._watching():
        (later := CSVLogger(".")).log_metrics({"before the trainer": 1})
        later.save()
        arguments = {"logger": [earlier, later], "profiler": SimpleProfiler(".", "profile"), "log_every_n_steps": 1}
        trainer = trainer_for(trial, saver, LearningRateMonitor(), default_root_dir="root", **arguments)
        earlier.log_hyperparams({"before fit": 1})
        trainer.fit(module := Module(), loader(3), loader(1))
        earlier.experiment.add_scalar("after fit", 1)
        scores = trainer.validate(dataloaders=loader(1), ckpt_path=saver.best_model_path, verbose=False)
        assert scores == [{"weight": module.weight}]
        for path in (saver.best_model_path, earlier.log_dir, trainer.log_dir, trainer.default_root_dir):
            assert Path(path).is_relative_to(trial.dir)

    with (defaults := experiment("linear(0.1).over(4)", tmp_path / "other")).cleanups:  # Outside any search.
        trainer_for(defaults, logger=True, enable_checkpointing=True).fit(Module(), loader(3))
    assert list(defaults.dir.rglob("*.ckpt"))
    assert (files_in("."), saver.state_dict()) == (files, state)

    trainer_for("linear(0.1)", max_epochs=1, logger=[earlier, later]).fit(Module(), loader(3), loader(1))
    assert list(Path().rglob("events.out.*"))
    assert list(Path().rglob("metrics.csv"))


def test_a_trial_learns_the_epoch_and_the_present_peak():
    trainer_for(trial := ss.Trial("linear(0.1).over(2)"), accumulate_grad_batches=3).fit(Module(), loader(10))
    assert (trial.steps_per_epoch, trial.present_peak) == (4, 0.5)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


@pytest.mark.filterwarnings("error:The learning rate jumps")
def test_an_unfrozen_backbone_gets_a_tenth_of_the_rate_also_after_a_resume(updates):
    def fit(*callbacks, **resume):
        module = Module(lambda parameters: torch.optim.Adam([next(parameters)]))
        module.backbone = torch.nn.Linear(1, 1)
        trainer_for("one_cycle(0.05)", Unfreeze(), *callbacks, max_epochs=5).fit(module, loader(4), **resume)

    fit(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    fit(ckpt_path="saved/epoch=2.ckpt")
    expected = cycle_rates(0.05, 20)
    assert updates.rates == close_to(expected + expected[12:])
    assert [10 * backbone["lr"] for _, backbone in updates.groups[8:]] == close_to(expected[8:] + expected[12:])


def test_a_trial_made_by_hand_is_the_real_run_and_can_resume(updates):
    path = checkpoint_at(10, ss.Trial("linear(0.1).over(15)"))
    trainer_for(ss.Trial("linear(0.1).over(15)")).fit(Module(), loader(10), ckpt_path=path)
    assert updates.rates == close_to(linear(0.1, 15) + linear(0.1, 15)[10:])


def test_a_trial_refuses_to_resume_or_to_be_spawned(tmp_path):
    path, trial = checkpoint_at(5, None, max_epochs=1), experiment("linear(0.1).over(8)", tmp_path / "trial")
    with pytest.raises(TrialNotObeyedError, match="ckpt_path"):
        trainer_for(trial).fit(Module(), loader(10), ckpt_path=path)
    with pytest.raises(RuntimeError, match="strategy='ddp'"):
        pickle.dumps(ss.lightning.Callback(trial))


OLD_NAME = """
import sys, pytorch_lightning as pl, torch, stepsize as ss
from tests.adapters.support import close_to, experiment, files_in, linear, watching_updates

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, index):
        return self.weight + batch
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

with watching_updates() as updates:
    pl.Trainer(callbacks=ss.lightning.Callback(experiment("linear(0.1).over(6)", sys.argv[1]))).fit(Module(), range(4))
    assert not files_in(".")
    pl.Trainer(callbacks=ss.lightning.Callback("linear(0.1)"), max_epochs=2).fit(Module(), range(4))
assert updates.rates == close_to(linear(0.1, 6) + linear(0.1, 8))
print("loaded:", "lightning" in sys.modules)
"""


def test_the_package_may_be_imported_as_pytorch_lightning(tmp_path):
    assert "loaded: False" in run_python("-c", OLD_NAME, tmp_path / "trial", cwd=".")
