"""A search's next round of trials.

It has up to three stages, and each may end the search. *Scouting* finds the valley of each recipe, on the smallest
model. *Climbing* carries the best recipe's up the sizes. The last stage varies the other settings.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stepsize.search.judging import costs, evidence, verdict
from stepsize.search.judging.direction import direction
from stepsize.search.model import sizes as climbing
from stepsize.search.model.planner import Planner, Step
from stepsize.search.model.surface import planner as exploring
from stepsize.search.result import FINAL_DRAWS, TuneResult, conclude_peak
from stepsize.search.settings import Settings
from stepsize.trials.record import Purpose, Request, TrialRecord

_SHORTEST = 4  # Updates.
_DRAWS = 384
_MOST_IN_DOUBT = 14  # Trials.
_TIMING_SHARES = (1 / 400, 1 / 80)  # Of the budget.
_RUNS_A_SETTING = 0.7  # The least that a size must afford, for the settings to be tuned on it.


class Wanted(NamedTuple):
    """A trial that has no number yet."""

    recipe: int
    size: str | None
    step: Step
    purpose: Purpose = "peak"

    def request(self, number: int, settings: Settings) -> Request:
        """Return it with its peak and values as a person would write them."""
        moved = zip(settings.also, self.step.positions, strict=False)
        values = settings.today | {each.name: each.value_at(position) for each, position in moved}
        peak = settings.peak_at(self.step.octave, 3)
        return Request(number, self.recipe, peak, self.step.steps, values=values, size=self.size, purpose=self.purpose)


@dataclass(frozen=True)
class Rounds:
    """Plans from the finished trials alone. Amounts of the budget are in updates of the full run."""

    settings: Settings
    trials: tuple[TrialRecord, ...]
    width: int

    def next(self, left: float) -> list[Wanted]:
        """Return the trials to run at once, given what is left of the budget; none at the end."""
        settings, wanted = self.settings, []
        total = self._tariff.spent(self.trials) + left
        kept = total - self._for_the_peak(total)
        if not self._having("settings"):
            for_the_peak = self._on_a_ladder if settings.sizes[1:] else self._scouting
            wanted = for_the_peak(round(left - kept, 6))
        return self._exploring(left) if settings.also and not wanted else wanted

    def outline(self, total: float) -> list[tuple[int, int, str | None]]:
        """Return the count, length and size of the trials of a fresh search, if nothing surprises it."""
        settings, recipes, own = self.settings, len(self.settings.recipes), self._for_the_peak(total)
        planner = self._planner(0, settings.smallest)
        scouting = self._for_scouting(own, climbing.SCOUTING_SHARES[0]) if settings.sizes[1:] else own
        lengths = planner.outline(scouting / planner.share / recipes, evidence.guess(settings, ()))
        rows = [(count * recipes, steps, settings.smallest) for count, steps in lengths]
        if settings.sizes[1:]:
            planners = self._planners(0)
            names = {each: name for name, each in planners.items()}
            rungs = climbing.outline([*names], climbing.Rung(planner, lengths[-1][1]), own - scouting)
            rows += [(rung.trials, rung.steps, names[rung.planner]) for rung in rungs]
        if settings.also:
            left = total - sum(count * steps * settings.share_of(size) for count, steps, size in rows)
            planner = self._planner(0, size := self._size_for_the_settings(left, [size for *_, size in rows]))
            longest = max(steps for _, steps, each in rows if each == size)
            planned = exploring.rungs(planner, len(settings.also), longest, left / planner.share)
            rows += [(count, steps, size) for steps, count in planned if count]
        return rows

    @cached_property
    def _tariff(self) -> costs.Tariff:
        return costs.tariff(self.settings, self.trials)

    def _having(self, purpose: Purpose) -> tuple[TrialRecord, ...]:
        return tuple(trial for trial in self.trials if trial.purpose == purpose)

    def _for_the_peak(self, total: float) -> float:
        return exploring.for_the_peak(total, self._tariff.run) if self.settings.also else total

    def _for_scouting(self, total: float, share: float) -> float:
        own = self._tariff.by_size[self.settings.smallest]
        most = climbing.MOST_SCOUTING * len(self.settings.recipes) * (self.settings.steps + own.planned) * own.share
        return total * share if share > climbing.SCOUTING_SHARES[0] else min(total * share, most)

    def _planner(self, recipe: int, size: str | None) -> Planner:
        settings, own = self.settings, self._tariff.by_size[size]
        shortest = settings.unit if settings.whole_epochs else _SHORTEST
        is_timed = own.is_timed or not (own.planned or settings.whole_epochs)
        return Planner(
            settings.steps, self.width, settings.bounds[recipe], settings.unit, shortest, own.planned, is_timed,
            math.log2(settings.share_of(size)), own.share,
        )  # fmt: skip

    def _planners(self, recipe: int) -> dict[str | None, Planner]:
        """Those of the sizes that may be tried: none beyond the user's limit, or as large as one that failed."""
        failed = [trial.size for trial in self.trials if trial.failure and trial.purpose != "settings"]
        below = min(map(self.settings.share_of, failed), default=math.inf)
        return {
            name: self._planner(recipe, name) for name in self.settings.allowed if self.settings.share_of(name) < below
        }

    def _on_a_ladder(self, left: float) -> list[Wanted]:
        scouts = self._having("peak")
        if not self._having("size"):
            if len(scouts) > 2 and (timing := self._timing(left)):
                return timing
            spent = self._tariff.spent(scouts)
            for share in climbing.SCOUTING_SHARES:
                if wanted := self._scouting(min(self._for_scouting(spent + left, share) - spent, left)):
                    return wanted
                if conclude_peak(self.settings, scouts).conclusive:
                    break
            else:
                return self._scouting(left)
        return self._climbing(conclude_peak(self.settings, scouts), left)

    def _timing(self, left: float) -> list[Wanted]:
        """Time the largest model at two lengths, since what the others cost is measured against it."""
        size, planner = [*self._planners(0).items()][-1]
        done = [trial for trial in self._having("timing") if trial.size == size]
        if size == self.settings.smallest or not self._tariff.counts_time or len(done) >= len(_TIMING_SHARES):
            return []
        steps = planner.whole(max(left * _TIMING_SHARES[len(done)] / planner.share, 3 * sum(t.steps for t in done)))
        is_cheap = (steps + planner.overhead) * planner.share < left / 6
        return [Wanted(0, size, Step(steps, planner.bounds[0]), "timing")] * is_cheap

    def _scouting(self, left: float) -> list[Wanted]:
        settings, size = self.settings, self.settings.smallest
        own, left = evidence.by_recipe(settings, self.trials), left / self._tariff.by_size[size].share
        if own[1:]:  # Plan as if none had stopped early, so that the recipes' lengths stay alike.
            left -= sum(trial.steps - trial.updates for trial in self.trials)
        maximize, doubt, is_settled = direction(settings, own[0])
        if doubt and is_settled:
            return []
        share = left / len(own)
        rounds = [self._round_of(self._planner(i, size), some, maximize, share) for i, some in enumerate(own)]
        if doubt and 2 < len(own[0]) < _MOST_IN_DOUBT and rounds[0]:
            # Try both ways up, as long as trials are short.
            planner = self._planner(0, size)
            both = dict.fromkeys(rounds[0][:1] + self._round_of(planner, own[0], not maximize, share)[:1])
            if planner.ladder(steps := min(step.steps for step in both), share - 2 * (steps + planner.overhead)):
                rounds[0] = [step for step in both if step.steps == steps]
        # Recipes move to a longer length together: those that are ready wait for the others.
        shortest = min((steps[0].steps for steps in rounds if steps), default=0)
        return [Wanted(i, size, step) for i, steps in enumerate(rounds) for step in steps if steps[0].steps == shortest]

    def _round_of(self, planner: Planner, trials: tuple[TrialRecord, ...], maximize: bool, left: float) -> list[Step]:
        if trials and (
            left < min(trial.steps for trial in trials) + planner.overhead or verdict.dead_end(self.settings, trials)
        ):
            return []
        if trials and all(trial.diverged for trial in trials):
            return [Step(min(trial.steps for trial in trials), planner.bounds[0])]
        done = [Step(trial.steps, math.log2(trial.peak)) for trial in trials]
        if len(trials) <= 2 and (opening := planner.opening(left, evidence.guess(self.settings, trials), done)):
            return opening
        return planner.next_round(evidence.posterior(self.settings, trials, maximize, _DRAWS), left)

    def _climbing(self, found: TuneResult, left: float) -> list[Wanted]:
        planners, own = self._planners(found.recipe), evidence.by_recipe(self.settings, self.trials)[found.recipe]
        posterior = evidence.posterior(self.settings, own, found.maximize, _DRAWS)
        is_under_way = own[-1].purpose == "size" and own[-1].size in planners
        latest = climbing.Rung(planners[own[-1].size], own[-1].steps) if is_under_way else None
        planner, steps = climbing.next_round(
            [*planners.values()], posterior, latest, self._tariff.spent(self.trials), left
        )
        return [
            Wanted(found.recipe, name, step, "size") for name in planners if planners[name] == planner for step in steps
        ]

    def _exploring(self, left: float) -> list[Wanted]:
        """Only the best recipe's settings are tuned, and none if the peak's search was inconclusive."""
        settings, varied = self.settings, self._having("settings")
        if not (found := conclude_peak(settings, evidence.at_todays_values(self.trials))).conclusive:
            return []
        own = evidence.by_recipe(settings, self.trials)[found.recipe]
        size = varied[0].size if varied else self._size_for_the_settings(left, [t.size for t in own if not t.diverged])
        surface = evidence.surface(settings, self.trials, found.recipe, size, found.maximize, FINAL_DRAWS)
        planner, longest = self._planner(found.recipe, size), max(trial.steps for trial in own if trial.size == size)
        spent, left = self._tariff.spent(varied) / planner.share, left / planner.share
        steps = exploring.next_round(planner, surface, longest, spent, left)
        return [Wanted(found.recipe, size, step, "settings") for step in steps]

    def _size_for_the_settings(self, left: float, tried: Sequence[str | None]) -> str | None:
        needed = _RUNS_A_SETTING * len(self.settings.also) * self.settings.steps
        affordable = (size for size in tried if needed * self._tariff.by_size[size].share <= left)
        return max(affordable, key=self.settings.share_of, default=self.settings.smallest)
