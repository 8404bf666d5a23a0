import sys

import pytest

from tests.adapters.support import watching_updates


@pytest.fixture
def updates():
    with watching_updates() as seen:
        yield seen


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Frameworks write to the working folder by default."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps its settings in singletons."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
