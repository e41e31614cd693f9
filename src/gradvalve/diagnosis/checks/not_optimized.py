"""`not-optimized`: a weight gets gradients while the run trains, and no optimizer holds it."""

import dataclasses
from collections.abc import Iterable, Iterator

from gradvalve.diagnosis.capture import events
from gradvalve.diagnosis.capture.weights import Holder, Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line, counted, some

_PATIENCE = 3  # Steps.
_FREEZE = " To keep them fixed on purpose, call requires_grad_(False) on them."
_NON_LEAF = "Convert or scale the data first and wrap it last, as in nn.Parameter(data.to(device))."


@dataclasses.dataclass
class _Orphan:
    """A weight outside every optimizer, and the first update that went by without it."""

    step: int
    line: Line | None  # Of the optimizer, or else of its `step()`. None for an update by hand.
    holder: Holder | None
    trained: list[Weight]  # What that update was for.
    steps: int = 0


class NotOptimized(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._orphans: dict[Weight, _Orphan] = {}
        # Since the last update: each weight that no optimizer holds, with all that its pass has reached.
        self._reached: dict[Weight, dict[Weight, float]] = {}
        self._inputs: set[Weight] = (
            set()
        )  # Those that `autograd.grad` was asked about, such as a PINN's points.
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
            if weight.holder or weight.has_moved or not (weight.is_parameter or weight.layer()):
                continue
            if not event.accumulates:
                self._inputs.add(weight)
            # A wrapper such as FSDP takes the gradient away to the weights that it trains.
            elif norm and not weight.is_in_eval_mode and getattr(weight.tensor(), "grad", None) is not None:
                self._reached[weight] = event.norms
        if self.run.is_examining:
            self._forget_the_dead()

    def on_step(self, event: events.Stepped) -> None:
        if self._reached and (held := list(event.rates)):
            holder = self.run.weights.holder_of(event.optimizer)
            self._after_update(held, holder.line or event.line, holder)

    def on_hand_update(self, event: events.MovedByHand) -> None:
        if updated := [weight for weight in event.weights if weight.is_gradient_used]:
            self._after_update(updated, None, None)

    def _after_update(self, trained: list[Weight], line: Line | None, holder: Holder | None) -> None:
        holds_other_weights = not any(weight.was_reached for weight in trained)
        for weight, norms in list(self._reached.items()):
            if holds_other_weights or not norms.keys().isdisjoint(trained):
                self._orphans.setdefault(weight, _Orphan(self.run.step, line, holder, trained)).steps += 1
                del self._reached[weight]

    def _forget_the_dead(self) -> None:
        self._inputs = {weight for weight in self._inputs if weight.tensor() is not None}
        self._reached = {w: norms for w, norms in self._reached.items() if w.tensor() is not None}
        for weight in [w for w, one in self._orphans.items() if w.tensor() is None and one.steps == 1]:
            orphan = self._orphans.pop(weight)
            if weight.made_at and _is_left_out(weight):
                _, first = self._temporaries.setdefault(weight.made_at[0], (weight, orphan))
                first.steps += orphan.step > first.step + first.steps - 1

    def conclude(self) -> Iterator[Finding | str]:
        if self._refused is not None and self.run.was_cut_short:
            yield self._refused
        for line, (weight, orphan) in self._temporaries.items():
            if orphan.steps >= _PATIENCE:
                message = (
                    "This makes new weights in every step. They get a gradient and are then thrown away."
                )
                fix = "Make them once, in the module's __init__, before the optimizer."
                yield self.finding("not-optimized", line, orphan.step, [weight], message, fix)
        groups: dict[tuple[Line, str, str], list[Weight]] = {}
        for weight, orphan in self._orphans.items():
            is_due = orphan.steps >= _PATIENCE and _is_left_out(weight) and weight not in self._inputs
            if is_due and (cause := _cause(weight, orphan)):
                groups.setdefault(cause, []).append(weight)
        for (line, why, fix), weights in groups.items():
            orphan = self._orphans[weights[0]]
            facts = f"got a gradient in {counted(orphan.steps, 'step')} and never changed"
            if _tunes_only_an_input(orphan.trained) and any(weight.module_size for weight in weights):
                yield f"{some(self.run.weights.names(weights))} {facts}: no optimizer holds them.{_FREEZE}"
            else:
                yield self.finding(
                    "not-optimized", line, orphan.step, weights, f"{{names}} {facts}. {why}", fix
                )


def _is_left_out(weight: Weight) -> bool:
    return weight.checksum is not None and not (weight.holder or weight.has_moved or weight.is_gradient_used)


def _tunes_only_an_input(trained: Iterable[Weight]) -> bool:
    """Whether the update is for an image, a latent code or the like, which is fitted through a fixed network."""
    return all(weight.was_reached and not weight.module_size for weight in trained)


def _cause(weight: Weight, orphan: _Orphan) -> tuple[Line, str, str] | None:
    """The line to blame, the reason and the fix."""
    made = weight.made_at[0] if weight.made_at else None
    if (line := orphan.line or made) is None:
        return None
    if orphan.holder is None:
        return line, "The update that is written by hand leaves them out.", "Update them too." + _FREEZE
    if not weight.is_parameter:
        why = (
            "They are plain tensors, which a module's parameters() leaves out, so this optimizer lacks them."
        )
        return line, why, "Wrap each in nn.Parameter(...)."
    if made and not weight.is_named:
        why = "Only a tensor computed from this Parameter, as by .to(), is kept, so parameters() does not list it."
        return made, why, _NON_LEAF
    if made and orphan.holder.line and weight.number > orphan.holder.number:
        why = f"They are made after the optimizer of {line.seen_from(made)}, which therefore lacks them."
        return (
            made,
            why,
            "Make the optimizer after the model's last change, or call optimizer.add_param_group.",
        )
    if made and weight.is_unregistered:
        why = "The model keeps them in a plain list or dict, which its parameters() does not look into."
        return made, why, "Keep them in an nn.ModuleList, nn.ModuleDict or nn.ParameterList."
    why = "This optimizer does not hold them, and no other does."
    if not any(other.was_reached for other in orphan.trained):
        why = "This optimizer holds other weights, which never get a gradient."
    return line, why, "Give them to the optimizer, as in model.parameters()." + _FREEZE
