"""Searches, the guard and measurements in two real processes. A model that is whole in one process is the peer."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.launcher import run_processes


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_processes(Path(__file__).with_name("live_models.py"), cwd=folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


def test_every_way_of_spreading_a_model(seen):
    """One test, so that one launch serves all."""
    for name in ("ddp", "fsdp1", "fsdp2"):
        own, whole = seen[0][name], seen[0]["whole"]
        assert own == seen[1][name], name
        for key in ("trials", "horizons"):
            assert np.array(own[key]) == pytest.approx(np.array(whole[key]), rel=1e-4), (name, key)
        assert (own["peak"], own["range"]) == pytest.approx((whole["peak"], whole["range"]), rel=0.3), name
        assert own["untouched"], name

        too_high = [trial["diverged"] for trial in own["one sided"]["trials"] if trial["peak"] > 0.15]
        assert too_high == [True] * max(len(too_high), 1), name
        assert [(update, cause, factor) for update, cause, _, factor, _ in own["rescues"]] == [(51, "not finite", 1)]
        assert (own["is rescued"], own["snapshot"], own["fit is loaded"]) == (True, True, True), name
        assert own["fit"][0] == own["fit"][1] < 0.1, name
        if name != "ddp":
            assert own["noise"] == pytest.approx(whole["noise"], rel=1e-3), name
            assert "FSDP has no second derivatives" in own["sharpness"]
