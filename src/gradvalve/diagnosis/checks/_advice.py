"""The messages (`describe_...`) and fixes (`for_...`) for an operation that made a NaN or an inf.

Each `FOR_...` text is applied by a test script, which names it in a comment.
"""

import torch

from gradvalve.diagnosis.capture.nan_reasons import DIVISIONS, Reason
from gradvalve.diagnosis.capture.nan_sources import COMPUTED, WRITTEN, NanSource
from gradvalve.diagnosis.findings import Line, counted

# For a NaN in elements that the loss does not use.
FOR_MASKED = (
    "Mask before the operation that makes the NaN too: give it torch.where(keep, x, 1.0) in place of x."
)
FOR_MASKED_DATA = (
    "Keep the mask, and fill the bad values before anything is computed from them: x.nan_to_num()."
)
FOR_EAGER_MASKS = "Or leave the code as it is, and write gv.respect_masks(loss).backward()."
FOR_COMPILED_MASKS = (
    'Or compile with torch.compile(..., backend="gradvalve") and write gv.respect_masks(loss).backward(). '
    "Under another backend that call cannot repair compiled code."
)

# For a gradient that is not finite where the loss uses it.
FOR_EDITS = (
    "Keep what the gradient is divided by above zero, as in g / g.norm().clamp(min=1e-12), or use a rule that "
    "is safe at zero, such as gv.Normalize()."
)
FOR_OVERFLOW = "Keep the weights in float32, and train under torch.autocast with a torch.amp.GradScaler."
FOR_SERIES = (
    "Near that point use the first terms of the formula's series, and keep the point out of the formula: "
    "torch.where(small, series(x), formula(torch.where(small, 1.0, x))). A constant, a clamp or a mask would "
    "give a finite gradient that is wrong."
)
FOR_ROOT_EDGE = (
    "For a length, use torch.linalg.vector_norm, whose slope at zero is 0. Otherwise x.clamp(min=1e-12) gives "
    "those elements no gradient. If the whole formula is smooth there, as cos(sqrt(x)) is, that is wrong too: "
    "use its series near zero."
)
FOR_ANGLE_EDGE = (
    "x.clamp(-1 + 1e-6, 1 - 1e-6) gives those elements no gradient. If the whole formula is smooth there, as "
    "acos(x) ** 2 is, that is wrong: use its series near the edge."
)
FOR_LENGTH = "Write the length with a small number under its root: (x.square().sum(dim) + 1e-12).sqrt()."
FOR_SMALL_DIVISOR = "Keep the divisor away from zero: x / d.clamp(min=1e-6), if it is never negative."
FOR_EQUAL_VALUES = (
    "If the loss needs only the values, use torch.linalg.eigvalsh or svdvals. Otherwise separate them, by "
    "adding a different small number to each diagonal element: a + torch.diag(1e-3 * torch.arange(n))."
)
FOR_SLOPE = (
    "Keep its input off the point where the slope is infinite: torch.where(is_singular, harmless, x) gives "
    "those elements no gradient."
)

