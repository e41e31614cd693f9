"""Runs a backward pass a second time for a check, with no effect on the script."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.nodes import Gradients
from gradvalve._torch.parallel import has_other_ranks
from gradvalve._torch.tensors import random_state_restored
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure, side_effects
from gradvalve.diagnosis.capture.graph import ForwardCall, Graph, Vertex
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.engine.stats import counts_restored
from gradvalve.masks.respect import respect_masks

Engine = Callable[..., Any]

# PyTorch's custom Functions that do not wait for other ranks, so that one rank can replay them.
_LOCAL_FUNCTIONS = ("torch.utils.checkpoint", "torch.nn.parallel.distributed")


class Pass(NamedTuple):
    """One call of the autograd engine."""

    engine: Engine
    roots: Sequence[Tensor]
    seeds: Gradients
    inputs: Sequence[Tensor]  # Those whose gradients it returns. Empty if it adds to `.grad`.
    call: ForwardCall
    step_calls: int  # `Run.step_calls` when it began.


@contextlib.contextmanager
def measuring(watch: Watch, graph: Graph) -> Iterator[None]:
    """For the length of a pass whose nodes `graph` hooks."""
    thread = watch.thread
    before = watch.graph, thread.is_paused, thread.is_own_work
    watch.graph, thread.is_paused, thread.is_own_work = graph, True, False
    try:
        with watch.frames.calling_backward():
            yield
    finally:
        watch.graph, thread.is_paused, thread.is_own_work = before
        graph.unhook()


def replay(
    watch: Watch, retaining: WeakIdDict[bool], this: Pass, first: Graph, masked: bool, factor: float
) -> Graph | None:
    """Runs the pass `first` again, with no effect on any `.grad`, buffer, rule statistic or random generator."""
    custom = (v for v in first.ran if v.is_custom and v.info is None)
    if has_other_ranks() and not all(v.backward_module.startswith(_LOCAL_FUNCTIONS) for v in custom):
        return None
    graph = Graph(watch.weights, watch.guarded, _count_zeros)
    graph.is_replay = True
    retained = [(x, x.grad) for x, _ in retaining.items() if not x.is_leaf]
    seeds = tuple(seed if seed is None or factor == 1 else seed * factor for seed in this.seeds)
    leaves = (leaf.weight.tensor() for leaf in first.leaves if leaf.weight is not None)
    same_random = random_state_restored({x.device for x in (*this.roots, *leaves) if x is not None})
    try:
        with (
            measuring(watch, graph),
            counts_restored(),
            same_random,
            side_effects.undone(),
            warnings.catch_warnings(record=True),
        ):
            with torch.enable_grad():
                roots = tuple(respect_masks(root) if masked else root for root in this.roots)
            watch.guarded(graph.add, roots, seeds, this.call)
            options = {"allow_unreachable": True, "accumulate_grad": not this.inputs}
            result = this.engine(roots, seeds, True, False, this.inputs, **options)
        graph.take_results(this.inputs, result or ())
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
