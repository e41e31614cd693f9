"""Refuses rules that would take one rank's share of the model for the whole.

A DTensor says how it is sharded, and rules span its shards. The older FSDP and the ZeRO optimizers use plain
tensors, and may take an optimizer over after its rules were attached, so this is checked at every step.
"""

import warnings
from collections.abc import Iterable

from torch import Tensor

from gradvalve._torch import parallel
from gradvalve.rules import AGC, ClipNorm, ClipRMS, ClipValue, NanToNum, Normalize, Rule, Scale, shards
from gradvalve.rules.base import BuiltIn
from gradvalve.rules.functions import Each


def check(rules: Iterable[object], weights: list[Tensor]) -> str | None:
    """Raises for a built-in rule that needs more than this rank has, and warns of a user's own.

    Returns why a norm over all of the optimizer's tensors is not the model's, if it is not.
    """
    shards.refuse_flat_shards(weights)
    if (found := parallel.partitioning_caller()) is None:
        return None
    name, splits_tensors = found
    if splits_tensors:
        share, advice = "flat slices of the parameters", f"Use {name}'s own clipping, or FSDP2 (fully_shard)."
    else:
        share, advice = (
            "one rank's parameters",
            f"Call gv.attach on the {name}, not on the optimizer inside it.",
        )
    reason = f"{name} gives this optimizer only {share}"
    for rule in rules:
        if not isinstance(rule, Rule) or isinstance(rule, (ClipValue, Scale, NanToNum)):
            continue
        if _takes_tensors_singly(rule) and not splits_tensors:
            continue
        if isinstance(rule, BuiltIn):
            raise ValueError(f"{reason}, so {rule!r} would judge a part as if it were the whole. {advice}")
        warnings.warn(
            f"{reason}, and a rule of your own sees no more: a norm that it takes is not the model's. {advice}",
            RuntimeWarning,
            stacklevel=2,
        )
    return f"{reason}, so context.norm cannot span the model. {advice}"


def _takes_tensors_singly(rule: Rule) -> bool:
    return isinstance(rule, (AGC, ClipRMS, Each)) or (
        isinstance(rule, (ClipNorm, Normalize)) and rule.per_tensor
    )