# For a NaN or inf of the forward pass.
FOR_DATA = (
    "Drop those rows when the data is loaded, or fill them with x.nan_to_num(0, 0, 0). A missing target must "
    "also be left out of the loss."
)
FOR_BAD_WEIGHT = "Initialise it with torch.nn.init, since torch.empty does not, or load a finite checkpoint."
FOR_POSITIVE = (
    "Make its input positive where it is computed, with F.softplus. To keep the formula, "
    "gv.clamp(x, min=1e-6) bounds the input and passes on a gradient that leads back above the bound."
)
FOR_DOMAIN = "Keep its input strictly inside its domain, as x.clamp(-1 + 1e-6, 1 - 1e-6) does for acos."
FOR_EXP = (
    "Use the built-in that does not overflow: torch.softmax, torch.logsumexp, torch.sigmoid or F.softplus. "
    "If there is none, bound its input: x.clamp(max=30)."
)
FOR_DETERMINANT = "Keep the matrix positive definite, by adding to its diagonal: a + 1e-4 * torch.eye(n)."
FOR_HALF = "float16 ends at 65,504: compute this in float32 (x.float()) or in bfloat16."
FOR_SIZE = (
    "If the values have grown from step to step, lower the learning rate. If they were this large from the "
    "start, scale the inputs and targets to about 1."
)
FOR_EMPTY = "Skip an empty batch, or divide the sum by max(count, 1) in place of the mean."
FOR_IGNORED = (
    "Check what masks or truncates the labels. If such a batch is meant to occur, skip it, or use "
    'reduction="sum" and divide by (labels != ignore_index).sum().clamp(min=1).'
)
FOR_ZERO_WEIGHTS = (
    'Give every class a weight above zero, or use reduction="sum" and divide by '
    "weight[labels].sum().clamp(min=1e-12)."
)
FOR_TOO_LONG = (
    "Each input length must be at least the target's length plus its number of adjacent repeats: downsample "
    "less, or check the lengths. If only a few samples are too long, zero_infinity=True leaves them out."
)
FOR_ONE_ELEMENT = (
    "Check its dim, and drop a last batch of one with drop_last=True. If one element is meant, pass "
    "correction=0."
)
FOR_MASKED_ROW = (
    "Check that the mask is not inverted: True hides a position in masked_fill and nn.MultiheadAttention, and "
    "keeps it in scaled_dot_product_attention. If those rows are padding, unmask them with "
    "hidden & ~hidden.all(-1, keepdim=True), and leave them out of the loss."
)
FOR_INFINITE_MASK = "Mask with torch.finfo(dtype).min in place of -inf, which stays finite in arithmetic."
FOR_MASKED_CLASS = (
    "The loss reads positions that are masked with -inf. No label may point at one, and label_smoothing, "
    "which reads them all, must be 0."
)
FOR_INFINITE_FACTOR = "Write the mask with x.masked_fill(hidden, -math.inf), and not as a product."
FOR_NEGATIVE_TARGET = (
    "Give kl_div log-probabilities first and probabilities second, or pass log_target=True if both are logs."
)
FOR_ROUNDED_PROBABILITY = (
    "Take the logarithm from the logits: F.log_softmax(z, dim), F.logsigmoid(z), or F.logsigmoid(-z) for "
    "log(1 - p)."
)
FOR_CONSTANT_ZERO = (
    "For p * log(p) use torch.xlogy(p, p), or F.kl_div with p as its target: both take 0 * log(0) as 0. "
    "Otherwise take the logarithm of x.clamp(min=1e-12)."
)
FOR_ZERO_DIVISOR = (
    "Divide by torch.where(d == 0, 1, d), which changes no other element. If the quotient has a limit there, "
    "as sin(x) / x has, use its series near zero."
)
FOR_ZERO_INPUT = "Add a small number to its input, as in x + 1e-6, or leave out the elements that are zero."
FOR_NO_EPS = "Give it an eps above zero, such as 1e-5, or 1e-3 in float16."

_BY_REASON = {
    Reason.EMPTY: FOR_EMPTY,
    Reason.IGNORED: FOR_IGNORED,
    Reason.ZERO_WEIGHTS: FOR_ZERO_WEIGHTS,
    Reason.TOO_LONG: FOR_TOO_LONG,
    Reason.ONE_ELEMENT: FOR_ONE_ELEMENT,
    Reason.MASKED_ROW: FOR_MASKED_ROW,
    Reason.NEGATIVE_TARGET: FOR_NEGATIVE_TARGET,
    Reason.ROUNDED_PROBABILITY: FOR_ROUNDED_PROBABILITY,
    Reason.CONSTANT_ZERO: FOR_CONSTANT_ZERO,
    Reason.ZERO_DIVISOR: FOR_ZERO_DIVISOR,
    Reason.ZERO_INPUT: FOR_ZERO_INPUT,
    Reason.NO_EPS: FOR_NO_EPS,
    Reason.INFINITE_FACTOR: FOR_INFINITE_FACTOR,
    Reason.BAD_WEIGHT: FOR_BAD_WEIGHT,
}
_ROOTS = ("sqrt", "rsqrt", "pow", "float_power")
_LOGARITHMS = ("log", "log2", "log10", "lgamma", "digamma", "xlogy")
_ANGLES = ("acos", "asin", "arccos", "arcsin")
_OTHER_DOMAINS = ("atanh", "arctanh", "acosh", "arccosh", "erfinv", "logit", "log1p")
_LENGTHS = ("norm", "vector_norm", "linalg_norm", "linalg_vector_norm", "hypot", "cdist", "pdist", "std")
_DECOMPOSITIONS = ("linalg_eigh", "linalg_eig", "linalg_svd", "svd", "svd_lowrank", "pca_lowrank")
_FOR_VALUE = {
    **dict.fromkeys((*_ROOTS, *_LOGARITHMS), FOR_POSITIVE),
    **dict.fromkeys((*_ANGLES, *_OTHER_DOMAINS), FOR_DOMAIN),
    **dict.fromkeys(("exp", "exp2", "expm1", "cosh", "sinh"), FOR_EXP),
    **dict.fromkeys(("logdet", "slogdet", "linalg_slogdet"), FOR_DETERMINANT),
}
_FOR_SLOPE = {
    **_FOR_VALUE,
    **dict.fromkeys(_ROOTS, FOR_ROOT_EDGE),
    **dict.fromkeys(_ANGLES, FOR_ANGLE_EDGE),
    **dict.fromkeys(_LENGTHS, FOR_LENGTH),
    **dict.fromkeys(_DECOMPOSITIONS, FOR_EQUAL_VALUES),
    **dict.fromkeys(DIVISIONS, FOR_SMALL_DIVISOR),
    "sinc": FOR_SERIES,
}


