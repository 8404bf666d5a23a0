"""A fine-tuning script that pushes in every usual way: in a search, and then for real. It prints what the Hub saw."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import stepsize as ss

requests = []


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub as an upload of small files needs."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        requests.append(f"POST {self.path}")
        answer = {"url": f"{ENDPOINT}/me/out", "commitUrl": f"{ENDPOINT}/me/out/commit/1", "commitOid": "1"}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        self.answer(200, json.dumps(answer).encode())

    def do_GET(self):
        requests.append(f"GET {self.path}")
        self.answer(404, b"")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
ENDPOINT = f"http://127.0.0.1:{server.server_port}"
os.environ.update(HF_HUB_ETAG_TIMEOUT="10")
os.environ.update(HF_ENDPOINT=ENDPOINT, HF_HOME=sys.argv[1], HF_TOKEN="none", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_OFFLINE="0", HF_HUB_DISABLE_XET="1", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
kept = []


def build():
    """The frameworks are first imported inside a trial."""
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    config = BertConfig(vocab_size=4, hidden_size=2, num_hidden_layers=0, num_attention_heads=1)
    args = TrainingArguments("out", push_to_hub=True, report_to="tensorboard", use_cpu=True, disable_tqdm=True)
    config.save_pretrained(args.output_dir)
    rows = [{"input_ids": [1], "label": 0}]
    return args, Trainer(args=args, model_init=lambda: BertForSequenceClassification(config), train_dataset=rows)


def train(trial, args, trainer):
    from huggingface_hub import HfApi

    ss.transformers.attach(trainer, trial)
    trainer.train()
    trainer.save_model(args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.push_to_hub(blocking=False).result()
    trainer.model.push_to_hub("me/out")
    trainer.model.config.push_to_hub("out")
    trainer.model.save_pretrained(args.output_dir, push_to_hub=True, repo_id="me/out")
    HfApi().upload_folder(repo_id="me/out", folder_path=args.output_dir)


def in_a_trial(job):
    trial = ss.Trial("linear(0.1).over(2)", dir=Path(sys.argv[1], "trial"), scratch=True)
    try:
        with trial._watching():
            job(trial)
    except ss.TrialNotObeyedError as error:
        return str(error)
    return None


def take():
    seen = {"requests": requests.copy(), "files": sorted(map(str, Path().rglob("*")))}
    requests.clear()
    return seen


in_a_trial(lambda trial: (kept.extend(build()), train(trial, *kept)))
in_a_trial(lambda trial: train(trial, *kept))

from huggingface_hub import create_repo, upload_folder  # noqa: E402

in_a_trial(lambda trial: upload_folder(repo_id="me/out", folder_path=trial.dir))
error = in_a_trial(lambda trial: create_repo("me/out"))
search = take()
train(ss.Trial("linear(0.1).over(2)"), *kept)
print(json.dumps({"search": search, "error": error, "real": take()}))
