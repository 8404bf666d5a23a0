"""A suggestion from a table of runs, by the law that they share."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from stepsize.search.judging.direction import named_direction
from stepsize.search.judging.trends import Estimate, Trend, line_over
from stepsize.search.model.law.decisions import Adviser
from stepsize.search.model.law.fit import Law
from stepsize.search.model.law.terms import LENGTH, OCTAVE, SIZE
from stepsize.search.model.observations import Floats
from stepsize.search.past.coordinates import Coordinates
from stepsize.search.past.runs import Runs
from stepsize.search.past.suggestion import Length, Suggestion, Sweep, on_the_prior
from stepsize.search.settings import rounded

_FARTHEST_UNTRIED = 1.0  # Octaves beyond the values of a setting that runs have had.
_HIGHEST_CHANCE = 0.8
_CLEAR_ODDS = 3.0
_VARIED = 0.25  # Octaves.
_SIGNED_SCALE = 20  # A signed score's spread counts as a part in so many of a loss.
_PEAKS_AN_OCTAVE = 8  # That a plot tells apart.
_SETTLING = 10  # Each round halves the way to the batch size that suits a number of updates.


class Reading:
    """The law of some runs, in the words of their table.

    Args:
        runs: The runs.
        given: The values of the settings that are not to be chosen.
        maximize: Whether higher scores are better; None if the score's name or form is to tell.
    """

    def __init__(self, runs: Runs, given: Mapping[str, float], maximize: bool | None) -> None:
        self._runs, self._given, self._notes = runs, dict(given), list(runs.notes)
        self._coordinates = coordinates = Coordinates(runs, given)
        self._points, scales = coordinates.points, coordinates.scales
        self._law, self._maximize = self._fit(named_direction(runs.metric) if maximize is None else maximize)
        self._free = {column: scale for column, scale in scales.items() if scale.name not in given}
        held = {
            column: scales[column].position(given[scales[column].name]).item() for column in scales - self._free.keys()
        }
        lows, highs = self._points.min(0) - _FARTHEST_UNTRIED, self._points.max(0) + _FARTHEST_UNTRIED
        for column, scale in scales.items():
            if re.search("dropout|smoothing", scale.name):
                highs[column] = max(min(highs[column], scale.position(_HIGHEST_CHANCE)), self._points[:, column].max())
        # Only the batch size follows a law well enough to be carried past all that was tried.
        bounds = {column: (lows[column], highs[column]) for column in scales}
        self._adviser = Adviser(self._law, held, bounds | {coordinates.batch or 0: (0, np.inf)})

    def suggest(self, size: float | None, length: Length | None) -> Suggestion:
        """Return the suggestion for a size and a length. Either may be None, for that of the costliest run."""
        if not self._law.shows_an_effect:
            reason = "the scores show no effect of the peak beyond their noise. Add runs at far lower and higher peaks."
            return Suggestion({}, len(self._runs.frame), reason=reason, notes=(*self._notes,), sweep=self._sweep())
        coordinates, leaders = self._coordinates, self._points[self._law.leaders]
        point = leaders[leaders[:, :OCTAVE].sum(1).argmax()].copy()
        point[SIZE] = math.log2(size) if size else point[SIZE]
        if length and coordinates.length:
            for _ in range(_SETTLING):
                point = self._adviser.likeliest(point[SIZE], coordinates.length_of(length, point))
        place = point[SIZE], point[LENGTH]
        point, best = self._adviser.choose(*place), self._adviser.best(*place)
        run, frame = coordinates.run_at(point), self._runs.frame
        values = {name: run.get(name, float(frame[name].iloc[0])) for name in self._runs.settings} | self._given
        ends = np.quantile(best, [0.05, 0.95], axis=1).T.tolist()
        intervals = {scale.name: sorted(map(scale.value, [*ends[i], point[i]])) for i, scale in self._free.items()}
        low, _, high = sorted([point[OCTAVE], *np.quantile(self._adviser.best_octaves(point), [0.05, 0.95])])
        target = coordinates.place_of(point)
        return Suggestion(
            target={name: target[name] for name in target if name == "size"} | dict([length]) if length else target,
            runs=len(frame),
            peak=run["peak"],
            interval=(rounded(low), rounded(high)),
            values=values,
            intervals={name: (low, high) for name, (low, _, high) in intervals.items()},
            exponents=self._exponents(point),
            next_run=coordinates.run_at(self._adviser.most_telling(*place)) | self._given,
            notes=(*self._assumptions(point, length), *self._notes),
            trend=(trend := self._trend(point)),
            sweep=None if trend else self._sweep(),
        )

    def _fit(self, maximize: bool | None) -> tuple[Law, bool]:
        scores, roles = self._runs.frame["score"].to_numpy(), [each.role for each in self._coordinates.scales.values()]
        if np.nanmin(scores) > 0:
            scores = np.log(scores)
        else:
            low, middle, high = np.nanquantile(scores, [0.25, 0.5, 0.75])
            scores = np.arcsinh((scores - middle) / (high - low or 1) / _SIGNED_SCALE)
        if maximize is not None:
            return Law(roles, self._points, -scores if maximize else scores), maximize
        lower, higher = Law(roles, self._points, scores), Law(roles, self._points, -scores)
        if abs(odds := higher.log_evidence - lower.log_evidence) < _CLEAR_ODDS:
            raise ValueError(
                f"Neither its name nor the runs show whether a higher or a lower {self._runs.metric!r} is better. "
                "Say which, with maximize=True or maximize=False."
            )
        self._notes.append(f"The runs show that a {'higher' if odds > 0 else 'lower'} {self._runs.metric!r} is better.")
        return (higher, True) if odds > 0 else (lower, False)

    def _spans(self, point: Floats) -> dict[int, tuple[float, float]]:
        """The ends of each axis along which the runs and a point differ."""
        both = np.vstack([self._points, point])
        ends = {axis: (both[:, axis].min(), both[:, axis].max()) for axis in self._coordinates.axes}
        return {axis: (low, high) for axis, (low, high) in ends.items() if high - low > _VARIED}

    def _exponents(self, point: Floats) -> dict[str, dict[str, Estimate]]:
        names = {OCTAVE: "peak"} | {column: scale.name for column, scale in self._free.items() if scale.origin <= 0}
        exponents: dict[str, dict[str, Estimate]] = {}
        for axis, (low, high) in self._spans(point).items():
            ends = [np.where(np.arange(OCTAVE) == axis, end, self._law.design.centre[:OCTAVE]) for end in (low, high)]
            slopes = (self._adviser.best(*ends[1]) - self._adviser.best(*ends[0])) / (high - low)
            for column, name in names.items():
                exponents.setdefault(name, {})[self._coordinates.axes[axis]] = Estimate.of(slopes[column])
        return exponents

    def _assumptions(self, point: Floats, length: Length | None) -> Iterator[str]:
        coordinates, scored = self._coordinates, self._points[self._runs.frame["score"].notna()]
        names = coordinates.axes | {column: scale.name for column, scale in coordinates.scales.items()}
        for column, name in names.items():
            if np.ptp(scored[:, column]) < _VARIED < abs(point[column] - scored[0, column]):
                yield on_the_prior(name)
        if length and not coordinates.length:
            yield "The runs do not give their length, so they were taken to be as long as the new one."

    def _sweep(self) -> Sweep:
        ranked = self._runs.frame.sort_values("score", ascending=not self._maximize)
        best = ranked.groupby(np.round(_PEAKS_AN_OCTAVE * np.log2(ranked["peak"].to_numpy())))[
            ["peak", "score"]
        ].first()
        rows = [(peak, score if math.isfinite(score) else None) for peak, score in best.to_numpy().tolist()]
        return Sweep(self._runs.metric, self._maximize, rows)

    def _trend(self, point: Floats) -> Trend | None:
        if not (spans := self._spans(point)):
            return None
        axis, leaders = min(spans), self._points[self._law.leaders]
        is_axis = np.arange(len(point)) == axis
        line = line_over(*spans[axis])
        octaves = [self._adviser.best_octaves(each) for each in np.where(is_axis, line[:, None], point)]
        band = np.column_stack([line, *np.quantile(octaves, [0.05, 0.5, 0.95], axis=1)])
        here, there = (self._law.places(each) for each in (leaders, np.where(is_axis, leaders, point)))
        seen = np.column_stack([leaders[:, axis], leaders[:, OCTAVE], leaders[:, OCTAVE] + there - here])
        return Trend(
            self._coordinates.axes[axis], float(2 ** point[axis]), np.exp2(band).tolist(), np.exp2(seen).tolist()
        )
