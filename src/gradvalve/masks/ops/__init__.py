"""How masks pass through each ATen operation. Importing a module here registers its handlers."""

from gradvalve._torch.backward import Signature
from gradvalve.masks.call import HANDLERS, Handler
from gradvalve.masks.ops import collectives, elementwise, fused, layers, movement, products

__all__ = ["handler_for", "layers", "products"]


def handler_for(signature: Signature) -> Handler | None:
    if signature.namespace != "aten":
        return collectives.WAITING if signature.name in ("wait_tensor", "_wrap_tensor_autograd") else None
    if signature.name in HANDLERS:
        return HANDLERS[signature.name]
    if signature.is_view or signature.is_inplace_view:
        return movement.VIEW
    if signature.is_pointwise:
        return elementwise.DERIVATIVE if "backward" in signature.name else elementwise.NONLINEAR
    if "backward" in signature.name and signature.functional is not None:
        is_movement = any(part in signature.name for part in ("upsample", "_pool", "_pad"))
        return movement.PROBED if is_movement else fused.ANY_KERNEL
    return None
