"""`detached`: one term of the loss is cut off from parameters that another term trains.

Most stop-gradients are meant. These uses of a cut value are not:
- a term that is only added to the loss, and so changes no gradient at all, or none that a step uses;
- a derivative without a graph in the residual of an equation;
- a sample or a discrete choice that goes into other layers, when neither a target nor a reward trains what made it.
"""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.cuts import DISCRETE, FLAT, SAMPLE, Cut, Lead, LossTerms, Role, Signal
from gradvalve.diagnosis.capture.events import BackwardEnded, Called, GradCleared, NodeRan, Run, Stepped
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.graph import call_of
from gradvalve.diagnosis.capture.user_code import feeds_loss
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._clustering import Clusterings
from gradvalve.diagnosis.checks._cut_advice import explained, is_truncation
from gradvalve.diagnosis.findings import Finding, some

_ARITHMETIC = {"add", "sub", "mul", "div"}
_MOST_NUMBERS = 1024


@dataclasses.dataclass
class _Suspect:
    lead: Lead
    first_step: int
    passes: int = 0
    # The weights with a gradient from its latest pass; those whose step used one; those that had one cleared unused.
    pending: set[Weight] = dataclasses.field(default_factory=set)
    stepped: set[Weight] = dataclasses.field(default_factory=set)
    cleared: set[Weight] = dataclasses.field(default_factory=set)


