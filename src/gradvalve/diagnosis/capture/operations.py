"""PyTorch calls by their plain names, grouped by what they do to a value that has no gradient."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from gradvalve._torch.patches import call_stack
from gradvalve._torch.tensors import has_values
from gradvalve._torch.watching import undispatched


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These take the shape or the type of their other operand, and none of its values.
FIRST_ONLY = _names("type_as expand_as view_as reshape_as to")
VALUELESS = _names("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
NOISE = _names("randn randn_like normal rand rand_like uniform")
FLAT = _names("round floor ceil trunc sign sgn bernoulli poisson")
DETACHING = _names("detach data")
SUMS, JOINS = _names("add sub"), _names("stack cat hstack concat")
LINEAR = SUMS | JOINS | DETACHING | FIRST_ONLY
LINEAR |= _names("neg sum mean clone float double cpu view reshape flatten squeeze unsqueeze contiguous")
SELECTIONS = _names("indexing select narrow split chunk unbind t T transpose permute")
COMPARISONS = SUMS | _names("mse_loss l1_loss smooth_l1_loss huber_loss addcmul")
SQUARES = _names("pow square var std mse_loss smooth_l1_loss huber_loss")
MATRIX_PRODUCTS = _names("matmul mm bmm mv dot einsum tensordot")
SCALINGS = _names("mul div")
PRODUCTS = MATRIX_PRODUCTS | {"mul"}
LAYERS = MATRIX_PRODUCTS | _names("linear bilinear addmm baddbmm multi_head_attention_forward")
LAYERS |= _names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
LAYERS |= {f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)}
LOOKUPS = MATRIX_PRODUCTS | _names("embedding indexing index_select gather scatter setitem")
# With a discrete choice, these pick out its log-probability.
PICKS = _names("gather indexing cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits")
KEEP_STATISTICS = _names("batch_norm instance_norm")  # Their running statistics are not data.


def operands(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs on whose values the result depends."""
    if name in VALUELESS or name.startswith("new_"):
        return inputs[1:] if name == "new_tensor" else []
    return inputs[:1] if name in FIRST_ONLY else inputs


def is_uniform(tensor: Tensor, value: float | None = None) -> bool:
    """Whether all its elements are equal, and to `value` if that is given. False if they cannot be read."""
    if not (
        has_values(tensor) and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel()
    ):
        return False

    def compare(x: Tensor) -> bool:
        wanted = x[(0,) * x.ndim] if value is None else value
        return bool(x[(-1,) * x.ndim] == wanted and (x == wanted).all())  # The last one mostly settles it.

    return undispatched(compare, tensor)


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def is_per_example(tensor: Tensor) -> bool:
    """Whether it has the shape of a loss: one number, or a column of them."""
    return not tensor.is_nested and (tensor.ndim <= 1 or tensor.numel() == tensor.shape[0])


def sampling_distribution() -> Distribution | None:
    """The outermost distribution whose `sample` method is running."""
    owners = [frame.f_locals.get("self") for frame in call_stack() if frame.f_code.co_name == "sample"]
    return next((owner for owner in reversed(owners) if issubclass(type(owner), Distribution)), None)
