"""Schedules, searches and measurements for PyTorch."""

from stepsize.extras import needs

with needs("torch"):
    from stepsize.torch.ensembles.snapshots import Ensemble, Snapshots
    from stepsize.torch.fitting import FitResult, fit
    from stepsize.torch.guarding.guard import Guard
    from stepsize.torch.guarding.rescuer import Rescue, RunLostError
    from stepsize.torch.horizons import HorizonResult, horizon_sweep
    from stepsize.torch.measuring.curvature import Sharpness, sharpness
    from stepsize.torch.measuring.noise import NoiseScale, noise_scale
    from stepsize.torch.scheduling.plateau import Plateau
    from stepsize.torch.scheduling.sampler import GrowingBatchSampler
    from stepsize.torch.scheduling.scheduler import Scheduler
    from stepsize.torch.searches import range_test, tune

__all__ = [
    "Ensemble",
    "FitResult",
    "GrowingBatchSampler",
    "Guard",
    "HorizonResult",
    "NoiseScale",
    "Plateau",
    "Rescue",
    "RunLostError",
    "Scheduler",
    "Sharpness",
    "Snapshots",
    "fit",
    "horizon_sweep",
    "noise_scale",
    "range_test",
    "sharpness",
    "tune",
]
