"""Regret against cost, replayed on the corpus: `python -m benchmarks.search`."""

import argparse
import statistics
from pathlib import Path

from benchmarks.search import corpus, fit, language_models, replay, tables
from stepsize.schedules import picture
from stepsize.search.model.prior import priors

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--leave-out", action="store_true", help="judge each kind of job by priors refitted without it")
parser.add_argument("--conditions", action="store_true", help="also with less known, with start-up, and on noise")
parser.add_argument("--peers", action="store_true", help="also other tools; this needs the peers' environment")
parser.add_argument("--sweeps", type=Path, help="a folder with step_law_dense.csv")
parser.add_argument("--plot", type=Path)
options = parser.parse_args()

jobs, picks = list(corpus.load().values()), []
for kind in dict.fromkeys(job.kind for job in jobs):
    if options.leave_out:
        priors.cache_clear()
        fit.fit([job for job in jobs if job.kind != kind], options.sweeps)
    for job in (job for job in jobs if job.kind == kind):
        picks += [*replay.searches(job), *replay.range_tests(job)]
priors.cache_clear()
tables.print_worst(picks)
if options.peers:
    from benchmarks.search import peers

    picks += [pick for job in jobs for pick in peers.picks(job)]
tables.print_table(picks)
if options.plot:
    picture.save(lambda ax: tables.plot(picks, ax), options.plot, (7.5, 4.2))

if options.conditions:
    tables.print_table([pick for job in jobs for pick in replay.searches(job, replay.CONDITIONS)])
    print(f"A peak is named in {replay.peaks_named_in_noise():.1%} of searches of noise.")
if options.sweeps:
    series = list(language_models.load(options.sweeps))
    ours = statistics.fmean(each.regret(each.posterior().advice().octave) for each in series)
    copied = statistics.fmean(each.regret(each.last_best) for each in series)
    print(f"{len(series)} language models, a longer run: {ours:.2%}; copying the last best peak gives {copied:.2%}.")
