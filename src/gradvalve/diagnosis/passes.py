"""Runs each of the script's backward passes, measured, and runs it again where a question needs that."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradvalve._torch import watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.tensors import has_values
from gradvalve.diagnosis import dead, nonfinite, recurrent
from gradvalve.diagnosis.forward import Call
from gradvalve.diagnosis.graph import Gradients, Graph, Vertex, module_of
from gradvalve.masks import respect_masks
from gradvalve.rules import stats

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

Engine = Callable[..., Any]

# The custom Functions that are known not to wait for other ranks.
_LOCAL_FUNCTIONS = ("gradvalve.", "torch.utils.checkpoint", "torch.nn.parallel.distributed")
_PROFILE_PERIOD = 32


class Passes:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._graph: Graph | None = None

    def run(
        self,
        engine: Engine,
        roots: Any,
        seeds: Gradients,
        retain: bool,
        create: bool,
        inputs: Any,
        *more: Any,
        **options: Any,
    ) -> Any:
        """Stands in for the autograd engine."""
        session = self._session

        def go(retain: bool = retain) -> Any:
            return engine(roots, seeds, retain, create, inputs, *more, **options)

        accumulates = options.get("accumulate_grad", False)
        if not session.is_open or session.is_working:
            return go()
        if (outer := running_node()) is not None:
            return self._run_nested(go, outer, roots, seeds) if accumulates else go()
        session.stop_if_done()
        is_plain = all(isinstance(x, Tensor) for x in (*roots, *inputs)) and not watching.is_recording()
        if not is_plain or not all(type(x) is not Tensor or has_values(x) for x in seeds):
            result = go()
            session.guarded(session.after_unseen_pass)
            return result
        session.history.wants_profile = session.passes < 2 or session.passes % _PROFILE_PERIOD == 0
        through_time = functools.partial(recurrent.inspect, wants_profile=session.history.wants_profile)
        graph = Graph(session.weights, session.guarded, (nonfinite.inspect, dead.inspect, through_time))
        try:
            with self._measuring(graph):
                session.guarded(self._prepare, graph, roots, seeds, create)
                # Only a pass that has run can show whether its graph is needed a second time.
                result = go(retain=True)
            for tensor, gradient in zip(inputs, result or (), strict=False):
                session.guarded(graph.take_result, tensor, gradient)
            again = functools.partial(
                self._replay, engine, graph, roots, seeds, () if accumulates else inputs
            )
            session.guarded(session.after_pass, graph, list(roots), again)
            if not retain:
                session.guarded(_free, graph)
            return result
        finally:
            session.hooks.pass_ended()
            graph.dissolve()

    def _prepare(self, graph: Graph, roots: Sequence[Tensor], seeds: Gradients, create: bool) -> list[Vertex]:
        added = graph.add(roots, seeds, Call(self._session.sites.here(), "backward"))
        for vertex in added:
            if vertex.is_custom and not create:
                recurrent.prepare(vertex)
                self._watch_recomputation(vertex.node)
        return added

    def _watch_recomputation(self, node: Any) -> None:
        """A reentrant checkpoint builds its graph only now."""
        if watching.is_reentrant_checkpoint(node) and not isinstance(node.run_function, functools.partial):
            node.run_function = functools.partial(self._session.watch_call, node.run_function)

    def _run_nested(self, go: Callable[[], Any], outer: Any, roots: Any, seeds: Gradients) -> Any:
        graph, session = self._graph, self._session
        if graph is None or (vertex := graph.by_node.get(outer)) is None:
            return go()
        inner = session.guarded(self._prepare, graph, roots, seeds, False)
        result = go()
        if inner:
            graph.splice(vertex, inner)
        return result

    @contextlib.contextmanager
    def _measuring(self, graph: Graph) -> Iterator[None]:
        session = self._session
        before = self._graph, session.is_idle, session.is_working
        self._graph, session.is_idle, session.is_working = graph, True, False
        try:
            yield
        finally:
            self._graph, session.is_idle, session.is_working = before
            graph.unhook()

    def _replay(
        self,
        engine: Engine,
        first: Graph,
        roots: Any,
        seeds: Any,
        inputs: Any,
        with_masks: bool,
        factor: float,
    ) -> Graph | None:
        """The same pass with no effect on any `.grad`, statistic or random stream."""
        session = self._session
        if _is_one_of_many() and any(
            v.is_custom and not module_of(v).startswith(_LOCAL_FUNCTIONS) for v in first.ran
        ):
            return None
        graph = Graph(session.weights, session.guarded, (nonfinite.inspect, nonfinite.count_zeros))
        graph.swallows = True
        retained = [
            (tensor, tensor.grad) for tensor, _ in session.hooks.retained.items() if not tensor.is_leaf
        ]
        seeds = tuple(seed if factor == 1 else seed * factor for seed in seeds)
        session.is_replaying = True
        try:
            with self._measuring(graph), _counts_put_back(), _random_streams_put_back(), _silence():
                with torch.enable_grad():
                    roots = tuple(respect_masks(root) if with_masks else root for root in roots)
                session.guarded(graph.add, roots, seeds, first.ran[0].call)
                result = engine(
                    roots, seeds, True, False, inputs, allow_unreachable=True, accumulate_grad=not inputs
                )
            for tensor, gradient in zip(inputs, result or (), strict=False):
                graph.take_result(tensor, gradient)
        except Exception:  # Not every graph can be run twice.
            return None
        finally:
            session.is_replaying = False
            for tensor, gradient in retained:
                tensor.grad = gradient
        return graph


def _free(graph: Graph) -> None:
    for vertex in graph.ran:
        if vertex.node is not None:
            watching.free_saved_tensors(vertex.node)


def _is_one_of_many() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@contextlib.contextmanager
def _counts_put_back() -> Iterator[None]:
    before = [(tally, tally.read()) for tally in stats.tallies.owners()]
    try:
        yield
    finally:
        for tally, counts in before:
            tally.restart(counts.calls, counts.acted, counts.norm)


def _random_streams_put_back() -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


def _silence() -> contextlib.AbstractContextManager[Any]:
    return warnings.catch_warnings(record=True)
