"""Tuning a GPT of 11M parameters on a GPU, against a full grid: `python -m benchmarks.gpt`.

It predicts the bytes of the Python source that is installed beside torch. One seed serves all runs.
"""

import time
from pathlib import Path

import torch
from torch import nn

import stepsize as ss
from stepsize.search.settings import DEFAULT_RECIPE
from stepsize.torch.jobs import LiveJob, built
from stepsize.torch.training.loop import Loop

CONTEXT, BATCH, STEPS, DEPTH = 256, 64, 1000, 6
WIDTHS = (32, 64, 96, 384)
GRID = range(-11, -5)


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(DEPTH))
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, x):
        hidden = self.embed(x) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden)
        return self.out(self.norm(hidden))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.into = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.back = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.into(x).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.back(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.dense(x)


def build(width):
    model = GPT(width).cuda()
    return model, torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[:, :-1].long()).flatten(0, 1), batch[:, 1:].long().flatten())


def batches():
    text = b"".join(path.read_bytes() for path in sorted(Path(torch.__file__).parent.rglob("*.py")))
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)
    every = list(windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].cuda().split(BATCH))
    return every[20:-1], every[:20]


if __name__ == "__main__":
    train, valid = batches()
    options, sizes = {"clip": 1.0, "autocast": True}, {w: sum(p.numel() for p in GPT(w).parameters()) for w in WIDTHS}
    with built(build, WIDTHS[-1], seed=0) as pair:
        job = LiveJob(Loop(*pair, loss, train, valid, **options), None, None)

    def full_run(peak):
        started = time.perf_counter()
        return job(ss.Trial(DEFAULT_RECIPE.with_peak(peak).over(STEPS))), time.perf_counter() - started

    grid = {2.0**octave: full_run(2.0**octave) for octave in GRID}
    best, run_seconds = min(score for score, _ in grid.values()), min(seconds for _, seconds in grid.values())
    print(
        sizes,
        {f"{peak:.2g}": round(score, 4) for peak, (score, _) in grid.items()},
        f"{run_seconds:.1f} s a run",
        flush=True,
    )
    searches = {
        "tune": lambda: ss.torch.tune(*pair, loss, train, valid, steps=STEPS, **options),
        "tune, budget 0.5": lambda: ss.torch.tune(*pair, loss, train, valid, steps=STEPS, budget=0.5, **options),
        "sizes=": lambda: ss.torch.tune(build, loss, train, valid, steps=STEPS, sizes=sizes, **options),
    }
    for name, search in searches.items():
        started = time.perf_counter()
        result, seconds = search(), time.perf_counter() - started
        regret = full_run(result.peak)[0] / best - 1 if result.peak else 1
        cost = seconds / run_seconds
        print(f"{name}: {result.peak} in {result.interval}, regret {regret:.1%}, {cost:.2f} runs of time", flush=True)
