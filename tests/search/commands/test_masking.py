import pytest

from stepsize.search.commands.masking import Masker


@pytest.mark.parametrize(
    "arguments",
    [
        ["--db", "postgres://u:hunter2@host/runs.db"],
        ["--db=redis://:hunter%32@host"],
        ["https://hunter2@host/repo.git"],
        ["--url", "https://host/data?part=1&token=hunter2"],
        ["--db", "u:hunter2@tcp(host)/runs"],
        ["--hub_token", "hunter2"],
        ["--api-key=hunter2"],
        ["train.py", "-u", "me", "-p", "hunter2"],
        ["bash", "-c", "sshpass -p 'hunter2' ssh box ./train"],
        ["db.password=hunter2"],
        ["--header", "Authorization: Bearer hunter2"],
        ["--config", '{"client_secret": "hunter2"}'],
        ["bash", "-c", "WANDB_API_KEY=hunter2 python train.py"],
        ["bash", "-c", "python train.py --password 'hunter2'"],
    ],
)
def test_a_secret_is_hidden_in_the_command_and_wherever_it_is_echoed(arguments):
    mask = Masker(arguments)
    assert "hunter" not in " ".join(map(mask, arguments))
    assert mask("logged in with hunter2.") == "logged in with ***."


def test_secrets_of_the_environment_and_of_a_known_form_are_hidden(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "swordfish")
    assert Masker([])(f"swordfish mysql://me:x@db hf_{'a' * 34}") == "*** mysql://me:***@db ***"


@pytest.mark.parametrize("arguments", [["--password", "a/b"], ["--password=a/b"], ["mysql://u:a/b-long@host"]])
def test_short_and_odd_passwords_are_hidden(arguments):
    assert "a/b" not in " ".join(map(Masker(arguments), arguments))


@pytest.mark.parametrize("line", ["python -u train.py -p cifar", "train.py --user me -p 5432"])
def test_a_bare_p_is_no_password_without_a_login(line):
    assert Masker(line.split())(line) == line


def test_ordinary_arguments_are_not_secrets():
    line = "--max_tokens 4096 --eos_token <|end|> --tokenizer gpt2 --use_auth_token true --bypass layer http://h:80/a"
    assert Masker(line.split())(line) == Masker([line])(line) == line
