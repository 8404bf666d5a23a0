"""Runs on the back end that KERAS_BACKEND names, and then once more on PyTorch's."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks, optimizers

import stepsize as ss
from stepsize.trials.trial import TrialNotObeyedError, TrialStopped
from tests.adapters.support import cosine, cycle_momenta, cycle_rates, experiment, files_in, linear, run_python

BACKEND = keras.backend.backend()


def near(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


@keras.saving.register_keras_serializable(package="tests")
def label_as_loss(labels, outputs):
    """Has the label as its value, and a gradient of 1."""
    return labels + (outputs - keras.ops.stop_gradient(outputs))


def compiled(optimizer=None, **arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(optimizer or optimizers.SGD(0.5), label_as_loss, **arguments)
    return model


class Steps(callbacks.Callback):
    """How far each update moved the weight. For plain SGD that is the rate."""

    def __init__(self):
        super().__init__()
        self.taken = []

    def on_train_batch_begin(self, batch, logs=None):
        self.before = self.model.get_weights()[0].item()

    def on_train_batch_end(self, batch, logs=None):
        self.taken.append(self.before - self.model.get_weights()[0].item())


def data(batches):
    return np.ones((batches, 1), "float32"), np.arange(batches, dtype="float32")[:, None]


def train(model, schedule=None, batches=10, others=(), **arguments):
    steps = Steps()
    arguments = {"batch_size": 1, "shuffle": False, "verbose": 0, "callbacks": [*others, steps], **arguments}
    if schedule is None:
        model.fit(*data(batches), **arguments)
    else:
        ss.keras.fit(model, schedule, *data(batches), **arguments)
    return steps.taken


def test_a_schedule_counts_updates_under_accumulation():
    sgd = optimizers.SGD(ss.keras.Schedule("cosine(0.1, warmup=2)", steps=10), gradient_accumulation_steps=3)
    steps = train(compiled(sgd), epochs=3)
    assert steps[2::3] == near(cosine(0.1, 10, 2))
    assert not any(steps[0::3] + steps[1::3])


@pytest.mark.parametrize(
    "schedule",
    [
        "restarts(1, period=3, period_mult=2, peak_mult=0.5, warmup=2)",
        "cyclical(1, floor=0.1, half_cycle=3, mode=triangular2)",
        "wsd(1, warmup=4, cooldown=0.4, shape=sqrt)",
        "step(1, every=7)",
        "inverse_sqrt(1, warmup=4)",
        "polynomial(1, power=2, warmup=3, warmup_from=1%, warmup_shape=exponential)",
    ],
)
def test_families_evaluate_in_keras_ops_as_in_numpy(schedule):
    rates = ss.keras.Schedule(schedule, steps=30)(keras.ops.arange(40))
    assert keras.ops.convert_to_numpy(rates) == near(ss.parse(schedule).over(30)(range(40)))


@pytest.mark.parametrize(
    ("schedule", "accumulation", "epochs", "expected"),
    [
        ("cosine(0.1, warmup=1ep)", 2, 3, cosine(0.1, 15, 5)),
        ("linear(0.1)", 3, 2, linear(0.1, 6)),
        ("linear()", 1, 1, linear(0.5, 10)),
        ("linear(0.1).over(40)", 1, 1, linear(0.1, 40)[:10]),
    ],
)
def test_fit_works_out_the_run_and_logs_the_rate_applied(schedule, accumulation, epochs, expected):
    model = compiled(optimizers.SGD(0.5, gradient_accumulation_steps=accumulation if accumulation > 1 else None))
    assert train(model, schedule, epochs=epochs)[accumulation - 1 :: accumulation] == near(expected)
    last_updates = [10 * (epoch + 1) // accumulation - 1 for epoch in range(epochs)]
    assert model.history.history["learning_rate"] == near([expected[t] for t in last_updates])


def test_fit_is_exact_with_several_steps_an_execution_and_gives_the_optimizer_back():
    model = compiled(steps_per_execution=5)
    assert train(model, "linear(0.1)") == near([sum(linear(0.1, 10)[:5]), sum(linear(0.1, 10)[5:])])
    assert train(model) == near([2.5, 2.5])


def test_endless_data_needs_steps_per_epoch():
    endless, steps = (data(1) for _ in itertools.count()), Steps()
    with pytest.raises(ValueError, match=r"(?s)\.over\(steps\).*steps_per_epoch="):
        ss.keras.fit(compiled(), "linear(0.1)", endless, shuffle=False)
    ss.keras.fit(compiled(), "linear(0.1)", endless, epochs=2, steps_per_epoch=3, shuffle=False, callbacks=[steps])
    assert steps.taken == near(linear(0.1, 6))


def test_skipped_updates_do_not_advance_the_schedule():
    model, steps = compiled(optimizers.LossScaleOptimizer(optimizers.SGD())), Steps()
    inputs = np.array([[np.inf]] * 3 + [[1]] * 2, "float32")
    ss.keras.fit(model, "exponential(0.1, gamma=0.5)", inputs, inputs, batch_size=1, shuffle=False, callbacks=[steps])
    assert steps.taken == near([0, 0, 0, 0.1, 0.05])


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        (optimizers.SGD, "momentum", {"momentum": 0.5}),
        (optimizers.SGD, "momentum", {"momentum": 0.5, "nesterov": True}),
        (optimizers.RMSprop, "momentum", {"momentum": 0.5}),
        (optimizers.AdamW, "beta_1", {}),
        (optimizers.Nadam, "beta_1", {}),
        (optimizers.Adamax, "beta_1", {}),
    ],
)
def test_one_cycles_momentum_matches_setting_it_by_hand(kind, name, arguments):
    by_hand, weight, expected = kind(**arguments), keras.Variable(np.zeros((1, 1), "float32")), []
    for rate, momentum in zip(cycle_rates(0.1, 10), cycle_momenta(10), strict=True):
        by_hand.learning_rate, before = rate, weight.numpy().item()
        setattr(by_hand, name, momentum)
        by_hand.apply([keras.ops.ones((1, 1))], [weight])
        expected.append(before - weight.numpy().item())
    assert train(compiled(kind(ss.keras.Schedule("one_cycle(0.1).over(10)"), **arguments))) == near(expected)


def momentum_steps(rates, momenta):
    pairs = zip(rates, momenta, strict=True)
    return list(itertools.accumulate(pairs, lambda velocity, pair: pair[1] * velocity + pair[0], initial=0))[1:]


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_saved_model_keeps_its_schedule_momentum_and_position():
    schedule = ss.one_cycle(0.1).over(20)
    model = compiled(optimizers.SGD(ss.keras.Schedule(schedule), momentum=0.5))
    steps = train(model)
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert (loaded.optimizer._learning_rate.schedule, loaded.optimizer.momentum) == (schedule, 0.5)
    assert steps + train(loaded) == near(momentum_steps(cycle_rates(0.1, 20), cycle_momenta(20)))

    with pytest.warns(UserWarning, match="jumps from"):
        plain = train(model, "constant(0.01)", initial_epoch=1, epochs=2)
    assert plain[0] == near(0.5 * steps[-1] + 0.01)  # The optimizer's own momentum is back.


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_model_saved_by_release_0_1_0_goes_on_at_the_right_rate():
    """It has made 5 of the 10 updates of one_cycle(0.1), each of 2 batches whose gradient is 1."""
    assert ss.keras.Schedule  # Registers the class.
    model, steps = keras.saving.load_model(Path(__file__).with_name("saved-by-0.1.0.keras")), Steps()
    model.fit(np.ones((10, 1)), np.full((10, 1), -100.0), batch_size=1, verbose=0, callbacks=[steps])
    assert steps.taken[1::2] == near(momentum_steps(cycle_rates(0.1, 10), cycle_momenta(10))[5:])


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_checkpoints_of_fit_resume_to_the_steps_of_an_unbroken_run():
    def fresh():
        return compiled(optimizers.SGD(0.1, momentum=0.5))

    class Crash(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    savers = [callbacks.ModelCheckpoint("model.keras"), callbacks.BackupAndRestore("backup")]
    with pytest.raises(InterruptedError):
        train(fresh(), "one_cycle()", epochs=2, others=[*savers, Crash()])
    expected = momentum_steps(cycle_rates(0.1, 20), cycle_momenta(20))[10:]
    assert train(keras.saving.load_model("model.keras"), "one_cycle()", initial_epoch=1, epochs=2) == near(expected)
    assert train(fresh(), "one_cycle()", epochs=2, others=savers[1:]) == near(expected)


def test_a_resumed_run_takes_a_new_peak_and_length():
    model = compiled()
    train(model, "cosine(0.1).over(20)")
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    with pytest.raises(ValueError, match="initial_epoch="):
        train(loaded, "cosine(0.01)", epochs=4)
    assert train(loaded, "cosine(0.01)", initial_epoch=1, epochs=4) == near(cosine(0.01, 40)[10:])


def test_a_second_scheduler_is_an_error():
    with pytest.raises(ValueError, match="CosineDecay also sets"):
        train(compiled(optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 10))), "linear(0.1)")
    with pytest.raises(ValueError, match="ReduceLROnPlateau also sets"):
        train(compiled(), "linear(0.1)", others=[callbacks.ReduceLROnPlateau()])
    with pytest.raises(TypeError, match="not settable"):
        train(
            compiled(optimizers.SGD(ss.keras.Schedule("constant(0.1)"))),
            others=[callbacks.LearningRateScheduler(lambda epoch: 0.3)],
        )


def test_an_optimizer_without_momentum_is_pointed_out():
    with pytest.warns(UserWarning, match="momentum=0 the optimizer keeps none"):
        assert train(compiled(), "one_cycle(0.1)") == near(cycle_rates(0.1, 10))


def test_errors_say_what_to_pass():
    with pytest.raises(ValueError, match=r"\.over\(steps\).*ss\.keras\.fit"):
        ss.keras.Schedule("cosine(0.1)")
    with pytest.raises(ValueError, match="peak="):
        ss.keras.Schedule("cosine().over(9)")
    with pytest.raises(TypeError, match=r"model\.compile"):
        ss.keras.fit(keras.Sequential(), "constant(0.1)")


def test_a_trial_sets_the_length_reports_raw_losses_and_leaves_the_users_files_alone(tmp_path):
    trial = experiment("linear(0.1).over(8)", tmp_path / "trial")
    model = compiled(optimizers.SGD(gradient_accumulation_steps=2), steps_per_execution=4)
    others = [
        callbacks.ModelCheckpoint("mine.keras"),
        callbacks.ModelCheckpoint(trial.dir / "own.keras"),
        callbacks.BackupAndRestore("backup", delete_checkpoint=False),
        callbacks.CSVLogger("log.csv"),
        callbacks.EarlyStopping(patience=0),
    ]
    steps = train(model, trial, batches=5, others=others, epochs=1, validation_data=data(2), validation_freq=9)
    assert steps[1::2] == near(linear(0.1, 8))
    assert trial.losses == [0.5, 2.5, 2, 1.5, 3.5, 0.5, 2.5, 2]
    assert model.history.history["loss"] == [2, 2, 2, 0]
    assert model.history.history["val_loss"] == [0.5] * 4
    assert (files_in("."), (trial.dir / "own.keras").exists(), model.steps_per_execution) == ({}, True, 4)
    with pytest.raises(TrialNotObeyedError, match=r"inside train\(\)"):
        train(model, trial)


@pytest.mark.parametrize("through_fit", [True, False])
def test_the_users_callbacks_lead_to_the_trials_folder_and_then_serve_the_real_run(tmp_path, through_fit):
    saver = callbacks.ModelCheckpoint("mine.weights.h5", "loss", save_best_only=True, save_weights_only=True)
    others = [saver, callbacks.CSVLogger("log.csv"), callbacks.BackupAndRestore("backup", delete_checkpoint=False)]
    with (trial := experiment("linear(0.1).over(2)", tmp_path / "trial"))._watching():
        model = compiled(None if through_fit else optimizers.SGD(ss.keras.Schedule(trial)))
        train(model, trial if through_fit else None, batches=2, others=others)
        model.load_weights(saver.filepath)
    assert (files_in("."), saver.best) == ({}, None)
    train(compiled(), "linear(0.1)", batches=2, others=others)
    assert {path.name for path in Path().iterdir()} == {"mine.weights.h5", "log.csv", "backup"}


def test_a_trial_learns_the_epoch_and_the_present_peak():
    train(compiled(optimizers.SGD(0.1, gradient_accumulation_steps=2)), trial := ss.Trial("linear(0.3).over(1)"))
    assert (trial.steps_per_epoch, trial.present_peak) == (5, 0.1)


def test_a_hopeless_trial_stops_and_one_made_by_hand_is_the_real_run(tmp_path):
    with pytest.raises(TrialStopped):
        train(model := compiled(), experiment("linear(0.1).over(50)", tmp_path / "trial", stop_after=3))
    assert model.optimizer.iterations.numpy() == 3
    train(compiled(), ss.Trial("linear(0.1).over(4)"), others=[callbacks.ModelCheckpoint("mine.keras")])
    assert Path("mine.keras").exists()


@pytest.mark.skipif(BACKEND != "torch", reason="JAX compiles in every test")
def test_torch_compile_keeps_the_clock_and_the_momentum(monkeypatch):
    import torch

    graphs = []
    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: compile_with(step, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    sgd = optimizers.SGD(ss.keras.Schedule("one_cycle(0.1).over(10)"), momentum=0.5, gradient_accumulation_steps=2)
    model = compiled(sgd, jit_compile=True)
    steps, compiled_first = train(model), len(graphs)
    assert (steps + train(model))[1::2] == near(momentum_steps(cycle_rates(0.1, 10), cycle_momenta(10)))
    assert 0 < compiled_first == len(graphs)


@pytest.mark.skipif(BACKEND == "torch", reason="this is that run")
@pytest.mark.slow
def test_all_of_this_on_the_torch_back_end():
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, KERAS_BACKEND="torch")
