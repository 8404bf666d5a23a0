import itertools
import math
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.data import IterableDataset
from transformers import EarlyStoppingCallback, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import stepsize as ss
from stepsize.search.executors.local import environments
from stepsize.trials.trial import TrialNotObeyedError, TrialStopped
from tests.adapters.support import close_to, cosine, cycle_momenta, cycle_rates, experiment, files_in, linear


class Model(torch.nn.Module):
    """Its loss is the mean of the labels, and its gradient overflows in the chosen batches."""

    def __init__(self, overflows=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.overflows, self.batches = overflows, itertools.count()

    def forward(self, labels):
        loss = labels.float().mean() + (self.weight - self.weight.detach()).sum()
        return {"loss": loss * (math.inf if next(self.batches) in self.overflows else 1)}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return None


class Endless(IterableDataset):
    def __iter__(self):
        return ({"labels": i} for i in itertools.count())


def rows(count):
    return [{"labels": i} for i in range(count)]


def arguments(**changes):
    quiet = {"output_dir": "mine", "use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
    return TrainingArguments(**quiet | {"per_device_train_batch_size": 1, "num_train_epochs": 1} | changes)


def attached(schedule, data=None, model=None, **changes):
    trainer = InOrder(model or Model(), arguments(**changes), train_dataset=data or rows(10))
    ss.transformers.attach(trainer, schedule)
    return trainer


def test_one_cycle_moves_momentum_and_is_logged_as_applied(updates):
    trainer = attached(ss.one_cycle(0.1), num_train_epochs=2, logging_steps=1)
    trainer.train()
    assert updates.rates == close_to(cycle_rates(0.1, 20))
    assert updates.momenta == close_to(cycle_momenta(20))
    assert [row["learning_rate"] for row in trainer.state.log_history[:-1]] == updates.rates


def test_a_cosine_matches_the_trainers_own(updates):
    own = arguments(learning_rate=0.1, lr_scheduler_type="cosine", warmup_steps=3)
    Trainer(Model(), own, train_dataset=rows(10)).train()
    expected = updates.take_rates()
    attached("cosine(warmup=3)", learning_rate=0.1).train()
    assert updates.rates == close_to(expected)


@pytest.mark.parametrize(
    ("schedule", "changes", "expected"),
    [
        ("cosine(0.1, warmup=1ep)", {"num_train_epochs": 3, "gradient_accumulation_steps": 3}, cosine(0.1, 12, 4)),
        ("cosine(0.1, warmup=1ep)", {"num_train_epochs": 2, "per_device_train_batch_size": 3}, cosine(0.1, 8, 4)),
        ("cosine(0.1, warmup=6 samples)", {"max_steps": 7, "gradient_accumulation_steps": 2}, cosine(0.1, 7, 3)),
        ("linear(0.1)", {"num_train_epochs": 1.5}, linear(0.1, 15)),
        ("linear(0.1).over(40)", {}, linear(0.1, 40)[:10]),
    ],
)
def test_the_run_comes_from_the_trainer(updates, schedule, changes, expected):
    attached(schedule, **changes).train()
    assert updates.rates == close_to(expected)


def test_an_endless_dataset_has_no_epochs(updates):
    with pytest.raises(ValueError, match=r"steps_per_epoch=N.*dataset that has a length"):
        attached("linear(0.1, warmup=1ep)", Endless(), max_steps=5).train()
    attached("linear(0.1)", Endless(), max_steps=5).train()
    assert updates.rates == close_to(linear(0.1, 5))


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_skipped_updates_do_not_advance_the_schedule(updates, optim, tmp_path):
    trial = experiment("exponential(0.1, gamma=0.5).over(8)", tmp_path / "trial")
    with trial._watching():
        trainer = attached(trial, model=Model(overflows=(0, 1, 3, 4, 6)), optim=optim)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # fp16=True makes none on a CPU.
        trainer.train()
    assert updates.rates == close_to([0.1, 0.05, 0.025])
    assert [math.isfinite(loss) for loss in trial.losses] == [t in (2, 5, 7) for t in range(8)]
    trial._check_obeyed(diverged=False)


def test_groups_of_the_users_optimizer_keep_their_ratio(updates):
    model = Model()
    model.other = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([{"params": [model.weight], "lr": 1e-3}, {"params": [model.other], "lr": 1e-4}])
    trainer = Trainer(model, arguments(), train_dataset=rows(5), optimizers=(optimizer, None))
    ss.transformers.attach(trainer, "linear(0.1)")
    trainer.train()
    assert [second["lr"] for _, second in updates.groups] == close_to(linear(0.01, 5))


def test_a_second_scheduler_is_an_error_and_ignored_arguments_are_named():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    both = (optimizer, transformers.get_constant_schedule(optimizer))
    with pytest.raises(ValueError, match=r"LambdaLR also sets.*optimizers=\(optimizer, None\)"):
        ss.transformers.attach(Trainer(model, arguments(), train_dataset=rows(5), optimizers=both), "linear(0.1)")

    class Meddler(transformers.TrainerCallback):
        def on_step_begin(self, *_, optimizer, **__):
            optimizer.param_groups[-1]["lr"] = 0.3

    trainer = attached("linear(0.1)")
    trainer.add_callback(Meddler())
    with pytest.raises(ValueError, match="would fight"):
        trainer.train()
    with pytest.raises(ValueError, match="_layerwise"):
        attached("linear(0.1)", optim="galore_adamw_layerwise")
    with pytest.warns(UserWarning, match="replaces lr_scheduler_type"):
        attached("linear(0.1)", warmup_steps=3)
    with pytest.raises(TypeError, match="takes a transformers Trainer"):
        ss.transformers.attach("linear(0.1)", trainer)


def test_each_train_starts_the_schedule_again(updates):
    trainer = attached("linear()", learning_rate=0.1)
    trainer.train()
    trainer.args.max_steps = 4
    trainer.train()
    ss.transformers.attach(trainer, "cosine(0.2)")
    trainer.train()
    assert updates.rates == close_to(linear(0.1, 10) + linear(0.1, 4) + cosine(0.2, 4))


@pytest.mark.filterwarnings("error:The learning rate jumps", "error:The optimizer was resumed")
@pytest.mark.parametrize("only_model", [False, True])
def test_a_checkpoint_resumes_to_the_rates_of_an_unbroken_run(updates, only_model):
    run = {"num_train_epochs": 4, "gradient_accumulation_steps": 2}
    attached("cosine(0.1, warmup=5)", save_strategy="steps", save_steps=7, save_only_model=only_model, **run).train()
    updates.take_rates()
    attached("cosine(0.1, warmup=5)", **run).train("mine/checkpoint-7")
    assert updates.rates == close_to(cosine(0.1, 20, 5)[7:])


def test_a_run_of_the_trainers_own_scheduler_resumes_with_a_new_peak_and_length(updates):
    own = arguments(learning_rate=0.1, lr_scheduler_type="cosine", max_steps=20, save_strategy="steps", save_steps=10)
    Trainer(Model(), own, train_dataset=rows(10)).train()
    updates.take_rates()
    with pytest.warns(UserWarning, match=r"jumps from 0\.05 to 0\.008535"):
        attached("cosine(0.01)", max_steps=40).train("mine/checkpoint-10")
    assert updates.rates == close_to(cosine(0.01, 40)[10:])


def test_a_trial_sets_the_length_and_reports_raw_losses(updates, tmp_path):
    trial = experiment("linear(0.1).over(8)", tmp_path / "trial")
    attached(trial, rows(5), gradient_accumulation_steps=2).train()
    assert updates.rates == close_to(linear(0.1, 8))
    assert trial.losses == [0.5, 2.5, 4, 0.5, 2.5, 4, 0.5, 2.5]


def test_a_trial_stops_on_the_nans_that_trainer_hides(updates, tmp_path):
    with pytest.raises(TrialStopped):
        attached(experiment("linear(0.1).over(50)", tmp_path / "trial"), model=Model(overflows=range(2, 50))).train()
    assert len(updates.rates) == 5


def test_one_trainer_serves_trials_and_then_the_real_run(updates, tmp_path):
    keep_best = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
    args = arguments(num_train_epochs=9, save_total_limit=1, report_to="tensorboard", **keep_best)
    data = {"train_dataset": rows(3), "eval_dataset": rows(2)}
    trainer = Trainer(args=args, model_init=lambda: Model(), callbacks=[EarlyStoppingCallback()], **data)
    Path("mine/checkpoint-1").mkdir()
    files, settings = files_in("."), args.to_dict()

    for seed in (1, 2):
        with (trial := experiment("linear(0.1).over(11)", tmp_path / str(seed), seed=seed))._watching():
            ss.transformers.attach(trainer, trial)
            trainer.train()
            trainer.save_model()
        assert updates.take_rates() == close_to(linear(0.1, 11))
        assert (len(trial.losses), torch.initial_seed()) == (11, seed)
        assert Path(trainer.state.best_model_checkpoint).is_relative_to(trial.dir)
    assert (files_in("."), args.to_dict()) == (files, settings)

    trainer.args.num_train_epochs = 8
    ss.transformers.attach(trainer, "linear(0.1)")
    trainer.train()
    assert updates.rates == close_to(linear(0.1, 24)[:6])  # The loss never improves, so it stops early.
    assert Path(trainer.state.best_model_checkpoint).parent == Path("mine")
    assert list(Path().rglob("events.out.*"))


def test_a_trial_refuses_to_go_on_from_other_training(updates, tmp_path):
    trainer = attached(ss.Trial("linear(0.1).over(6)"), save_strategy="steps", save_steps=4)
    trainer.train()
    attached(ss.Trial("linear(0.1).over(6)")).train("mine/checkpoint-4")  # Made by hand, so it is the real run.
    assert updates.rates == close_to(linear(0.1, 6) + linear(0.1, 6)[4:])
    trial = experiment("linear(0.1).over(8)", tmp_path / "trial")
    with pytest.raises(TrialNotObeyedError, match="model_init"):
        ss.transformers.attach(trainer, trial)
    with pytest.raises(TrialNotObeyedError, match="resume_from_checkpoint"):
        attached(trial).train("mine/checkpoint-4")


@pytest.mark.parametrize("changes", [{}, {"data_seed": 7}])
@pytest.mark.parametrize("scratch", [True, False])
def test_a_trials_seed_sets_the_order_and_the_dropout(tmp_path, changes, scratch):
    class Noting(Model):
        def forward(self, labels):
            order.append(labels.item())
            masks.append(torch.nn.functional.dropout(torch.ones(16)).tolist())
            return super().forward(labels)

    runs, args = [], arguments(**changes)
    for seed in (0, 1, 0):
        runs.append((order := [], masks := []))
        with (trial := ss.Trial("linear(0.1).over(10)", seed, tmp_path / "trial", scratch=scratch)).cleanups:
            trainer = Trainer(Noting(), args, train_dataset=rows(10))
            ss.transformers.attach(trainer, trial)
            trainer.train()
    assert runs[0] == runs[2]
    assert runs[0][0] != runs[1][0]
    assert runs[0][1] != runs[1][1]
    assert (args.seed, args.data_seed, args.max_steps) == (42, changes.get("data_seed"), -1)


def test_a_trial_learns_the_epoch_and_the_present_peak():
    trial = ss.Trial("linear(0.1).over(2)")
    attached(trial, learning_rate=3e-4, gradient_accumulation_steps=3).train()
    assert (trial.steps_per_epoch, trial.present_peak) == (4, 3e-4)
    attached(trial := ss.Trial("linear(0.1).over(2)"), Endless(), max_steps=9).train()
    assert trial.steps_per_epoch is None


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_trainer_is_as_it_was_however_a_trial_ends(updates, error):
    args = arguments(report_to="tensorboard", save_strategy="epoch")
    trainer = Trainer(args=args, model_init=lambda: Model(), train_dataset=rows(4))
    ss.transformers.attach(trainer, "linear(0.3)")
    before = args.to_dict(), list(trainer.callback_handler.callbacks)

    def train(trial):
        for _ in range(2):
            ss.transformers.attach(trainer, trial)
            trainer.train()
        raise error

    with pytest.raises(error):
        ss.range_test(train, steps=20)
    assert (args.to_dict(), trainer.callback_handler.callbacks) == before
    assert list(files_in(".")) == [Path("mine")]
    updates.take_rates()
    trainer.train()
    assert updates.rates == close_to(linear(0.3, 4))


def test_arguments_that_a_subclass_copies_into_a_config_lead_to_the_trial_too(tmp_path):
    """TRL's trainers do this."""

    class Converting(Trainer):
        def __init__(self, model, args, **more):
            super().__init__(model, Seq2SeqTrainingArguments(args.output_dir, use_cpu=True, disable_tqdm=True), **more)

    args, unrelated = arguments(), arguments(output_dir="earlier stage")
    with (trial := experiment("linear(0.1).over(2)", tmp_path / "trial"))._watching():
        ss.transformers.attach(trainer := Converting(Model(), args, train_dataset=rows(2)), trial)
        trainer.train()
        trainer.save_model(args.output_dir)
        assert unrelated.output_dir == "earlier stage"
    assert (files_in("."), args.output_dir) == ({}, "mine")
    assert (trial.dir / "model.safetensors").exists()


def test_a_worker_with_a_quarter_of_the_gpus_keeps_the_real_batch(monkeypatch, tmp_path):
    for name, value in environments(4, 4, list("0123"))[0].items():
        monkeypatch.setenv(name, value)
    attached(trial := experiment("linear(0.1).over(2)", tmp_path)).train()
    assert trial.losses == [1.5, 5.5]  # The means of samples 0 to 3, and 4 to 7.
