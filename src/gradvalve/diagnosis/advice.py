"""What to say of an operation that made a NaN or an inf, and what to write instead."""

import torch

from gradvalve.diagnosis.births import COMPUTED, WRITTEN, Birth
from gradvalve.diagnosis.sites import Line

FOR_MASKED = "gv.respect_masks(loss).backward()"
FOR_EDITS = (
    "Use a rule that is safe at zero, such as gv.Normalize() or gv.ClipNorm(1.0), in place of this code."
)
FOR_OVERFLOW = "Keep the weights in float32, and train under torch.autocast with a torch.amp.GradScaler."

_POSITIVE = "Keep its input above zero: gv.clamp(x, min=1e-6), or make the input with F.softplus."
_INSIDE = "Keep its input inside (-1, 1): gv.clamp(x, -1 + 1e-6, 1 - 1e-6)."
_AT_ZERO = "Add a small number under the root: (x.square().sum(dim) + 1e-12).sqrt()."
_SPREAD = "Add a small number under the root: (x.var(dim) + 1e-12).sqrt()."
_BOUNDED = "Bound its input, as in gv.clamp(x, max=30), or stay in log space with logsumexp or log_softmax."
_BY_OPERATION = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "lgamma", "xlogy"), _POSITIVE),
    **dict.fromkeys(("acos", "asin", "atanh", "arccos", "arcsin", "arctanh", "erfinv"), _INSIDE),
    **dict.fromkeys(("norm", "vector_norm", "linalg_norm", "linalg_vector_norm", "hypot", "cdist"), _AT_ZERO),
    **dict.fromkeys(("exp", "exp2", "expm1", "cosh", "sinh"), _BOUNDED),
    **dict.fromkeys(("div", "reciprocal"), "Keep the divisor away from zero: x / (d + 1e-8)."),
    "std": _SPREAD,
    "mean": "The mean of no elements is NaN: divide the sum by max(count, 1).",
}
_FOR_SIZE = "If the values have grown from step to step, lower the learning rate or write "
_FOR_SIZE += "gv.attach(optimizer, grads=gv.ClipNorm(1.0)). Otherwise keep its input in range with gv.clamp."


def describe_birth(birth: Birth) -> str:
    what = f"{'NaN' if birth.is_nan else 'inf'} in {birth.bad:,} of {birth.size:,} elements"
    if birth.made_of is not None:
        source = birth.made_of.seen_from(birth.line)
        return f"{birth.operation} makes {what} out of the infinities from {source}."
    if birth.how == COMPUTED:
        return (
            f"{birth.operation} makes {what} ({str(birth.dtype).removeprefix('torch.')}) from finite inputs."
        )
    if birth.how == WRITTEN:
        return f"This line writes {what}."
    return f"An input of {birth.operation} is not finite when it first gets here, which leaves {what}."


def for_birth(birth: Birth | None) -> str:
    if birth is None or birth.how != COMPUTED:
        return "Replace the bad values before the model sees them (torch.nan_to_num), or leave them out of the loss."
    if birth.made_of is not None:
        return "Mask with torch.finfo(dtype).min in place of -inf, so that a fully masked row stays finite."
    if birth.operation in _BY_OPERATION and (birth.is_nan or birth.operation != "mean"):
        return _BY_OPERATION[birth.operation]
    if birth.dtype is torch.float16:
        return "float16 ends at 65,504: compute this in float32 (x.float()) or in bfloat16."
    return _POSITIVE if birth.operation == "pow" and birth.is_nan else _FOR_SIZE


def describe_slope(operation: str, count: int, size: int, met: Birth | None, line: Line) -> str:
    """A sentence without its end."""
    where = f"{count:,} of {size:,} elements"
    if met is None or met.line == line:
        return f"{operation} has no finite slope at {where}"
    value = "NaN" if met.is_nan else "inf"
    return f"The backward pass of {operation} meets the {value} from {met.line.seen_from(line)} at {where}"


def for_slope(operation: str) -> str:
    operation = operation.removeprefix("the derivative of ")
    general = (
        "Keep its input away from the point where the slope is infinite, with gv.clamp or a small offset."
    )
    return _POSITIVE if operation == "pow" else _BY_OPERATION.get(operation, general)
