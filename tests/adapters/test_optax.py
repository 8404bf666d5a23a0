import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepsize as ss
from stepsize.trials.trial import TrialNotObeyedError
from tests.adapters.support import cosine, cycle_momenta, cycle_rates, experiment, linear


def near(expected):
    return pytest.approx(expected, rel=2e-5, abs=1e-8)


def scan(optimizer, gradients, state=None, dtype=jnp.float32):
    """Return the steps taken against the gradients, which for plain SGD and ones are the rates, and the states."""
    params = jnp.zeros((), dtype)

    def step(state, gradient):
        update, state = optimizer.update(gradient, state, params)
        return state, (-update, state)

    state = optimizer.init(params) if state is None else state
    _, (steps, states) = jax.lax.scan(step, state, jnp.asarray(gradients, dtype))
    return steps.tolist(), states


def test_rates_under_scan_match_the_formula_and_optaxs_own():
    rates, _ = scan(optax.sgd(ss.optax.schedule("cosine(0.1, warmup=10%)", steps=100)), np.ones(145))
    assert rates == near(cosine(0.1, 100, 10) + [0] * 45)
    assert rates == near(scan(optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.1, 10, 100)), np.ones(145))[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_is_traced_once_under_jit_and_works_without(compiled):
    optimizer, traces = optax.sgd(ss.optax.schedule(ss.linear(0.1).over(5), steps=99)), []

    def step(state):
        traces.append(state)
        return optimizer.update(jnp.ones(()), state)

    step, state, rates = jax.jit(step) if compiled else step, optimizer.init(jnp.zeros(())), []
    for _ in range(5):
        update, state = step(state)
        rates.append(-float(update))
    assert rates == near(linear(0.1, 5))
    assert len(traces) == (1 if compiled else 5)


def test_a_milestone_is_exact_where_float32_cannot_count():
    rate = ss.optax.schedule(ss.multistep(1, milestones=[2**24 + 1], gamma=0.5))
    assert [float(rate(jnp.int32(2**24 + t))) for t in (0, 1)] == [1, 0.5]


def test_accumulated_and_skipped_updates_do_not_advance_the_schedule():
    sgd = optax.sgd(ss.optax.schedule("exponential(0.1, gamma=0.5)"))
    assert scan(optax.MultiSteps(sgd, 3), np.ones(6))[0] == near([0, 0, 0.1, 0, 0, 0.05])
    assert scan(optax.apply_if_finite(sgd, 9), [np.inf] * 3 + [1, 1])[0] == near([0, 0, 0, 0.1, 0.05])


def test_a_saved_state_resumes_and_takes_a_new_peak_and_length():
    _, states = scan(optax.sgd(ss.optax.schedule("cosine(0.1)", 100)), np.ones(50))
    saved = jax.tree.map(lambda history: np.asarray(history)[-1], states)
    assert scan(optax.sgd(ss.optax.schedule("cosine(0.1)", 100)), np.ones(50), saved)[0] == near(cosine(0.1, 100)[50:])
    assert scan(optax.sgd(ss.optax.schedule("cosine(0.01)", 200)), [1], saved)[0] == near([0.0085355])


def test_inject_applies_one_cycles_momentum_and_keeps_the_rate_for_logs():
    steps, states = scan(ss.optax.inject(optax.sgd, ss.one_cycle(0.1), steps=20, momentum=0.5), np.ones(20))
    velocity, expected = 0, []
    for rate, momentum in zip(cycle_rates(0.1, 20), cycle_momenta(20), strict=True):
        velocity = momentum * velocity + 1
        expected.append(rate * velocity)
    assert steps == near(expected)
    assert states.hyperparams["learning_rate"].tolist() == near(cycle_rates(0.1, 20))


def test_inject_keeps_its_precision_beside_bfloat16_parameters():
    adamw = ss.optax.inject(optax.adamw, "one_cycle(0.1).over(20)", b2=0.999, mask=lambda params: True)
    steps, states = scan(adamw, np.ones(20), dtype=jnp.bfloat16)
    assert states.hyperparams["b1"].tolist() == near(cycle_momenta(20))
    assert steps[0] == pytest.approx(0.004, rel=0.02)  # Adam's first step is its rate.


def test_a_rate_alone_warns_that_momentum_is_left_out():
    with pytest.warns(UserWarning, match="ss.optax.inject"):
        ss.optax.schedule("one_cycle(0.1).over(20)")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ss.optax.schedule("cosine(0.1)"), ValueError, r"\.over\(steps\).*steps="),
        (lambda: ss.optax.schedule("cosine().over(9)"), ValueError, "peak="),
        (lambda: ss.optax.inject(optax.sgd(0.1), "constant(1)"), TypeError, r"not optax\.adamw\(\.\.\.\)"),
        (lambda: ss.optax.inject(optax.sgd, "constant(1)", learning_rate=1), ValueError, "drop learning_rate="),
    ],
)
def test_errors_say_what_to_pass(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_trial_notices_a_schedule_that_never_ran(tmp_path):
    trial = experiment("linear(0.1).over(8)", tmp_path)
    with trial._watching():
        optimizer = optax.sgd(ss.optax.schedule(trial))
    with pytest.raises(TrialNotObeyedError, match=r"jitted step that uses it, inside train\(\)"):
        trial._check_obeyed(diverged=False)
    assert scan(optimizer, np.ones(trial.steps))[0] == near(linear(0.1, 8))
    trial._check_obeyed(diverged=False)
