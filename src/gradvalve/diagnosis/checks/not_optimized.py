"""`not-optimized`: a weight gets gradients while the run trains, and no optimizer holds it."""

import dataclasses
from collections.abc import Iterator

from gradvalve.diagnosis.capture import events
from gradvalve.diagnosis.capture.weights import Holder, Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._ranking import WideCause
from gradvalve.diagnosis.findings import Finding, Line, counted, some

_PATIENCE = 3  # Steps.
_FREEZE = " To keep them fixed on purpose, call requires_grad_(False) on them."
_NON_LEAF = "Convert or scale the data first and wrap it last, as in nn.Parameter(data.to(device))."
_GIVE = "Give them to the optimizer, as in model.parameters()." + _FREEZE

# The reason and the fix for each cause.
_MESSAGES = {
    "by hand": ("The update that is written by hand leaves them out.", "Update them too." + _FREEZE),
    "plain tensor": (
        "They are plain tensors, which a module's parameters() leaves out, so this optimizer lacks them.",
        "Wrap each in nn.Parameter(...).",
    ),
    "non-leaf": (
        "Only a tensor computed from the Parameter, as by .to(), is kept, so parameters() does not list it.",
        _NON_LEAF,
    ),
    "unregistered": (
        "The model keeps them in a plain list or dict, which its parameters() does not look into.",
        "Keep them in an nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
    ),
    "younger": (
        "They were made after this optimizer, which therefore lacks them.",
        "Make the optimizer after the model's last change.",
    ),
    "other weights": ("This optimizer holds other weights, which get no gradient.", _GIVE),
    "left out": ("This optimizer does not hold them, and no other does.", _GIVE),
}


@dataclasses.dataclass
class _Orphan:
    """A weight outside every optimizer, and the first update that went by without it."""

    step: int
    line: Line | None  # Of the optimizer, or else of its `step()`. None for an update by hand.
    holder: Holder | None
    trained: list[Weight]  # What that update was for.
    is_idle: bool  # Whether none of those had a gradient.
    steps: int = 0


