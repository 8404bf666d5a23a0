"""stepsize and Optuna on a job with three other settings, judged by full runs."""

import json
import math
import statistics
import warnings
from functools import cache

import torch

import stepsize as ss
from benchmarks.search import corpus, jobs, tables
from benchmarks.settings import jobs as varied
from stepsize.search.settings import DEFAULT_RECIPE
from stepsize.trials.running import call

BUDGETS = (2.5, 4, 8)
OPTUNA_RUNS = (4, 8, 20)
RANGE = 100


@cache
def run(job, rate, seed, steps, values):
    """The score and the losses of a run. Searches at several budgets share many of theirs."""
    return varied.final_score(job, rate, seed, steps, dict(values), (losses := []).append), losses


def ours(job, seed, _):
    today = varied.today(job)

    def train(trial):
        score, losses = run(job, trial.schedule, trial.seed, trial.steps, (*(today | {**trial.values}).items(),))
        for loss in losses:
            trial.report(loss)
        return score

    for method, budget, also in [("the peak alone", 1.5, None), *((f"also=, budget {n}", n, today) for n in BUDGETS)]:
        with ss.Search(job.steps, budget, seed, steps_per_epoch=job.steps_per_epoch, also=also) as search:
            while trials := search.ask():  # No times are told, so costs are in updates, as they are for Optuna.
                for trial in trials:
                    search.tell(trial, call(train, trial))
            result = search.result()
        yield method, result.cost, result.peak, today | result.values


def optuna(job, seed, usual_peak):
    """Its Gaussian process or TPE, with a median pruner, from 1/100 to 100 times a usual peak and today's values."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    today = varied.today(job)
    centres = today | {"peak": usual_peak, "momentum": 1 - today["momentum"]}

    def settings(params):
        return params["peak"], {name: params[name] for name in today} | {"momentum": 1 - params["momentum"]}

    def objective(trial):
        for name, x in centres.items():
            trial.suggest_float(name, x / RANGE, min(x * RANGE, 1) if name == "momentum" else x * RANGE, log=True)
        peak, values = settings(trial.params)
        rate, checks = DEFAULT_RECIPE.with_peak(peak).over(job.steps), (job.steps // 9, job.steps // 3, job.steps)
        for done, (model, loss) in enumerate(varied.updates(job, rate, seed, job.steps, values), start=1):
            if done in checks or not math.isfinite(loss):
                trial.set_user_attr("cost", done / job.steps)
            if done in checks:
                trial.report(score := job.validate(model), done)
                if done < job.steps and trial.should_prune():
                    raise optuna.TrialPruned
        if not (math.isfinite(loss) and math.isfinite(score)):
            raise optuna.TrialPruned
        return score

    for name, sampler in (("GP", optuna.samplers.GPSampler), ("TPE", optuna.samplers.TPESampler)):
        study = optuna.create_study(sampler=sampler(seed=seed), pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
        study.enqueue_trial(centres)
        for runs in OPTUNA_RUNS:
            while (cost := sum(trial.user_attrs.get("cost", 0) for trial in study.trials)) < runs - 0.5:
                study.optimize(objective, n_trials=1)
            yield f"Optuna {name}, {runs} runs", cost, *settings(study.best_params)


def picks(method, seed, name, folder):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    if name in jobs.JOBS:
        job, group, best = jobs.JOBS[name], "corpus", corpus.load()[name].best[1]
    else:
        job, group = jobs.yardstick(folder)[name], "yardstick"
        best = json.loads((folder / "reference.json").read_text())[name]["best_loss"]
    usual_peak, found = 0.03 if isinstance(jobs.build(job, 0)[1], torch.optim.SGD) else 1e-3, []
    for label, cost, peak, values in method(job, seed, usual_peak):
        rate = DEFAULT_RECIPE.with_peak(peak or 0).over(job.steps)
        scores = [run(job, rate, each, job.steps, (*values.items(),))[0] for each in corpus.SEEDS]
        regret = statistics.fmean(1 if math.isnan(score) else min(score / best - 1, 1) for score in scores)
        print(f"{name}, seed {seed}, {label}: {regret:.1%} at {peak}, {values}", flush=True)
        found.append(tables.Pick(label, name, group, cost, regret))
    return found
