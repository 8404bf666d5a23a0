import json
import math
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import stepsize as ss
from stepsize.search.journal.file import read
from tests.jobs import tried, valley

SCRIPT = """
import math, sys, time
import stepsize as ss
from helper import BEST

def train(trial):
    print("start", trial.number, flush=True)
    time.sleep(PAUSE)
    return trial.steps ** -0.3 + 0.002 * math.log2(trial.peak / BEST) ** 2

PAUSE = 0.01
print("peak", ss.tune(train, 2000, budget=8, journal="search.jsonl").peak)
"""


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "search.jsonl"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("BEST = 0.003\n")
    return tmp_path / "job.py"


def run(script, **options):
    return subprocess.run([sys.executable, "-B", script], cwd=script.parent, capture_output=True, text=True, **options)


def counting(calls):
    def train(trial):
        calls.append(trial.number)
        return valley()(trial)

    return train


def test_twenty_kills_repeat_only_the_trials_in_flight(script, journal):
    unbroken, expected = run(script).stdout, read(journal).trials
    journal.unlink()
    moments = random.Random(0)
    for _ in range(20):
        finished = set(read(journal).trials) if journal.exists() else set()
        with subprocess.Popen([sys.executable, script], cwd=script.parent, stdout=subprocess.PIPE, text=True) as child:
            output = "".join(child.stdout.readline() for _ in range(1 + bool(finished)))
            time.sleep(moments.uniform(0, 0.02))
            child.kill()
            output += child.stdout.read()
        started = [int(line.split()[1]) for line in output.splitlines() if line.startswith("start ")]
        assert not finished & set(started[1:])  # The first is the check that the job is the same.
    assert run(script).stdout.splitlines()[-1] == unbroken.splitlines()[-1]
    assert [(t.peak, t.steps) for t in read(journal).trials.values()] == [(t.peak, t.steps) for t in expected.values()]


def test_a_journal_torn_anywhere_loses_no_whole_trial(journal):
    calls = []
    train = counting(calls)
    expected, whole = tried(ss.tune(train, 2000, journal=journal)), journal.read_bytes()
    for cut in [0, 5, *random.Random(0).sample(range(len(whole)), 12), len(whole) - 1, len(whole)]:
        journal.write_bytes(whole[:cut] + b" " * (cut % 3 * 50))
        calls.clear()
        assert tried(ss.tune(train, 2000, journal=journal)) == expected
        assert len(calls) - 1 <= len(expected) - whole[:cut].rpartition(b"\n")[0].count(b'{"trial"')
        assert len(read(journal).trials) == len(expected)


def test_a_full_disk_stops_the_search_before_it_can_lose_a_trial(script, journal):
    script.write_text(SCRIPT.replace("budget=8", "budget=8, start=1e-7"))
    run(script)
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:6]))
    limit = journal.stat().st_size + 600
    stopped = run(script, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert "free some space" in stopped.stderr
    assert stopped.stdout.count("start") == 1  # The check of the journal, which records nothing.
    assert len(read(journal).trials) == sum(line.startswith(b'{"trial"') for line in lines[:6]) > 0
    assert "peak" in run(script).stdout


def test_a_larger_budget_reuses_every_trial(journal):
    calls = []
    train = counting(calls)
    first = ss.tune(train, 2000, 0.5, journal=journal)
    second = ss.tune(train, 2000, 3, journal=journal)
    assert tried(second)[: len(first.trials)] == tried(first)
    assert len(calls) == len(second.trials) + 1  # One is run again, as a check.
    assert 2 < second.cost <= 3
    assert second.trials[-1].steps > 3 * first.trials[-1].steps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 3000}, "steps=2000, not 3000"),
        ({"seed": 1}, "seed=0"),
        ({"schedule": "cosine"}, "schedule="),
        ({"train": valley(0.1)}, r"trial \d+ scored .* then, and .* now"),
    ],
)
def test_another_search_is_refused_and_the_journal_kept(journal, change, message):
    ss.tune(valley(), 2000, journal=journal)
    before = journal.read_bytes()
    with pytest.raises(ss.JournalError, match=message):
        ss.tune(**{"train": valley(), "steps": 2000, **change}, journal=journal)
    assert journal.read_bytes() == before


def test_an_edit_is_noticed_but_comments_and_the_budget_are_not(script):
    run(script)
    script.write_text("# A comment\n" + SCRIPT.replace("budget=8", "budget=8.1, on_trial=id, log_to=[]"))
    assert "peak" in run(script).stdout
    script.write_text(SCRIPT.replace("0.01", "0.001"))
    assert "job.py changed" in run(script).stderr
    script.write_text(SCRIPT.replace("budget=8", "budget=8, same_job=True"))
    assert run(script).stdout.startswith("peak")


def test_a_change_that_no_digest_sees_is_noticed_by_its_effect(script, journal):
    run(script)
    before = journal.read_bytes()
    script.with_name("helper.py").write_text("BEST = 0.006\n")
    assert "code, data or packages have changed" in run(script).stderr
    assert journal.read_bytes() == before


def test_a_jobs_own_noise_is_allowed_for(journal):
    noise, shift = random.Random(0), 0.0

    def train(trial):
        return valley()(trial) + noise.gauss(shift, 0.01)

    first = ss.tune(train, 2000, journal=journal)
    assert all(ss.tune(train, 2000, journal=journal).trials == first.trials for _ in range(5))
    shift = 0.2
    with pytest.raises(ss.JournalError, match="another job"):
        ss.tune(train, 2000, journal=journal)