class DetachedTerm(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._suspects: dict[tuple[Cut, Role], _Suspect] = {}
        self._signals: dict[Weight, Signal] = {}  # The richest that each has had.
        self._clusterings = Clusterings()
        # The first plain number that each call has combined with the graph, and the calls whose number has changed.
        self._numbers: dict[tuple[Stack, bool], float] = {}
        self._varying: set[tuple[Stack, bool]] = set()

    def on_node(self, event: NodeRan) -> None:
        self._clusterings.note_node(event)

    def on_call(self, event: Called) -> None:
        self._clusterings.note_call(event)
        if event.name not in _ARITHMETIC or len(self._numbers) >= _MOST_NUMBERS or not event.outputs:
            return
        constants = [x for x in event.args[:2] if not (isinstance(x, Tensor) and x.requires_grad)]
        if constants and (node := node_of(event.outputs[0])) is not None and (call := call_of(node)):
            number = measure.number(x) if isinstance(x := constants[0], Tensor) else x
            if isinstance(number, float) and number:
                key = call.stack, event.name in ("add", "sub") and event.outputs[0].numel() == 1
                if self._numbers.setdefault(key, number) != number:
                    self._varying.add(key)

    def on_backward(self, event: BackwardEnded) -> None:
        if (terms := event.graph.terms) is None or not event.is_finite:
            return
        for weight, signal in terms.signals.items():
            if weight.is_trained or weight.holder:
                self._signals[weight] = max(signal, self._signals.get(weight, Signal.NONE))
        stacks = {vertex.call.stack for vertex in event.graph.vertices}
        leads = {(x.cut, x.role): x for x in (*self._numbers_added(terms, stacks), *terms.leads)}
        # The same use with no cut before it: the cut was for a warm-up.
        self._suspects = {k: x for k, x in self._suspects.items() if k in leads or x.lead.stack not in stacks}
        for key, lead in leads.items():
            if not (lead.is_zero or is_truncation(lead.cut)):
                suspect = self._suspects.setdefault(key, _Suspect(lead, self.run.step))
                suspect.passes += 1
                suspect.pending = terms.signals.keys() & {*lead.weights, *lead.trained}

    def _numbers_added(self, terms: LossTerms, stacks: set[Stack]) -> Iterator[Lead]:
        """After `item()` there is no tensor to follow. The sign is a number that changes, and is only ever added."""
        added = [stack for stack in terms.sums if (stack, True) in self._varying]
        factors = {stack[0] for stack, is_term in self._varying if not is_term and stack in stacks}
        for escape in terms.escapes if added else ():
            for stack in added:
                if feeds_loss(escape.stack, {stack[0]}):
                    yield escape._replace(stack=stack, is_weak=feeds_loss(escape.stack, factors))

    def on_clear(self, event: GradCleared) -> None:
        for suspect in self._suspects.values():
            suspect.cleared |= suspect.pending.intersection(event.weights)
            suspect.pending.difference_update(event.weights)

    def on_step(self, event: Stepped) -> None:
        for suspect in self._suspects.values():
            suspect.stepped |= suspect.pending & event.tensors.keys()
            suspect.pending -= suspect.stepped

    def conclude(self) -> Iterator[Finding | str]:
        # One report for each cut, and for each use of one. If no term trains some weight, detached.py makes it.
        lasting = [x for x in self._suspects.values() if x.passes >= min(2, self.run.step)]
        unreached = [
            x.lead for x in lasting if any(w.steps_unreached and not w.was_reached for w in x.lead.weights)
        ]
        told = {key for lead in unreached for key in _keys(lead)}
        judged = [(suspect, *self._victims(suspect)) for suspect in lasting]
        for suspect, weights, is_weak in sorted(judged, key=lambda one: one[2]):
            if not weights or not told.isdisjoint(_keys(lead := suspect.lead)):
                continue
            told.update(_keys(lead))
            why, fix = explained(cut := lead.cut)
            message = f"{why} {_effect(lead)}"
            if is_weak:
                message = message.replace("{names}", some(self.run.weights.names(weights)))
                yield f"{cut.line}: {message} That may be meant. If it is not: {fix}"
            else:
                kind = "dead-gradient" if (cut.operation, cut.how) == ("softmax", FLAT) else "detached"
                yield self.finding(kind, cut.line, suspect.first_step, weights, message, fix)

    def _victims(self, suspect: _Suspect) -> tuple[list[Weight], bool]:
        """The weights that the cut deprives, and whether the evidence is weak."""
        lead = suspect.lead
        for weight in lead.trained:
            is_wasted = weight in suspect.cleared if weight.holder else not weight.has_moved
            if weight in suspect.stepped or not is_wasted:
                return [], False
        by_hand = () if self.run.has_stepped else (weight for weight in lead.weights if weight.has_moved)
        weights = [*suspect.stepped, *(weight for weight in by_hand if weight in self._signals)]
        if lead.role is not Role.LAYER:
            return weights, lead.is_weak
        # A mask may weight the KL term of a sample. A discrete choice has no other record of its reward.
        enough = Signal.TARGET if lead.cut.how == SAMPLE else Signal.WEIGHTED
        starved = [weight for weight in weights if self._signals[weight] < enough]
        if lead.cut.how == SAMPLE and not starved:
            return weights, True  # It may be a negative sample.
        if lead.cut.how in (SAMPLE, *DISCRETE):
            return starved, lead.cut.line in self._clusterings.lines
        # Layers on detached features may be a probe of an encoder that learns without targets.
        penalised = [weight for weight in weights if self._signals[weight] <= Signal.PENALTY]
        return penalised or starved, not penalised


def _keys(lead: Lead) -> list[object]:
    return [lead.cut.line, lead.stack] if lead.role in (Role.TERM, Role.LAYER) else [lead.cut.line]


def _effect(lead: Lead) -> str:
    where = lead.stack[0].seen_from(lead.cut.line)
    if lead.role is Role.TERM:
        return (
            f"So the term that {where} adds to the loss is a constant: only the other terms train {{names}}."
        )
    if lead.role is Role.SIDE_TERM:
        return f"So the term that {where} adds misses {{names}}, and reaches only weights that it does not update."
    if lead.role is Role.RESIDUAL:
        return (
            f"On {where} it enters a residual, whose gradient for {{names}} then lacks the derivative's part."
        )
    return (
        f"The layers after it ({where}) send no gradient back to {{names}}: only other terms of the loss do."
    )
