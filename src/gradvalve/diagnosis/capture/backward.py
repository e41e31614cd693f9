"""Runs each of the script's backward passes with a hook on every node, and replays it if a check asks."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradvalve._torch import watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.nodes import Gradients
from gradvalve._torch.tensors import has_values, random_state_restored
from gradvalve.diagnosis.capture import fused_rnn, measure
from gradvalve.diagnosis.capture.events import BackwardEnded, BackwardUnseen, NodeRan, Run
from gradvalve.diagnosis.capture.forward import ForwardWatcher
from gradvalve.diagnosis.capture.graph import ForwardCall, Graph, Vertex
from gradvalve.diagnosis.capture.steps import StepWatcher
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.engine.stats import counts_restored
from gradvalve.masks.respect import respect_masks

Engine = Callable[..., Any]

# PyTorch's custom Functions that do not wait for other ranks, so that one rank can replay them.
_LOCAL_FUNCTIONS = ("torch.utils.checkpoint", "torch.nn.parallel.distributed")
_PASSES_THAT_NAME_ALL = 3  # Later ones name only trained weights: a script may make a new leaf at each step.
_PROFILE_PERIOD = 32
# If a fused recurrent layer multiplies the gradient's norm by this much, its timesteps are measured in any pass.
_SUSPICIOUS_GAIN = 100


def wants_profile(run: Run) -> bool:
    """Whether to measure the norm at each timestep in this pass. That is costly, so most passes skip it."""
    return run.passes < 2 or run.passes % _PROFILE_PERIOD == 0


class BackwardWatcher:
    def __init__(self, watch: Watch, forward: ForwardWatcher, steps: StepWatcher) -> None:
        self._watch, self._forward, self._steps = watch, forward, steps

    def run(self, engine: Engine, roots: Any, seeds: Any, retain: bool, *more: Any, **options: Any) -> Any:
        """Takes the place of the autograd engine. `seeds` are the roots' gradients."""
        watch, (create_graph, inputs, *_) = self._watch, more

        def go(retain: bool = retain) -> Any:
            return engine(roots, seeds, retain, *more, **options)

        accumulates = options.get("accumulate_grad", False)
        if not watch.is_open or watch.thread.is_own_work:
            return go()
        if (outer := running_node()) is not None:
            return self._run_nested(go, outer, roots, seeds) if accumulates else go()
        watch.stop_if_done()
        is_plain = all(isinstance(x, Tensor) for x in (*roots, *inputs)) and not watching.is_recording()
        if not is_plain or not all(type(x) is not Tensor or has_values(x) for x in seeds):
            result = go()
            watch.unseen_passes += 1
            watch.guarded(watch.emit, BackwardUnseen())
            self._steps.count_pass([], False)
            return result
        graph = Graph(watch.weights, watch.guarded, self._after_node)
        try:
            with self._measuring(graph):
                watch.guarded(self._prepare, graph, roots, seeds, create_graph)
                result = go(retain=True)  # A check may ask for a replay. The graph is freed below.
            if result:
                watch.guarded(graph.take_results, inputs, result)
            returned = () if accumulates else inputs
            replay = functools.partial(self._replay, engine, graph, roots, seeds, returned)
            watch.guarded(self._after_pass, graph, list(roots), replay)
            if not retain:
                watch.guarded(graph.free_saved_tensors)
            return result
        finally:
            graph.release()

    def _prepare(self, graph: Graph, roots: Sequence[Tensor], seeds: Any, create_graph: bool) -> list[Vertex]:
        added = graph.add(roots, seeds, ForwardCall(self._watch.frames.user_stack(), "backward"))
        for vertex in () if create_graph else added:
            if vertex.info is not None:
                vertex.info.start_recording()
            elif vertex.is_custom:
                watching.around_recomputation(vertex.node, self._forward.recompute)
        return added

    def _run_nested(self, go: Callable[[], Any], outer: Any, roots: Any, seeds: Gradients) -> Any:
        """A reentrant checkpoint runs a pass of its own, from inside the node `outer`."""
        graph = self._watch.graph
        if graph is None or (vertex := graph.by_node.get(outer)) is None:
            return go()
        inner = self._watch.guarded(self._prepare, graph, roots, seeds, False)
        for leaf in inner or ():
            if leaf.weight is not None and not leaf.weight.is_trained:
                leaf.is_checkpoint_input = leaf.node.variable.grad is None
        result = go()
        if inner:
            graph.splice(vertex, inner)
        return result

    @contextlib.contextmanager
    def _measuring(self, graph: Graph) -> Iterator[None]:
        watch, thread = self._watch, self._watch.thread
        before = watch.graph, thread.is_paused, thread.is_own_work
        watch.graph, thread.is_paused, thread.is_own_work = graph, True, False
        try:
            with watch.frames.calling_backward():
                yield
        finally:
            watch.graph, thread.is_paused, thread.is_own_work = before
            graph.unhook()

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

    def _after_pass(self, graph: Graph, roots: list[Tensor], replay: Any) -> None:
        watch, weights = self._watch, [leaf.weight for leaf in graph.leaves if leaf.weight is not None]
        watch.weights.look_up(w for w in weights if w.is_trained or watch.run.passes < _PASSES_THAT_NAME_ALL)
        loss = next((x for x in roots if x.numel() == 1 and not measure.is_finite(x)), None)
        bad = graph.bad_leaves()
        is_finite = loss is None and not bad
        if loss is None and any(weight.is_trained for weight in weights):
            bad = [v for v in bad if v.weight and (v.weight.is_trained or v.weight.was_reached)]
        for leaf in graph.leaves:
            if leaf.weight and leaf.is_reached:
                leaf.weight.was_reached = True
        cuts = watch.guarded(watch.lineages.after_pass, graph, roots) or []
        source = None if loss is None else watch.nan_sources.of(loss)
        watch.emit(BackwardEnded(graph, is_finite, loss is not None, source, bad, cuts, replay))
        self._steps.count_pass(graph.leaves, loss is not None or bool(bad))

    def _replay(
        self, engine: Engine, first: Graph, roots: Any, seeds: Any, inputs: Any, masked: bool, factor: float
    ) -> Graph | None:
        """Runs the pass `first` again, with no effect on any `.grad`, rule statistic or random generator."""
        custom = (v for v in first.ran if v.is_custom and v.info is None)
        if _has_other_ranks() and not all(v.backward_module.startswith(_LOCAL_FUNCTIONS) for v in custom):
            return None
        graph = Graph(self._watch.weights, self._watch.guarded, _count_zeros)
        graph.is_replay = True
        retained = [(x, x.grad) for x, _ in self._forward.retained.items() if not x.is_leaf]
        seeds = tuple(seed if factor == 1 else seed * factor for seed in seeds)
        leaves = (leaf.weight.tensor() for leaf in first.leaves if leaf.weight is not None)
        same_random = random_state_restored({x.device for x in (*roots, *leaves) if x is not None})
        try:
            with self._measuring(graph), counts_restored(), same_random, warnings.catch_warnings(record=True):
                with torch.enable_grad():
                    roots = tuple(respect_masks(root) if masked else root for root in roots)
                self._watch.guarded(graph.add, roots, seeds, first.ran[0].call)
                options = {"allow_unreachable": True, "accumulate_grad": not inputs}
                result = engine(roots, seeds, True, False, inputs, **options)
            graph.take_results(inputs, result or ())
        except Exception:  # Not every graph can be run twice.
            return None
        finally:
            for tensor, gradient in retained:
                tensor.grad = gradient
        return graph


def _count_zeros(vertex: Vertex, sent: Gradients, received: Gradients) -> None:
    vertex.adds_zeros = _most_zeros(sent) > _most_zeros(received) + 1e-12


def _most_zeros(gradients: Gradients) -> float:
    readable = (data for data in map(measure.values, gradients) if data is not None)
    return max((1 - int(data.count_nonzero()) / data.numel() for data in readable), default=0.0)


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
