"""The mask rule of each ATen operation. Importing a module here registers its rules."""

from gradvalve._torch.backward import Signature
from gradvalve.masks.call import MASK_RULES, MaskRule
from gradvalve.masks.ops import (
    attention,
    collectives,
    elementwise,
    fused,
    layers,
    losses,
    movement,
    products,
    recurrent,
    resampling,
    solves,
    sparse,
)

__all__ = ["attention", "collectives", "layers", "losses", "products", "recurrent", "resampling", "rule_for"]
__all__ += ["solves", "sparse"]


def rule_for(signature: Signature) -> MaskRule | None:
    if signature.namespace != "aten":
        return MASK_RULES.get(f"{signature.namespace}::{signature.name}")
    if signature.name in MASK_RULES:
        return MASK_RULES[signature.name]
    if signature.is_view or signature.is_inplace_view:
        return movement.VIEW
    if signature.is_pointwise:
        return elementwise.DERIVATIVE if "backward" in signature.name else elementwise.NONLINEAR
    if "backward" in signature.name and signature.functional is not None:
        is_movement = any(part in signature.name for part in ("upsample", "_pool", "_pad"))
        return movement.PROBED if is_movement else fused.ANY_KERNEL
    return None
