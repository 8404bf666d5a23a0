import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsize as ss
from stepsize.runs import Resume, Run, Series

STEPS = np.arange(0, 2000, 10)
COSINE = ss.cosine(3e-4, warmup=100).over(2000)


def audit(rates=None, losses=None, steps=STEPS, **more):
    series = {
        name: Series(name, steps, values) for name, values in (("rate", rates), ("loss", losses)) if values is not None
    }
    return ss.runs.audit(Run(**series, **more))


def kinds(result):
    return [(finding.kind, finding.step) for finding in result.findings]


def noisy_loss(steps=STEPS, noise=0.02, seed=0):
    return (2 + 9 / np.sqrt(steps + 1)) * np.random.default_rng(seed).lognormal(0, noise, len(steps))


@pytest.mark.parametrize(
    "text",
    [
        "constant(0.1)",
        "linear(5e-5, warmup=200).over(2000)",
        "cosine(3e-4, warmup=130, warmup_from=1e-6, floor=3e-5).over(2000)",
        "polynomial(1e-3, power=0.9, warmup=50).over(2000)",
        "exponential(0.01, k=0.002)",
        "inverse_time(0.5, k=0.01)",
        "inverse_sqrt(7e-4, warmup=400)",
        "step(0.1, every=600)",
        "multistep(0.1, [1000, 1500], gamma=0.2, warmup=100)",
        "wsd(3e-4, warmup=100, cooldown=400, shape=sqrt).over(2000)",
        "one_cycle(0.1, warmup=600, warmup_from=0.004).over(2000)",
        "restarts(0.05, period=300, period_mult=2)",
        "cyclical(0.01, floor=0.001, half_cycle=250, mode=triangular2)",
    ],
)
def test_a_family_comes_back_as_it_was_typed(text):
    result = audit(ss.parse(text)(STEPS).astype(np.float32).astype(float), noisy_loss())
    assert (result.schedule, result.findings) == (ss.parse(text), ())


