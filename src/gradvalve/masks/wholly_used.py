"""Finds the gradients that have no mask before they are computed, so that their nodes need no hook at all.

A sum of gradients is wholly used as soon as one of its terms is, whatever the others are. Most nodes make no mask, so
from one wholly used gradient the same follows for all that they send upstream. A mistake here can cost a repair, but
cannot make a gradient wrong.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gradvalve._torch import nodes
from gradvalve._torch.backward import peek_at_all_saved, peek_at_saved, result_size, will_run
from gradvalve._torch.nodes import Node, hold_sources, kind_of, saved
from gradvalve._torch.tensors import is_in_memory
from gradvalve.masks.node_hooks import has_prehook
from gradvalve.masks.nodes import is_masked_softmax
from gradvalve.masks.slopes import MOVING, Slopes, attention_bias, leaves_out_keys
from gradvalve.masks.store import MaskInfo

Edge = tuple[Node, int]  # A node, and which of its gradients is meant.

_SPLITS = {"Unbind", "Split", "SplitWithSizes"}
# Each input of these is in some result, times a fixed number that is not zero.
_LINEAR = nodes.REARRANGEMENTS | nodes.JOINS | {"Neg", "Sum", "Mean", "Expand", "Repeat", "Flip", "Roll"}
_LINEAR |= _SPLITS
# Functions without a flat region.
_SMOOTH = {"Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh", "Sigmoid", "Silu", "Gelu", "Erf"}
_SMOOTH |= {"Sqrt", "Rsqrt", "Reciprocal", "Log", "Log1p"}
# The names under which matrix products save their factors, which are their last two inputs.
FACTORS = {"Mm": ("self", "mat2"), "Bmm": ("self", "mat2"), "Addmm": ("mat1", "mat2")}
_NORMS = nodes.ROW_NORMS | nodes.LIBRARY_BATCH_NORMS
_EMPTY_IF_AN_INPUT_IS = _SMOOTH | {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Stack"}
_LARGEST_CONSTANT = 256  # In elements. Larger factors are left to the mask rules.


class WhollyUsed:
    """The edges of one backward pass whose gradients are known to have no mask, or to need none."""

    def __init__(self) -> None:
        self.infos: dict[Edge, MaskInfo] = {}  # They differ only in `lost_at`.
        self.slopes = Slopes()

    def needs_mask(self, edge: Edge) -> bool:
        """Whether the mask of a gradient that is sent there could make a difference."""
        source = edge[0]
        if source is None or edge in self.infos or not source.next_functions:
            return False
        return not self.slopes.are_finite_from(source)

    def makes_unread_masks(self, kind: str, sources: Sequence[Edge]) -> bool:
        """Whether a node has nothing to repair, and makes no mask that is needed."""
        return kind in MOVING and not any(map(self.needs_mask, sources))

    def add(self, edges: Iterable[Edge], info: MaskInfo, *, only_linear: bool) -> list[Node]:
        """Records the edges and all that follow from them. Returns the nodes where that ends, which need a hook."""
        infos, ends = self.infos, []
        waiting = [(edges, True)]
        for sent, may_be_empty in waiting:
            # All are recorded before any is looked at: `x[0] + x` needs no mask for `x[0]`.
            reached = [edge for edge in sent if edge[0] is not None and edge not in infos]
            for edge in reached:
                infos[edge] = info
            for node, _ in reached:
                if not (sources := hold_sources(node)) or not will_run(node):
                    continue
                kind = kind_of(node)
                # A node with a hook may be a root, which has to be seen. An empty result uses no input.
                if kind in _SPLITS or has_prehook(node) or (may_be_empty and not result_size(node)):
                    ends.append(node)
                elif makes_no_mask(node, kind, sources, only_linear=only_linear) or (
                    info.lost_at is None and self.makes_unread_masks(kind, sources)
                ):
                    waiting.append((sources, kind not in _EMPTY_IF_AN_INPUT_IS))
                else:
                    ends.append(node)
        return ends


def makes_no_mask(node: Node, kind: str, sources: Sequence[Edge], *, only_linear: bool = False) -> bool:
    """Whether the node uses all of its inputs. With `only_linear`, it must also keep a finite gradient finite."""
    if kind in _LINEAR:
        return True
    if kind in ("Add", "Sub", "Rsub"):
        return _is_ordinary(saved(node, "alpha"))
    if kind == "Mul" or (kind == "Div" and saved(node, "rounding_mode") is None):
        first, second = sources[0][0], sources[1][0] if len(sources) > 1 else None
        if second is None:
            return _is_ordinary(peek_at_saved(node, "other"))
        if first is None:
            return kind == "Mul" and _is_ordinary(peek_at_saved(node, "self"))
        return not (only_linear or is_masked_softmax(first) or is_masked_softmax(second))
    if only_linear:
        return False
    if kind in FACTORS:
        return _has_variable_factors(node, kind, sources)
    if kind == "Linear":  # MPS's, whose factors are its first two inputs.
        return all(source is not None and not is_masked_softmax(source) for source, _ in sources[:2])
    if kind in nodes.ATTENTIONS:
        values = peek_at_all_saved(node)
        return values is not None and attention_bias(values) is None and not leaves_out_keys(values)
    return (
        kind in _SMOOTH or kind in _NORMS or (kind == "Pow" and _is_ordinary(nodes.constant_exponent(node)))
    )


def _has_variable_factors(node: Node, kind: str, sources: Sequence[Edge]) -> bool:
    """Whether both factors of a matrix product are dense, and have no zeros that are masks."""
    if kind == "Addmm" and not (_is_ordinary(saved(node, "alpha")) and _is_ordinary(saved(node, "beta"))):
        return False
    for name, (source, _) in zip(FACTORS[kind], sources[-2:], strict=True):
        factor = None if source is None else peek_at_saved(node, name)
        if factor is None or factor.layout != torch.strided or is_masked_softmax(source):
            return False
    return True


def _is_ordinary(factor: Any) -> bool:
    """Whether a constant is known to be finite and to have no zero."""
    if isinstance(factor, (int, float)):
        return factor != 0 and math.isfinite(factor)
    if (
        not is_in_memory(factor)
        or not factor.is_cpu
        or factor.numel() > _LARGEST_CONSTANT
        or factor.is_complex()
    ):
        return False
    values = factor.flatten().tolist() if factor.ndim else [factor.item()]
    return all(values) and math.isfinite(sum(values))
