import json
import sys
import threading

from huggingface_hub import HfApi
from transformers import Trainer

from stepsize.adapting import shield
from tests.adapters.support import ROOT, experiment, run_python
from tests.adapters.test_transformers import Model, arguments


def test_a_search_uploads_and_writes_nothing_and_the_same_trainer_then_does_both(tmp_path):
    output = run_python(ROOT / "tests/adapters/pushing_script.py", tmp_path / "home", cwd=".")
    seen = json.loads(output.splitlines()[-1])
    assert seen["search"] == {"requests": [], "files": []}
    assert "if not trial.scratch" in seen["error"]
    assert {"POST /api/repos/create", "POST /api/models/me/out/commit/main"} <= set(seen["real"]["requests"])
    assert "out/model.safetensors" in seen["real"]["files"]
    assert any("events.out" in name for name in seen["real"]["files"])


def test_other_threads_and_later_code_are_left_alone(tmp_path):
    before, built = (dict(vars(Trainer)), dict(vars(HfApi)), list(sys.meta_path)), []
    with experiment("linear(0.1).over(2)", tmp_path / "trial")._watching():
        thread = threading.Thread(target=lambda: built.append(Trainer(Model(), arguments())))
        thread.start()
        thread.join()
        assert built[0].args.output_dir == "mine"
        assert built[0] not in shield.built_in_a_trial
    assert (dict(vars(Trainer)), dict(vars(HfApi)), sys.meta_path) == before
