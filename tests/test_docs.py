"""The code in the README and the manual runs, and the manual builds."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import stepsize as ss

ROOT = Path(__file__).parents[1]
# A block fenced as `py` is a fragment, which cannot run alone.
PAGES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (code := "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(PAGES[page])
    runpy.run_path("page.py")
    assert not [warning for warning in recwarn if "inconclusive" in str(warning.message)]


def test_the_gallery_shows_every_family():
    shown = re.findall(r"^\| `(.+?)` \|.*\.svg", (ROOT / "docs" / "schedules.md").read_text(), re.MULTILINE)
    families = {kind for kind in ss.schedules.families.family.Family.__subclasses__() if hasattr(ss, kind.__name__)}
    assert {type(ss.parse(text).over(1000)) for text in shown} >= families | {ss.noam, ss.piecewise}


def test_the_manual_builds_strictly(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_demo_beats_the_default_rate():
    done = subprocess.run([sys.executable, ROOT / "examples" / "demo.py"], capture_output=True, text=True, check=True)
    tuned, default = map(float, re.findall(r"validation loss ([\d.]+)", done.stdout))
    assert tuned < default
