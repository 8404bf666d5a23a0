"""Schedules, searches and measurements for PyTorch."""

from importlib import import_module

from stepsize.extras import needs

with needs("torch"):
    from stepsize.torch.plateau import Plateau
    from stepsize.torch.scheduler import Scheduler

__all__ = ["Plateau", "Scheduler"]

_HOMES = {
    "tune": "searches",
    "range_test": "searches",
    "horizon_sweep": "horizons",
    "sharpness": "curvature",
    "noise_scale": "noise",
    "GrowingBatchSampler": "sampler",
    "Snapshots": "snapshots",
    "Ensemble": "snapshots",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"stepsize.torch.{_HOMES[name]}"), name)
