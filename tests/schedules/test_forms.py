"""Text, files and configs."""

import pickle

import pytest

import stepsize as ss

SCHEDULE = ss.cosine(peak=3e-4, warmup="5%", floor="10%").over(10_000)
FORMAT_1 = """{"format": 1, "family": "chain", "lengths": ["2ep"], "over": {"steps": 100, "steps_per_epoch": 5},
"parts": [{"family": "constant", "peak": 0.5, "warmup": 0, "warmup_from": 0.0, "floor": 0.0, "warmup_shape": "linear"},
{"family": "piecewise", "points": [[0, 0.5], ["100%", 0.0]], "shape": "linear"}]}"""


@pytest.mark.parametrize(
    "text",
    [
        "cosine(peak=3e-4, warmup=5%, floor=10%).over(10000)",
        "  ss.cosine(3E-4, warmup=\"5%\", floor='10%',).over(10_000)\n",
        "Cosine(Peak=0.0003,\n warmup=0.05, floor=10 %).over(steps=10k)",
    ],
)
def test_text(text):
    assert ss.parse(text) == SCHEDULE


def test_str_is_the_text_form():
    assert str(SCHEDULE) == "cosine(peak=3e-4, warmup=5%, floor=10%).over(10000)"


@pytest.mark.parametrize("suffix", [".json", ".toml", ".yaml", ".YML"])
def test_files_round_trip_with_a_version(tmp_path, suffix):
    nested = ss.chain([ss.one_cycle(1), ss.piecewise({0: 1, "50%": 0})], ["1ep"]).over(100, steps_per_epoch=7)
    ss.save(nested, path := tmp_path / f"schedule{suffix}")
    assert "format" in path.read_text()
    assert ss.load(path) == nested


def test_format_1_opens():
    assert ss.loads(FORMAT_1)([9, 55, 100]).tolist() == [0.5, 0.25, 0]


@pytest.mark.parametrize(
    "content",
    [
        "family: cosine\npeak: 3e-4\nwarmup: 5%\nfloor: 10%\nover: 1e4\n",
        "\ufeff# A\r\n\r\nFamily: Cosine\r\nPEAK: 0.0003\r\nwarmup: 0.05\r\nfloor: '10%'\r\nover: {steps: 10000}\r\n",
        "schedule:\n  family: cosine\n  peak: 3e-4\n  warmup: 5%\n  floor: 10%\n  over: 10000\n",
        "cosine(3e-4, warmup=5%, floor=10%).over(10000)\n",
    ],
)
def test_yaml_as_people_type_it(tmp_path, content):
    (path := tmp_path / "s.yaml").write_bytes(content.encode())
    assert ss.load(path) == SCHEDULE


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("cosin(peak=1)", "did you mean 'cosine'"),
        ("cosine(warmpu=5)", "did you mean 'warmup'"),
        ("wsd(1, shape=cosin)", "did you mean 'cosine'"),
        ("cosine(1).over(step=5)", "did you mean 'steps'"),
        ("cosine(1, 2, 3)", "too many"),
        ("cosine(peak=1, peak=2)", "twice"),
        ("cosine(peak=1", "never closed"),
        ("__import__('os').getcwd()", "only numbers"),
        ("clamp(" * 40 + "constant(1)" + ")" * 40, "32 deep"),
        ("[" * 100_000, "nested"),
        ("constant(1)" + " * 1" * 50_000, "nested"),
        ("x" * 1_000_001, "at most"),
        ({"famly": "cosine"}, "'family'"),
        ({"family": "cosine", "flor": 0}, "did you mean 'floor'"),
        ({"family": "cosine", "format": 2}, "upgrade"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_explained(source, message):
    with pytest.raises(ValueError, match=message):
        ss.parse(source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.yaml", "a: &a [*a]", "too large"),
        ("s.yaml", "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "too large"),
        ("s.json", "[" * 100_000, "nested"),
        ("s.json", " " * 2_000_001, "too large"),
        ("s.json", "", "not valid JSON"),
        ("s.toml", "peak = 5%", "not valid TOML"),
        ("s.yaml", "!!python/object/apply:os.getcwd []", "not valid YAML"),
        ("s.txt", "", "ends in"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files_are_refused_by_name(tmp_path, name, content, message):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        ss.load(path)


def test_pictures():
    line = SCHEDULE.plot().lines[0]
    assert line.get_ydata().max() == 3e-4
    assert line.get_xdata()[-1] == 10_000
    assert ss.cosine()._repr_svg_().startswith("<svg")
    assert ss.cosine(warmup="1ep")._repr_svg_() is None


def test_a_pickle_of_the_first_release_opens():
    schedule = ss.grow_batch(ss.one_cycle(1).over(9) * ss.restarts(1, 3), 2, largest=8, optimizer="sgd")
    schedule = ss.radam_warmup(ss.cosine(1).over(9).extend(20, at=5)) * schedule
    assert pickle.loads(pickle.dumps(schedule, 0).replace(b"schedules.families.", b"schedules.")) == schedule
