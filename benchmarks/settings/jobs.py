"""The benchmark's jobs with other settings than the peak to tune."""

import math
from dataclasses import replace

from torch import nn, optim

from benchmarks.search import jobs

THREE = ("weight_decay", "momentum", "head")
OTHERS = ("warmup", "batch_size", "beta2")
# The priors are fitted to these jobs, and judged on the others.
STUDIED = {
    THREE: (
        "gpt-adamw", "narrow-sgd", "overfit-adam", "simclr-sgd", "mislabelled-adam", "unscaled-sgd", "finetune-adam",
        "diffusion-clothes", "overfit-sgd", "clip-adamw", "resnet-nesterov", "lstm-adamw", "vae-gaussian-sgd",
        "short-text-adamw",
    ),
    OTHERS: ("gpt-adamw", "narrow-sgd", "overfit-adam", "diffusion-clothes", "simclr-sgd", "denoising-psnr"),
}  # fmt: skip
HELD_OUT = (
    "gru-adam", "vit-adamw", "transformer-sgd", "conv-overfit-adam", "late-overfit-adamw", "vae-bernoulli",
    "diffusion-ring-sgd", "digits-overfit-adamw",
)  # fmt: skip


def today(job, names=THREE):
    """The values that a user would have before tuning. Where the job has no weight decay, it is the customary one."""
    optimizer = jobs.build(job, 0)[1]
    own, is_sgd = optimizer.defaults, isinstance(optimizer, optim.SGD)
    values = {
        "weight_decay": own["weight_decay"] or (1e-4 if is_sgd else 0.01),
        "momentum": own["momentum"] if is_sgd else own["betas"][0],
        "head": 1.0,
        "warmup": 0.2,
        "batch_size": job.batch,
    } | ({} if is_sgd else {"beta2": own["betas"][1]})
    return {name: values[name] for name in names if name in values}


def build(job, seed, values):
    """Return the model and an optimizer whose second group is the last layer. Adam's weight decay is decoupled."""
    model, optimizer = jobs.build(job, seed)
    (group,) = optimizer.param_groups
    head = list([module for module in model.modules() if isinstance(module, nn.Linear)][-1].parameters())
    options = {"weight_decay": values.get("weight_decay", group["weight_decay"])}
    if "betas" in group:
        betas = values.get("momentum", group["betas"][0]), values.get("beta2", group["betas"][1])
        options |= {"betas": betas, "decoupled_weight_decay": True}
    else:
        options["momentum"] = values.get("momentum", group["momentum"])
    body = [parameter for parameter in group["params"] if all(parameter is not other for other in head)]
    return model, job.optimizer([{"params": body, **options}, {"params": head, **options}])


def updates(job, rate, seed, steps, values):
    """Train at `rate(t)`, and yield the model and the loss after each update, up to the first that is not finite."""
    model, optimizer = build(job, seed, values)
    body, head = optimizer.param_groups
    batches = replace(job, batch=values.get("batch_size", job.batch)).batches(seed)
    for t, batch in zip(range(steps), batches, strict=False):
        body["lr"], head["lr"] = rate(t), rate(t) * values.get("head", 1)
        optimizer.zero_grad()
        loss = job.loss(model, batch)
        loss.backward()
        if job.clip:
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        yield model, (value := loss.item())
        if not math.isfinite(value):
            return


def final_score(job, rate, seed, steps, values, report=lambda loss: None):
    """The score at the end of a run; NaN if it diverged."""
    for model, loss in updates(job, rate, seed, steps, values):  # noqa: B007
        report(loss)
    score = job.validate(model) if math.isfinite(loss) else math.nan
    return score if math.isfinite(score) else math.nan
