"""The training jobs on which choices of learning rate are judged, by kind."""

import copy
import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn, optim
from torch.nn import functional as F

from benchmarks import data, models
from benchmarks.search import awkward


@dataclass(frozen=True)
class Job:
    data: Callable
    model: Callable
    optimizer: Callable
    steps: int
    batch: int
    criterion: Callable | None = F.cross_entropy
    """None for a model that has `loss` and `score` methods of its own."""
    maximize: bool = False
    clip: float | None = None

    @property
    def steps_per_epoch(self):
        return len(self.data()[0][0]) // self.batch

    def batches(self, seed):
        x, y = self.data()[0]
        generator = torch.Generator().manual_seed(seed)
        while True:
            order = torch.randperm(len(x), generator=generator)[: self.steps_per_epoch * self.batch]
            yield from ((x[rows], y[rows]) for rows in order.view(-1, self.batch))

    def loss(self, model, batch):
        x, y = batch
        return self.criterion(model(x), y) if self.criterion else model.loss(x, y)

    @torch.no_grad()
    def validate(self, model):
        """Score a model without disturbing its training. A score that samples goes on from the run's random state."""
        with torch.random.fork_rng():
            valid = self.data()[1]
            score = self.loss(model.eval(), valid) if self.criterion else model.eval().score(*valid)
        model.train()
        return score.item()


def build(job, seed, **options):
    job.data()  # Loading may draw random numbers, and only the first call loads.
    torch.manual_seed(seed)
    model = job.model()
    return model, job.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad], **options)


def updates(job, model, optimizer, rate, seed, steps):
    """Train at `rate(t)`, and yield the loss of each update, up to the first that is not finite."""
    for t, batch in zip(range(steps), job.batches(seed), strict=False):
        optimizer.param_groups[0]["lr"] = rate(t)
        optimizer.zero_grad()
        loss = job.loss(model, batch)
        loss.backward()
        if job.clip:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], job.clip)
        optimizer.step()
        yield (value := loss.item())
        if not math.isfinite(value):
            return


def fit(job, rate, seed, steps, report=None):
    """Train for `steps` updates at `rate(t)`. Return the model, or None if it diverged."""
    model, optimizer = build(job, seed)
    for loss in updates(job, model, optimizer, rate, seed, steps):
        if report:
            report(loss)
    return model if math.isfinite(loss) else None


def final_score(job, rate, seed, steps, report=None):
    """The score at the end of a run; NaN if it diverged."""
    model = fit(job, rate, seed, steps, report)
    score = math.nan if model is None else job.validate(model)
    return score if math.isfinite(score) else math.nan


@cache
def _pretrained(source):
    with torch.random.fork_rng():
        return fit(source, lambda t: 3e-3, seed=0, steps=source.steps)


def _copy_of(source):
    return copy.deepcopy(_pretrained(source))


def _own(data, model, *arguments, optimizer, steps, batch, maximize=False, **options):
    """A job whose model has its own loss and score."""
    return Job(data, partial(model, *arguments, **options), optimizer, steps, batch, None, maximize)


momentum = partial(optim.SGD, momentum=0.9)
nesterov = partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=5e-4)
adam, adamw = partial(optim.Adam, fused=True), partial(optim.AdamW, fused=True)
_gan_adam, _gpt_adamw = partial(adam, betas=(0.5, 0.999)), partial(adamw, betas=(0.9, 0.95), weight_decay=0.1)
clothes, dense = data.clothes, models.dense
_tiny, _raw_tiny, _all_digits = partial(clothes, 7), partial(data.raw_clothes, 7), partial(data.digits, 1300)
_fine_tuned_dense = partial(
    _copy_of, Job(partial(clothes, count=8_000), partial(dense, 196, 128, 64, 10), optim.Adam, 600, 64)
)
_fine_tuned_gpt = partial(_copy_of, Job(data.text, models.small_gpt, adamw, 2500, 16))

