"""Masks through matrix products and convolutions, where one NaN is summed into many results."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import Signature
from gradvalve.masks.call import AtenCall, as_list, mask_rule
from gradvalve.masks.ops.movement import probe
from gradvalve.masks.ops.solves import note_triangular_factor
from gradvalve.masks.store import MaskInfo
from gradvalve.masks.usage import (
    NOWHERE,
    Used,
    along,
    both,
    either,
    fit,
    indicator,
    is_finite,
    is_number,
    keep,
    simplify,
    varies,
)
from gradvalve.masks.views import reshaped

_ADDING = ("addmm", "addmv", "baddbmm")
_MM = Signature(torch.ops.aten.mm.default)


def _factors(call: AtenCall) -> list[str]:
    return call.signature.names[1:3] if call.name in _ADDING else call.signature.names[:2]


def _as_matrices(call: AtenCall) -> tuple[Used, Used]:
    """The masks of the two factors, with a vector on the left as a row and on the right as a column."""
    left, right = (call.factor(call[name]) for name in _factors(call))
    left = left.unsqueeze(0) if left is not None and left.ndim == 1 else left
    return left, right.unsqueeze(1) if right is not None and right.ndim == 1 else right


def _transposed(used: Used) -> Used:
    return None if used is None else used.mT


def _clear_matrix_product(call: AtenCall) -> dict[str, Tensor]:
    """Usually whole rows are unused, and it is enough to zero what they multiply in the other factor."""
    names = _factors(call)
    left, right = _as_matrices(call)
    cleared = {}
    for name, other, free, summed in ((names[0], right, -1, -2), (names[1], left, -2, -1)):
        # If the mask is the same for all terms of each sum, then masking the result is enough.
        is_needed = varies(other, summed) or call.name in _ADDING
        if is_needed and (met := along(other, [free])) is not None:
            cleared[name] = keep(call[name], met.mT.flatten() if call[name].ndim == 1 else met.mT)
    return cleared


def _recompute_matrix_product(call: AtenCall, results: list[Tensor]) -> list[Tensor]:
    names = _factors(call)
    left, right = _as_matrices(call)
    if (left is None and right is None) or any(call[name].layout != torch.strided for name in names):
        return results
    again = call.rerun(cleared) if (cleared := _clear_matrix_product(call)) else results[0]
    if is_finite(again):
        return [again]
    added = {"self": torch.zeros_like(call[0]), "alpha": 1} if call.name in _ADDING else {}
    return _term_by_term(call, names, [again], lambda factors: call.rerun(added | factors))


@mask_rule(
    "mm bmm mv dot vdot addmm addmv baddbmm", clear=_clear_matrix_product, recompute=_recompute_matrix_product
)
def _matrix_product(call: AtenCall) -> Used:
    if call.name == "mm" and call[0].layout != torch.strided and call[1].layout == torch.strided:
        # A sparse kernel reads only the rows that its stored entries point to.
        return simplify(call.rerun({"mat2": probe(call.term(call[1]), call[1])}).bool())
    left, right = _as_matrices(call)
    for name in _factors(call):
        note_triangular_factor(call, call[name])
    if is_number(call[_factors(call)[0]].shape[-1], 0):  # Each sum has no terms.
        return call.term(call[0]) if call.name in _ADDING else NOWHERE
    if left is None or right is None or not (varies(left, -1) and varies(right, -2)):
        used = both(along(left, [-1]), along(right, [-2]))
    elif call.context.is_traced:
        # A product of the masks would cost as much as the gradient. This is exact if either is rows times columns.
        rows = along(both(left, _transposed(along(right, [-1]))), [-1])
        used = both(rows, along(both(right, _transposed(along(left, [-2]))), [-2]))
    else:
        used = simplify(left.view(torch.uint8).float() @ right.view(torch.uint8).float() > 0)
    for name, dim in zip(_factors(call), (-2, -1), strict=True):
        if used is not None and call[name].ndim == 1:
            used = used.squeeze(dim)
    return either(call.term(call[0]), used) if call.name in _ADDING else used


def _linear_products(call: AtenCall) -> list[tuple[int, str, AtenCall]]:
    """MPS differentiates a linear layer in one kernel. Gives the matrix products in it that are wanted.

    Each comes with the position of its result, and the name of the operand that the gradient multiplies.
    """
    x, weight = call["self"], call["weight"]
    rows, inputs, outputs = math.prod(x.shape[:-1]), x.shape[-1], math.prod(weight.shape[:-1])

    def matrix(name: str, *shape: int) -> tuple[Tensor, Used]:
        operand = call[name]
        used = call.factor(operand)
        return operand.reshape(shape), None if used is None else reshaped(used, operand.shape, shape)

    def product(*factors: tuple[Tensor, Used]) -> AtenCall:
        inner = call.as_call_of(_MM, *(factor for factor, _ in factors))
        inner.infos = {id(factor): MaskInfo(used, used) for factor, used in factors}
        return inner

    (gradient, used), products = matrix("grad_output", rows, outputs), []
    if call["output_mask"][0]:
        products.append((0, "weight", product((gradient, used), matrix("weight", outputs, inputs))))
    if call["output_mask"][1]:
        products.append((1, "self", product((gradient.mT, _transposed(used)), matrix("self", rows, inputs))))
    return products


def _clear_linear(call: AtenCall) -> dict[str, Tensor]:
    """The gradient is left as it is, since all three results share it."""
    cleared = {
        name: _clear_matrix_product(product).get("mat2") for _, name, product in _linear_products(call)
    }
    return {name: x.reshape(call[name].shape) for name, x in cleared.items() if x is not None}


def _recompute_linear(call: AtenCall, results: list[Any]) -> list[Any]:
    results = list(results)
    for position, _, product in _linear_products(call):
        if not is_finite(result := results[position]):
            (again,) = _recompute_matrix_product(product, [result.reshape(len(product[0]), -1)])
            results[position] = again.reshape(result.shape)
    return results


@mask_rule("linear_backward", clear=_clear_linear, recompute=_recompute_linear)
def _linear(call: AtenCall) -> list[Used]:
    masks: list[Used] = [None, None, None]
    for position, _, product in _linear_products(call):
        if (used := fit(_matrix_product(product), product[0])) is not None:
            shape = product[0].shape[0], product[1].shape[1]
            masks[position] = reshaped(used, shape, call[("self", "weight")[position]].shape)
    if call["output_mask"][2] and call["weight"].ndim == 2:
        features = along(call.term(call["grad_output"]), range(call["grad_output"].ndim - 1))
        masks[2] = None if features is None else features.flatten()
    return masks


def _term_by_term(call: AtenCall, names: list[str], results: list[Any], count: Callable) -> list[Any]:
    """Recomputes sums of products of the operands `names` without the terms that have an unused factor.

    Non-finite elements are set to zero, but a result stays non-finite if one of its used terms had such an element.
    `count` runs the products without any added term, on tensors of zeros and ones, to find those results.
    """
    operands = {name: call[name] for name in names}
    used = {name: indicator(call.factor(operand), operand) for name, operand in operands.items()}
    finite = {name: operand.isfinite() for name, operand in operands.items() if not is_finite(operand)}
    repaired = as_list(call.rerun({name: keep(operands[name], good) for name, good in finite.items()}))
    for name, good in finite.items():
        met = as_list(count(used | {name: indicator(~good, good, operands[name].dtype)}))
        for i, result in enumerate(results):
            if result is not None and met[i] is not None:
                # A convolution by FFT gives the counts with rounding errors.
                repaired[i] = torch.where(met[i].abs() > 0.5, result, repaired[i])
    return repaired


def _recompute_multilinear(call: AtenCall, results: list[Tensor]) -> list[Tensor]:
    bias = {"bias": None} if call.name == "convolution" else {}
    names = [name for name in call.floating() if name not in bias]
    return _term_by_term(call, names, results, lambda factors: call.rerun(factors | bias))


def _clear_trilinear(call: AtenCall) -> dict[str, Tensor]:
    """Each operand is given dimensions of size 1 at its `expand` positions, and then the three are multiplied."""
    added = {f"i{n}": sorted(call[f"expand{n}"]) for n in (1, 2, 3)}
    masks = {name: call.factor(call[name]) for name in added}
    for name, dims in added.items():
        for dim in dims:
            masks[name] = None if (used := masks[name]) is None else used.unsqueeze(dim)
    cleared = {}
    for name, dims in added.items():
        met = both(*(along(used, dims) for other, used in masks.items() if other != name))
        if met is not None:
            cleared[name] = keep(call[name], met.squeeze(dims))
    return cleared


@mask_rule("_trilinear", clear=_clear_trilinear, recompute=_recompute_multilinear)
@mask_rule("convolution", recompute=_recompute_multilinear)
def _multilinear(call: AtenCall) -> Used:
    operands = call.floating()
    masks = {name: call.factor(operand) for name, operand in operands.items()}
    if all(used is None for used in masks.values()) and not call["transposed"]:
        return None
    return simplify(call.rerun({name: indicator(masks[name], x) for name, x in operands.items()}).abs() > 0.5)


def _recompute_convolution(call: AtenCall, results: list[Any]) -> list[Any]:
    """The input's gradient pairs the output's with the weight, and the weight's pairs it with the input."""
    results = list(results)
    for position, other in enumerate(("weight", "input")):
        if results[position] is not None and not is_finite(results[position]):
            alone = call.replaced({"output_mask": [position == 0, position == 1, False]})
            nonfinite = [result if i == position else None for i, result in enumerate(results)]
            results[position] = _term_by_term(alone, ["grad_output", other], nonfinite, alone.rerun)[position]
    return results


