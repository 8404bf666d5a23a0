"""A loss that gains a term is no loss that broke down."""

import numpy as np
import pytest

import stepsize as ss
from stepsize.runs import Run, Series, audit, read

STEPS = np.arange(0, 3000, 10)
FALLING = 2 + 30 / np.sqrt(STEPS + 20)


def audited(losses, noise=0.005, seed=0, **more):
    noisy = losses * np.random.default_rng(seed).lognormal(0, noise, len(STEPS))
    return audit(Run(loss=Series("loss", STEPS, noisy), **more))


def kinds(found):
    return [(finding.kind, finding.step) for finding in found.findings]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("start", "term"), [(600, 1.5), (1500, 2), (1500, 20), (2100, 0.9)])
def test_one_step_up_and_on_down(start, term, seed):
    found = audited(FALLING + term * (start <= STEPS), noise=0.01 / term, seed=seed)
    assert kinds(found) == []
    assert [f"at step {start:,}," in note for note in found.run.notes] == [True]


def test_two_terms():
    found = audited(FALLING + 2 * (STEPS >= 800) + 3 * (STEPS >= 1600))
    assert (kinds(found), len(found.run.notes)) == ([], 2)


@pytest.mark.parametrize(("rows", "kind"), [(slice(250, 251), "spike"), (slice(250, None), "divergence")])
def test_faults_after_a_new_term_are_still_found(rows, kind):
    losses = FALLING + 2 * (STEPS >= 1000)
    losses[rows] = 9
    assert kinds(audited(losses)) == [(kind, 2500)]


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(7 + 0 * STEPS, id="a collapse"),
        pytest.param(5 + 4 * np.exp(-np.abs(STEPS - 1500) / 40), id="an overshoot"),
        pytest.param(5 + 1 * np.exp(-np.abs(STEPS - 1500) / 300), id="a slow half recovery"),
        pytest.param(FALLING + np.minimum((STEPS - 1500) / 60, 3), id="a build-up"),
    ],
)
def test_what_else_goes_up_and_stays_is_divergence(after):
    found = audited(np.where(STEPS < 1500, FALLING, after))
    assert "divergence" in dict(kinds(found))
    assert found.run.notes == ()


def test_a_jump_of_the_rate_is_no_term():
    rate = Series("lr", STEPS, ss.cosine(1).over(3000)(STEPS) * np.where(STEPS < 1500, 1, 5))
    assert "divergence" in dict(kinds(audited(FALLING + 2 * (STEPS >= 1500), rate=rate)))


@pytest.mark.parametrize("before", [", l1_loss: 0.0", ""])
def test_a_part_that_sets_in_tells_whatever_the_shape(before, tmp_path):
    def line(t, loss):
        return f"iter: {t}, total_loss: {loss + 2 * (t >= 2900):.1f}" + (", l1_loss: 2.0" if t >= 2900 else before)

    (path := tmp_path / "train.log").write_text("\n".join(map(line, STEPS, FALLING, strict=True)) + "\n")
    found = audit(read(path))
    assert kinds(found) == []
    assert "at step 2,900, where l1_loss set in" in str(found)