def test_an_edit_during_the_search_stops_it_and_mixes_nothing(script, journal):
    edit = "if trial.number == 3: open(__file__, 'a').write('EDITED = 1')"
    script.write_text(SCRIPT.replace("time.sleep(PAUSE)", edit))
    assert "job.py was edited while the search ran" in run(script).stderr
    assert list(read(journal).trials) == [0, 1, 2]


def test_checkpoints_do_not_pile_up(journal):
    def train(trial):
        (trial.dir / "checkpoint").mkdir()
        (trial.dir / "checkpoint" / "weights").touch()
        return valley()(trial)

    ss.tune(train, 2000, journal=journal)
    assert not list(journal.parent.glob("*.trials/*"))


def test_a_journal_in_use_is_refused(journal):
    with ss.Search(2000, journal=journal), pytest.raises(ss.JournalError, match="in use"):
        ss.tune(valley(), 2000, journal=journal)


def test_other_files_and_damage_are_refused_and_left_alone(journal):
    ss.tune(valley(), 2000, journal=journal)
    lines = journal.read_text().splitlines()
    for content, message in [
        ("my notes", "not a stepsize journal"),
        ("\n".join([*lines[:3], "{oops", *lines[3:]]), "Line 4"),
        (json.dumps({"stepsize_journal": 99}, separators=",:"), "upgrade"),
    ]:
        journal.write_text(content)
        with pytest.raises(ss.JournalError, match=message):
            ss.tune(valley(), 2000, journal=journal)
        assert journal.read_text() == content


def test_ask_and_tell_from_separate_processes_in_any_order(journal):
    train = valley()
    while True:
        with ss.Search(2000, workers=8, journal=journal) as search:
            scores = {trial.number: train(trial) for trial in search.ask()}
        if not scores:
            break
        with ss.Search(2000, workers=8, journal=journal) as search:
            search.tell(max(scores), scores[max(scores)])
            with pytest.raises(ValueError, match="not awaited"):
                search.tell(max(scores), 0.0)
    with ss.Search(2000, workers=8) as in_order:
        while trials := in_order.ask():
            for trial in trials:
                in_order.tell(trial, train(trial))
    assert tried(search.result()) == tried(in_order.result())


def test_format_1_opens():
    contents = read(Path(__file__).with_name("format-1.jsonl"))
    assert contents.settings.recipes == (ss.linear(warmup="20%").over(2000),)
    assert [(t.peak, t.steps, t.score, t.curve) for t in contents.trials.values()] == [
        (0.001, 31, 0.75, (2.0, 1.0)),
        (8.0, 31, None, (2.0, None)),
    ]
    assert [request.number for request in contents.requests] == [0, 1, 2]


def test_a_search_of_format_1_goes_on(journal):
    def train(trial):
        return (trial.steps / 2000) ** -0.3 + 0.02 * math.log2(trial.peak / 3e-3) ** 2

    journal.write_bytes(Path(__file__).with_name("format-1-unfinished.jsonl").read_bytes())
    old = read(journal)
    result = ss.tune(train, 2000, journal=journal)
    assert result.trials[: len(old.trials)] == tuple(old.trials.values())
    assert result.trials[len(old.trials)].peak == old.requests[len(old.trials)].peak
    assert result.interval[0] < 3e-3 < result.interval[1]
    assert tuple(read(journal).trials.values()) == result.trials


def test_a_journal_of_format_1_needs_a_word_from_the_user_where_no_trial_can_be_run_again(journal):
    journal.write_bytes(Path(__file__).with_name("format-1-unfinished.jsonl").read_bytes())
    with ss.Search(2000, journal=journal, job=valley()) as search, pytest.raises(ss.JournalError, match="same_job"):
        search.ask()
    with ss.Search(2000, journal=journal, job=valley(), same_job=True) as search:
        assert search.ask()


@pytest.mark.filterwarnings("ignore:The search is inconclusive")
@pytest.mark.parametrize("score", [math.nan, 4.1832])
def test_a_repaired_job_does_not_get_its_old_failure_back(journal, score):
    is_broken = True

    def train(trial):
        return valley()(trial) if trial.peak > 1e-9 and not is_broken else score

    assert not ss.tune(train, 2000, journal=journal).conclusive
    is_broken, score = False, score if math.isfinite(score) else 9.0
    with pytest.raises(ss.JournalError, match="another job"):
        ss.tune(train, 2000, journal=journal)


def test_a_highest_peak_holds_for_trials_that_were_asked_for_earlier(journal):
    with ss.Search(2000, workers=8, journal=journal) as search:
        first, *others = search.ask()
        search.tell(first, 1.0)
    with ss.Search(2000, workers=8, journal=journal, max_peak=0.01) as search:
        assert max(trial.peak for trial in search.ask()) <= 0.01 < max(trial.peak for trial in others)


def test_what_a_job_tells_its_trial_is_stored_whatever_its_type(journal):
    def train(trial):
        trial.steps_per_epoch, trial.present_peak = 1000 / 8, np.float32(0.5)
        return valley()(trial)

    ss.tune(train, 2000, journal=journal, steps_per_epoch=np.int64(125))
    assert (read(journal).trials[0].steps_per_epoch, read(journal).trials[0].present_peak) == (125, 0.5)
