import pytest

from stepsize.cli.common import as_flags


@pytest.mark.parametrize(
    ("python", "command_line"),
    [
        ("Pass maximize=True or maximize=False.", "Pass --maximize or --minimize."),
        (
            "steps=1,000 at budget=1.5 allows 3: raise budget=.",
            "--steps 1,000 at --budget 1.5 allows 3: raise --budget.",
        ),
        ("Say which with metric=, or lift max_peak=0.1.", "Say which with --metric, or lift --max-peak 0.1."),
        ("If so, pass same_job=True (--same-job).", "If so, pass --same-job."),
        ("Name one with rate= or loss= (--rate, --loss).", "Name one with --rate or --loss."),
        ("Save to trial.dir.", "Save to {dir}."),
    ],
)
def test_python_arguments_become_flags(python, command_line):
    assert as_flags(python) == command_line


@pytest.mark.parametrize(
    "text", ["The log:\n  steps=5", "runs/seed=3/log.csv", "max_steps=5", "over(steps=5)", "'seed=1'"]
)
def test_the_users_own_text_is_not_reworded(text):
    assert as_flags(text) == text


def test_a_function_is_still_told_of_its_trial():
    assert as_flags("Read trial.schedule.", for_command=False) == "Read trial.schedule."
