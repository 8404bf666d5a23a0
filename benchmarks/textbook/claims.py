"""One experiment for each textbook claim. Each returns tables: title -> row -> the summary of three seeds."""

import stepsize as ss
from benchmarks.textbook.runs import JOBS, ensemble_trial, noise_scale_at, trial, tuned

BOTH = ("fashion", "transformer")
SHAPES = {
    "constant": ss.constant(warmup="5%"),
    "step": ss.multistep(milestones=["50%", "75%"], warmup="5%"),
    "exponential": ss.exponential(final="1%", warmup="5%"),
    "cosine": ss.cosine(warmup="5%"),
    "restarts": ss.restarts(period="19%", warmup="5%"),
    "cyclical": ss.cyclical(floor="10%", half_cycle="12.5%"),
    "one-cycle": ss.one_cycle(),
    "linear": ss.linear(warmup="5%"),
    "WSD": ss.wsd(warmup="5%", cooldown="20%"),
}
BUDGETS = (0.5, 0.625, 0.75, 0.875, 1)
POST_NORM_PEAKS = (0.0025, 0.005, 0.01, 0.02, 0.04)
BATCH_SIZES = (32, 64, 128, 256, 512, 1024, 2048)


def at_its_best(name, shape):
    schedule = SHAPES[shape].over(JOBS[name].steps)
    return schedule.with_peak(tuned(name, schedule)["peak"])


def shapes():
    """Which schedule wins at one budget?"""
    return {name: {shape: trial(name, at_its_best(name, shape)) for shape in SHAPES} for name in BOTH}


def one_cycle():
    """Does one-cycle reach step decay's accuracy in far fewer updates? Its peak is tuned for each budget."""
    tables = {}
    for name in BOTH:
        start = at_its_best(name, "one-cycle").peak
        shorter = {share: SHAPES["one-cycle"].over(round(share * JOBS[name].steps)) for share in BUDGETS}
        tables[name] = {
            "step": trial(name, at_its_best(name, "step")),
            **{f"one-cycle, {share:.1%}": tuned(name, schedule, start) for share, schedule in shorter.items()},
        }
    return tables


def warmup():
    """Does a post-norm transformer need warm-up?"""
    plain = ss.linear().over(JOBS["post-norm"].steps)
    kinds = {
        "no warm-up": plain,
        "10% warm-up": plain.replace(warmup="10%"),
        "RAdam's term": ss.radam_warmup(plain, beta2=0.99),
    }
    return {
        kind: {f"{peak:g}": trial("post-norm", schedule.with_peak(peak)) for peak in POST_NORM_PEAKS}
        for kind, schedule in kinds.items()
    }


def snapshots():
    """Does a snapshot ensemble beat its best member, and a single model of the same cost?"""
    tables = {}
    for name in (*BOTH, "small fashion"):  # The claim is made for models that have fitted their data.
        schedule = SHAPES["restarts"].over(JOBS[name].steps)
        schedule = schedule.with_peak(tuned(name, schedule, judge=ensemble_trial)["peak"])
        parts = ("ensemble", "its best member", "its last two members")
        tables[name] = {part: ensemble_trial(name, schedule, part) for part in parts}
        tables[name]["one cosine"] = trial(name, at_its_best(name, "cosine"))
    return tables


def scaling():
    """Up to which batch size does the linear rule hold, at a fixed number of samples?"""
    job, first = JOBS["fashion"], BATCH_SIZES[0]
    base = ss.cosine().over(job.steps * job.batch // first, samples_per_step=first)
    base = base.with_peak(tuned("fashion", base)["peak"])
    noise = {share: noise_scale_at("fashion", base, share) for share in (0.1, 0.5, 0.9)}
    rules = {
        "linear, no warm-up": {"warmup": 0},
        "linear": {},
        "limited by the noise scale": {"noise_scale": noise[0.5][0]},
    }
    tables = {
        rule: {size: trial("fashion", ss.rescale(base, to=size, optimizer="sgd", **options)) for size in BATCH_SIZES}
        for rule, options in rules.items()
    }
    tables["tuned anew"] = {
        size: tuned("fashion", ss.rescale(base, to=size, optimizer="sgd"), 2 * base.peak) for size in BATCH_SIZES
    }
    columns = ("value", "low", "high")
    tables["noise scale"] = {
        f"at {share:.0%}": dict(zip(columns, found, strict=True)) for share, found in noise.items()
    }
    return tables


def growth():
    """Does growing the batch match decaying the rate, in fewer updates?"""
    tables = {}
    for name, optimizer in zip(BOTH, ("sgd", "adam"), strict=True):
        tables[name], batch = {}, JOBS[name].batch
        for shape in ("step", "cosine"):
            decay = at_its_best(name, shape)
            tables[name][f"{shape} decay"] = trial(name, decay)
            for factor in (4, 16):
                grown = ss.grow_batch(decay, batch, largest=factor * batch, optimizer=optimizer)
                tables[name][f"{shape} as growth up to {factor}×"] = trial(name, grown)
    return tables


CLAIMS = {claim.__name__: claim for claim in (shapes, one_cycle, warmup, snapshots, scaling, growth)}
