"""What is known of each kind of autograd node, for masks and for the doctor, and how to look into one.

A node's *kind* is its class name without the suffix: "Mul" for MulBackward0. A kind that no set names is treated
conservatively: leaving one out can cost a repair or a finding, but never gives a wrong gradient.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

Node = Any
Gradients = Sequence[Tensor | None]  # What a node is given, or returns.


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


LEAF = "AccumulateGrad"
CUSTOM = ""  # The kind of any autograd.Function written in Python, whatever its name.
FUNCTIONS = frozenset({CUSTOM, "CppFunction"})  # Any autograd.Function, in Python or in C++.
# The node does not tell which operation ran. CopySlices stands for any in-place operation on a view.
OPAQUE = FUNCTIONS | {"CopySlices"}

# Operations that move elements without changing them.
VIEWS = _kinds("View UnsafeView ReshapeAlias")
RESHAPES = VIEWS | _kinds("Squeeze Unsqueeze")  # These keep the row-major order.
PERMUTATIONS = _kinds("T Transpose Permute Squeeze Unsqueeze Alias Clone")
REARRANGEMENTS = VIEWS | PERMUTATIONS  # Each element appears once in the result.
JOINS = _kinds("Cat Stack")
SLICINGS = _kinds("Split SplitWithSizes Unbind Slice Select")
MOVES = REARRANGEMENTS | JOINS | _kinds("AsStrided ToCopy Expand Slice Select Index IndexSelect Gather")
MOVES |= _kinds("Split SplitWithSizes Unbind")
# These write into their first input, whose other elements stay where they are.
SCATTERS = _kinds("IndexPut IndexPutImpl IndexFill IndexAdd IndexCopy MaskedScatter Put Scatter ScatterAdd")
SCATTERS |= _kinds("SliceScatter SelectScatter")
FILLS = _kinds("MaskedFill IndexFill ConstantPadNd")  # These write a constant among the elements.
MERGES = _kinds("Where IndexPut Scatter Cat")  # These are fills if one of their inputs is a constant.

# Arithmetic. Each addition comes with the number of its leading inputs that are terms.
ADDITIONS = {"Add": 2, "Sub": 2, "Rsub": 2, "Baddbmm": 1, "Addmm": 1, "Addcmul": 1}
LINEAR = REARRANGEMENTS | _kinds("Add Sub Neg Sum Mean ToCopy Stack")
# For each factor of a matrix product, the dimension of the result that each of its dimensions becomes.
MATRIX_PRODUCTS: dict[str, tuple[Sequence[int | None], ...]] = {
    "Dot": ([None], [None]),
    "Mv": ([0, None], [None]),
    "Mm": ([0, None], [None, 1]),
    "Bmm": ([0, 1, None], [0, None, 2]),
}
ADDED_PRODUCTS = {"Addmv": "Mv", "Addmm": "Mm", "Baddbmm": "Bmm"}  # A first input plus this product.
PRODUCTS = frozenset({"Mul", *MATRIX_PRODUCTS})
# The fused kernels of `scaled_dot_product_attention`. A bias that can be differentiated is their fourth input.
ATTENTIONS = _kinds("ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention")
ATTENTIONS |= _kinds("ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention")
ATTENTIONS |= _kinds("ScaledDotProductFusedAttentionOverrideable")
# The norm layers that are one node. Those of cuDNN and MIOpen may be in evaluation mode.
ROW_NORMS = _kinds("NativeLayerNorm FusedRmsNorm")
LIBRARY_BATCH_NORMS = _kinds("CudnnBatchNorm MiopenBatchNorm")
# Their forward kernel computes the gradient, and the node only scales it.
PRECOMPUTED = _kinds("CudnnCtcLoss MiopenCtcLoss")
SOFTMAXES = _kinds("Softmax SafeSoftmax")
EXPONENTIALS = SOFTMAXES | _kinds("Exp Exp2")
# These give a −inf input no weight. The argument of the exponential in their backward then has this value.
LOG_SUMS = {"Logsumexp": -math.inf, "Logaddexp": math.inf, "Logaddexp2": math.inf}
# Element-wise with reduction="none".
LOSSES = _kinds("MseLoss HuberLoss SmoothL1Loss SoftMarginLoss")
LOSSES |= _kinds("BinaryCrossEntropy BinaryCrossEntropyWithLogits")
# These work along the dimensions that they save, and treat the others as a batch.
ALONG_DIMS = _kinds("Sum Mean Nansum Prod Amax Amin Max Min Var Std Logsumexp Norm LinalgVectorNorm")
ALONG_DIMS |= _kinds("LinalgCross Softmax LogSoftmax Cumsum Cumprod Median Roll Flip Sort Topk")
ALONG_DIMS |= _kinds("Select Slice Cat Unbind Split SplitWithSizes")
# Finite inputs give no infinite result, overflow and a zero divisor aside.
FINITE_RESULT = PRODUCTS | SOFTMAXES | set(LOG_SUMS) | _kinds("Div Sqrt Acos Asin Acosh Hypot Atan2 Abs Norm")
FINITE_RESULT |= _kinds("LinalgVectorNorm Addmm Baddbmm Addcmul Convolution LogSoftmax Tanh Sigmoid Softplus")
FINITE_RESULT |= _kinds("LogSigmoid Relu LeakyRelu Elu Gelu Silu Sin Cos Linear") | ATTENTIONS
# The result may be 0, but never less.
NEVER_NEGATIVE = _kinds("Abs Sqrt Hypot Norm LinalgVectorNorm Std Var Cdist Pdist Relu")
# Their backward multiplies by triangular factors, whose zeros look like those of any variable.
TRIANGULAR_FACTORS = _kinds("Cholesky LinalgCholeskyEx LinalgQr LinalgLu LinalgLuFactorEx LinalgLuSolve")
# Finite inputs give no infinite slope, so only too large a gradient makes the backward pass overflow.
FINITE_SLOPE = _kinds("ToCopy Mm Addmm Bmm Mul Add Sub Sum Mean Convolution MseLoss Embedding NllLoss")
FINITE_SLOPE |= _kinds("LogSoftmax Softmax Expand View T") | {LEAF}

# Operations that choose among their inputs by comparing them.
CLAMPS = _kinds("Clamp ClampMin ClampMax")
EXTREMA = _kinds("Maximum Minimum Max Min Amax Amin Aminmax Median ForeachMaximum ForeachMinimum")
INDEXED_REDUCTIONS = _kinds("ScatterReduce IndexReduce")  # Only with reduce="amax" or "amin".
NAN_DROPPERS = _kinds("Nansum Nanmedian NanToNum Fmax Fmin")  # These choose by whether an input is NaN.

# Operations with a zero derivative, everywhere or in places.
# Each step function comes with the name of gradvalve's straight-through form, if there is one.
STEP_FUNCTIONS = dict(Round="round", Floor="floor", Ceil="ceil", Sign="sign", Sgn="sign", Trunc="")
SAMPLERS = _kinds("Normal Bernoulli Poisson")
SHRINKS = _kinds("Softshrink Hardshrink")
QUANTISERS = _kinds("FakeQuantizePerTensorAffineCachemask FakeQuantizePerChannelAffineCachemask")
FLAT_BELOW = _kinds("Relu Threshold ClampMin Maximum Fmax Exp Softplus Elu Gelu Silu Hardswish")
FLAT_ABOVE = _kinds("ClampMax Minimum Fmin")
# Flat at both ends. Each with a tensor that the node saves, and that tensor's value in the middle.
SIGMOIDS = {"Sigmoid": ("result", 0.5), "Tanh": ("result", 0), "Hardsigmoid": ("self", 0), "Erf": ("self", 0)}

# Element-wise, though PyTorch does not tag them `pointwise`, or not in every release.
_UNTAGGED = SHRINKS | QUANTISERS | _kinds("Alias Celu Clone Complex Conj CopyBackwards Elu Expand Fill Gelu")
_UNTAGGED |= _kinds("Hardsigmoid Hardswish Hardtanh LeakyRelu LogSigmoid Mish MaskedFill NativeDropout")
_UNTAGGED |= _kinds("NegView Polar PreluKernel RreluWithNoise RreluWithNoiseFunctional Rsub Softplus")
_UNTAGGED |= _kinds("Threshold ToCopy Tril Triu Zero FakeQuantizePerTensorAffineCachemaskTensorQparams")


def kind_of(node: Node) -> str:
    return CUSTOM if isinstance(node, BackwardCFunction) else name_of_node(node.__class__)


@functools.lru_cache(maxsize=1024)
def name_of_node(node_type: type) -> str:
    """Gives "Mul" for MulBackward0, and also for the node of a custom Function called Mul."""
    name, _, overload = node_type.__name__.rpartition("Backward")
    return name if name and (overload.isdigit() or not overload) else node_type.__name__


@functools.cache
def is_pointwise(name: str) -> bool:
    """For a kind of node, or the name of an ATen operator."""
    if name in ("Max", "Min"):  # The element-wise overloads of these operators make other nodes.
        return False
    operator = getattr(torch.ops.aten, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower(), None)
    overloads: Any = getattr(operator, "overloads", tuple)()
    return name in _UNTAGGED or any(torch.Tag.pointwise in getattr(operator, one).tags for one in overloads)


def writes_a_number(node: Node) -> bool:
    """Whether it is `scatter` with a Python number as the value."""
    return type(node).__name__ == "ScatterBackward1"


def constant_exponent(node: Node) -> Any:
    """The exponent of a Pow node, or None if that is a tensor."""
    return saved(node, "exponent") if type(node).__name__ == "PowBackward0" else None


def function_of(node: Node) -> type | None:
    """The custom Function that made this node."""
    return getattr(node, "_forward_cls", None)


def is_compiled_node(node: Node) -> bool:
    return hasattr(function_of(node), "_aot_id")


def hold_sources(node: Node) -> tuple[tuple[Node, int], ...]:
    """Returns the node's `next_functions`, and keeps them in its metadata. Call it on each node that Python has seen.

    PyTorch frees such nodes by recursion, which overflows the stack on a deep graph. Python bounds its own recursion
    when it frees containers, so the metadata dict is given the last reference to the sources.
    """
    edges = node.metadata["gradvalve.sources"] = node.next_functions
    return edges


def had_no_gradient(node: Node) -> bool:
    """For the node of an in-place call: whether the tensor that it wrote into required no gradient."""
    sources = hold_sources(node)
    return len(sources) > 1 and sources[0][0] is None


def nearest_nodes(node: Node, most: int) -> list[Node]:
    """It and those before it, breadth first, without the leaves."""
    found = [node]
    for known in itertools.islice(found, most):
        sources = (source for source, _ in hold_sources(known) if source is not None and source not in found)
        found += [source for source in sources if kind_of(source) != LEAF]
    return found[:most]


def slicing_behind(node: Node, most_calls: int = 6) -> Node | None:
    """The slicing of whose result this node's is an element-wise function."""
    for _ in range(most_calls):
        if (kind := kind_of(node)) in SLICINGS:
            return node
        sources = [source for source, _ in hold_sources(node) if source is not None]
        if len(sources) != 1 or not (kind in REARRANGEMENTS or is_elementwise(node)):
            break
        node = sources[0]
    return None


