"""The operators that start mask tracking in a traced backward pass, and connect its masks to the carriers.

Their kernels run only while AOTAutograd traces. The region's inputs and outputs are left as they are, so that
their aliasing is too: `enter_region` and `leave_region` only make side branches of the autograd graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradvalve._torch.compiling import run_last
from gradvalve._torch.nodes import Node, kind_of
from gradvalve._torch.operators import operator
from gradvalve._torch.steps import is_tracing_a_step
from gradvalve._torch.tensors import base_of, is_symbolic, transform_levels
from gradvalve.masks.compiled import carriers
from gradvalve.masks.compiled.mode import TracedPass
from gradvalve.masks.mode import masks_suspended
from gradvalve.masks.passes import track_masks
from gradvalve.masks.store import MaskInfo

_GRAPH_INPUTS = (
    "NoneType",
    "Error",
)  # The kinds of node that AOTAutograd gives to a leaf and to any other input.
HAS_CARRIER = "gradvalve.has_carrier"  # In the metadata of the node of an input whose mask leaves the region.


class _Enter(torch.autograd.Function):
    """Its backward runs last, and gives each input's carrier the mask of that input's whole gradient."""

    @staticmethod
    def forward(ctx: Any, arrived: list[Tensor | None], *input_carriers: Tensor) -> Tensor:
        ctx.arrived, ctx.carriers = arrived, input_carriers
        return input_carriers[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        store, codes = TracedPass.running().store, []
        with masks_suspended(()):
            for gradient, carrier in zip(ctx.arrived, ctx.carriers, strict=True):
                info = None if gradient is None else store.read(gradient)
                codes.append(carriers.encode(info or MaskInfo(), carrier))
        return None, *codes


@operator("enter_region", "Tensor[] inputs, Tensor[] carriers", "Tensor")
def enter_region(inputs: list[Tensor], input_carriers: list[Tensor]) -> Tensor:
    arrived: list[Tensor | None] = [None] * len(inputs)
    for position, tensor in enumerate(inputs):
        # AOTAutograd makes inputs that overlap into views of one, and a view gets only a part of its gradient.
        if tensor.requires_grad and base_of(tensor) is None:
            tensor.register_hook(lambda gradient, position=position: arrived.__setitem__(position, gradient))
    with torch.enable_grad():
        token = _Enter.apply(arrived, *input_carriers)
    node: Node = token.grad_fn
    if node is not None:
        run_last(node)
        edges: list[Any] = [get_gradient_edge(x) for x in inputs if x.requires_grad]
        node.metadata["gradvalve.inputs"] = edges  # A leaf does not keep its node alive.
        for edge in edges:
            edge.node.metadata[HAS_CARRIER] = True
    return token


class _Leave(torch.autograd.Function):
    """Its backward runs first. The engine adds its results to the outputs' gradients, which thereby get their masks."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.outputs = [(tensor.dtype, tensor.shape) for tensor in tensors[:count]]
        ctx.others = len(tensors) - count
        token = torch.zeros((), dtype=carriers.DTYPE, device=tensors[0].device)
        return *map(carriers.carrier_for, tensors[:count]), token

    @staticmethod
    def backward(ctx: Any, *codes: Tensor) -> tuple[Tensor | None, ...]:
        owner, markers = TracedPass.running(), []
        assert isinstance(owner, TracedPass)
        with masks_suspended(()):
            owner.outer_loss = codes[-1] == carriers.LOSS_IS_FINITE, codes[-1] == carriers.LOSS_IS_NOT_FINITE
            for (dtype, shape), code in zip(ctx.outputs, codes, strict=False):
                markers.append(code.new_zeros(shape, dtype=dtype))
                owner.arriving[id(markers[-1])] = carriers.decode(code)
        return None, *markers, *[None] * ctx.others


@operator(
    "leave_region",
    "Tensor[] outputs, bool[] by_base, Tensor[] others, Tensor? loss, str sources",
    "Tensor[]",
)
def leave_region(
    outputs: list[Tensor], by_base: list[bool], others: list[Tensor], loss: Tensor | None, sources: str
) -> list[Tensor]:
    """A carrier for each output or its base, and a last one for the loss. `sources` only keys the compilers' caches."""
    targets: list[Any] = [base_of(x) if is_base else x for x, is_base in zip(outputs, by_base, strict=True)]
    # Dynamo's examples do not show for certain which inputs are written to. One that is not keeps its own mask.
    targets = [x.detach() if kind_of(x.grad_fn) in _GRAPH_INPUTS else x for x in targets]
    with torch.enable_grad():
        made = _Leave.apply(len(targets), *targets, *others)
    track_masks(made[-1], loss=loss, pass_type=TracedPass)
    return list(made)


def track_traced(tensor: Tensor, *, is_loss: bool = False) -> None:
    """For a pass that runs inside the region, as that of `torch.func.grad` does."""
    if (
        is_tracing_a_step()
    ):  # The backward operator of a scan follows masks through all the steps, in nested.py.
        return
    is_traced = is_symbolic(transform_levels(tensor)[-1])
    track_masks(tensor, loss=tensor if is_loss else None, pass_type=TracedPass if is_traced else None)


@operator("track_masks", "Tensor tensor, bool is_loss", "Tensor")
def tracked(tensor: Tensor, is_loss: bool) -> Tensor:
    result = tensor.clone()
    track_traced(result, is_loss=is_loss)
    return result
