"""Runs each of the script's backward passes: with a hook on every node, or, if it only repeats, with none."""

import functools
import math
import threading
from typing import Any

from torch import Tensor

from gradvalve._torch import watching
from gradvalve._torch.backward import hooks_registered, running_node
from gradvalve._torch.nodes import Gradients, Node
from gradvalve._torch.parallel import has_other_ranks
from gradvalve._torch.tensors import has_values
from gradvalve.diagnosis.capture import fused_rnn, measure
from gradvalve.diagnosis.capture.events import (
    BackwardEnded,
    BackwardRaised,
    BackwardUnseen,
    NodeRan,
    PassEnded,
    Run,
)
from gradvalve.diagnosis.capture.forward import ForwardWatcher
from gradvalve.diagnosis.capture.graph import ForwardCall, Graph, Vertex, oldest_of
from gradvalve.diagnosis.capture.pace import Outline, outline_of
from gradvalve.diagnosis.capture.replay import Engine, Pass, measuring, replay
from gradvalve.diagnosis.capture.steps import StepWatcher
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight

_MODULE_HOOK = "BackwardHookFunction"
_PASSES_THAT_NAME_ALL = 3  # Later ones name only trained weights: a script may make a new leaf at each step.
_PROFILE_PERIOD = 8  # In examined passes.
# If a fused recurrent layer multiplies the gradient's norm by this much, its timesteps are measured in any pass.
_SUSPICIOUS_GAIN = 100


def wants_profile(run: Run) -> bool:
    """Whether to measure the norm at each timestep in this pass. That is costly, so most passes skip it."""
    return run.examined_passes < 2 or run.examined_passes % _PROFILE_PERIOD == 0


