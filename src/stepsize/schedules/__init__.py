"""Schedules as values: lengths, shapes, families, composition, and their text and file forms."""

import sys

from stepsize.schedules.base import Schedule
from stepsize.schedules.families import retime as retime  # Enters the families that `extend` and `shrink` build.
from stepsize.schedules.families.adam import adam_warmup, radam_warmup
from stepsize.schedules.families.batch import rescale
from stepsize.schedules.families.compose import chain, clamp, product, repeat
from stepsize.schedules.families.cycles import cyclical, restarts
from stepsize.schedules.families.decays import (
    constant,
    cosine,
    decay,
    exponential,
    inverse_sqrt,
    inverse_time,
    linear,
    multistep,
    noam,
    polynomial,
    step,
)
from stepsize.schedules.families.growth import grow_batch
from stepsize.schedules.families.phases import one_cycle, piecewise, wsd
from stepsize.schedules.shapes import shape
from stepsize.schedules.text import parse

# A pickle, such as a checkpoint's hyperparameters, names a class by its module. Release 0.1 had these one folder up.
for _name in ("adam", "compose", "cycles", "decays", "growth", "phases", "retime"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"{__name__}.families.{_name}"]

__all__ = [
    "Schedule",
    "adam_warmup",
    "chain",
    "clamp",
    "constant",
    "cosine",
    "cyclical",
    "decay",
    "exponential",
    "grow_batch",
    "inverse_sqrt",
    "inverse_time",
    "linear",
    "multistep",
    "noam",
    "one_cycle",
    "parse",
    "piecewise",
    "polynomial",
    "product",
    "radam_warmup",
    "repeat",
    "rescale",
    "restarts",
    "shape",
    "step",
    "wsd",
]
