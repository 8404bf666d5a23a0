"""The law's parameters, by robust least squares under a prior.

Three runs do not pin down the exponents: fitted freely, they bend to the runs' noise and predict
worse. So the data count only for what they are worth, and a prior holds the rest.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from stepsize.runs.forecast.law import History
from stepsize.runs.run import Floats

# The misses along a curve are far from independent. However many there are, they count as this many.
_INDEPENDENT_POINTS = 30
_ROUNDS = 3
_FIRST_SCATTER, _LEAST_SCATTER = 3e-3, 1e-5

# The fit moves L₀, log A', log α, log B, log C, log β and γ. Losses are in units of the lowest one seen, and
# A' is the power term at the end of the longest run, which unlike A hardly moves with α.
_IS_LOG = np.array([False, True, True, True, True, True, False])
_PRIOR_MEAN = np.array([0.5, np.log(0.1), np.log(0.5), np.log(0.05), np.log(0.1), np.log(0.5), 0.5])
_PRIOR_SPREAD = np.array([1.0, 3.0, 1.0, 2.0, 1.5, 0.7, 0.3])
_BOUNDS = ([0, -20, -5, -20, -20, -5, 0], [2, 5, 2, 5, 9, 3, 0.95])  # With γ ≥ 1, a rate of zero would still train.


@dataclass(frozen=True, eq=False)
class Estimate:
    """Fitted parameters, and how sure they are."""

    parameters: Floats
    spread: Floats
    """A square root of their covariance."""
    scatter: float
    """The typical miss on the fitted runs, as a share of the loss."""


def estimate(history: History, losses: Floats) -> Estimate:
    """Fit the law. The weight of the data depends on their scatter, so the two are found in turn."""
    unit, log_area = losses.min(), history.log_area.max()
    weight = np.sqrt(min(_INDEPENDENT_POINTS / len(losses), 1))

    def parameters(z: Floats) -> tuple[Floats, Floats]:
        """Return the law's parameters, and their derivatives by `z`."""
        values = np.where(_IS_LOG, np.exp(z), z)
        scales = unit ** np.array([1, 1, 0, 1, 0, 0, 0])
        scales[1] *= np.exp(values[2] * log_area)
        values = values * scales
        slopes = np.diag(np.where(_IS_LOG, values, scales))
        slopes[1, 2] = values[1] * values[2] * log_area
        return values, slopes

    def misses(z: Floats, scatter: float) -> tuple[Floats, Floats]:
        """Return what is to be squared, and its derivatives. Large misses count linearly, as in Huber's loss."""
        values, by_z = parameters(z)
        fitted, by_values = history.losses(values)
        miss = (fitted / losses - 1) / scatter
        bend = np.sqrt(1 + miss**2 / 4)
        damping = np.sqrt(2 / (1 + bend))
        slopes = (weight / (scatter * losses * bend * damping))[:, None] * (by_values @ by_z)
        prior = (z - _PRIOR_MEAN) / _PRIOR_SPREAD
        return np.append(weight * miss * damping, prior), np.vstack([slopes, np.diag(1 / _PRIOR_SPREAD)])

    z, scatter = np.append(0.9, _PRIOR_MEAN[1:]), _FIRST_SCATTER
    for _ in range(_ROUNDS):
        best = least_squares(
            lambda z, s: misses(z, s)[0], z, lambda z, s: misses(z, s)[1], _BOUNDS, ftol=1e-6, args=(scatter,)
        )
        z = best.x
        values, by_z = parameters(z)
        scatter = max(1.48 * float(np.median(np.abs(history.losses(values)[0] / losses - 1))), _LEAST_SCATTER)
    return Estimate(values, by_z @ np.linalg.inv(np.linalg.qr(misses(z, scatter)[1], mode="r")), scatter)