class BackwardWatcher:
    def __init__(self, watch: Watch, forward: ForwardWatcher, steps: StepWatcher) -> None:
        self._watch, self._forward, self._steps = watch, forward, steps
        self._hook_count = 0  # How many hooks had been registered in the process when the last pass ended.

    def run(self, engine: Engine, roots: Any, seeds: Any, retain: bool, *more: Any, **options: Any) -> Any:
        """Takes the place of the autograd engine. `seeds` are the roots' gradients."""
        watch, (create_graph, inputs, *_) = self._watch, more

        def go(retain: bool = retain) -> Any:
            return engine(roots, seeds, retain, *more, **options)

        accumulates = options.get("accumulate_grad", False)
        if not watch.is_open or watch.thread.is_own_work:
            return go()
        if (outer := running_node()) is not None:
            return self._run_nested(go, engine, outer, roots, seeds) if accumulates else go()
        watch.stop_if_done()
        watch.resume_after_failed_step()
        is_plain = all(isinstance(x, Tensor) for x in (*roots, *inputs)) and not watching.is_recording()
        if not is_plain or not all(type(x) is not Tensor or has_values(x) for x in seeds):
            result = go()
            watch.unseen_passes += 1
            watch.guarded(watch.emit, BackwardUnseen())
            self._steps.count_pass({}, False)
            return result
        call = ForwardCall(watch.frames.user_stack(), "backward")
        this = Pass(engine, roots, seeds, () if accumulates else inputs, call, watch.run.step_calls)
        outline, loss = watch.guarded(self._begin, this, not (inputs or create_graph)) or (None, None)
        try:
            if outline is not None and watch.pace.may_skip(outline) and not measure.is_bad(loss):
                return self._run_unexamined(go, this, outline, loss, retain)
            return self._run_examined(go, this, outline, loss, retain, create_graph, inputs)
        except Exception as error:
            watch.guarded(watch.backlog.catch_up_on_all)
            watch.guarded(watch.emit, BackwardRaised(list(roots), error, call.stack[0]))
            raise
        finally:
            self._hook_count = hooks_registered()

    def _begin(self, this: Pass, is_ordinary: bool) -> tuple[Outline | None, float | None]:
        """The pass's outline, if it could be run a second time without the script noticing, and its loss."""
        watch = self._watch
        self._steps.before_pass(not this.inputs)
        has_hooks = watch.is_hooked or (self._hook_count != hooks_registered() and watch.run.passes)
        is_repeatable = is_ordinary and not (has_hooks or self._forward.has_saving_hooks or has_other_ranks())
        return outline_of(this.roots) if is_repeatable else None, _loss_of(this, watch.run.scale)

    def _run_examined(
        self, go: Engine, this: Pass, outline: Outline | None, loss: float | None, retain: bool, *more: Any
    ) -> Any:
        create_graph, inputs = more
        watch = self._watch
        graph = Graph(watch.weights, watch.guarded, self._after_node)
        try:
            with measuring(watch, graph):
                watch.guarded(self._prepare, graph, this, create_graph, inputs)
                result = go(retain=True)  # A check may ask for a replay. The graph is freed below.
            if result:
                watch.guarded(graph.take_results, inputs, result)
            is_finite = watch.guarded(self._conclude, graph, this) is not False
            norms = _norms_at(graph.leaves)
            if outline is not None:
                watch.pace.is_surprising(outline, norms.values())
                watch.guarded(watch.backlog.note_leaves, outline.leaves.values())
            watch.guarded(self._end, this, loss, norms, is_finite)
            if not retain:
                watch.guarded(graph.free_saved_tensors)
            return result
        finally:
            graph.release()

    def _run_unexamined(
        self, go: Engine, this: Pass, outline: Outline, loss: float | None, retain: bool
    ) -> Any:
        watch, arrived = self._watch, {}

        def note_arrival(leaf: Node, gradients: Gradients) -> None:
            arrived[leaf] = watch.guarded(measure.norm, gradients[0])

        # Where `.grad` is None, this pass's gradient can be read from it afterwards, which is faster than a hook.
        handles = [leaf.register_prehook(functools.partial(note_arrival, leaf)) for leaf in outline.adding]
        try:
            result = go(retain=True)
        finally:
            for handle in handles:
                handle.remove()
        watch.guarded(self._after_unexamined, this, outline, loss, arrived, retain)
        return result

    def _after_unexamined(
        self, this: Pass, outline: Outline, loss: float | None, arrived: dict[Node, Any], retain: bool
    ) -> None:
        watch, leaves = self._watch, outline.leaves
        if fresh := [node for node in leaves if node not in arrived]:
            arrived.update(zip(fresh, measure.norms([leaves[node].grad for node in fresh]), strict=True))
        norms = {watch.weights.of(leaves[node]): x for node, x in arrived.items() if x is not None}
        is_finite = True
        if watch.pace.is_surprising(outline, norms.values()):
            is_finite = self._examine_afterwards(this._replace(inputs=list(leaves.values())))
        watch.backlog.settle()
        self._end(this, loss, norms, is_finite)
        for node in () if retain else outline.saving:
            watching.free_saved_tensors(node)

    def _examine_afterwards(self, this: Pass) -> bool:
        """Runs the pass again as `autograd.grad` would, which leaves `.grad` alone."""
        watch = self._watch
        graph = Graph(watch.weights, watch.guarded, self._after_node)
        try:
            with measuring(watch, graph):
                watch.guarded(self._prepare, graph, this, False)
                inputs, options = tuple(this.inputs), {"allow_unreachable": True, "accumulate_grad": False}
                result = this.engine(this.roots, this.seeds, True, False, inputs, **options)
            graph.take_results(inputs, result)
            return self._conclude(graph, this._replace(inputs=inputs))
        finally:
            graph.release()

    def _prepare(self, graph: Graph, this: Pass, create_graph: bool, inputs: Any = ()) -> list[Vertex]:
        self._watch.backlog.catch_up_on_all()
        added = graph.add(this.roots, this.seeds, this.call, oldest_of(inputs))
        for vertex in () if create_graph else added:
            if vertex.info is not None:
                vertex.info.start_recording()
            elif vertex.is_custom:
                self._watch.is_hooked |= vertex.kind == _MODULE_HOOK
                watching.around_recomputation(vertex.node, self._forward.recompute)
        return added

    def _run_nested(self, go: Engine, engine: Engine, outer: Any, roots: Any, seeds: Gradients) -> Any:
        """A reentrant checkpoint runs a pass of its own, from inside the node `outer`."""
        graph = self._watch.graph
        if graph is None or (vertex := graph.by_node.get(outer)) is None:
            return go()
        this = Pass(engine, roots, seeds, (), ForwardCall(self._watch.frames.user_stack(), "backward"), 0)
        inner = self._watch.guarded(self._prepare, graph, this, False)
        for leaf in inner or ():
            if leaf.weight is not None and not leaf.weight.is_trained:
                leaf.is_checkpoint_input = leaf.node.variable.grad is None
        result = go()
        if inner:
            graph.splice(vertex, inner)
        return result

    def _after_node(self, vertex: Vertex, grad_inputs: Gradients, grad_outputs: Gradients) -> None:
        info = vertex.info
        if vertex.kind in fused_rnn.KINDS:
            largest = max(filter(None, vertex.sent), default=0.0)
            is_due = wants_profile(self._watch.run) or not largest < _SUSPICIOUS_GAIN * vertex.received
            if is_due and (norms := fused_rnn.timestep_norms(vertex.kind, vertex.node, grad_outputs)):
                vertex.timesteps = norms, vertex.received, False
        if info is not None and (found := info.timesteps()) is not None:
            scale = 1.0 if info.scale is None else float(info.scale.value())
            vertex.timesteps = found[0], vertex.received / scale, found[1]
        self._watch.emit(NodeRan(vertex, grad_inputs, grad_outputs))

    def _conclude(self, graph: Graph, this: Pass) -> bool:
        """Emits what an examined pass has shown. Returns False if the loss or a trained gradient is not finite."""
        watch, roots = self._watch, list(this.roots)
        weights = [leaf.weight for leaf in graph.leaves if leaf.weight is not None]
        names_all = watch.run.passes < _PASSES_THAT_NAME_ALL
        watch.weights.look_up(w for w in weights if names_all or w.is_trained or w.holder)
        loss = next((x for x in roots if x.numel() == 1 and not measure.is_finite(x)), None)
        bad = graph.bad_leaves()
        is_finite = loss is None and not bad
        if loss is None and any(weight.is_trained for weight in weights):
            bad = [v for v in bad if v.weight and (v.weight.is_trained or v.weight.was_reached)]
        for leaf in graph.leaves:
            if leaf.weight and leaf.is_reached and not (graph.returns_gradients and leaf.weight.holder):
                leaf.weight.was_reached = True
        cuts = watch.guarded(watch.lineages.after_pass, graph, roots) or []
        source = None if loss is None else watch.nan_sources.of(loss)
        again = functools.partial(replay, watch, self._forward.retained, this, graph)
        watch.emit(BackwardEnded(graph, is_finite, loss is not None, source, bad, cuts, again))
        watch.run.examined_passes += 1
        return loss is None and not bad

    def _end(self, this: Pass, loss: float | None, norms: dict[Weight, float], is_finite: bool) -> None:
        watch, run = self._watch, self._watch.run
        if run.scale:
            norms = {weight: norm / run.scale for weight, norm in norms.items()}
        thread = threading.current_thread()
        for weight in norms:
            weight.thread = thread
            weight.was_reached |= not (this.inputs and weight.holder)
        is_inside = self._steps.is_in_closure or run.step_calls != this.step_calls
        stack = this.call.stack
        watch.emit(PassEnded(stack, loss, norms, not this.inputs, is_finite, is_inside, watch.is_hooked))
        self._steps.count_pass(norms, not is_finite)


def _norms_at(leaves: list[Vertex]) -> dict[Weight, float]:
    """Without the inputs of `autograd.grad` that are no leaves, which have no number."""
    norms: dict[Weight, float] = {}
    for leaf in leaves:
        if leaf.weight is not None and leaf.weight.number and (norm := leaf.sent[0]) is not None:
            norms[leaf.weight] = math.hypot(norm, norms.get(leaf.weight, 0.0))
    return norms


def _loss_of(this: Pass, scale: float | None) -> float | None:
    """The number that the pass differentiates, if there is one."""
    total = 0.0
    for root, seed in zip(this.roots, this.seeds, strict=False):
        if (value := measure.number(root)) is None or (factor := measure.number(seed)) is None:
            return None
        total += value * factor
    return total / (scale or 1)