class NotOptimized(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._orphans: dict[Weight, _Orphan] = {}
        # Since the last update: each weight that no optimizer holds, with all that its pass has reached.
        self._reached: dict[Weight, dict[Weight, float]] = {}
        # Those that `autograd.grad` was asked about, such as a PINN's points, and plain ones whose `.grad` is read.
        self._inputs: set[Weight] = set()
        # For each line that makes a new Parameter in every step: the first of those, and their steps.
        self._temporaries: dict[Line, tuple[Weight, _Orphan]] = {}
        self._refused: Finding | None = None

    def on_non_leaf(self, event: events.NonLeafOptimized) -> None:
        line = event.line if event.made_by is None else event.made_by.stack[0]
        name = "a call" if event.made_by is None else event.made_by.name
        message = (
            f"{name} returns a new tensor that is computed from the weight and is no leaf, so the optimizer of "
            f"{event.line.seen_from(line)} refuses it."
        )
        self._refused = self.finding("not-optimized", line, self.run.step, [], message, _NON_LEAF)

    def on_pass(self, event: events.PassEnded) -> None:
        for weight, norm in event.norms.items():
            if weight.holder or weight.has_moved or not _looks_trainable(weight):
                continue
            if not event.accumulates:
                self._inputs.add(weight)
            # A wrapper such as FSDP takes the gradient away to the weights that it trains.
            elif norm and not weight.is_in_eval_mode and getattr(weight.tensor(), "grad", None) is not None:
                self._reached[weight] = event.norms
        if self.run.is_examining:
            self._forget_the_dead()

    def on_read(self, event: events.GradRead) -> None:
        if not (event.weight.holder or event.weight.is_parameter or event.weight.layer()):
            self._inputs.add(event.weight)

    def on_step(self, event: events.Stepped) -> None:
        if self._reached and (held := list(event.rates)):
            holder = self.run.weights.holder_of(event.optimizer)
            self._after_update(
                _Orphan(event.step, holder.line or event.line, holder, held, not event.had_gradient)
            )

    def on_hand_update(self, event: events.MovedByHand) -> None:
        if updated := [weight for weight in event.weights if weight.is_gradient_used]:
            self._after_update(_Orphan(self.run.step, None, None, updated, False))

    def _after_update(self, update: _Orphan) -> None:
        for weight, norms in list(self._reached.items()):
            is_unclaimed = update.is_idle and not any(other.holder for other in norms)
            if is_unclaimed or not norms.keys().isdisjoint(update.trained):
                if weight not in self._orphans:
                    self._orphans[weight] = dataclasses.replace(update)
                self._orphans[weight].steps += 1
                del self._reached[weight]

    def _forget_the_dead(self) -> None:
        self._reached = {w: norms for w, norms in self._reached.items() if w.tensor() is not None}
        for weight in [w for w, one in self._orphans.items() if w.tensor() is None and one.steps == 1]:
            orphan = self._orphans.pop(weight)
            if weight.made_at and _is_left_out(weight) and weight not in self._inputs:
                _, first = self._temporaries.setdefault(weight.made_at[0], (weight, orphan))
                first.steps += orphan.step > first.step + first.steps - 1
        self._inputs = {w for w in self._inputs if w.tensor() is not None or w in self._orphans}

    def conclude(self) -> Iterator[Finding | str]:
        if self._refused is not None and self.run.was_cut_short:
            yield self._refused
        for maker, (weight, orphan) in self._temporaries.items():
            if orphan.steps >= _PATIENCE and not _tunes_only_an_input(orphan):
                message = (
                    "This makes new weights in every step. They get a gradient and are then thrown away."
                )
                fix = "Make them once, in the module's __init__, before the optimizer."
                yield self.finding("not-optimized", maker, orphan.step, [weight], message, fix)
        groups: dict[tuple[Line | None, str], list[Weight]] = {}
        for weight, orphan in self._orphans.items():
            if orphan.steps >= _PATIENCE and _is_left_out(weight) and weight not in self._inputs:
                groups.setdefault((orphan.line, _cause(weight, orphan)), []).append(weight)
        for (line, cause), weights in groups.items():
            orphan, (why, fix) = self._orphans[weights[0]], _MESSAGES[cause]
            facts = f"got a gradient in {counted(orphan.steps, 'step')} and never changed"
            made = sorted({weight.made_at[0] for weight in weights if weight.made_at})
            if made and (line is None or (len(made) == 1 and cause in ("non-leaf", "unregistered"))):
                line = made[0]
            elif made and line:
                facts = f"(made on {made[0].seen_from(line)}) {facts}"
            is_fixed_network = _tunes_only_an_input(orphan) and any(weight.module_size for weight in weights)
            if line is None or is_fixed_network:
                yield f"{some(self.run.weights.names(weights))} {facts}: no optimizer holds them.{_FREEZE}"
            else:
                message = f"{{names}} {facts}. {why}"
                finding = self.finding("not-optimized", line, orphan.step, weights, message, fix)
                # An optimizer that holds the wrong network finds all of its weights cut off from the loss.
                wrongly_held = self.run.weights.names(orphan.trained if orphan.is_idle else ())
                yield WideCause(**vars(finding), also_affects=wrongly_held)


def _looks_trainable(weight: Weight) -> bool:
    """A plain tensor outside any module may be a batch of data, unless it is a single number."""
    if weight.is_parameter or weight.layer():
        return True
    return (tensor := weight.tensor()) is not None and tensor.numel() == 1


def _is_left_out(weight: Weight) -> bool:
    return weight.checksum is not None and not (weight.holder or weight.has_moved or weight.is_gradient_used)


def _tunes_only_an_input(update: _Orphan) -> bool:
    """Whether the update is for an image, a latent code or the like, which is fitted through a fixed network."""
    return not update.is_idle and not any(weight.module_size for weight in update.trained)


def _cause(weight: Weight, orphan: _Orphan) -> str:
    if orphan.holder is None:
        return "by hand"
    if not weight.is_parameter:
        return "plain tensor" if weight.is_attribute else "left out"
    if not weight.is_named:
        return "non-leaf"
    if weight.is_unregistered:
        return "unregistered"
    if weight.made_at and orphan.holder.line and weight.number > orphan.holder.number:
        return "younger"
    return "other weights" if orphan.is_idle else "left out"
