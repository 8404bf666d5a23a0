"""All that the model assumes before it has seen a job.

Each parameter has a heavy-tailed prior, whose mean may move with facts about the job. The numbers stand in
`priors.json`; `python -m benchmarks.search.fit` fits them to the corpus. Parameters describe the valley at the anchor,
the longest rung so far. Rates are in octaves, and changes are for each doubling of the length or the size.

| Parameter | |
|---|---|
| `place`, `drift`, `bend` | the best peak; how it moved up to the anchor, and how that differs from a line |
| `onset`, `fall` | the doublings until the run overfits; how fast the best peak falls from then on |
| `jump` | how far the best peak rises once a run that has learnt next to nothing starts to learn |
| `margin`, `edge_drift` | how far above the best peak runs break down, and how that edge moves |
| `width`, `widening` | log₂ of the distance down to the peak that gains half as much; its change |
| `left`, `right` | log₂ of the steepness of the walls |
| `bowl`, `flattening` | log₂ of the slope of the floor between the walls; its change |
| `noise`, `misfit` | log₂ of the noise of a score; of its error as a share of its height above the floor |
| `luck` | above 0, the gains so far are noise: nothing is learnt yet |
| `untrained` | the gentlest trial's own noise, in standard deviations |
| `size_drift`, `size_bend`, `size_twist` | the best peak's change with the size; how that varies with size and length |
| `steady` | above 0, the size hardly matters, as under muP |
| `size_onset`, `size_margin`, `size_widening` | the changes of `onset`, `margin` and `width` with the size |
"""

import math
from functools import cache
from importlib import resources

import msgspec
import numpy as np

from stepsize.search.model.observations import Floats, Job

type Parameters = dict[str, Floats]
"""Draws of each parameter by name."""


TREND_STEPS = (100, 1_600, 12_800, 102_400, 819_200)


class Belief(msgspec.Struct, omit_defaults=True):
    """A parameter's prior. `weights` say how its mean moves with each fact about the job."""

    mean: float
    spread: float
    weights: dict[str, float] = {}


class Errors(msgspec.Struct):
    """How scores depart from their valley. Heights and errors are shares of the valley's depth."""

    at_floor: float
    """The misfit that remains at the best peak."""
    right_wall: float
    """How many times larger the misfit is above the best peak than below."""
    fluke: float
    """How much less a score is forgiven for being too good than for being too bad."""
    unseen: float
    """The power by which a valley is less likely for being deeper than any trial has shown."""
    asleep: float
    """The misfit of a rung at which next to nothing is learnt."""
    plateau: float
    """The share of the misfit that remains where nothing is learnt."""
    growth: float
    """How much the misfit grows with each doubling that a rung lies below the anchor."""
    depth: float
    """How far the depth may be from what the rung's best trial implies."""
    edge: float
    """The octaves over which the chance of a breakdown rises."""
    stray: float
    """The chance of a breakdown at any peak."""
    diverging: float
    """The share of breakdowns that end in NaN. The rest score about as an untrained model does, or worse."""
    wreck: float
    """How near to the untrained score they mostly lie."""


class Waking(msgspec.Struct):
    """When a run counts as having learnt next to nothing, and how soon that changes."""

    progress: float
    """What a run has gained when it is half awake, as a share of the room that remains."""
    steps: float
    """Beyond this length a small gain is likely all that there is, as in a fine-tune."""
    contrary: float
    """The same for a run whose training loss is contrary, where early gains often lead nowhere."""
    rate: float
    """The halvings of what remains of its sleep, with each doubling of the length."""
    edge: float
    """The share of the `jump` that the edge makes too."""


class Forecast(msgspec.Struct):
    """How the valley goes on beyond the anchor."""

    shift: float
    """Added to the best peak where the anchor is short, since the valley's form is blunter than those of short runs."""
    carry: float
    """The share of the `drift` so far that goes on."""
    persistence: float
    """How much that share grows with each doubling of the anchor's length."""
    trend: list[float]
    """Added to that, for runs of each of `TREND_STEPS`. Long runs end in noise, which a lower peak calms."""
    doubt: float
    """The standard deviation of the best peak about its fitted place, at the anchor."""
    wander: float
    """What that grows by over one doubling."""
    edge_wander: float
    """The same for the edge."""
    size_wander: float
    """The same for the best peak, over one doubling beyond the largest size tried."""
    breakdown: float
    """The regret of a run that breaks down, as a share of the valley's depth."""


class Priors(msgspec.Struct):
    """The contents of `priors.json`."""

    valley: dict[str, Belief]
    size: dict[str, Belief]
    guess: Belief
    """The best peak's distance above the user's own rate."""
    passes: Belief
    """log₂ of a full run's passes through its data, where the user does not say."""
    without_gap: float
    """The spread that the onset of overfitting gains where the training loss cannot be set beside the score."""
    sweep: dict[str, Belief]
    """How far above the best peak a range test's knee lies, and how far above the edge its relapse."""
    errors: Errors
    waking: Waking
    forecast: Forecast


@cache
def priors() -> Priors:
    """Return the priors that come with the package."""
    return msgspec.json.decode(resources.files(__package__).joinpath("priors.json").read_bytes(), type=Priors)


class Prior:
    """The prior for one job, as a map from standard normal draws to parameters.

    Args:
        job: The job.
        anchor: The anchor's length, as log₂ of a share of the full run.
        asleep: From 0 to 1, how little has been learnt there, and at the rungs just below.
        sized: Whether any trial's model is smaller than the full run's.
    """

    def __init__(self, job: Job, anchor: float, asleep: tuple[float, float] = (0, 0), sized: bool = False) -> None:
        known = priors()
        passes = (math.log2(job.passes) if job.passes else known.passes.mean) + anchor
        self.facts = {
            "length": min(math.log2(job.steps / 100) + anchor, 6),  # The corpus has few longer runs.
            "passes": passes,
            "gap": min(max((job.gap or 0) - 0.02, 0), 0.15),
            "passes without a gap": max(passes, 0) if job.passes and job.gap is not None and job.gap < 0.02 else 0,
            "maximized": job.maximized and bool(job.passes),
            "contrary": job.contrary,
            "asleep": asleep[0],
            "woken": asleep[1] - asleep[0],
        }
        beliefs = known.valley | (known.size if sized else {})
        if job.guess is not None:
            beliefs["place"] = Belief(job.guess + known.guess.mean, known.guess.spread)
        onset = beliefs["onset"]
        unknown = known.without_gap * (job.gap is None) if job.passes else known.passes.spread
        beliefs["onset"] = Belief(onset.mean, math.hypot(onset.spread, unknown), onset.weights)
        self.names = list(beliefs)
        means = [b.mean + sum(w * self.facts[fact] for fact, w in b.weights.items()) for b in beliefs.values()]
        self._means = np.array(means, np.float32)[:, None]
        self._spreads = np.array([belief.spread for belief in beliefs.values()], np.float32)[:, None]

    def parameters(self, normal: Floats) -> Parameters:
        """Turn standard normal draws, a row for each of `names`, into parameters. The cube makes the tails heavy."""
        return dict(zip(self.names, self._means + self._spreads * normal * (1 + normal * normal / 12), strict=True))
