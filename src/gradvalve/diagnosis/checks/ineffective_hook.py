"""`ineffective-clip` inside backprop: a hook on the loss, on scaled gradients, or whose result is not used."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gradvalve._torch.nodes import LINEAR, NodeInfo
from gradvalve.diagnosis.capture.events import BackwardEnded, BackwardRaised, HookApplied, Run
from gradvalve.diagnosis.capture.graph import SEED, Vertex, toward_loss, weights_upstream
from gradvalve.diagnosis.capture.tensor_hooks import CLIP_RULES, ClipRan
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line

_CLIP_WEIGHTS = (
    "call torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) between backward() and step(), or write "
    "gv.attach(optimizer, grads=gv.ClipNorm(1.0))."
)
_ON_LOSS = (
    "This hook sits on the loss, whose own gradient is a constant (1, as a rule). It never sees the gradient "
    "of {names}, so it neither clips nor normalises it.",
    "Remove it. To clip the gradients of all parameters together, " + _CLIP_WEIGHTS,
)
_UNUSED = (
    "gv.hook returns a hooked copy, and the loss is computed from the original. The gradient reaches {names} "
    "without passing the rule.",
    "Use the result, before the loss is computed: x = gv.hook(rule, x). For parameters, " + _CLIP_WEIGHTS,
)
_NOT_RETURNED = (
    "This hook computes a clipped gradient and does not return it, so {names} get it unclipped.",
    "Return the clipped gradient from the hook.",
)
_SCALED = (
    "This clip acts inside backprop, on gradients that a GradScaler has multiplied, so for {names} its limit is "
    "smaller by that factor.",
    "Multiply the limit by scaler.get_scale() in each step. Or declare the scale with gv.set_loss_scale(scaler), "
    "and clip with gv.hook or gv.nn, which heed it.",
)


class IneffectiveHook(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._faults: dict[Line, tuple[tuple[str, str], int, list[Weight]]] = {}
        self._useful: set[Line] = set()  # The lines whose rules have worked at least once.
        # The inputs of each `gv.hook` since the last backward pass.
        self._applied: dict[Line, list[Any]] = {}
        self._clips: list[ClipRan] = []  # Of the pass that is under way.

    def on_clip(self, event: ClipRan) -> None:
        self._clips.append(event)

    def on_error(self, event: BackwardRaised) -> None:
        self._clips.clear()

    def on_hook(self, event: HookApplied) -> None:
        if event.line not in self._useful:
            self._applied[event.line] = event.inputs

    def on_backward(self, event: BackwardEnded) -> None:
        graph, is_scaled = event.graph, (self.run.scale or 1) > 1
        clips, self._clips = self._clips, []
        clipping = {clip.vertex for clip in clips if clip.line is None}
        for vertex in graph.ran:
            if (info := vertex.info) is not None and (info.is_hook or info.rules):
                has_clip = vertex in clipping or any(isinstance(rule, CLIP_RULES) for rule in info.rules)
                self._judge_rules(vertex, info, has_clip, is_scaled)
        for clip in clips:
            if clip.line is not None:
                self._judge_tensor_hook(clip, clip.line)
        applied, self._applied = self._applied, {}
        leaves = {leaf.weight: leaf for leaf in graph.leaves} if applied else {}
        for line, inputs in applied.items():
            bypassed = [found for x in inputs if (found := graph.by_node.get(x) or leaves.get(x))]
            if bypassed and line not in self._useful:
                self._blame(line, _UNUSED, bypassed)

    def _judge_rules(self, vertex: Vertex, info: NodeInfo, clips: bool, is_scaled: bool) -> None:
        is_unchanged = math.isclose(math.hypot(*filter(None, vertex.sent)), vertex.received, rel_tol=1e-6)
        if clips and info.is_hook and _is_on_loss(vertex, vertex.producers, is_unchanged):
            self._blame(vertex.line, _ON_LOSS, [vertex])
        elif clips and is_scaled and info.scale is None:
            self._blame(vertex.line, _SCALED, [vertex])
        else:
            self._useful.add(vertex.line)

    def _judge_tensor_hook(self, clip: ClipRan, line: Line) -> None:
        vertex = clip.vertex
        if vertex.weight is None and _is_on_loss(vertex, [vertex], clip.before == clip.after):
            self._blame(line, _ON_LOSS, [vertex])
        elif clip.is_dropped:
            self._blame(line, _NOT_RETURNED, [vertex])
        elif self._ignores_scale(clip):
            self._blame(line, _SCALED, [vertex])

    def _ignores_scale(self, clip: ClipRan) -> bool:
        """Whether it has cut a scaled gradient hard, to a limit too small to have been multiplied by the scale."""
        scale = self.run.scale or 1
        if scale <= 1 or not (clip.before and clip.after and clip.limit):
            return False
        smallest_scaled = max(1e-3 * scale, 0 if self.run.knows_scale else 20)
        return clip.after < 0.5 * clip.before and clip.limit < smallest_scaled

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
