"""Puts the outcome of a flow back where its tensors came from: `.grad`, or an optimizer's state."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from gradvalve.kernels.program import Op, span
from gradvalve.rules import shards, storage
from gradvalve.rules.flow import Flow


def transform_gradients(
    weights: list[Tensor], work: Callable[[Flow], object], neighbours: list[Tensor] | None = None
) -> None:
    """Replaces each `.grad`, after all of `work` has succeeded. Those of `neighbours` are left as they are."""
    gradients = [cast(Tensor, weight.grad) for weight in weights]
    others = [weight.grad for weight in neighbours or () if weight.grad is not None]
    # A gradient made with create_graph=True keeps its graph, and the rule becomes part of it.
    with torch.set_grad_enabled(any(gradient.requires_grad for gradient in gradients)):
        flow = Flow(gradients)
        work(flow)
        write_back(flow, gradients, lambda i, result: setattr(weights[i], "grad", result), others)


def write_back(
    flow: Flow, tensors: list[Tensor], assign: Callable[[int, Tensor], None], others: list[Tensor]
) -> None:
    """In place, which DDP's buckets need; a tensor that cannot be written to is replaced through `assign`."""
    if flow.is_untouched:
        if flow.templates is not tensors:
            for i, (tensor, summed) in enumerate(zip(tensors, flow.templates, strict=True)):
                if shards.is_pending_sum(tensor):  # Or the optimizer would communicate again.
                    assign(i, summed)
        return
    shared = _sharing_memory([*tensors, *others])
    tracked = torch.is_grad_enabled()
    if not shared and not tracked and storage.all_ordinary(tensors):
        flow.finish(Op("store", (tensors,)))
        return
    writable = [storage.is_writable(t) and i not in shared and not tracked for i, t in enumerate(tensors)]
    if all(writable):
        flow.finish(Op("store", ([storage.values(tensor) for tensor in tensors],)))
        return
    for i, (tensor, result) in enumerate(zip(tensors, flow.results(), strict=True)):
        if writable[i]:
            tensor.copy_(result)
        else:
            assign(i, result)


def _sharing_memory(tensors: list[Tensor]) -> set[int]:
    """Positions of those that may overlap themselves or one another, as `autograd.grad`'s results can."""
    shared, spans = set(), []
    for i, whole in enumerate(tensors):
        tensor = shards.local(whole)
        if tensor.layout is not torch.strided or not tensor.numel():
            continue
        extent = span(tensor) * tensor.itemsize
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            if extent != tensor.nbytes or any(size > 1 and not stride for size, stride in steps):
                shared.add(i)
        spans.append((tensor.data_ptr(), extent, i))
    furthest, owner = 0, 0
    for start, extent, i in sorted(spans):
        if start < furthest:
            shared |= {i, owner}
        if start + extent > furthest:
            furthest, owner = start + extent, i
    return shared
