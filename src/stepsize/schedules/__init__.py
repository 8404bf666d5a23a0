"""Schedules as values: lengths, shapes, families, composition, and their text and file forms."""

from stepsize.schedules import retime as retime  # Registers the families that `parse` must know.
from stepsize.schedules.adam import adam_warmup, radam_warmup
from stepsize.schedules.base import Schedule
from stepsize.schedules.batch import rescale
from stepsize.schedules.compose import chain, clamp, product, repeat
from stepsize.schedules.cycles import cyclical, restarts
from stepsize.schedules.decays import (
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
from stepsize.schedules.growth import grow_batch
from stepsize.schedules.phases import one_cycle, piecewise, wsd
from stepsize.schedules.shapes import shape
from stepsize.schedules.text import parse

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
