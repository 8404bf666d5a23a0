from pathlib import Path

import pytest


@pytest.fixture
def public():
    """The folder of public logs and curves, which is not part of the repository."""
    folder = Path(__file__).parents[3] / "shared" / "runs"
    if not folder.is_dir():
        pytest.skip("The public runs are not beside this checkout.")
    return folder
