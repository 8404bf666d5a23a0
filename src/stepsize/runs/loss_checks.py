"""Faults that show in the loss."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage

from stepsize.runs import added_terms
from stepsize.runs.findings import Finding
from stepsize.runs.run import Floats, Ints, Mask, Run, Series
from stepsize.trials import breakdown

_ONSET_ROWS = 3  # A spike can take a few rows to build, and these must not count as the noise before it.
# A spike stands this many times higher than the largest recent move. One hard batch must clear more than a run of them.
_ABOVE_NOISE, _ABOVE_NOISE_ALONE = 2.5, 6.0
_ABOVE_LOG_NOISE = 5.0
_SHARE_OF_FALL, _SHARE_OF_LEVEL = 0.1, 0.15
_MOST_SPIKES = 3
_RELAPSE_SHARE = 0.25  # A fine-tune's loss hardly falls, so a share of its fall would be too fine a measure.

_RELAPSE_FALL = 0.2
_NEAR_ZERO = 0.1

_UNLESS_A_TERM = " It rose in one step: if the loss gained a term there, this is no fault."
_LOWER_THE_PEAK = "Lower the peak, lengthen the warm-up or clip gradients, and resume from a checkpoint before it."


def loss_findings(run: Run, planned_rises: Ints) -> Iterator[Finding]:
    """Yield spikes and divergence. A spike is expected at `planned_rises`, the steps of warm restarts."""
    loss = run.loss or next(iter(run.validation.values()), Series())
    if not loss:
        return
    lost = ~np.isfinite(loss.values) | _hidden_nans(loss, run)
    finite_until = len(loss) - int(np.argmin(lost[::-1])) if not lost.all() else 0
    steps, values = loss.steps[~lost], loss.values[~lost]
    # Overfitting can undo all of a validation loss's fall, so there it takes more.
    least_rise = 0.0 if run.loss else 3 * abs(values[:1].sum())
    # A restart raises the loss by right, and a log may end before it has come down again.
    of_the_fall = _RELAPSE_FALL if run.loss and not len(planned_rises) else 0.5
    relapsed_at = breakdown.relapse(values, of_the_fall=of_the_fall, least_share=_RELAPSE_SHARE, least_rise=least_rise)
    relapsed_at = relapsed_at if is_meant_to_fall(run) else None
    if relapsed_at is not None or finite_until < len(loss):
        if relapsed_at is None:
            step, what = int(loss.steps[finite_until]), _describe(loss.values[finite_until])
        else:
            step, what = int(steps[relapsed_at]), f"rose to {values[relapsed_at:].max():.3g} and did not come back"
        # A noisy loss with a new term may hardly fall, and then looks just like one that collapsed.
        doubt = _UNLESS_A_TERM if relapsed_at is not None and added_terms.clean_step(values) else ""
        yield Finding("divergence", step, f"The loss diverged at {run.at(step)}: it {what}.{doubt}", _LOWER_THE_PEAK)
    if len(stray := loss.steps[:finite_until][lost[:finite_until]]):
        message = (
            f"The loss spiked to NaN or infinity at {run.at(stray[0])} and recovered; rows like it: {len(stray):,}."
        )
        yield Finding("spike", int(stray[0]), message, "Look for a bad batch, or for overflow in half precision.")
    if run.loss and is_meant_to_fall(run):  # Validation jumps about, as when batch statistics have not settled.
        yield from _spikes(run, steps[:relapsed_at], values[:relapsed_at], planned_rises)


def is_meant_to_fall(run: Run) -> bool:
    """Whether a rise of the loss is a fault. A policy's loss starts at about zero, or wanders around it."""
    values = run.loss.values[np.isfinite(run.loss.values)]
    if run.is_adversarial or len(values) < breakdown.FEWEST_LOSSES:
        return not run.is_adversarial
    wanders = np.count_nonzero(np.diff(np.sign(values[values != 0]))) > 2
    return not (wanders or values[0] == 0 or (run.has_reward and abs(values[0]) < _NEAR_ZERO))


