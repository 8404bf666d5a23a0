"""Schedules, searches and measurements for PyTorch."""

from stepsize.extras import needs

with needs("torch"):
    from stepsize.torch.curvature import Sharpness, sharpness
    from stepsize.torch.horizons import HorizonResult, horizon_sweep
    from stepsize.torch.noise import NoiseScale, noise_scale
    from stepsize.torch.plateau import Plateau
    from stepsize.torch.sampler import GrowingBatchSampler
    from stepsize.torch.scheduler import Scheduler
    from stepsize.torch.searches import range_test, tune
    from stepsize.torch.snapshots import Ensemble, Snapshots

__all__ = [
    "Ensemble",
    "GrowingBatchSampler",
    "HorizonResult",
    "NoiseScale",
    "Plateau",
    "Scheduler",
    "Sharpness",
    "Snapshots",
    "horizon_sweep",
    "noise_scale",
    "range_test",
    "sharpness",
    "tune",
]
