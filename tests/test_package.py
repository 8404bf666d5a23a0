"""The layout of the package, and what importing it costs."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import stepsize as ss

SOURCE = Path(ss.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"lightning", "transformers", "accelerate", "optax", "keras"},
    {"adapting"},
    {"torch"},
    {"search"},
    {"runs"},
    {"report"},
    {"trials"},
    {"schedules"},
    {"extras"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
FRAMEWORKS = ["torch", "jax", "keras", "optax", "lightning", "pytorch_lightning", "transformers", "accelerate", "ray"]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        own = Path(path.relative_to(SOURCE).parts[0]).stem
        for other in {name.split(".")[1] for name in imported(path) if name.startswith("stepsize.")} - {own}:
            assert LEVELS[other] > LEVELS[own], f"{path} imports {other}"


def modules_imported_by(path):
    """What a module imports of the package, also inside its functions. `stepsize` itself loads names on first use."""
    for name in imported(path):
        parts = name.split(".")[1:]
        while name.startswith("stepsize.") and parts:
            place = SOURCE.joinpath(*parts)
            if found := [file for file in (place.with_suffix(".py"), place / "__init__.py") if file.exists()]:
                yield found[0]
                break
            parts.pop()


def test_no_modules_import_each_other_in_a_circle():
    modules = set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}
    graph = {path: set(modules_imported_by(path)) - {path} for path in modules}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules


def test_importing_loads_nothing_heavy():
    loaded = python("import sys, stepsize; stepsize.cosine(1).over(9)(3); print(*sys.modules)").stdout.split()
    assert "numpy" in loaded
    assert not {*FRAMEWORKS, "scipy", "matplotlib", "pandas", "rich"} & set(loaded)


def without_extras(code):
    return python(f"import sys; sys.modules.update(dict.fromkeys({[*FRAMEWORKS, 'pandas']}))\n{code}")


def test_the_core_needs_no_framework():
    done = without_extras("import stepsize as ss; print(ss.tune(lambda t: abs(t.peak - 0.01), 1000).conclusive)")
    assert done.stdout == "True\n"


@pytest.mark.parametrize(
    ("use", "extra"),
    [*((name, name) for name in ("torch", "lightning", "transformers", "keras")), ("RayExecutor()", "ray")],
)
def test_a_missing_extra_says_what_to_install(use, extra):
    assert f'pip install ".[{extra}]"' in without_extras(f"import stepsize as ss; ss.{use}").stderr


def test_every_public_name_resolves():
    assert set(ss.search.__all__) < set(dir(ss))
    for name in ss.search.__all__:
        assert getattr(ss, name) is getattr(ss.search, name)


def test_a_search_of_the_peak_starts_without_scipy():
    done = python(
        "import sys, stepsize as ss; ss.tune(lambda t: abs(t.peak - 0.01), 1000); print('scipy' in sys.modules)"
    )
    assert done.stdout == "False\n"
