import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import stepsize as ss

LISTENERS = """
import json, os, psutil, stepsize as ss
with ss.RayExecutor() as executor:
    home = executor.submit(os.path.expanduser, "~").result()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    addresses = [link.laddr.ip for one in family for link in one.net_connections() if link.status == "LISTEN"]
print(json.dumps([home, addresses]))
"""


def test_ray_is_handed_settings_that_confine_it(tmp_path, monkeypatch):
    import ray
    from ray._private import ray_constants, services

    class NotStartedError(Exception):
        pass

    def init(address, **options):
        assert (address, options["include_dashboard"], options["resources"]) == ("local", False, {"TPU": 0})
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert ipaddress.ip_address(services.get_node_ip_address()).is_loopback
        assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert os.environ["RAY_USAGE_STATS_REPORT_URL"] == ""
        assert Path("~/ray_bootstrap_config.yaml").expanduser().is_file()
        assert options["runtime_env"]["env_vars"]["HOME"] == str(tmp_path)
        raise NotStartedError

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray, "init", init)
    before = dict(os.environ)
    with pytest.raises(NotStartedError):
        ss.RayExecutor()
    assert (dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER) == (before, True)
    assert not list(tmp_path.iterdir())


def test_a_local_ray_listens_on_loopback_and_trials_keep_their_home(private_ray):
    done = subprocess.run([sys.executable, "-c", LISTENERS], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    home, addresses = json.loads(done.stdout.splitlines()[-1])
    assert home == os.environ["HOME"]
    assert not Path(home, ".ray").exists()
    assert addresses
    assert {address.removeprefix("::ffff:") for address in addresses} <= {"127.0.0.1", "::1"}
