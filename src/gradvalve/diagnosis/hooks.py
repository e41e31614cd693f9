"""`ineffective-clip` inside backprop: a hook on the loss, on scaled gradients, or whose result is not used."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradvalve._torch.backward import Node, running_node
from gradvalve._torch.watching import node_of
from gradvalve.diagnosis import escapes, measure, recurrent
from gradvalve.diagnosis.findings import Finding, finding, some
from gradvalve.diagnosis.graph import RESHAPES, SEED, Graph, Vertex, is_ours, weights_behind
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight
from gradvalve.rules import ClipNorm, ClipRMS, ClipValue, Normalize, Rule
from gradvalve.rules.functions import Function
from gradvalve.runner import Hook
from gradvalve.weak import ByIdentity

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_CLIP_WORDS = re.compile("clip|clamp|norm|hardtanh", re.IGNORECASE)
_CLIP_CALLS = {"clamp", "clamp_", "clip", "clip_", "clip_grad_norm_", "clip_grad_value_"}
_LINEAR = RESHAPES | {"Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Stack", SEED}
_FOR_PARAMETERS = (
    "gv.attach(optimizer, grads=gv.ClipNorm(1.0)) acts on the gradients of all parameters together."
)

_ON_LOSS = (
    "This hook sits on the loss, whose own gradient is a constant (1, as a rule). It never sees the gradient "
    "of {}, so it neither clips nor normalises it.",
    _FOR_PARAMETERS,
)
_UNUSED = (
    "gv.hook returns a hooked copy, and the loss is computed from the original. The gradient reaches {} "
    "without passing the rule.",
    "Use the result, before the loss is computed: x = gv.hook(rule, x). For parameters, " + _FOR_PARAMETERS,
)
_NOT_RETURNED = (
    "This hook computes a clipped gradient and does not return it, so {} get it unclipped.",
    "Return the clipped gradient from the hook.",
)
_SCALED = (
    "This clip acts inside backprop, on gradients that a GradScaler has multiplied, so for {} its limit is "
    "smaller by that factor.",
    "Declare the scale with gv.set_loss_scale(scaler), and clip with gv.hook or gv.nn, which heed it.",
)


@dataclasses.dataclass
class _Fault:
    words: tuple[str, str]
    step: int
    weights: list[Weight]


class _TensorHook:
    """A user's `register_hook` function, watched. It stays silent while a pass is run again."""

    def __init__(self, hooks: "Hooks", function: Callable[..., Any], line: Line) -> None:
        functools.update_wrapper(self, function, updated=())
        self._hooks, self._function, self.line = hooks, function, line
        self.is_clip = _sounds_like_a_clip(function)
        self._calls_a_clip = not _CLIP_CALLS.isdisjoint(_words_of(function))
        self.before: float | None = None
        self.after: float | None = None

    def __call__(self, gradient: Any) -> Any:
        session = self._hooks.session
        if session.is_replaying:
            return None
        if not session.is_open or not isinstance(gradient, Tensor):
            return self._function(gradient)
        self.before = session.guarded(measure.norm, gradient)
        result = self._function(gradient)
        # One that returns nothing new is a logger, unless it calls a clip.
        if self._calls_a_clip or (isinstance(result, Tensor) and result is not gradient):
            session.guarded(self._hooks.note_run, self, gradient if result is None else result)
        return result