def _hidden_nans(loss: Series, run: Run) -> Mask:
    """Mark the zeros that transformers logs for NaN. If validation still gives a number, the task is just easy."""
    values = loss.values
    zeros = int(np.argmin(values[::-1] == 0))
    is_sudden = zeros > 1 and np.median(np.abs(values[:-zeros][-5:])) > 0.01 and np.all(values[:-zeros])
    later = (own.values[own.steps > loss.steps[-zeros]] for own in run.validation.values() if own is not loss)
    is_hiding = is_sudden and not any(np.isfinite(own).any() for own in later)
    return np.arange(len(values)) >= len(values) - zeros * is_hiding


def _describe(value: float) -> str:
    return "is exactly 0 from there on, which is how transformers logs NaN" if value == 0 else f"became {value}"


def _trailing(apply: Callable[..., Floats], values: Floats, rows: int) -> Floats:
    """Apply a filter to the odd number of `rows` that end at each row."""
    return apply(values, size=rows, origin=rows // 2, mode="nearest")


def _stands_out(values: Floats) -> tuple[Mask, Floats]:
    """Mark the rows that are far above the level before them, given the noise. Return that level too."""
    rows = breakdown.window(len(values), 0.2)
    lag = min(_ONSET_ROWS, rows // 3)
    level = np.roll(_trailing(ndimage.median_filter, values, breakdown.window(len(values), 0.02)), lag)
    moves = np.diff(values, prepend=values[0])
    largest_rise = np.roll(_trailing(ndimage.maximum_filter, moves, max(rows, 5)), lag)
    noise = np.maximum(largest_rise, 2 * breakdown.noise(values, rows))  # A few rows can be calm by luck.
    height = values - level
    lasting = np.minimum(height, np.append(height[1:], 0))
    stands_out = (height > _ABOVE_NOISE_ALONE * noise) | (lasting > _ABOVE_NOISE * noise)
    stands_out[: _ONSET_ROWS + lag] = False
    if values.min() > 0:  # The loss of an easy task is tiny on most batches and a hundred times that on a few.
        stands_out &= np.log(values / level) > _ABOVE_LOG_NOISE * breakdown.noise(np.log(values), rows)
    # Ten epochs are too few to measure noise in. But a loss that has only ever fallen does not leap by chance.
    first_rise = int(np.argmax(moves > 0))
    stands_out[first_rise] |= first_rise > _ONSET_ROWS and values[first_rise] > 2.5 * abs(level[first_rise])
    return stands_out, level


def _spikes(run: Run, steps: Ints, values: Floats, planned_rises: Ints) -> Iterator[Finding]:
    if len(values) < breakdown.FEWEST_LOSSES:
        return
    is_spike, level = _stands_out(values)
    fall = np.median(values[:3]) - level.min()
    is_spike &= values - level > np.maximum(_SHARE_OF_FALL * fall, _SHARE_OF_LEVEL * np.abs(level))
    for restart in np.searchsorted(steps, planned_rises):
        is_spike[restart : restart + breakdown.window(len(values), 0.2)] = False
    found = np.flatnonzero(is_spike)
    firsts = found[np.diff(found, prepend=-len(values)) > _ONSET_ROWS]
    tops = {int(row): float(values[row : row + 2 * _ONSET_ROWS].max()) for row in firsts}
    for row in sorted(sorted(tops, key=lambda row: level[row] - tops[row])[:_MOST_SPIKES]):
        count = f" It is among the largest of {len(tops):,}." if len(tops) > _MOST_SPIKES else ""
        message = f"The loss spiked from {level[row]:.3g} to {tops[row]:.3g} at {run.at(steps[row])}.{count}"
        yield Finding(
            "spike", int(steps[row]), message, f"Look at the batches there. If spikes recur: {_LOWER_THE_PEAK.lower()}"
        )
