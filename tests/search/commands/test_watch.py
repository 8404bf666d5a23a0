"""Trials here are functions in threads, under the watch that commands and FILE.py:FUNCTION share."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stepsize as ss
from stepsize.search.commands import inventory
from stepsize.search.commands.watch import Watch


@pytest.fixture
def watch(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    write("../entry.py", "x = 1")
    watch = Watch(folder, [tmp_path / "entry.py"], ["shared"])
    yield watch
    watch.close()


def write(name, text="new"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def run(watch, action, peak=0.1, steps=10, scratch=True):
    with watch.during(ss.Trial(ss.constant(peak).over(steps), scratch=scratch)):
        return action()


def set_aside():
    return sorted(path.read_text() for path in Path(".stepsize/set-aside").rglob("*") if path.is_file())


def replace(name):
    write("temporary")
    Path("temporary").replace(name)


@pytest.mark.parametrize("harm", [write, replace, os.remove])
def test_a_file_that_a_trial_changes_is_named_and_put_back(watch, harm):
    write("out/last.json", "mine")
    with pytest.raises(ss.TrialNotObeyedError, match=r"out/last\.json was changed.*put back"):
        run(watch, lambda: harm("out/last.json"))
    assert Path("out/last.json").read_text() == "mine"
    assert set_aside() == ["new"] * (harm is not os.remove)
    with pytest.raises(ss.TrialNotObeyedError, match="stopped"):
        run(watch, pytest.fail)


def test_a_file_is_put_back_after_ctrl_c_too(watch):
    def interrupted():
        write("last.json")
        raise KeyboardInterrupt

    write("last.json", "mine")
    with pytest.raises(KeyboardInterrupt):
        run(watch, interrupted)
    assert Path("last.json").read_text() == "mine"


def test_links_are_followed_and_put_back(watch):
    def relink():
        write("out/a.pt")
        write("b.pt")
        Path("latest").unlink()
        Path("latest").symlink_to("b.pt")

    write("../elsewhere/a.pt", "mine")
    Path("out").symlink_to("../elsewhere")
    Path("latest").symlink_to("out/a.pt")
    with pytest.raises(ss.TrialNotObeyedError):
        run(watch, relink)
    assert (Path("latest").readlink(), Path("latest").read_text()) == (Path("out/a.pt"), "mine")


def test_past_the_bound_a_replaced_file_is_saved_and_an_overwritten_one_is_named(watch, monkeypatch):
    monkeypatch.setattr(inventory, "MOST_COPIED_BYTES", 3)
    write("a.pt", "mine")
    write("b.pt", "mine")
    with pytest.raises(ss.TrialNotObeyedError, match=r"b\.pt .* could not be put back"):
        run(watch, lambda: (replace("a.pt"), write("b.pt")))
    assert Path("a.pt").read_text() == "mine"


@pytest.mark.parametrize("name", ["src/model.py", "../entry.py"])
@pytest.mark.parametrize("between_trials", [False, True])
def test_an_edit_to_the_source_stops_the_search_and_stays(watch, name, between_trials):
    write(name, "x = 1")
    run(watch, lambda: write(name, "x = 1"))
    if between_trials:
        write(name, "x = 22")
    with pytest.raises(ss.TrialNotObeyedError, match="was edited"):
        run(watch, pytest.fail if between_trials else lambda: write(name, "x = 22"))
    assert (Path(name).read_text(), set_aside()) == ("x = 22", ["x = 1"])


@pytest.mark.parametrize("name", ["last.json", "runs/0/weights.pt", "data/last.json"])
def test_no_trial_sees_what_another_left(watch, name):
    for peak in (1, 2, 3):
        assert not Path(name).exists()
        run(watch, lambda: write(name, "done"), peak)
    watch.close()
    assert set_aside() == ["done"] * 3


@pytest.mark.parametrize(("name", "times"), [("data/train.npy", 1), ("faces.tar.gz", 1), ("faces/all.npy", 2)])
def test_a_download_is_kept_for_later_trials(watch, name, times):
    downloads = []
    for peak in (1, 2, 3, 4):
        run(watch, lambda: Path(name).exists() or downloads.append(write(name, "x" * 100_000)), peak)
    assert len(downloads) == times


def test_a_trial_that_changes_a_supposed_download_runs_again_without_it(watch):
    run(watch, lambda: write("cache/weights.pt", "first"))
    with pytest.raises(ss.TrialFailedError, match="another trial"):
        run(watch, lambda: write("cache/weights.pt", "second"))
    for peak in (1, 2):
        assert not Path("cache").exists()
        run(watch, lambda: write("cache/weights.pt"), peak)


def test_what_is_harmless_is_left_alone_and_the_watch_leaves_nothing(watch):
    harmless = ["__pycache__/a.pyc", "shared/any", "Untitled.ipynb", "helper.py", "ours.log", "tee.log"]
    write("ours.log", "")
    write("tee.log", "")
    write(os.fsdecode(b"caf\xe9.txt"))
    with Path("tee.log").open("w") as log:
        other = int(subprocess.run(["sh", "-c", "sleep 60 2>&- & echo $! >&2"], stdout=log, stderr=-1).stderr)
    try:
        with Path("ours.log").open("w"):
            run(watch, lambda: [write(name) for name in harmless])
    finally:
        os.kill(other, 9)
    run(watch, lambda: write("real.pt"), scratch=False)
    watch.close()
    assert {Path(name).read_text() for name in [*harmless, "real.pt"]} == {"new"}
    assert not Path(".stepsize").exists()


def test_a_huge_folder_is_not_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "MOST_IN_A_FOLDER", 3)
    monkeypatch.setattr(inventory, "MOST_ENTRIES", 5)
    for name in ["last.pt", *(f"images/{n}" for n in range(4)), "a/b/near", "a/b/c/far"]:
        write(tmp_path / name)
    assert set(inventory.Inventory.of(tmp_path, (), ()).files) == {"last.pt", "a/b/near"}


def test_trials_that_leave_files_take_turns(watch):
    def train(peak):
        seen = Path("last.json").exists()
        write("last.json")
        threading.Event().wait(0.05)
        return seen

    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(lambda peak: run(watch, lambda: train(peak), peak), [1, 2, 3]))


def test_tidy_trials_overlap_and_run_again_if_one_turns_out_to_leave_files(watch):
    together = threading.Barrier(2, timeout=20)
    run(watch, lambda: None)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda _: run(watch, together.wait), range(2))) == [0, 1]
        futures = [pool.submit(run, watch, lambda: (together.wait(), write("last.json"))) for _ in range(2)]
    assert [type(future.exception()) for future in futures] == [ss.TrialFailedError] * 2


def test_a_result_file_serves_one_trial_at_a_time(watch):
    with watch.sole_use(Path("m.json")), pytest.raises(ss.TrialNotObeyedError, match="each other's scores"):
        watch.sole_use(Path("m.json")).__enter__()
