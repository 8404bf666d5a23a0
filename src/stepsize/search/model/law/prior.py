"""All that is assumed of a table of runs before it is read. The numbers stand in `priors.json`.

Each *predictor* is a sum of terms, and each term's weight has a normal prior. Sizes, lengths, peaks and settings are in
octaves, and scores on a log scale, so that a height of 0.01 is 1% of a loss.

| Predictor | |
|---|---|
| `floor` | the score of the best run |
| `place`, `margin` | the best peak; how far above it runs break down |
| `bowl`, `left`, `right` | log₂ of the valley's curvature, and of the steepness of its walls |
| `noise`, `misfit` | log₂ of a score's noise, and of its error as a share of its height |
| `bottom`, `curvature`, `lean` | for each other setting: its best value, log₂ of its curvature, its steeper side |

A term is the product of the variables in its name. `wiggle` is a Gaussian process over size and length, for all that
a power law misses.
"""

from functools import cache
from importlib import resources

import msgspec

type Terms = dict[str, tuple[float, float]]
"""The mean and the standard deviation of each term's weight."""


class Priors(msgspec.Struct):
    """The contents of `priors.json`."""

    valley: dict[str, Terms]
    setting: dict[str, Terms]
    roles: dict[str, dict[str, Terms]]
    """What differs for a kind of setting. Its `place` and `margin` have terms in its `own` position."""
    reach: float
    """The doublings over which a wiggle stays alike."""
    doubt: float
    """The standard deviation of a best value about its fitted place, however many runs there are."""
    turning: float
    """The standard deviation of the change in an exponent, beyond the runs."""
    edge: float
    """The octaves over which the chance of a breakdown rises."""
    stray: float
    """The chance of a breakdown at any peak."""
    breakdown: float
    """The height of a run that breaks down."""
    most_a_group: float
    """Runs of one size and length share their errors, so together they count as this many at most."""
    most_runs: float
    """The same for all runs."""


@cache
def priors() -> Priors:
    """Return the priors that come with the package."""
    return msgspec.json.decode(resources.files(__package__).joinpath("priors.json").read_bytes(), type=Priors)
