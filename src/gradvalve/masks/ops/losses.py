"""Masks through the fused losses that ignore some of their inputs: those beyond a margin, and CTC's banned tokens."""

import torch
from torch import Tensor

from gradvalve.masks.call import AtenCall, mask_rule
from gradvalve.masks.ops import fused
from gradvalve.masks.usage import Used, both, simplify


def _in_used_samples(call: AtenCall, active: Tensor) -> Used:
    """The mask of the scores, from that of the (sample, class) pairs inside the margin."""
    samples = call.term(call[0])
    return simplify((active if samples is None else active & samples.reshape(-1, 1)).reshape(call[1].shape))


@mask_rule("multi_margin_loss_backward", multiplies=True)
def _multi_margin(call: AtenCall) -> Used:
    """A score exactly on the margin counts as used, and so does a NaN."""
    scores, target, weight = torch.atleast_2d(call[1]), call["target"].reshape(-1, 1), call["weight"]
    is_target = torch.arange(scores.shape[1], device=scores.device) == target
    rivals = ~(call["margin"] - scores.gather(1, target) + scores < 0) & ~is_target
    if weight is not None and (weighted := call.factor(weight)) is not None:
        rivals = rivals & weighted.expand(weight.shape).reshape(-1)[target]
    return _in_used_samples(call, torch.where(is_target, rivals.any(1, keepdim=True), rivals))


@mask_rule("multilabel_margin_loss_backward", multiplies=True)
def _multilabel_margin(call: AtenCall) -> Used:
    """A label is used if the best of the other classes is inside its margin, and they if the worst label is."""
    scores = torch.atleast_2d(call[1])
    is_label = call["is_target"].reshape(scores.shape) != 0
    worst_label = torch.where(is_label, scores, torch.inf).amin(1, keepdim=True)
    best_other = torch.where(is_label, -torch.inf, scores).amax(1, keepdim=True)
    hinges = torch.where(is_label, 1 - scores + best_other, 1 - worst_label + scores)
    return _in_used_samples(call, ~(hinges < 0))


def _clear_ctc(call: AtenCall) -> dict[str, Tensor]:
    """The kernel subtracts each log-probability from a sum that contains it: NaN for −inf, but 0 in the limit."""
    log_probs = call["log_probs"]
    return {"log_probs": log_probs.clamp(min=torch.finfo(log_probs.dtype).min / 4)}


@mask_rule("_ctc_loss_backward", clear=_clear_ctc, repairs_unmasked=True)
def _ctc(call: AtenCall) -> Used:
    (used,) = fused.masks(call)
    if not call.cancels:
        return used
    # If no alignment is left, the loss is infinite because of the banned tokens, and they cancel nothing.
    is_infeasible = ~call["neg_log_likelihood"].isfinite().unsqueeze(-1)
    return both(used, simplify((call["log_probs"] != -torch.inf) | is_infeasible))
