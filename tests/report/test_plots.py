"""What a reader can see in the plots of a search."""

import functools
import math

import numpy as np
import pytest
from matplotlib.figure import Figure

import stepsize as ss
from stepsize.report.carrying import draw_fitted
from stepsize.report.tuning import draw_curves, draw_effect, draw_valleys, frame_scores
from tests.jobs import learning, least_squares

pytestmark = pytest.mark.filterwarnings("error")


def drawn(paint):
    paint(ax := Figure(layout="constrained").subplots())
    ax.figure.draw_without_rendering()
    return ax


def heights(ax, values):
    """Where values lie, from 0 at the bottom of the axes to 1 at the top."""
    return (ax.transData - ax.transAxes).transform([(1, value) for value in values])[:, 1]


def by_label(ax):
    return {line.get_label(): line for line in ax.lines}


def framed(scores, maximize=False):
    runs = [(2.0**number, score) for number, score in enumerate(scores)]

    def paint(ax):
        ax.plot(*np.array(runs, float).T, label="runs")
        frame_scores(ax, runs, scores[:1], "score", maximize=maximize)

    return drawn(paint)


@functools.cache
def with_a_setting():
    def train(trial):
        return {
            "accuracy": 0.1 + learning()(trial) * (0.8 - 0.005 * math.log2(trial.values["weight_decay"] / 0.1) ** 2)
        }

    return ss.tune(train, 2000, also={"weight_decay": 0.01})


@pytest.mark.parametrize("sign", [1, -1])
def test_close_calls_stay_apart_beside_the_untrained_score(sign):
    scores = sign * np.array([10.8, 7.0, 3.06, 3.0, 3.03, 4.0])
    ax = framed(scores.tolist(), maximize=sign < 0)
    assert abs(np.diff(heights(ax, scores[3:5]))) > 0.05
    assert np.all(abs(heights(ax, scores) - 0.5) < 0.5)
    assert len({label.get_text() for label in ax.get_yticklabels()}) == 7


def test_a_score_that_rises_is_shown_and_an_astronomical_one_is_marked():
    ax = framed([2.3, 1.0, 0.9, 1.1, 16.0, 1e300, None])
    assert heights(ax, [16.0]) < 1
    assert [list(by_label(ax)[name].get_xdata()) for name in ("off the scale", "diverged")] == [[32], [64]]


@pytest.mark.parametrize("scores", [[1.0], [0.0, 0.0, 0.0], [1.0, 1.0, 1.0, 1e30], [1000.001, 1000.0, 1000.002]])
def test_scores_that_hardly_differ_get_an_axis_without_an_offset(scores):
    assert not framed(scores).yaxis.get_offset_text().get_text()


def test_training_losses_that_rise_from_nothing_are_shown_whole():
    curves = [np.linspace(0.001, top, 20) for top in (1, 2, 5)] + [[1e20, 1e30]]
    trials = [{"peak": 2**n, "updates": 20, "curve": curve, "diverged": n == 3} for n, curve in enumerate(curves)]
    assert 0.8 < heights(drawn(lambda ax: draw_curves("", trials, ax)), [5]) < 1


def test_the_fitted_valleys_show_each_trial_as_the_plot_of_scores_does():
    result = ss.tune(lambda trial: trial.size and least_squares(trial), 500, sizes={"s": 1e6, "m": 4e6, "l": 3e7})
    data = result.to_dict() | result._inferred()
    fitted, scores = drawn(lambda ax: draw_fitted(data, ax)), drawn(lambda ax: draw_valleys(data, ax))
    rungs = {label: line.get_color() for label, line in by_label(fitted).items() if "updates" in label}
    assert all(np.array_equal(by_label(scores)[label].get_color(), colour) for label, colour in rungs.items())
    trials = [trial for trial in result.trials if trial.peak > 1e-9]
    crosses = [peak for line in fitted.lines if line.get_marker() == "x" for peak in line.get_xdata()]
    assert sorted(crosses) == sorted(trial.peak for trial in trials if trial.diverged) != []
    assert all(fitted.get_xlim()[0] < trial.peak < fitted.get_xlim()[1] for trial in trials)
    assert scores.get_legend().get_window_extent().x0 >= scores.get_window_extent().x1


def test_the_advice_is_shown_with_the_settings_that_it_needs(tmp_path):
    (result := with_a_setting()).save(tmp_path / "report.html")
    heading = f"Use a peak of {result.peak:g}, with weight_decay {result.values['weight_decay']:g}</h1>"
    assert heading in (tmp_path / "report.html").read_text()
    ax = drawn(lambda ax: draw_fitted(result.to_dict() | result._inferred(), ax))
    assert f"use {result.peak:g},\nwith the new settings" in by_label(ax)


def test_the_doubt_about_a_setting_does_not_flatten_its_curve():
    ax = drawn(lambda ax: draw_effect(with_a_setting().to_dict(), "weight_decay", ax))
    assert np.ptp(heights(ax, ax.lines[0].get_ydata())) > 0.25