class Hooks:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self._faults: dict[Line, _Fault] = {}
        self._useful: set[Line] = set()
        self._made: dict[Line, list[Any]] = {}
        self._runs: list[tuple[_TensorHook, Node]] = []
        self._shrunk: set[Node] = set()
        self.retained: ByIdentity[bool] = ByIdentity()
        self.culprit: Line | None = None

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _TensorHook(self, function, self.session.sites.here()[0])

    def note_run(self, hook: _TensorHook, result: Tensor) -> None:
        before = hook.before
        after = hook.after = measure.norm(result)
        node = running_node()
        self._runs.append((hook, node))
        if measure.is_bad(after) and not measure.is_bad(before):
            self.culprit = hook.line
        elif before is not None and after is not None and after < 0.99 * before:
            self._shrunk.add(node)

    def has_shrunk(self, node: Node) -> bool:
        return node in self._shrunk

    def note_made(self, inputs: list[Tensor], outputs: list[Tensor], line: Line) -> None:
        node = node_of(outputs[0]) if outputs else None
        if (
            line not in self._useful
            and type(node).__name__ == f"{Hook.__name__}Backward"
            and hasattr(node, "passage")
        ):
            self._made[line] = [node_of(tensor) or self.session.weights.of(tensor) for tensor in inputs]

    def judge(self, graph: Graph) -> None:
        scale = self.session.scale
        is_scaled = scale is not None and scale > 1
        for vertex in graph.ran:
            if not vertex.is_custom:
                continue
            if is_ours(vertex, "Hook"):
                passage = vertex.node.passage
                rules, declared = passage.rules, passage.scale
                sent = math.hypot(*filter(None, vertex.sent))
                is_unchanged = math.isclose(sent, vertex.received, rel_tol=1e-6)
                if _is_on_loss(vertex, vertex.sources, is_unchanged) and any(_is_clip(r) for r in rules):
                    self._blame(vertex.line, _ON_LOSS, [vertex])
                    continue
            elif (direction := recurrent.direction_of(vertex)) is not None:
                rules, declared = (*direction.gate_rules, *direction.state_rules), direction.scale
            else:
                continue
            self.session.history.count_rules(rules, vertex.line)
            if is_scaled and declared is None and any(_is_clip(rule) for rule in rules):
                self._blame(vertex.line, _SCALED, [vertex])
            else:
                self._useful.add(vertex.line)
        self._judge_tensor_hooks(graph, is_scaled)
        self._judge_unused(graph)

    def pass_ended(self) -> None:
        self._runs.clear()
        self._shrunk.clear()
        self.culprit = None

    def _judge_tensor_hooks(self, graph: Graph, is_scaled: bool) -> None:
        for hook, node in self._runs:
            if (vertex := graph.by_node.get(node)) is None:
                continue
            is_unchanged = hook.before == hook.after
            if hook.is_clip:
                self.session.history.count("register_hook", hook.line, 1, not is_unchanged)
            if hook.is_clip and vertex.weight is None and _is_on_loss(vertex, [vertex], is_unchanged):
                self._blame(hook.line, _ON_LOSS, [vertex])
            elif hook.is_clip and is_scaled and not is_unchanged and not _may_know_scale(hook._function):
                self._blame(hook.line, _SCALED, [vertex])
            elif is_unchanged and _drops_its_clip(getattr(hook._function, "__code__", None)):
                self._blame(hook.line, _NOT_RETURNED, [vertex])

    def _judge_unused(self, graph: Graph) -> None:
        made, self._made = self._made, {}
        leaves = {leaf.weight: leaf for leaf in graph.leaves} if made else {}
        for line, sources in made.items():
            bypassed = [vertex for x in sources if (vertex := graph.by_node.get(x) or leaves.get(x))]
            if bypassed and line not in self._useful:
                self._blame(line, _UNUSED, bypassed)

    def _blame(self, line: Line, words: tuple[str, str], vertices: list[Vertex]) -> None:
        if line not in self._faults:
            weights = weights_behind(vertices) + [vertex.weight for vertex in vertices if vertex.weight]
            self.session.weights.look_up(weights)
            self._faults[line] = _Fault(words, self.session.step, weights)

    def conclude(self) -> list[Finding]:
        found, seen = [], set()
        for line, fault in self._faults.items():
            # An undeclared scale is one cause, however many clips it spoils.
            if line not in self._useful and not (fault.words is _SCALED and fault.words in seen):
                seen.add(fault.words)
                names, (message, fix) = self.session.weights.names(fault.weights), fault.words
                found.append(
                    finding("ineffective-clip", line, fault.step, names, message.format(some(names)), fix)
                )
        return found


def _is_on_loss(vertex: Vertex, hooked: Sequence[Vertex | None], is_unchanged: bool) -> bool:
    """Whether the gradient that arrives here is a constant, and what is hooked is a loss."""
    if len(hooked) != 1 or (source := hooked[0]) is None or source.weight is not None:
        return False
    path = [user for user, _ in vertex.users]
    for user in path:
        is_scaling = user.kind in ("Mul", "Div") and None in (
            *user.sources[1:],
            *user.sources[: user.kind == "Mul"],
        )
        if not (
            user.kind in _LINEAR or is_scaling or (user.kind in ("Mul", "Div") and len(user.sources) == 1)
        ):
            return False
        path += [further for further, _ in user.users if further not in path]
    if "Loss" in source.kind or "CrossEntropy" in source.kind:
        return True
    # A clip between two scalars may be meant as it is written, if it does anything.
    is_root = all(user.kind in (SEED, "Clone") for user in path)
    return vertex.is_scalar and (is_root or is_unchanged)


def _is_clip(rule: Rule) -> bool:
    if isinstance(rule, Function):
        return _sounds_like_a_clip(rule.function)
    return isinstance(rule, (ClipNorm, ClipRMS, ClipValue, Normalize))


def _words_of(function: Any) -> list[str]:
    function = function.func if isinstance(function, functools.partial) else function
    code = getattr(function, "__code__", None)
    words = [getattr(function, "__name__", type(function).__name__)]
    return words if code is None else [*words, *code.co_names, *code.co_freevars]


def _sounds_like_a_clip(function: Any) -> bool:
    return any(_CLIP_WORDS.search(word) for word in _words_of(function))


@functools.lru_cache(maxsize=64)
def _drops_its_clip(code: CodeType | None) -> bool:
    if code is None:
        return False
    lines = {Line(code.co_filename, number) for _, _, number in code.co_lines() if number}
    return any(escapes.is_discarded(line, (".clamp", ".clip")) for line in lines)


def _may_know_scale(function: Any) -> bool:
    return any("scale" in word.lower() for word in _words_of(function))
