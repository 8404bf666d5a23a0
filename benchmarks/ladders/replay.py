"""Searches with `sizes=`, replayed on the stored ladders."""

import math
from functools import cache
from pathlib import Path

import stepsize as ss
from benchmarks.search import corpus, replay

FOLDER = Path(__file__).with_name("corpus")
SLOWER = 100  # So that the stored times are not too short to count.


@cache
def load():
    """Each ladder's jobs by their counts of parameters, the smallest first."""
    ladders = {folder.name: corpus.load(folder) for folder in sorted(FOLDER.iterdir())}
    return {name: {int(size): jobs[size] for size in sorted(jobs, key=int)} for name, jobs in ladders.items()}


def tune(ladder, seed, budget, *, timed=False, **options):
    """Without times, a size costs its share of the parameters, as it does where models fill their device."""
    job, sizes = ladder[max(ladder)], {size: size for size in ladder}
    with ss.Search(job.steps, budget, seed, steps_per_epoch=job.steps_per_epoch, sizes=sizes, **options) as search:
        while trials := search.ask():
            for trial in trials:
                own = ladder[trial.size]
                seconds = timed * SLOWER * (own.fixed + own.pace * trial.steps)
                search.tell(
                    trial, corpus.outcome(own.row(trial.steps, seed, math.log2(trial.peak)), trial.steps, seconds)
                )
        return search.result()


def picks(name, ladder):
    *_, next_size, job = ladder.values()
    searches = {
        "sizes=, budget 0.5": lambda seed: tune(ladder, seed, 0.5),
        "sizes=, budget 0.1": lambda seed: tune(ladder, seed, 0.1),
        "sizes=, budget 0.5, never the target": lambda seed: tune(ladder, seed, 0.5, max_size=sorted(ladder)[-2]),
        "sizes=, budget 0.5 in this CPU's time": lambda seed: tune(ladder, seed, 0.5, timed=True),
        "the target alone, budget 0.5": lambda seed: job.tune(seed, 0.5),
        "the target alone, budget 0.1": lambda seed: job.tune(seed, 0.1),
        "past= the next size's search, budget 0.2": lambda seed: job.tune(seed, 0.2, past=next_size.tune(seed, 1.5)),
    }
    for method, search in searches.items():
        for result in filter(None, map(search, corpus.SEEDS)):
            yield replay.pick(method, job, result.peak, result.cost, result.interval)._replace(job=name)
    yield replay.pick("the next size's best peak, copied", job, 2.0 ** next_size.best[0], 0)._replace(job=name)