# fmt: off
SUPERVISED = {
    "dense": {
        "tanh-rmsprop": Job(clothes, partial(dense, 196, 64, 64, 10, activation=nn.Tanh), optim.RMSprop, 2000, 64),
        "dense-muon": Job(clothes, partial(dense, 196, 48, 48, 10, bias=False), optim.Muon, 800, 64),
        "deep-sgd": Job(clothes, partial(dense, 196, 64, 64, 64, 64, 10, activation=nn.SiLU), optim.SGD, 2000, 32),
        "batchnorm-rmsprop": Job(
            clothes, partial(dense, 196, 96, 48, 10, norm=nn.BatchNorm1d), optim.RMSprop, 1500, 64),
        "long-adamw": Job(_tiny, partial(dense, 49, 48, 10), adamw, 16_000, 32),
        "long-layernorm-sgd": Job(_tiny, partial(dense, 49, 48, 10, norm=nn.LayerNorm), momentum, 16_000, 16),
    },
    "convolutional": {
        "conv-sgd": Job(clothes, models.plain_convolutions, optim.SGD, 1500, 32),
        "resnet-nesterov": Job(clothes, models.residual_convolutions, nesterov, 1000, 32),
    },
    "recurrent": {
        "gru-adam": Job(data.text, models.TextGRU, optim.Adam, 600, 16),
        "rnn-rmsprop": Job(clothes, models.RowRNN, optim.RMSprop, 1200, 32),
        "lstm-adamw": Job(clothes, partial(models.RowRNN, nn.LSTM), optim.AdamW, 900, 32),
    },
    "attention": {
        "postnorm-adam": Job(data.text, partial(models.text_transformer, False, 3), optim.Adam, 500, 16),
        "vit-adamw": Job(clothes, models.row_transformer, partial(optim.AdamW, weight_decay=0.05), 600, 32),
        "transformer-sgd": Job(data.text, partial(models.text_transformer, depth=1), momentum, 1000, 16),
        "gpt-adamw": Job(data.text, models.small_gpt, _gpt_adamw, 600, 12, clip=1.0),
    },
    "regression": {
        "unscaled-sgd": Job(data.lower_halves, partial(dense, 98, 64, 98), momentum, 2000, 32, F.mse_loss),
        "unscaled-muon": Job(
            data.lower_halves, partial(dense, 98, 64, 98, bias=False), optim.Muon, 900, 64, F.mse_loss),
        "diabetes-adam": Job(data.diabetes, partial(dense, 10, 32, 32, 1), optim.Adam, 1500, 32, F.mse_loss),
    },
    "fine-tune": {
        "finetune-adam": Job(partial(clothes, first=30_000, count=1_500), _fine_tuned_dense, optim.Adam, 600, 32),
        "finetune-sgd": Job(partial(clothes, first=20_000, count=6_000), _fine_tuned_dense, optim.SGD, 1500, 32),
        "minilm-adamw": Job(data.topics, models.EncoderTop, adamw, 300, 8),
        "finetune-gpt": Job(partial(data.text, files=("literature", "science")), _fine_tuned_gpt, adamw, 300, 8),
        "finetune-accuracy": _own(
            partial(clothes, first=10_000, count=10_000), awkward.Classifier, _fine_tuned_dense, accuracy=True,
            optimizer=adamw, steps=600, batch=32, maximize=True),
    },
    "overfitting": {
        "overfit-adam": Job(partial(clothes, count=1_000), partial(dense, 196, 160, 10), optim.Adam, 1600, 50),
        "overfit-sgd": Job(
            partial(clothes, first=5_000, count=600), partial(dense, 196, 96, 96, 10), momentum, 1200, 30),
        "digits-overfit-adamw": Job(partial(data.digits, 150), partial(dense, 64, 128, 128, 10), optim.AdamW, 1000, 30),
        "conv-overfit-adam": Job(
            partial(clothes, first=40_000, count=800), models.plain_convolutions, optim.Adam, 1200, 32),
    },
    "many passes": {
        "late-overfit-adamw": Job(partial(clothes, count=5_000), partial(dense, 196, 96, 10), optim.AdamW, 3000, 64),
        "mislabelled-adam": Job(
            partial(data.mislabelled_clothes, 3_000, 0.3), partial(dense, 49, 128, 128, 10), adam, 1500, 50),
        "narrow-sgd": Job(partial(clothes, 7, count=4_000), partial(dense, 49, 12, 10), momentum, 2400, 64),
        "short-text-adamw": Job(partial(data.short_text, 500), models.small_gpt, _gpt_adamw, 700, 12, clip=1.0),
    },
    "noisy score": {
        "sampled-adam": _own(
            _tiny, awkward.Classifier, partial(dense, 49, 64, 10), sample=500, optimizer=adam, steps=1500, batch=32),
        "sampled-gpt": _own(
            data.text, awkward.Classifier, models.small_gpt, sample=40, optimizer=adamw, steps=500, batch=8),
        "sampled-accuracy-sgd": _own(
            _tiny, awkward.Classifier, partial(dense, 49, 64, 64, 10), accuracy=True, sample=300,
            optimizer=momentum, steps=1500, batch=32, maximize=True),
    },
    "maximised score": {
        "conv-accuracy-adadelta": _own(
            clothes, awkward.Classifier, models.plain_convolutions, accuracy=True,
            optimizer=optim.Adadelta, steps=600, batch=32, maximize=True),
        "digits-accuracy-adam": _own(
            partial(data.digits, 400), awkward.Classifier, partial(dense, 64, 64, 10), accuracy=True,
            optimizer=adam, steps=1000, batch=20, maximize=True),
        "denoising-psnr": _own(_tiny, awkward.Denoiser, optimizer=adamw, steps=1200, batch=32, maximize=True),
    },
}
AWKWARD = {
    "GAN": {
        "gan-ring": _own(data.ring, awkward.GAN, 2, 48, 4, optimizer=_gan_adam, steps=1000, batch=64),
        "gan-clothes": _own(_tiny, awkward.GAN, 49, 64, 16, optimizer=_gan_adam, steps=1200, batch=48),
        "gan-digits-hinge": _own(
            _all_digits, awkward.GAN, 64, 64, 16, hinge=True, optimizer=optim.RMSprop, steps=1000, batch=32),
    },
    "policy gradient": {
        "bandit-adam": _own(_tiny, awkward.Bandit, 49, 64, 10, optimizer=adam, steps=1500, batch=64, maximize=True),
        "steering-reinforce": _own(data.starts, awkward.Steering, optimizer=adam, steps=400, batch=32, maximize=True),
        "steering-actor-critic": _own(
            data.starts, awkward.Steering, critic=True, optimizer=optim.RMSprop, steps=400, batch=16, maximize=True),
    },
    "diffusion": {
        "diffusion-clothes": _own(_tiny, awkward.Diffusion, 49, 96, optimizer=adamw, steps=1200, batch=48),
        "diffusion-ring-sgd": _own(data.ring, awkward.Diffusion, 2, 48, optimizer=momentum, steps=1500, batch=64),
        "flow-clothes": _own(_tiny, awkward.Diffusion, 49, 96, flow=True, optimizer=adam, steps=1000, batch=48),
    },
    "VAE": {
        "vae-bernoulli": _own(_raw_tiny, awkward.VAE, 49, 64, 6, top=255, optimizer=adam, steps=1200, batch=48),
        "vae-gaussian-sgd": _own(_tiny, awkward.VAE, 49, 64, 8, optimizer=momentum, steps=1200, batch=48),
        "vae-digits": _own(_all_digits, awkward.VAE, 64, 64, 8, top=1, beta=0.5, optimizer=adamw, steps=1000, batch=32),
    },
    "contrastive": {
        "simclr-sgd": _own(_tiny, awkward.SimCLR, optimizer=nesterov, steps=800, batch=64),
        "clip-adamw": _own(clothes, awkward.CLIP, optimizer=adamw, steps=900, batch=64),
        "distillation-adamw": _own(_tiny, awkward.Distillation, optimizer=adamw, steps=800, batch=64, maximize=True),
    },
    "slow start": {
        "parity-adam": Job(partial(data.parity, 24, 4), partial(dense, 24, 96, 2), adam, 2000, 64),
        "parity-sgd": Job(partial(data.parity, 30, 3), partial(dense, 30, 64, 2), optim.SGD, 2400, 32),
        "sums-adamw": Job(partial(data.sums, 11, 3), partial(dense, 33, 128, 11), adamw, 2000, 64),
        "sigmoid-sgd": Job(_tiny, partial(dense, 49, 48, 48, 48, 10, activation=nn.Sigmoid), momentum, 1800, 32),
        "small-weights-sgd": Job(_tiny, lambda: models.shrunk(dense(49, 48, 48, 48, 10), 0.01), momentum, 1500, 32),
        "lora-pooler": Job(data.topics, awkward.PooledLoRA, adamw, 300, 8),
    },
}
# fmt: on
KINDS = SUPERVISED | AWKWARD
JOBS = {name: job for kind in KINDS.values() for name, job in kind.items()}


def yardstick(folder):
    """The jobs of a `tasks.py` in `folder`, whose `TASKS` have the first six attributes of a `Job`."""
    spec = importlib.util.spec_from_file_location("yardstick_tasks", Path(folder) / "tasks.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return {name: Job(**vars(task)) for name, task in module.TASKS.items()}
