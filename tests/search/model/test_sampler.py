import numpy as np
import pytest
from scipy import stats

from stepsize.search.model.sampler import sample


@pytest.mark.parametrize("spread", [0.02, 1.0])
def test_it_agrees_with_a_conjugate_posterior(spread):
    seen = np.array([[1.5], [-0.5], [0.0]])
    values, log_evidence = sample(lambda z: stats.norm.logpdf(seen, z[:3], spread).sum(0), dimensions=8, count=2000)
    variance = 1 / (1 + spread**-2)
    assert values[:3].mean(1) == pytest.approx(seen[:, 0] * variance / spread**2, abs=0.15 * variance**0.5)
    assert values.std(1) == pytest.approx([variance**0.5] * 3 + [1] * 5, rel=0.1)
    assert log_evidence == pytest.approx(stats.norm.logpdf(seen, 0, np.hypot(1, spread)).sum(), abs=0.3)


def test_it_keeps_two_modes_in_proportion():
    def log_likelihood(z):
        return np.logaddexp(np.log(3) + stats.norm.logpdf(z[0], -1, 0.1), stats.norm.logpdf(z[0], 1, 0.1))

    assert np.mean(sample(log_likelihood, 4, 2000).values[0] < 0) == pytest.approx(0.75, abs=0.06)