@settings(max_examples=12)
@given(
    family=st.sampled_from([ss.cosine, ss.linear, ss.wsd, ss.constant]),
    peak=st.floats(1e-6, 2),
    warmup=st.sampled_from([0, "4%", "15%"]),
    floor=st.sampled_from([0, "10%"]),
    total=st.integers(500, 10**6),
)
def test_rounded_sparse_rates_give_the_schedule_between_the_rows_too(family, peak, warmup, floor, total):
    schedule = family(peak, warmup=warmup, floor=floor).over(total)
    steps = np.arange(0, total, total // 150)
    result = audit(np.array([float(f"{rate:.3g}") for rate in schedule(steps)]), steps=steps)
    between = range(0, steps[-1], 1 + total // 5000)
    assert np.abs(ss.parse(str(result.schedule))(between) - schedule(between)).max() <= 0.02 * peak
    assert result.findings == ()


def test_a_warmup_that_is_over_before_the_first_row():
    steps = np.arange(500, 10_001, 500)
    for schedule in (ss.linear(5e-5, warmup=300).over(10_000), ss.cosine(5e-5, warmup=300).over(10_000)):
        assert audit(schedule(steps), steps=steps).schedule == schedule


def test_a_line_down_to_where_its_warmup_began_is_no_unfinished_cycle():
    steps = np.arange(249, 10_000, 250)
    result = audit(ss.linear(0.00137, warmup=500, warmup_from="10%", floor="10%").over(10_000)(steps), steps=steps)
    assert (type(result.schedule), result.findings) == (ss.linear, ())


def test_an_unusual_shape_becomes_lines():
    rates = np.interp(STEPS, [0, 200, 700, 1200, 1990], [0, 1, 0.4, 0.35, 0.01])
    result = audit(rates)
    assert result.schedule == ss.piecewise({0: 0, 200: 1, 700: 0.4, 1200: 0.35, 1990: 0.01})
    assert result.findings == ()


def test_nothing_fits_noise():
    result = audit(np.random.default_rng(0).uniform(0.8, 1, len(STEPS)))
    assert (result.schedule, result.error, result.findings) == (None, None, ())
    assert "none fits" in str(result)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_log_that_has_barely_begun(rows):
    assert audit(np.full(rows, 0.1), np.ones(rows), STEPS[:rows]).schedule == ss.constant(0.1)


@pytest.mark.parametrize(
    "rates",
    [
        pytest.param(np.select([STEPS < 700, STEPS < 1100, STEPS < 1800], [1, 0.3, 0.1], 0.05), id="cuts by hand"),
        pytest.param(ss.cosine(1).over(2000)(STEPS // 15 * 15), id="epochs of a row and a half"),
        pytest.param(np.where(STEPS < 100, COSINE(STEPS), COSINE(STEPS // 100 * 100)), id="warm-up, then epochs"),
        pytest.param(ss.repeat(ss.linear(1), 500)(STEPS), id="linear restarts"),
        pytest.param(ss.repeat(ss.cosine(1, warmup=100), 1000)(STEPS), id="cycles that each warm up"),
        pytest.param(ss.cosine(1, floor=0.1).over(1000)(STEPS), id="a long stay at the floor"),
        pytest.param(ss.polynomial(1, power=4).over(2000)(STEPS), id="a tail that is all but zero"),
    ],
)
def test_what_people_do_on_purpose_is_no_fault(rates):
    result = audit(rates)
    assert result.findings == ()
    assert np.abs(result.schedule(STEPS) - rates).max() <= 0.02 * rates.max()


@pytest.mark.parametrize("warmup", [3, 5, 20])
def test_the_recipes_of_timm_and_ultralytics(warmup):
    epochs = np.arange(110)
    cosine = 1e-6 + 0.05 * (1 + np.cos(np.pi * np.minimum(epochs, 100) / 100))
    timm = np.where(epochs < warmup, 1e-5 + 0.1 * epochs / warmup, cosine)
    ultralytics = 0.01 * (1 - 0.99 * epochs / 110) * np.minimum((epochs + 0.99) / warmup, 1)
    for rates in (timm, ultralytics):
        result = audit(rates, steps=epochs, unit="epoch")
        assert result.findings == ()
        assert np.abs(result.schedule(epochs) - rates).max() <= 0.02 * rates.max()


def test_a_spike_in_a_log_of_ten_epochs():
    losses = np.array([1.2, 0.6, 0.45, 0.38, 0.33, 1.1, 0.4, 0.3, 0.26, 0.24])
    assert kinds(audit(losses=losses, steps=np.arange(10), unit="epoch")) == [("spike", 5)]


def test_a_warmup_repeated_on_resume_is_one_jump():
    result = audit(COSINE(np.where(STEPS < 1200, STEPS, STEPS - 1200)))
    assert kinds(result) == [("jump", 1200)]
    assert result.schedule == ss.chain([COSINE, COSINE], [1200])


def test_a_cut_is_a_jump_only_where_a_resume_brought_it():
    rates = np.where(STEPS < 1000, 0.1, 0.02)
    assert kinds(audit(rates)) == kinds(audit(rates, resumes=(Resume(1000, replayed=True),))) == []
    assert kinds(audit(rates, resumes=(Resume(1000),))) == [("jump", 1000)]


def test_a_total_counted_in_micro_batches():
    rates = ss.cosine(1).over(8000)(STEPS)
    assert kinds(audit(rates, planned=1990)) == [("wrong-clock", 1990)]
    assert kinds(audit(rates, planned=8000)) == [("unfinished", 1990)]


def test_a_cycle_shorter_than_the_logs_interval():
    assert kinds(audit((1 + np.cos(np.pi * STEPS / 13)) / 2))[0][0] == "wrong-clock"


def test_a_run_that_ends_in_warmup():
    assert kinds(audit(ss.constant(1, warmup=5000)(STEPS))) == [("unfinished", 1990)]


def test_a_rate_of_zero_throughout():
    assert kinds(audit(np.zeros(len(STEPS)))) == [("zero", 0)]


@pytest.mark.parametrize(
    ("rows", "value", "kind"),
    [
        (slice(120, 121), 4.0, "spike"),
        (slice(120, 128), 3.2, "spike"),
        (slice(120, 121), np.nan, "spike"),
        (slice(120, None), 7.0, "divergence"),
        (slice(120, None), np.nan, "divergence"),
        (slice(120, None), 0.0, "divergence"),
    ],
)
def test_faults_of_the_loss(rows, value, kind):
    losses = noisy_loss()
    losses[rows] = value
    assert kinds(audit(losses=losses)) == [(kind, 1200)]


@pytest.mark.parametrize("rows", [40, 400, 40_000])
@pytest.mark.parametrize("offset", [0, -100])
def test_noise_is_no_fault(rows, offset):
    steps = np.arange(rows)
    assert [audit(losses=noisy_loss(steps, 0.2, seed) + offset, steps=steps).findings for seed in range(5)] == [()] * 5


def test_a_warm_restart_may_raise_the_loss():
    rates = ss.restarts(1, period=500)(STEPS)
    assert audit(rates, noisy_loss() + 2 * rates).findings == ()


def test_the_plot_keeps_spikes_and_never_reads_names_as_markup():
    from matplotlib.figure import Figure

    steps = np.arange(50_000)
    losses = noisy_loss(steps)
    losses[31_234] = 30
    run = Run(r"$\bad{$", Series("lr", steps, COSINE.over(50_000)(steps)), Series(r"_$\bad{$", steps, losses))
    figure = ss.runs.audit(run).plot(Figure().subplots()).figure
    figure.draw_without_rendering()
    _, below = figure.axes
    assert below.lines[0].get_ydata().max() == 30
    assert [text.get_text() for text in below.get_legend().get_texts()] == [r"_$\bad{$"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf_linear_warmup.trainer_state.json", ss.linear(1e-5, warmup=500).over(5000)),
        ("hf_constant_multieval.trainer_state.json", ss.constant(1e-5)),
        ("keras_plateau.training_log.csv", ss.multistep(1e-3, [17, 27], gamma=0.5)),
        ("lightning_sgd.metrics.csv", ss.one_cycle(0.1).over(35 * 79)),
        ("timm_res50_100.summary.csv", None),
        ("wandb_2runs_loss_only.csv", None),
    ],
)
def test_public_logs(public, name, expected):
    for result in map(ss.runs.audit, ss.runs.read_all(public / "logs" / name)):
        assert result.findings == ()
        steps = range(result.run.last_step)
        assert result.schedule is expected is None or result.schedule(steps) == pytest.approx(
            expected(steps), abs=0.005 * expected.peak
        )