def source_of_features(slicing: Node) -> Node | None:
    """The node whose result it slices, if it does so along the features and not the batch or time."""
    source, position = hold_sources(slicing)[0]
    if source is None or kind_of(source) in FUNCTIONS:
        return None
    is_leaf = kind_of(source) == LEAF
    last = 1 if kind_of(source) == "Convolution" else len(result_shape(source, position)) - 1
    return source if not is_leaf and saved_dim(slicing) in (-1, last) else None


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def number_of(node: Node) -> int:
    """Each thread numbers its nodes in the order that it makes them. A leaf's has the largest number there is."""
    return node._sequence_nr()


def is_made_since(node: Node, number: int) -> bool:
    """Whether this thread has made the node since `next_node_number()` gave `number`."""
    return number <= number_of(node) < next_node_number()


def result_shape(node: Node, position: int = 0) -> tuple[int, ...]:
    """The shape of a result of the node's forward operation."""
    return tuple(node._input_metadata[position].shape)


def has_real_result(node: Node) -> bool:
    return not any(result.dtype.is_complex for result in node._input_metadata)


def saved(node: Node, name: str) -> Any:
    """What a built-in node kept of its forward argument `name`, or None."""
    return getattr(node, f"_saved_{name}", None)


def saved_dim(node: Node) -> int | None:
    dim = saved(node, "dim")
    return dim if dim is None else _signed(dim)


