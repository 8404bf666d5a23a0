import pytest

import stepsize as ss
from stepsize.search.commands.placeholders import fill, names_in


@pytest.mark.parametrize(
    ("argument", "filled"),
    [
        ("{peak} {floor} {peak/10} {peak*0.1} {peak * 3}", "3.0 0.75 0.3 0.3 9.0"),
        ("{steps} {steps/4} {steps/1000} {steps*0.7} {warmup*2}", "90 22 1 63 18"),
        ("{epochs} {epochs/2}", "3 1"),
        ("{dir}/{epoch}-{step}-{val_loss:.2f}", "D/{epoch}-{step}-{val_loss:.2f}"),
        ('{"optim":{"lr":{peak}}}', '{"optim":{"lr":3.0}}'),
        ("{{peak}} {{peek}} ${peak} {{ jinja }} {}", "{peak} {peek} ${peak} {{ jinja }} {}"),
        ("--name={{epoch}}", "--name={epoch}"),
        ("BEGIN { print seed } {print}", "BEGIN { print seed } {print}"),
    ],
)
def test_our_braces_are_filled_and_others_pass(argument, filled):
    trial = ss.Trial("cosine(3, floor=25%, warmup=10%).over(90)")
    trial.steps_per_epoch = 30
    assert names_in([argument]) <= {"peak", "floor", "steps", "warmup", "epochs", "dir"}
    assert fill(argument, trial, "D") == filled


@pytest.mark.parametrize(
    ("typo", "advice"),
    [
        ("--lr={peek}", "'peak'"),
        ("{Steps}", "'steps'"),
        ("--epochs={epoch}", "'epochs'"),
        ("{step/4}", "'steps'"),
        *((text, "multiplied or divided") for text in ("{peak+1}", "{0.1*peak}", "{peak/0}", "{seed*2}", "{peak:.2e}")),
    ],
)
def test_a_mistyped_placeholder_is_caught(typo, advice):
    with pytest.raises(ValueError, match=advice):
        names_in([typo])
