"""`ineffective-clip` inside backprop: a hook on the loss, on scaled gradients, or whose result is not used."""

import functools
import math
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from gradvalve._torch.nodes import LINEAR, NodeInfo
from gradvalve.diagnosis.capture.events import BackwardEnded, HookApplied, Run
from gradvalve.diagnosis.capture.graph import SEED, HookRun, Vertex, toward_loss, weights_upstream
from gradvalve.diagnosis.capture.user_code import is_discarded, names_used_by, sounds_like_a_clip
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line
from gradvalve.engine.rule import Function
from gradvalve.rules import ClipNorm, ClipRMS, ClipValue, Normalize, Rule

_ATTACH = "gv.attach(optimizer, grads=gv.ClipNorm(1.0)) acts on the gradients of all parameters together."
_ON_LOSS = (
    "This hook sits on the loss, whose own gradient is a constant (1, as a rule). It never sees the gradient "
    "of {names}, so it neither clips nor normalises it.",
    _ATTACH,
)
_UNUSED = (
    "gv.hook returns a hooked copy, and the loss is computed from the original. The gradient reaches {names} "
    "without passing the rule.",
    "Use the result, before the loss is computed: x = gv.hook(rule, x). For parameters, " + _ATTACH,
)
_NOT_RETURNED = (
    "This hook computes a clipped gradient and does not return it, so {names} get it unclipped.",
    "Return the clipped gradient from the hook.",
)
_SCALED = (
    "This clip acts inside backprop, on gradients that a GradScaler has multiplied, so for {names} its limit is "
    "smaller by that factor.",
    "Declare the scale with gv.set_loss_scale(scaler), and clip with gv.hook or gv.nn, which heed it.",
)


class IneffectiveHook(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._faults: dict[Line, tuple[tuple[str, str], int, list[Weight]]] = {}
        self._useful: set[Line] = set()  # The lines whose rules have worked at least once.
        # The inputs of each `gv.hook` since the last backward pass.
        self._applied: dict[Line, list[Any]] = {}

    def on_hook(self, event: HookApplied) -> None:
        if event.line not in self._useful:
            self._applied[event.line] = event.inputs

    def on_backward(self, event: BackwardEnded) -> None:
        graph, is_scaled = event.graph, (self.run.scale or 1) > 1
        for vertex in graph.ran:
            if vertex.info is not None and (vertex.info.is_hook or vertex.info.rules):
                self._judge_rules(vertex, vertex.info, is_scaled)
        for run in graph.hook_runs:
            if run.is_clip and run.vertex is not None:
                self._judge_tensor_hook(run, run.vertex, is_scaled)
        applied, self._applied = self._applied, {}
        leaves = {leaf.weight: leaf for leaf in graph.leaves} if applied else {}
        for line, inputs in applied.items():
            bypassed = [found for x in inputs if (found := graph.by_node.get(x) or leaves.get(x))]
            if bypassed and line not in self._useful:
                self._blame(line, _UNUSED, bypassed)

    def _judge_rules(self, vertex: Vertex, info: NodeInfo, is_scaled: bool) -> None:
        clips = any(map(_is_clip, info.rules))
        is_unchanged = math.isclose(math.hypot(*filter(None, vertex.sent)), vertex.received, rel_tol=1e-6)
        if clips and info.is_hook and _is_on_loss(vertex, vertex.producers, is_unchanged):
            self._blame(vertex.line, _ON_LOSS, [vertex])
        elif clips and is_scaled and info.scale is None:
            self._blame(vertex.line, _SCALED, [vertex])
        else:
            self._useful.add(vertex.line)

    def _judge_tensor_hook(self, run: HookRun, vertex: Vertex, is_scaled: bool) -> None:
        is_unchanged = run.before == run.after
        may_know_scale = any("scale" in word.lower() for word in names_used_by(run.function))
        if vertex.weight is None and _is_on_loss(vertex, [vertex], is_unchanged):
            self._blame(run.line, _ON_LOSS, [vertex])
        elif is_scaled and not is_unchanged and not may_know_scale:
            self._blame(run.line, _SCALED, [vertex])
        elif is_unchanged and (code := getattr(run.function, "__code__", None)) and _drops_its_clip(code):
            self._blame(run.line, _NOT_RETURNED, [vertex])

    def _blame(self, line: Line, words: tuple[str, str], vertices: list[Vertex]) -> None:
        if line not in self._faults:
            weights = weights_upstream(vertices) + [vertex.weight for vertex in vertices if vertex.weight]
            self.run.weights.look_up(weights)
            self._faults[line] = words, self.run.step, weights

    def conclude(self) -> Iterator[Finding]:
        has_scaled = False  # An undeclared scale is one cause, however many clips it affects.
        for line, (words, step, weights) in self._faults.items():
            if line not in self._useful and not (words is _SCALED and has_scaled):
                has_scaled |= words is _SCALED
                yield self.finding("ineffective-clip", line, step, weights, *words)


def _is_on_loss(vertex: Vertex, hooked: Sequence[Vertex | None], is_unchanged: bool) -> bool:
    """Whether the gradient that arrives here is a constant, and what is hooked is a loss."""
    if len(hooked) != 1 or (producer := hooked[0]) is None or producer.weight is not None:
        return False
    is_root = True
    for consumer in toward_loss(vertex):
        # A constant tensor has None as its producer, and a Python number has no entry at all.
        factors = consumer.producers if consumer.kind == "Mul" else consumer.producers[1:]
        is_scaling = consumer.kind in ("Mul", "Div") and (None in factors or len(consumer.producers) == 1)
        if not (consumer.kind in LINEAR or consumer.kind == SEED or is_scaling):
            return False
        is_root &= consumer.kind in (SEED, "Clone")
    if "Loss" in producer.kind or "CrossEntropy" in producer.kind:
        return True
    # A clip on an inner scalar may be deliberate, if it changes the gradient.
    return vertex.is_scalar and (is_root or is_unchanged)


def _is_clip(rule: Rule) -> bool:
    if isinstance(rule, Function):
        return sounds_like_a_clip(rule.function)
    return isinstance(rule, (ClipNorm, ClipRMS, ClipValue, Normalize))


@functools.lru_cache(maxsize=64)
def _drops_its_clip(code: CodeType) -> bool:
    lines = {Line(code.co_filename, number) for _, _, number in code.co_lines() if number}
    return any(is_discarded(line, (".clamp", ".clip")) for line in lines)
