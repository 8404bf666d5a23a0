"""All that is assumed of other settings before a job has been seen.

The numbers stand in `priors.json`; `python -m benchmarks.settings.fit` fits them to the stored studies. Positions and
reaches are in octaves, and heights are on the scale that `process` describes.
"""

from functools import cache
from importlib import resources
from typing import NamedTuple

import msgspec


class Axis(NamedTuple):
    """Another setting than the peak. Its *positions* are distances from the user's value, in octaves or the like.

    Attributes:
        role: What kind of setting it is, among the priors' `roles`.
        low: The lowest position that may be tried.
        high: The highest.
        today: log₂ of the user's value, or of its distance from 1.
        expected: The position that earlier runs say is best.
    """

    role: str = "other"
    low: float = -7.0
    high: float = 7.0
    today: float = 0.0
    expected: float = 0.0


class Role(msgspec.Struct):
    """What to expect of a kind of setting."""

    reach: float
    """How far its effect stays alike."""
    size: float
    """The standard deviation of that effect."""
    bowl: float
    """The height expected an octave from the best position, which in the full run is the axis's `expected` one."""
    moving: float
    """How that position moves with each doubling of the length."""
    coupling: float
    """How the best peak moves with the position, for an optimizer that scales its steps as Adam does."""
    sgd_coupling: float
    """The same for SGD."""


class Spreads(msgspec.Struct):
    """How much jobs differ, as standard deviations of natural logarithms."""

    overall: float
    """In the size of all effects."""
    own: float
    """In that of each."""
    noise: float
    lasting: float
    """In the reaches along the length."""


class Mistakes(msgspec.Struct):
    """How often a user's value is far from the best, as none in the studies is, and by what standard deviation."""

    chance: float
    octaves: float


class Priors(msgspec.Struct):
    """The contents of `priors.json`."""

    roles: dict[str, Role]
    peak: Role
    """The same for the peak, as its distance from where the valley puts the best."""
    joint: float
    """The standard deviation of what the settings and the peak do together, beyond the sum of their effects."""
    length_reach: float
    """The doublings of the length over which effects stay alike."""
    overfitting_reach: float
    """The same for doublings past the onset of overfitting, where what speeds learning no longer helps."""
    size_reach: float
    """The same for doublings of the model's size."""
    slope: float
    """The standard deviation of a setting's steady slope over one reach, as a multiple of its `size`."""
    spreads: Spreads
    mistakes: Mistakes
    fading: float
    """The halvings of all effects with each doubling of the length."""
    noise: float
    """Of a height near the floor."""
    unit: float
    """The least that a height of 1 is, as a share of the valley's depth."""
    dose: float
    """The peak × weight decay × updates from which weight decay acts."""
    decay_by_peak: float
    """The power of the peak in the product that stays best from run to run. Theory says 1, and sweeps show less."""
    decay_by_length: float
    """The same for the updates."""
    plain: float
    """How much an octave of weight decay counts while idle, as it does where it is added to Adam's gradient."""


@cache
def priors() -> Priors:
    """Return the priors that come with the package."""
    return msgspec.json.decode(resources.files(__package__).joinpath("priors.json").read_bytes(), type=Priors)
