"""A run that a search asks for, its record, and the one judge of whether a run has broken down."""

from stepsize.trials.processes import alone
from stepsize.trials.record import TrialRecord
from stepsize.trials.running import TrialFailedError
from stepsize.trials.trial import Trial, TrialNotObeyedError, TrialStopped

__all__ = ["Trial", "TrialFailedError", "TrialNotObeyedError", "TrialRecord", "TrialStopped", "alone"]