def saved_dims(node: Node) -> list[int]:
    """The dimensions that the node's operation worked along. Empty if it took them all, or keeps no record."""
    if (first := saved(node, "dim0")) is not None:
        return [_signed(first), _signed(saved(node, "dim1"))]
    dims = next((kept for name in ("dim", "dims") if (kept := saved(node, name)) is not None), ())
    return [_signed(dim) for dim in (dims if isinstance(dims, tuple) else (dims,))]


def _signed(dim: int) -> int:
    """A negative dimension comes back as an unsigned 64-bit number."""
    return dim if dim < 2**63 else dim - 2**64


class NodeInfo:
    """What one of gradvalve's own Functions tells masks and the doctor of its node. It sets `ctx.gradvalve`."""

    is_elementwise = False  # Whether each element's gradient stays with that element.
    is_hook = False
    # The rules that run in its backward pass, and the loss scale that was declared for them.
    rules: Sequence[Any] = ()
    scale: Any = None

    def blocking_clamp(self, node: Node) -> tuple[Any, Any, Any] | None:
        """The input and the bounds, if it is a clamp that may give a zero gradient outside them."""
        return None

    def start_recording(self) -> None:
        """Asks a recurrent layer to keep the norms of the coming backward pass."""

    def timesteps(self) -> tuple[list[float], bool] | None:
        """Those norms, unscaled and in the order of the pass, and whether a rule changed a gradient."""
        return None


ELEMENTWISE = NodeInfo()
ELEMENTWISE.is_elementwise = True


def info_of(node: Node) -> NodeInfo | None:
    return getattr(node, "gradvalve", None)


def is_elementwise(node: Node) -> bool:
    if (kind := kind_of(node)) in LOSSES:
        return saved(node, "reduction") == 0
    if kind == CUSTOM:
        return (info := info_of(node)) is not None and info.is_elementwise
    return is_pointwise(kind)
