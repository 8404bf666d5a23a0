import functools
import itertools
import math
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin, ProjectConfiguration
from torch.utils.data import DataLoader, IterableDataset

import stepsize as ss
from stepsize.trials.trial import TrialNotObeyedError, TrialStopped
from tests.adapters.support import close_to, cosine, cycle_momenta, cycle_rates, experiment, files_in, linear


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Job:
    """A loop whose loss is the mean of the batch."""

    def __init__(self, data=range(10), batch_size=1, fused=False, scaler=None, **arguments):
        self.accelerator = Accelerator(cpu=True, **arguments)
        self.accelerator.scaler = scaler  # mixed_precision="fp16" makes none on a CPU.
        model = torch.nn.Linear(1, 1)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(
            model, torch.optim.Adam(model.parameters(), fused=fused), DataLoader(data, batch_size)
        )

    def schedule(self, schedule, **arguments):
        self.scheduler = ss.accelerate.Scheduler(self.accelerator, self.optimizer, schedule, self.loader, **arguments)
        return self

    def train(self, batches=None, overflows=()):
        seen = []
        for index, batch in enumerate(batches or self.scheduler.batches()):
            with self.accelerator.accumulate(self.model):
                output = self.model(torch.ones(1)).sum()
                loss = batch.float().mean() + (output - output.detach())
                self.accelerator.backward(loss * (math.inf if index in overflows else 1))
                self.optimizer.step()
                self.scheduler.step(loss)
                self.optimizer.zero_grad()
            seen += batch.tolist()
        return seen


def test_one_cycle_in_the_users_own_loop(updates):
    job = Job().schedule(ss.one_cycle(0.1), epochs=2)
    assert job.accelerator.prepare(job.scheduler) is job.scheduler
    assert job.scheduler.get_last_lr() == close_to([0.004])
    job.train(itertools.chain(job.loader, job.loader))
    assert updates.rates == close_to(cycle_rates(0.1, 20))
    assert updates.momenta == close_to(cycle_momenta(20))


@pytest.mark.parametrize(
    ("schedule", "epochs", "arguments", "expected"),
    [
        ("cosine(0.1, warmup=1ep)", 3, {"gradient_accumulation_steps": 3}, cosine(0.1, 12, 4)),
        ("cosine(0.1, warmup=12 samples)", 2, {"gradient_accumulation_steps": 2, "batch_size": 3}, cosine(0.1, 4, 2)),
        ("linear(0.1)", 2.3, {}, linear(0.1, 23)),
        ("linear(0.1).over(13)", 5, {}, linear(0.1, 13)),
    ],
)
def test_the_run_comes_from_the_loader(updates, schedule, epochs, arguments, expected):
    Job(**arguments).schedule(schedule, epochs=epochs).train()
    assert updates.rates == close_to(expected)


def test_accumulation_may_run_on_across_epochs(updates):
    plugin = GradientAccumulationPlugin(num_steps=3, sync_with_dataloader=False)
    job = Job(gradient_accumulation_plugin=plugin).schedule("linear(0.1)", epochs=2)
    job.train(itertools.chain(job.loader, job.loader))
    assert updates.rates == close_to(linear(0.1, 6))


def test_an_endless_loader_needs_a_total(updates):
    with pytest.raises(ValueError, match=r"\.over\(steps\).*loader that has a length"):
        Job(Stream(itertools.count())).schedule("linear(0.1)", epochs=2)
    with pytest.raises(ValueError, match="the run's length"):
        Job(Stream(itertools.count())).schedule("constant(0.1)").train()
    Job(Stream(itertools.count())).schedule("linear(0.1).over(5)").train()
    assert updates.rates == close_to(linear(0.1, 5))


def test_a_loader_that_runs_dry_is_an_error():
    undispatched = DataLoaderConfiguration(dispatch_batches=False)
    with pytest.raises(ValueError, match="no batches in epoch 1"):
        Job(Stream(iter(range(3))), dataloader_config=undispatched).schedule("linear(0.1).over(5)").train()


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_updates_do_not_advance_the_schedule(updates, fused):
    job = Job(range(7), fused=fused, scaler=torch.amp.GradScaler("cpu"))
    job.schedule("exponential(0.1, gamma=0.5)", epochs=1).train(overflows=(0, 1, 2, 4))
    assert updates.rates == close_to([0.1, 0.05, 0.025])


def test_what_was_not_prepared_is_refused():
    job = Job()
    with pytest.raises(TypeError, match="optimizer is not prepared"):
        ss.accelerate.Scheduler(job.accelerator, job.optimizer.optimizer, "constant(0.1)")
    with pytest.raises(TypeError, match="loader is not prepared"):
        ss.accelerate.Scheduler(job.accelerator, job.optimizer, "constant(0.1)", DataLoader(range(3)))


def test_a_second_scheduler_is_an_error():
    job = Job()
    job.accelerator.prepare(torch.optim.lr_scheduler.StepLR(job.optimizer, 1))
    with pytest.raises(ValueError, match="StepLR also sets"):
        job.schedule("linear(0.1)", epochs=1)

    job = Job().schedule("linear(0.1)", epochs=1)
    later = torch.optim.lr_scheduler.StepLR(job.optimizer, 1)
    job.optimizer.step()
    later.step()
    with pytest.raises(ValueError, match="would fight"):
        job.scheduler.step()


