"""Advice from runs that exist already: tables, training logs and finished searches."""

from stepsize.search.past.suggesting import suggest
from stepsize.search.past.suggestion import Suggestion

__all__ = ["Suggestion", "suggest"]
