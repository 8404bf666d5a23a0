import os

import pytest
from hypothesis import HealthCheck, settings

# Test workers share the cores, and the models are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("KERAS_BACKEND", "jax")
# Trackers stay on this machine, and report nothing.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """Doctest collection would import, and so run, the scripts that tests launch."""
    return (collection_path.suffix == ".py" and not collection_path.name.startswith("test_")) or None


@pytest.fixture
def private_ray(tmp_path_factory, monkeypatch):
    """Keep the Ray processes that a test starts on the loopback address, and from calling out."""
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the cloud providers' metadata services where it is, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # It would still report that they are off.
