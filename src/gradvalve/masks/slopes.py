"""Finds the parts of a graph in which every slope is finite, and where masks therefore change nothing.

A mask is needed only where the zero of an unused element meets an infinite or NaN slope. For the common layers the
saved tensors show beforehand that this cannot happen, and reading them once costs less than following masks does.
On an accelerator they are all read together, so that the host waits once.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.backward import peek_at_all_saved, peek_at_saved, will_run
from gradvalve._torch.nodes import Node, hold_sources, kind_of, result_shape
from gradvalve._torch.tensors import is_in_memory
from gradvalve.masks.views import footprint, view_of
from gradvalve.trees import is_differentiable

# These move, add up or drop the elements of their gradient, whatever they have saved.
MOVING = nodes.MOVES | {"Split", "SplitWithSizes", "Unbind", "Repeat", "Flip", "Roll", "Neg", "Sum", "Mean"}
MOVING |= {"Relu", "Where", "MaskedFill", "Embedding", "MaxPool2DWithIndices", "AvgPool2D", "ConstantPadNd"}
MOVING |= {"MaxPool2D"}  # MPS's.
_BIASES = "attn_mask", "attn_bias"
# These have finite slopes if all that they have saved is within the bound.
_BOUNDED = nodes.PRODUCTS | nodes.SOFTMAXES | {*nodes.ADDED_PRODUCTS, "Add", "Sub", "Rsub", "Convolution"}
_BOUNDED |= nodes.ATTENTIONS | nodes.ROW_NORMS | nodes.LIBRARY_BATCH_NORMS
_BOUNDED |= {"LogSoftmax", "NativeGroupNorm", "NativeDropout", "Linear"}
_BOUNDED |= {"Tanh", "Sigmoid", "Gelu", "Silu", "Sin", "Cos", "Exp"}
# Kernels cube their inputs, or take the exponential of a rounding error. Neither overflows float32 below this.
_BOUND = 1e6
_LOWEST_PLAIN_BIAS = -1e4  # Masks are −inf, or −65504 for cuDNN.


class Slopes:
    """What one backward pass has found out. It looks at each node and each saved tensor at most once."""

    def __init__(self) -> None:
        # Each device has a backward thread, and a search has provisional results.
        self._lock = threading.RLock()
        self._by_node: dict[Node, bool] = {}
        self._extremes: dict[Any, list[float]] = {}  # By the memory that a tensor covers.
        # The tensors on accelerators that a search has passed over, by device and dtype, and the tests that they await.
        self._unread: dict[Any, dict[Any, Tensor]] = {}
        self._assumed: list[tuple[Any, Callable[[float, float], bool]]] = []

    def are_finite_from(self, start: Node) -> bool:
        """Whether they are, in a node that has yet to run and in all upstream of it."""
        known = self._by_node
        with self._lock:
            if start not in known:
                count = len(known)
                self._search(start)
                if self._assumed and not self._confirm_assumed():
                    # Forget what rested on the assumption. The tensors have been read now.
                    while len(known) > count:
                        known.popitem()
                    self._search(start)
            return known[start]

    def cancels_nothing(self, node: Node) -> bool:
        """Whether it is attention or a log-softmax with finite slopes from there on, and no −inf to make a mask."""
        kind = kind_of(node)
        if not (kind == "LogSoftmax" or kind in nodes.ATTENTIONS) or not self.are_finite_from(node):
            return False
        if kind == "LogSoftmax":
            return True
        if (values := peek_at_all_saved(node)) is None or leaves_out_keys(values):
            return False
        bias = attention_bias(values)
        with self._lock:
            is_plain = bias is None or self._holds(bias, lambda lowest, highest: lowest > _LOWEST_PLAIN_BIAS)
            return self._confirm_assumed() and is_plain

    def _search(self, start: Node) -> None:
        known = self._by_node
        # Depth first, so that no tensor is read for a node that has a doubtful one upstream.
        path = [(start, iter(hold_sources(start)))] if _may_be_finite(start) else []
        while path:
            node, edges = path[-1]
            source = next((x for x, _ in edges if x is not None and known.get(x) is not True), None)
            if source is None:
                if not self._has_bounded_values(node):
                    break
                known[path.pop()[0]] = True
            elif source in known:
                break
            elif not (sources := hold_sources(source)) or not will_run(source):
                known[source] = True
            elif _may_be_finite(source):
                path.append((source, iter(sources)))
            else:
                break
        for node, _ in path:
            known[node] = False
        known.setdefault(start, False)

    def _has_bounded_values(self, node: Node) -> bool:
        if (kind := kind_of(node)) in MOVING:
            return True
        if kind == "Div":
            divisor = peek_at_saved(node, "other")
            if not is_in_memory(divisor):
                return isinstance(divisor, (int, float)) and abs(divisor) > 0
            if divisor.ndim == 0 and (divisor.is_cpu or divisor.is_complex()):
                return abs(complex(divisor)) > 0
            return divisor.ndim == 0 and self._holds(divisor, lambda lowest, highest: abs(lowest) > 0)
        if (values := peek_at_all_saved(node)) is None:
            return False
        if kind in nodes.LIBRARY_BATCH_NORMS and not values["training"]:  # It divides by a running variance.
            return False
        if kind in nodes.ATTENTIONS:
            bias = attention_bias(values)  # It may hold −inf.
            if bias is not None and not self._holds(bias, lambda lowest, highest: highest < _BOUND):
                return False
            values |= dict.fromkeys(_BIASES)
            if is_in_memory(values.get("log_sumexp")):  # The memory-efficient kernel pads it with +inf.
                values["log_sumexp"] = values["log_sumexp"][..., : result_shape(node)[-2]]
        return all(map(self._is_bounded, values.values()))

    def _is_bounded(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return not isinstance(value, (float, complex)) or abs(value) < _BOUND
        if not is_differentiable(value):
            return is_in_memory(value) or not value.numel()
        return self._holds(value, lambda lowest, highest: -lowest < _BOUND and highest < _BOUND)

    def _holds(self, tensor: Tensor, test: Callable[[float, float], bool]) -> bool:
        """Tests its lowest and highest value. A tensor on an accelerator passes for now, if it has yet to be read."""
        if not is_in_memory(tensor) or not tensor.numel() or tensor.is_complex():
            return False
        runs, _ = footprint(view_of(tensor))
        if (key := (tensor.data_ptr(), tensor.device, tensor.dtype, runs)) not in self._extremes:
            in_order = tensor.as_strided([size for size, _ in runs], [stride for _, stride in runs])
            if not tensor.is_cpu:
                self._unread.setdefault((tensor.device, tensor.dtype), {})[key] = in_order
                self._assumed.append((key, test))
                return True
            self._extremes[key] = [x.item() for x in torch.aminmax(in_order)]
        return test(*self._extremes[key])

    def _confirm_assumed(self) -> bool:
        """Reads the tensors that have passed for now, with one wait for each dtype. Whether they do pass."""
        for tensors in self._unread.values():
            extremes = torch.stack([x for tensor in tensors.values() for x in torch.aminmax(tensor)])
            self._extremes.update(zip(tensors, extremes.view(-1, 2).tolist(), strict=True))
        assumed, self._assumed, self._unread = self._assumed, [], {}
        return all(test(*self._extremes[key]) for key, test in assumed)


def attention_bias(values: dict[str, Any]) -> Tensor | None:
    """From all that an attention node has saved."""
    return next((values[name] for name in _BIASES if name in values), None)


def leaves_out_keys(values: dict[str, Any]) -> bool:
    """Whether an attention node's causal mask may hide some keys from every query."""
    query, key = values["query"], values["key"]
    if not (is_in_memory(query) and is_in_memory(key)):
        return True
    return values["is_causal"] and key.shape[-2] > query.shape[-2]


def _may_be_finite(node: Node) -> bool:
    kind = kind_of(node)
    if kind == "Div":  # By a constant.
        return all(source is None for source, _ in node.next_functions[1:])
    return kind in MOVING or kind in _BOUNDED
