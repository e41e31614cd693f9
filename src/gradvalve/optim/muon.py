"""Muon: momentum, orthogonalised by a Newton-Schulz iteration."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve._torch.tensors import has_fast_bfloat16_products
from gradvalve.engine import shards
from gradvalve.optim.steps import BuiltInStep, Group, State

# The factor of the result for a matrix of a rows and b columns.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda a, b: math.sqrt(max(1, a / b)),
    "original": lambda a, b: math.sqrt(max(1, a / b)),
    "match_rms_adamw": lambda a, b: 0.2 * math.sqrt(max(a, b)),
    "spectral_unclamped": lambda a, b: math.sqrt(a / b),
}


class Muon(BuiltInStep):
    """The momentum of a matrix, with its singular values brought near 1 (Jordan et al., 2024).

    The arguments are those of `torch.optim.Muon`, and the iteration is in bfloat16 as it is there. It takes only
    matrices: `Route` sends the other parameters to another step.

    >>> from gradvalve.optim import LR, Chain, Muon, WeightDecay
    >>> muon = Chain([torch.nn.Linear(3, 2).weight], Muon(), WeightDecay(0.1), LR(0.02))

    Args:
        adjust_lr_fn: The result for a shape (A, B) is multiplied by √max(1, A / B), or with `"match_rms_adamw"` by
            0.2 √max(A, B), which suits AdamW's learning rate. `"spectral_unclamped"` gives √(A / B).
    """

    def __init__(
        self,
        momentum: float = 0.95,
        *,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(momentum=momentum, nesterov=nesterov, **iteration, adjust_lr_fn=adjust_lr_fn)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "ns_steps":
            return checks.count(name, value, 0, "ns_steps=5", most=99)
        if name == "ns_coefficients":
            example = "ns_coefficients=(3.4445, -4.775, 2.0315)"
            if not isinstance(value, (tuple, list)) or len(value) != 3:
                raise TypeError(f"{name} must be three numbers, not {value!r}. Write, say, {example}.")
            return tuple(checks.real(f"Each of {name}", one, "finite", example) for one in value)
        if name == "adjust_lr_fn" and not (isinstance(value, str | None) and value in _ADJUSTMENTS):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _ADJUSTMENTS))}, not {value!r}.")
        return super()._checked(name, value)

    def _check_weight(self, weight: Tensor) -> None:
        if weight.ndim != 2 or weight.is_complex():
            raise ValueError(
                f"Muon takes real matrices, and was given a {weight.dtype} parameter of shape {list(weight.shape)}. "
                "Send the others to another step, as in Route(lambda weight: weight.ndim == 2, Muon(), Adam())."
            )

    def init(self, weight: Tensor) -> State:
        self._check_weight(weight)
        return {"momentum_buffer": torch.zeros_like(weight)}

    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        if not tensor.numel():
            return tensor
        velocity = state["momentum_buffer"].lerp_(tensor, 1 - group["momentum"])
        direction = tensor.lerp_(velocity, group["momentum"]) if group["nesterov"] else velocity
        # Each rank iterates on the whole matrix, and keeps its own shard of the result.
        whole = shards.whole_along(direction.bfloat16(), (0, 1))
        result = _orthogonalised(shards.local(whole), group).to(
            torch.promote_types(tensor.dtype, torch.float32)
        )
        factor = _ADJUSTMENTS[group["adjust_lr_fn"]](*weight.shape)
        return shards.from_local(whole, result.contiguous().mul_(factor))


def _orthogonalised(matrix: Tensor, group: Group) -> Tensor:
    a, b, c = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=group["eps"])
    # A bfloat16 product is summed in float32 and rounded once. Without hardware for it, this way is far faster.
    dtype = torch.bfloat16 if has_fast_bfloat16_products(x.device) else torch.float32
    x = x.to(dtype)
    for _ in range(group["ns_steps"]):
        gram = (x @ x.T).bfloat16().to(dtype)
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c).bfloat16().to(dtype)
        x = torch.addmm(x, polynomial, x, beta=a).bfloat16().to(dtype)
    return x.T if is_tall else x
