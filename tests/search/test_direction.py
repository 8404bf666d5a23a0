import math

import pytest

import stepsize as ss
from stepsize.search.judging.direction import named_direction
from tests.jobs import learning, octaves_off

learnt = learning()


def accuracy(trial):
    return 0.1 + 0.8 * learnt(trial)


def fine_tuned_accuracy(reports, gain=0.03):
    """It starts high and gains little, and a high peak takes it to chance."""

    def train(trial):
        wrecked = 1 / (1 + (0.02 / trial.peak) ** 2)
        for t in range(trial.steps if reports else 0):
            trial.report(0.4 + 20 * wrecked * t / trial.steps)
        return (0.84 + gain * learning(1e-3)(trial)) * (1 - wrecked) + 0.1 * wrecked

    return train


@pytest.mark.parametrize("name", [None, "accuracy", "valAcc", "fitness", "quality"])
def test_a_score_that_training_raises_is_maximised(name):
    result = ss.tune(lambda trial: {name: accuracy(trial)} if name else accuracy(trial), 2000)
    assert result.maximize
    assert octaves_off(result, 3e-3) < 1.5
    assert f"highest {name or 'score'}" in str(result)


@pytest.mark.parametrize("name", ["depth_map_rmse", "quality"])
def test_a_score_that_training_lowers_is_minimised(name):
    result = ss.tune(lambda trial: {name: 1 - accuracy(trial), "other": 0}, 2000, metric=name)
    assert not result.maximize
    assert octaves_off(result, 3e-3) < 1.5


def test_where_the_name_and_the_trials_disagree_it_stops_early_and_its_trials_serve_the_answer(tmp_path):
    def train(trial):
        return {"val_loss": accuracy(trial)}

    with pytest.warns(UserWarning, match="val_loss sounds like a score to be minimised, but gentle training raises"):
        asked = ss.tune(train, 2000, journal=tmp_path / "journal")
    assert asked.peak is None
    assert asked.cost < 0.3
    answered = ss.tune(train, 2000, journal=tmp_path / "journal", maximize=True)
    assert answered.trials[: len(asked.trials)] == asked.trials
    assert octaves_off(answered, 3e-3) < 1.5


def test_a_wreck_is_never_taken_for_learning():
    with pytest.warns(UserWarning, match="maximize=True or maximize=False"):
        assert ss.tune(fine_tuned_accuracy(reports=False, gain=0), 2000).peak is None
    result = ss.tune(fine_tuned_accuracy(reports=True), 2000)
    assert result.maximize
    assert 1e-4 < result.peak < 3e-3


@pytest.mark.filterwarnings("ignore:The search is inconclusive")
@pytest.mark.parametrize("dip_at", [-3.5, -3, -2.5])
def test_an_accuracy_that_dips_before_it_rises_is_not_minimised(dip_at):
    """Self-distillation does this, with a loss that falls through zero."""

    def train(trial):
        dose = math.log10(trial.peak * trial.steps)
        dip, rise = math.exp(-((dose - dip_at) ** 2) / 2), 1 / (1 + math.exp(-3 * (dose + 1.5)))
        for t in range(trial.steps):
            trial.report(0.15 - rise * t / trial.steps)
        return 0.35 - 0.03 * dip + 0.06 * rise

    result = ss.tune(train, 800)
    assert result.maximize or result.peak is None


@pytest.mark.parametrize("way", [1, -1])
def test_a_loss_that_falls_through_zero_shows_the_way(way):
    """The score levels off, as a wreck's would, so only the loss can tell."""

    def train(trial):
        learnt = 1 / (1 + 1 / (trial.peak * trial.steps))
        for t in range(trial.steps):
            trial.report(0.15 + 0.01 * (-1) ** t - learnt * t / trial.steps)
        return 0.5 + 0.2 * way * learnt

    result = ss.tune(train, 800, budget=0.2, max_peak=1)
    assert (result.conclusive, result.maximize) == (True, way > 0)


def test_a_score_that_only_short_runs_raise_is_asked_about():
    """A GAN's samples get worse before they get better."""

    def train(trial):
        return 1.4 + learning()(trial) if trial.steps < 200 else 1.5 - 1.2 * learning(0.02)(trial)

    with pytest.warns(UserWarning, match="maximize=True or maximize=False"):
        assert ss.tune(train, 1000).peak is None


def test_a_score_that_explodes_is_not_chased():
    """A GAN's distance gains little at first, and grows without bound from a low peak on."""
    result = ss.tune(lambda trial: 0.5 - 0.3 * learning(3e-4)(trial) + (trial.peak / 3e-3) ** 2, 1000)
    assert not result.maximize
    assert max(trial.peak for trial in result.trials if trial.steps > 50) < 0.01


def test_the_wrong_direction_given_outright_gets_no_answer():
    with pytest.warns(UserWarning, match="pass maximize=True"):
        assert ss.tune(accuracy, 2000, maximize=False).peak is None


@pytest.mark.parametrize(
    ("names", "higher"),
    [
        (["eval_accuracy", "valAcc", "macroF1", "mAP", "Acc@1", "val/mIoU"], True),
        (["val_loss", "depth_map_rmse", "top1_error", "Average loss", "trainloss", "loss_dice", "err_top1"], False),
        (["score", "neg_log_loss", "mapping", None], None),
    ],
)
def test_names_are_hints(names, higher):
    assert {named_direction(name) for name in names} == {higher}
