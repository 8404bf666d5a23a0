"""Read training logs, audit what a run did, and forecast what another schedule would give."""

from stepsize.runs.auditing import Audit, audit
from stepsize.runs.findings import Finding
from stepsize.runs.forecast.curves import UnsupportedForecastError
from stepsize.runs.forecast.forecaster import Candidate, Forecaster, fit
from stepsize.runs.reading import read, read_all
from stepsize.runs.run import Resume, Run, Series

__all__ = [
    "Audit",
    "Candidate",
    "Finding",
    "Forecaster",
    "Resume",
    "Run",
    "Series",
    "UnsupportedForecastError",
    "audit",
    "fit",
    "read",
    "read_all",
]
