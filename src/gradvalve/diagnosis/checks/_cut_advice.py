"""Why a cut passes no gradient, and what to write instead."""

from gradvalve.diagnosis.capture import cuts
from gradvalve.diagnosis.capture.cuts import Cut
from gradvalve.diagnosis.capture.scans import is_made_by_scan

TO_FREEZE = "To freeze these parameters on purpose, call requires_grad_(False) on them."
STRAIGHT_THROUGH = (
    "soft + (hard - soft).detach(), or gv.straight_through(hard, soft), has the value of hard and the gradient "
    "of soft."
)
REPARAMETRISE = (
    "Use the distribution's rsample(), or mean + std * torch.randn_like(mean), and do not detach it."
)
SOFTMAX_OF_ONE = (
    "Check dim and the shape of its input. Take the softmax over all the scores before choosing one, and for a "
    "single score use a sigmoid (binary_cross_entropy_with_logits)."
)


def is_truncation(cut: Cut) -> bool:
    """Whether it is the work of `gv.scan(truncate=k)`."""
    return cut.operation == "detach" and cut.how == cuts.COPY and is_made_by_scan(cut.line)


def explained(cut: Cut) -> tuple[str, str]:
    name = cut.operation
    if cut.how == cuts.SAMPLE:
        return "This line draws a sample that has no gradient.", REPARAMETRISE
    if cut.how == cuts.DERIVATIVE:
        return "autograd.grad returns a constant unless it is asked for a graph.", "Pass create_graph=True."
    if cut.how == cuts.NO_GRAD:
        return (
            "This line runs without recording a graph (under no_grad, or in a reentrant checkpoint).",
            "Move it out of torch.no_grad(), or pass use_reentrant=False.",
        )
    if cut.how == cuts.FLAT and name == "softmax":
        return "A softmax over one element is always 1.", SOFTMAX_OF_ONE
    if cut.how == cuts.FLAT:
        return f"{name} is flat everywhere.", STRAIGHT_THROUGH
    if cut.how == cuts.NOT_DIFFERENTIABLE:
        return f"{name} gives integers or booleans, which have no gradient.", STRAIGHT_THROUGH
    if cut.how == cuts.RETURNS_NONE:
        return f"The backward method of {name} returns None for this input.", "Return its gradient there."
    if name in cuts.ESCAPES:
        return (
            f"{name} takes the value out of PyTorch.",
            "Keep it a tensor, and compute with torch functions.",
        )
    if is_truncation(cut):
        return (
            "With truncate, the later steps of this scan send nothing back to init.",
            "Put a loss on the outputs of the first steps too, or let the step capture what they compute. Or clip "
            "in place of truncating, with state_grad=gv.ClipNorm(1.0).",
        )
    if name in ("detach", "data", "nn.Parameter", "Variable"):
        return f"{name} cuts the graph.", "Use the tensor itself."
    return f"{name} copies the values out of the graph.", "Build the tensor with torch.stack or torch.cat."
