"""Says whether the run is learning, from its losses and from how many of its parameters have moved."""

from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.findings import LEARNING, NOT_LEARNING, UNCLEAR, Line, counted
from gradvalve.diagnosis.history.curves import Series
from gradvalve.diagnosis.history.layers import Tally
from gradvalve.diagnosis.history.trend import FEWEST_VALUES, Direction, Trend, trend_of

_SLIGHT = 0.05  # A fall by less than this share of the loss.
_BLOW_UP = 100  # No contest between losses explains a rise by this factor.
_MOST_DESCRIBED = 4
_ENOUGH_STEPS = 20  # To call a loss flat. In fewer, noise or a warm-up may hide its fall.


def verdict_on(run: Run, losses: list[tuple[Line, Series]], tally: Tally, optimizers: int) -> str:
    if not run.passes:
        return f"{UNCLEAR}: no backward pass ran to its end."
    trends = [(line, trend_of(series)) for line, series in losses]
    judged = [index for index, (_, trend) in enumerate(trends) if trend.direction is not Direction.TOO_SHORT]
    shown = judged or list(range(len(trends)))
    heading, caveat = _judged(run, [trends[index][1] for index in shown], tally, optimizers)
    clauses = []
    for index in shown[:_MOST_DESCRIBED]:
        (line, trend), series = trends[index], losses[index][1]
        name = "the loss" if len(trends) == 1 else f"the loss at {line}"
        clauses.append(f"{name} {_described(trend, series, run.first_step)}")
    if len(shown) > _MOST_DESCRIBED:
        clauses.append(f"there are {len(shown) - _MOST_DESCRIBED} more")
    clauses = clauses or ["no loss could be read from the backward passes"]
    if tally.trainable:
        clauses.append(_movement(tally))
    return f"{heading}: {'; '.join(clauses)}. {caveat}".rstrip()


def _judged(run: Run, trends: list[Trend], tally: Tally, optimizers: int) -> tuple[str, str]:
    """The verdict's heading, and a sentence that qualifies it."""
    directions = {trend.direction for trend in trends}
    if run.weights_are_nonfinite:
        return NOT_LEARNING, "The weights hold NaN or inf."
    if Direction.NONFINITE in directions or any(_has_blown_up(trend) for trend in trends):
        return NOT_LEARNING, ""
    if not tally.moved and tally.trainable and (run.passes >= FEWEST_VALUES or run.step_calls > 2):
        if run.weights.saw_optimizer:
            return NOT_LEARNING, ""
        if Direction.FELL in directions:
            return UNCLEAR, "The fall comes from the data, or from updates that make new tensors."
        return NOT_LEARNING, "That is no fault if the gradients are only for analysis."
    if not trends:
        return UNCLEAR, ""
    if directions == {Direction.TOO_SHORT}:
        return UNCLEAR, "The run is too short."
    if directions == {Direction.FELL}:
        if all(trend.start - trend.end < _SLIGHT * trend.start for trend in trends):
            return f"{LEARNING}, but barely", ""
        return f"{LEARNING}, in part" if 0 < tally.moved < 0.9 * tally.trainable else LEARNING, ""
    if len(trends) > 1 and (optimizers != 1 or Direction.FELL in directions):
        return UNCLEAR, "Losses that compete, as a GAN's do, need not fall: judge it by its results."
    if any(trend.has_negatives for trend in trends):
        return UNCLEAR, "A loss that can be negative, as a policy gradient's is, may not measure progress."
    if directions == {Direction.FLAT}:
        if run.step < _ENOUGH_STEPS or any(trend.is_noisy for trend in trends):
            return UNCLEAR, "The run is too short, or the loss too noisy, to show a slow fall."
        return NOT_LEARNING, "That is no fault if it had converged already, or if its targets keep moving."
    return NOT_LEARNING, "That is no fault if its task gets harder, or if its targets keep moving."


def _has_blown_up(trend: Trend) -> bool:
    return not trend.has_negatives and trend.end > _BLOW_UP * max(trend.start, 1.0)


def _described(trend: Trend, series: Series, first_step: int) -> str:
    start, end = _number(trend.start), _number(trend.end)
    if trend.direction is Direction.NONFINITE:
        return f"has been NaN or inf since step {first_step + series.nonfinite_since:,}"
    if trend.direction is Direction.TOO_SHORT:
        return f"was {start}" if start == end else f"went from {start} to {end}"
    if trend.direction is Direction.REBOUNDED:
        return f"fell from {start} to {_number(trend.best)}, then rose to {end}"
    if trend.direction is Direction.FLAT:
        return (
            f"stayed at {start}"
            if start == end
            else f"shows no clear trend ({start} at first, {end} at last)"
        )
    return f"{'fell' if trend.direction is Direction.FELL else 'rose'} from {start} to {end}"


def _movement(tally: Tally) -> str:
    frozen = (
        f", and {tally.frozen:,} more {'is' if tally.frozen == 1 else 'are'} frozen" if tally.frozen else ""
    )
    share = 100 * tally.moved // tally.trainable
    return f"{tally.moved:,} of {counted(tally.trainable, 'parameter')} moved ({share}%){frozen}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"
