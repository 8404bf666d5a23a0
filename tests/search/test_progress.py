"""The live display of a search."""

from types import SimpleNamespace

import pytest
from rich.console import Console

from stepsize.search import progress
from stepsize.search.judging.costs import Outlook

FOUND = SimpleNamespace(peak=0.0033, interval=(0.0013, 0.027))
GUESS = "Best guess so far: 0.0033 (0.0013 to 0.027)"


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


def display(spent=0):
    return progress.SearchProgress(Outlook(spent, 3000, 0.01, True, {}), "updates", show=True)


def screen(bar, width):
    with (console := Console(width=width, color_system=None)).capture() as captured:
        console.print(bar.get_renderable())
    return " ".join(captured.get().split())


@pytest.mark.parametrize("width", [30, 50, 80])
def test_a_narrow_terminal_shows_the_guess_and_the_time_left(clock, width):
    bar, clock[0] = display(), 10
    bar.guess(lambda: FOUND)
    assert screen(bar, width).endswith(f"0% {GUESS}; about 30 s left")


def test_a_guess_is_told_when_it_is_made_and_withdrawn_when_it_no_longer_holds(clock, capsys):
    bar = display()
    for found in FOUND, FOUND, SimpleNamespace(interval=None):
        clock[0] += 1
        bar.guess(lambda found=found: found)
    assert capsys.readouterr().err.splitlines() == [GUESS, "The trials so far support no guess"]


def test_slow_guesses_are_rare(clock):
    def slow():
        clock[0] += 1
        return FOUND

    bar = display()
    for _ in range(90):
        clock[0] += 1
        bar.guess(slow)
    assert clock[0] == 100


def test_the_last_moments_are_not_counted_in_tenths_of_a_second():
    assert screen(display(spent=2999), 80).endswith("nearly done")
    assert screen(display(spent=3500), 80).endswith("the budget is spent")
    assert progress.duration(9.97) == "10 s"
