"""Searches for a learning rate. They know nothing of any framework."""

from stepsize.search.trial import Trial, TrialNotObeyedError, TrialStopped

__all__ = ["Trial", "TrialNotObeyedError", "TrialStopped"]