def describe_source(source: NanSource) -> str:
    what = f"{'NaN' if source.is_nan else 'inf'} in {source.bad:,} of {counted(source.size, 'element')}"
    if source.made_of is not None:
        made = f"{source.operation} makes {what} out of the infinities from {source.made_of.seen_from(source.line)}."
    elif source.how == COMPUTED:
        dtype = str(source.dtype).removeprefix("torch.")
        made = f"{source.operation} makes {what} ({dtype}) from finite inputs."
    elif source.how == WRITTEN:
        made = f"This line writes {what}."
    elif source.reason is Reason.BAD_WEIGHT:
        made = f"{source.operation} is given {what}."
    else:
        made = f"The data already has {what} when it gets here: no PyTorch call that was watched made them."
    return made + describe_reason(source, source.line)


def describe_reason(source: NanSource | None, line: Line) -> str:
    """Sentences to append to a message about `line`, or nothing."""
    if source is None or source.reason is Reason.UNKNOWN:
        return ""
    if source.zeroed_by is None:
        return f" {source.reason.value}"
    name, place = source.zeroed_by
    return f" {source.reason.value} It is computed from what {name} on {place.seen_from(line)} has masked."


def for_source(source: NanSource | None) -> str:
    if source is None:
        return FOR_DATA
    if source.reason in _BY_REASON:
        return _BY_REASON[source.reason]
    if source.how != COMPUTED:
        return FOR_MASKED_CLASS if source.is_mask and source.how == WRITTEN else FOR_DATA
    if source.made_of is not None:
        return FOR_INFINITE_MASK
    if source.operation in _FOR_VALUE and (source.is_nan or source.operation != "pow"):
        return _FOR_VALUE[source.operation]
    return FOR_HALF if source.dtype is torch.float16 else FOR_SIZE


def describe_slope(operation: str, count: int, size: int, source: NanSource | None, line: Line) -> str:
    """The start of a sentence on an operation whose backward pass made a NaN or inf."""
    where = f"{count:,} of {counted(size, 'element')}"
    if source is None and operation in _DECOMPOSITIONS:
        return (
            f"The matrix has equal {'eigenvalues' if 'eig' in operation else 'or zero singular values'}, so its "
            f"vectors are not unique and {operation} has no finite slope at {where}"
        )
    if source is None or (source.line == line and source.how == COMPUTED):
        return f"{operation} has no finite slope at {where}"
    value = "NaN" if source.is_nan else "inf"
    origin = f"from {source.line.seen_from(line)}" if source.how in (COMPUTED, WRITTEN) else "in the data"
    return f"The backward pass of {operation} meets the {value} {origin} at {where}"


def for_slope(operation: str, source: NanSource | None) -> str:
    """`source` is that of a NaN or inf which the operation met in the forward pass."""
    # A NaN that has left the loss finite is in other elements than those that the loss uses.
    if source is None or (source.is_nan and operation in _FOR_SLOPE):
        return _FOR_SLOPE.get(operation.removeprefix("the derivative of "), FOR_SLOPE)
    if source.is_mask and source.how == WRITTEN:
        return FOR_INFINITE_MASK
    # An infinite quotient that left the loss finite has a meaning, which another divisor would change.
    return FOR_SMALL_DIVISOR if source.reason is Reason.ZERO_DIVISOR else for_source(source)


def for_singular_point(operation: str) -> str:
    return FOR_LENGTH if operation.removeprefix("the derivative of ") in _LENGTHS else FOR_SERIES


def for_masked(source: NanSource | None, is_compiled: bool) -> str:
    plain = FOR_MASKED
    if source is not None and source.reason in (Reason.MASKED_ROW, Reason.INFINITE_FACTOR):
        plain = for_source(source)
    elif source is not None and (source.made_of is not None or source.is_mask):
        plain = FOR_INFINITE_MASK
    elif source is not None and source.how != COMPUTED:
        plain = FOR_MASKED_DATA
    return f"{plain} {FOR_COMPILED_MASKS if is_compiled else FOR_EAGER_MASKS}"
