"""The messages (`describe_...`) and fixes (`for_...`) for an operation that made a NaN or an inf."""

import torch

from gradvalve.diagnosis.capture.nan_sources import COMPUTED, WRITTEN, NanSource
from gradvalve.diagnosis.findings import Line

FOR_MASKED = "gv.respect_masks(loss).backward()"
FOR_EDITS = (
    "Use a rule that is safe at zero, such as gv.Normalize() or gv.ClipNorm(1.0), in place of this code."
)
FOR_OVERFLOW = "Keep the weights in float32, and train under torch.autocast with a torch.amp.GradScaler."

_POSITIVE = "Keep its input above zero: gv.clamp(x, min=1e-6), or make the input with F.softplus."
_INSIDE = "Keep its input inside (-1, 1): gv.clamp(x, -1 + 1e-6, 1 - 1e-6)."
_AT_ZERO = "Add a small number under the root: (x.square().sum(dim) + 1e-12).sqrt()."
_BOUNDED = "Bound its input, as in gv.clamp(x, max=30), or stay in log space with logsumexp or log_softmax."
_BY_OPERATION = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "lgamma", "xlogy"), _POSITIVE),
    **dict.fromkeys(("acos", "asin", "atanh", "arccos", "arcsin", "arctanh", "erfinv"), _INSIDE),
    **dict.fromkeys(("norm", "vector_norm", "linalg_norm", "linalg_vector_norm", "hypot", "cdist"), _AT_ZERO),
    **dict.fromkeys(("exp", "exp2", "expm1", "cosh", "sinh"), _BOUNDED),
    **dict.fromkeys(("div", "reciprocal"), "Keep the divisor away from zero: x / (d + 1e-8)."),
    "std": "Add a small number under the root: (x.var(dim) + 1e-12).sqrt().",
    "mean": "The mean of no elements is NaN: divide the sum by max(count, 1).",
}
_FOR_SIZE = "If the values have grown from step to step, lower the learning rate or write "
_FOR_SIZE += "gv.attach(optimizer, grads=gv.ClipNorm(1.0)). Otherwise keep its input in range with gv.clamp."


def describe_source(source: NanSource) -> str:
    what = f"{'NaN' if source.is_nan else 'inf'} in {source.bad:,} of {source.size:,} elements"
    if source.made_of is not None:
        line = source.made_of.seen_from(source.line)
        return f"{source.operation} makes {what} out of the infinities from {line}."
    if source.how == COMPUTED:
        return f"{source.operation} makes {what} ({str(source.dtype).removeprefix('torch.')}) from finite inputs."
    if source.how == WRITTEN:
        return f"This line writes {what}."
    return f"An input of {source.operation} is not finite when it first gets here, which leaves {what}."


def for_source(source: NanSource | None) -> str:
    if source is None or source.how != COMPUTED:
        return "Replace the bad values before the model sees them (torch.nan_to_num), or leave them out of the loss."
    if source.made_of is not None:
        return "Mask with torch.finfo(dtype).min in place of -inf, so that a fully masked row stays finite."
    if source.operation in _BY_OPERATION and (source.is_nan or source.operation != "mean"):
        return _BY_OPERATION[source.operation]
    if source.dtype is torch.float16:
        return "float16 ends at 65,504: compute this in float32 (x.float()) or in bfloat16."
    return _POSITIVE if source.operation == "pow" and source.is_nan else _FOR_SIZE


def describe_slope(operation: str, count: int, size: int, source: NanSource | None, line: Line) -> str:
    """The start of a sentence on an operation whose backward pass made a NaN or inf."""
    where = f"{count:,} of {size:,} elements"
    if source is None or source.line == line:
        return f"{operation} has no finite slope at {where}"
    value = "NaN" if source.is_nan else "inf"
    return f"The backward pass of {operation} meets the {value} from {source.line.seen_from(line)} at {where}"


def for_slope(operation: str) -> str:
    operation = operation.removeprefix("the derivative of ")
    if operation in _BY_OPERATION or operation == "pow":
        return _BY_OPERATION.get(operation, _POSITIVE)
    return "Keep its input away from the point where the slope is infinite, with gv.clamp or a small offset."