def test_a_later_schedule_takes_over_from_a_finished_one(updates):
    job = Job()
    job.schedule("cosine(0.1)", epochs=1).train()
    job.schedule("cosine(0.1)", epochs=1).train()
    assert updates.rates == close_to(cosine(0.1, 10) * 2)


@pytest.mark.filterwarnings("error:The learning rate jumps", "error:The optimizer was resumed")
@pytest.mark.parametrize(("batches", "done"), [(16, 6), (10, 4)])
def test_a_checkpoint_resumes_to_the_rates_and_batches_of_an_unbroken_run(updates, batches, done):
    first = Job(gradient_accumulation_steps=3).schedule("cosine(0.1, warmup=5)", epochs=5)
    seen = first.train(itertools.islice(first.scheduler.batches(), batches))
    first.accelerator.save_state("saved")
    assert len(updates.rates) == done
    second = Job(gradient_accumulation_steps=3).schedule("cosine(0.1, warmup=5)", epochs=5)
    second.accelerator.load_state("saved")
    assert seen + second.train() == list(range(10)) * 5
    assert updates.rates == close_to(cosine(0.1, 20, 5))


def test_a_resumed_run_takes_a_new_peak_and_length(updates):
    first = Job().schedule("cosine(0.1)", epochs=10)
    first.train(itertools.islice(first.scheduler.batches(), 50))
    first.accelerator.save_state("saved")
    second = Job().schedule("cosine(0.01)", epochs=20)
    with pytest.warns(UserWarning, match=r"jumps from 0\.05 to 0\.008535"):
        second.accelerator.load_state("saved")
    second.train()
    assert updates.rates[50:] == close_to(cosine(0.01, 200)[50:])


def test_plateau_cuts(updates):
    job = Job(range(2)).schedule("constant(1)", plateau=ss.torch.Plateau(0.5, patience=0))
    for _ in range(3):
        job.train(job.loader)
        job.scheduler.observe(1.0)
    assert updates.rates == [1, 1, 1, 1, 0.5, 0.5]


def test_a_trial_sets_the_length_reports_and_saves_in_its_own_folder(updates, tmp_path):
    trial = experiment("linear(0.1).over(8)", tmp_path / "trial")
    project = ProjectConfiguration("mine", automatic_checkpoint_naming=True, total_limit=1)
    with trial._watching():
        job = Job(range(5), gradient_accumulation_steps=2, project_config=project).schedule(trial, epochs=100)
        job.train()
        job.accelerator.save_state()
        with pytest.raises(TrialNotObeyedError, match="load_state"):
            job.accelerator.load_state()
    assert updates.rates == close_to(linear(0.1, 8))
    assert trial.losses == [0.5, 2.5, 4, 0.5, 2.5, 4, 0.5, 2.5]
    assert list(trial.dir.rglob("scheduler.bin"))
    assert (files_in("."), project.project_dir, project.iteration) == ({}, "mine", 0)


def test_an_accelerator_that_served_a_trial_saves_for_the_user_again(tmp_path):
    job = Job(project_config=ProjectConfiguration("mine", automatic_checkpoint_naming=True))
    with (trial := experiment("linear(0.1).over(4)", tmp_path / "trial"))._watching():
        job.schedule(trial).train()
        assert Path(job.accelerator.save_state()).is_relative_to(trial.dir)
    assert not job.accelerator.gradient_state.in_dataloader
    assert Path(job.accelerator.save_state()) == Path("mine/checkpoints/checkpoint_0")


def test_a_hopeless_trial_stops(updates, tmp_path):
    with pytest.raises(TrialStopped):
        Job().schedule(experiment("linear(0.1).over(50)", tmp_path / "trial", stop_after=3)).train()
    assert len(updates.rates) == 3


@pytest.mark.parametrize("built_in_trial", [False, True])
def test_trackers_are_off_in_a_trial_and_serve_the_real_run(tmp_path, built_in_trial):
    def run(job, trial):
        job.accelerator.init_trackers("project", {"before the scheduler": 1})
        job.schedule(trial).train()
        job.accelerator.log({"loss": 1.0}, step=0)
        job.accelerator.save_state(job.accelerator.project_dir)
        job.accelerator.end_training()

    build = functools.partial(Job, log_with="tensorboard", project_dir="mine")
    job = None if built_in_trial else build()
    with (trial := experiment("linear(0.1).over(4)", tmp_path / "trial"))._watching():
        run(job := job or build(), trial)
    assert files_in(".") == {}
    run(job, ss.Trial("linear(0.1).over(4)"))
    assert list(Path("mine").rglob("events.out.*"))


def test_a_trial_learns_the_epoch_and_the_present_peak():
    Job(gradient_accumulation_steps=3).schedule(trial := ss.Trial("linear(0.1).over(2)"))
    assert (trial.steps_per_epoch, trial.present_peak) == (4, 1e-3)
