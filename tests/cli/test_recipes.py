"""Each command line in the manual's page on commands, run on a small script with the habit that it is for."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
RECIPES = {re.findall(r"python (\w+\.py)", line)[0]: line for line in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)}
BEST = 0.003
OPENING = f"""
import ast, math, os, sys
words = [part for word in sys.argv[1:] for part in word.split("=")]
given = dict(zip((word[2:] for word in words[::2]), words[1::2]))
def loss(lr, done):
    return 3 * (1 + done) ** -0.3 + 0.02 * math.log2(float(lr) / {BEST}) ** 2
"""
SCRIPTS = {
    "train.py": """
last = given["out"] + "/last.json"
done = int(given["max-steps"]) + (int(open(last).read()) if os.path.exists(last) else 0)
open(last, "w").write(str(done))
print(f"val_loss={loss(given['lr'], done)}")
""",
    "interval.py": """
defaults = dict(learning_rate=0.1, min_lr=0.01, max_iters=9, lr_decay_iters=9, warmup_iters=1, eval_interval=2000)
config = {name: ast.literal_eval(given[name]) for name in defaults}
assert all(type(config[name]) is type(defaults[name]) for name in defaults)
for t in range(config["max_iters"] + 1):
    value = loss(config["learning_rate"], t)
    if t % config["eval_interval"] == 0:
        print(f"step {t}: train loss {value - 0.1:.4f}, val loss {value:.4f}")
        open(given["out_dir"] + "/ckpt.pt", "w").close()
    if t % 10 == 0:
        print(f"iter {t}: loss {value:.4f}, time 41.00ms")
""",
    "epochs.py": """
if not os.path.exists("data"):
    os.mkdir("data")
    open("data/images.gz", "w").close()
for epoch in range(1, int(given["epochs"]) + 1):
    print(f"Train Epoch: {epoch} [0/600 (0%)]\\tLoss: 2.302585")
    print(f"\\nTest set: Average loss: {loss(given['lr'], 100 * epoch):.4f}, Accuracy: 9900/10000 (99%)\\n")
""",
    "trainer.py": """
steps = int(given["max_steps"])
print(f"\\r100%|#| {steps}/{steps} [00:01<00:00, 9it/s]", end="", file=sys.stderr)
print({"loss": "2.5", "learning_rate": "1e-06", "epoch": "0.25"})
if steps % int(given["eval_steps"]) == 0:
    print({"eval_loss": f"{loss(given['learning_rate'], steps):.4g}", "eval_runtime": "0.5", "epoch": "0.5"})
print({"train_runtime": "1.5", "train_loss": "2.7", "epoch": "0.5"})
""",
    "table.py": """
steps = int(given["max-steps"])
value = loss(given["lr"], steps)
assert given["filename"].format(epoch=0, val_loss=1) == "0-1.00"
open(given["out"] + "/metrics.csv", "w").write(f"step,train_loss,val_loss\\n{steps},,{value}\\n{steps},2.5,\\n")
""",
    "meters.py": """
print(f"Test: [9/9] Acc@1: 50.0 ({100 - loss(given['lr'], int(given['max-steps'])):.3f})")
""",
}


@pytest.mark.parametrize("script", sorted({*RECIPES, *SCRIPTS}))
def test_a_recipe_finds_the_best_peak(tmp_path, script):
    (tmp_path / script).write_text(OPENING + SCRIPTS[script])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    # These scripts take no time beyond their start, so a trial costs as much as a full run.
    line = RECIPES[script].replace("stepsize tune", "python -m stepsize tune --json --budget 12")
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert BEST / 2 < json.loads(done.stdout)["peak"] < BEST * 2
    assert {path.name for path in tmp_path.iterdir()} <= {script, ".stepsize", "data"}