def _clear_convolution(call: AtenCall) -> dict[str, Tensor]:
    cleared = {}
    if call["output_mask"][0]:
        cleared["weight"] = keep(call["weight"], _convolved_weights(call))
    if call["output_mask"][1]:
        cleared["input"] = keep(call["input"], _convolved_inputs(call, None))
    return cleared


@mask_rule(
    "convolution_backward", clear=_clear_convolution, recompute=_recompute_convolution, repairs_unmasked=True
)
def _convolution(call: AtenCall) -> list[Used]:
    inputs = _convolved_inputs(call, call.factor(call["weight"])) if call["output_mask"][0] else None
    weights = _convolved_weights(call) if call["output_mask"][1] else None
    channels = _output_channels(call)
    return [inputs, weights, None if channels is None else channels.flatten()]


def _output_channels(call: AtenCall) -> Used:
    return along(call.term(call[0]), [0, *range(2, call[0].ndim)])


def _convolved_weights(call: AtenCall) -> Used:
    """The taps that join a used output to an input, and not only to padding."""
    gradient, source, weight = call[0], call["input"], call["weight"]
    used = along(call.term(gradient), [0])
    if _may_skip_taps(call, used) and not (is_number(source.numel(), 0) or is_number(gradient.numel(), 0)):
        # All input channels meet the same taps, so one sample with one input channel serves for all.
        gradient = gradient[:1] if varies(used, 1) else gradient[:1, :1]
        channels = (1, gradient.shape[1]) if call["transposed"] else (gradient.shape[1], 1)
        counting = {
            "grad_output": indicator(used, gradient),
            "input": indicator(None, source[:1, :1]),
            "weight": weight.new_ones((*channels, *weight.shape[2:])),
        }
        counts = call.rerun(counting | {"groups": 1, "output_mask": [False, True, False]})[1]
        taps = simplify(~(counts.abs() < 0.5))
        used = taps if taps is None or call["transposed"] else taps.transpose(0, 1)
    else:
        used = along(used, range(2, gradient.ndim))
    if used is None or not call["transposed"]:
        return None if used is None else used.transpose(0, 1)
    if call["groups"] == 1 or not varies(used, 1):
        return used
    # A transposed convolution's weight is (input channel, output channel within its group, *taps).
    return used[0].unflatten(0, (call["groups"], -1)).repeat_interleave(weight.shape[0] // call["groups"], 0)


def _may_skip_taps(call: AtenCall, used: Used) -> bool:
    """Whether the used outputs of a channel may leave out some of its taps. A symbolic size counts as large."""
    positions = range(2, call[0].ndim)
    if not call["transposed"] and all(is_number(padding, 0) for padding in call["padding"]):
        return False
    if any(varies(used, dim) for dim in positions):
        return True
    padded = call[0] if call["transposed"] else call["input"]
    step = max(call["stride"]) + max(call["output_padding"])
    spans = (call["weight"].shape[dim] * max(call["dilation"]) + step for dim in positions)
    is_short = (size < span for size, span in zip(padded.shape[2:], spans, strict=True))
    return any(answer is True for answer in is_short)


def _convolved_inputs(call: AtenCall, taps: Used) -> Used:
    """The inputs that a used output reads through one of the `taps`."""
    gradient, source, weight, used = call[0], call["input"], call["weight"], call.term(call[0])
    if is_number(source.numel(), 0):
        return None
    # With `taps`, this makes the mask larger than it need be, but saves compiled code a second whole convolution.
    if (taps is None or call.context.is_traced) and (call["groups"] == 1 or not varies(used, 1)):
        # Every input channel affects every output channel, so one channel's mask serves for all.
        used, taps = along(used, [1]), along(taps, [0, 1])
        batch = slice(None if varies(used, 0) else 1)
        gradient, source, weight = gradient[batch, :1], source[batch, :1], weight[:1, :1]
        call = call.replaced({"groups": 1})
    ones = {"grad_output": indicator(used, gradient), "weight": indicator(taps, weight), "input": source}
    return simplify(call.rerun(ones | {"output_mask": [True, False, False]})[0].abs() > 0.5)


def _recompute_cross(call: AtenCall, results: list[Tensor]) -> list[Tensor]:
    first, second = (keep(term, mask) for term, mask in _cross_terms(call))
    return [first - second]


def _cross_terms(call: AtenCall) -> list[tuple[Tensor, Used]]:
    dim, terms = call["dim"], []
    for shifts in ((-1, 1), (1, -1)):
        pairs = list(zip(call.args, shifts, strict=False))
        left, right = (x.roll(shift, dim) for x, shift in pairs)
        masks = [None if (used := call.factor(x)) is None else used.roll(shift, dim) for x, shift in pairs]
        terms.append((left * right, both(*masks)))
    return terms


def _clear_cross(call: AtenCall) -> dict[str, Tensor]:
    """Each component multiplies the two other components of the other operand."""
    dim, cleared = call["dim"], {}
    for name, other in (("self", "other"), ("other", "self")):
        if (used := call.factor(call[other])) is not None:
            cleared[name] = keep(call[name], used.roll(1, dim) | used.roll(-1, dim))
    return cleared


@mask_rule("linalg_cross", clear=_clear_cross, recompute=_recompute_cross)
def _cross(call: AtenCall) -> Used:
    return either(*(mask for _, mask in _cross_terms(call)))
