"""What a rule may know of the place where it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve.kernels.reference.norms import joint
from gradvalve.rules.flow import Flow


class Context:
    """The second argument of `Rule.apply`. gradvalve makes it; all but `norm` needs an optimizer."""

    def __init__(
        self,
        weights: list[Tensor] | None = None,
        indices: list[int] | None = None,
        history: Callable[[], dict[str, Any]] | None = None,
        name_of: Callable[[int], str] = str,
        notes: dict[str, Any] | None = None,
        partial: str | None = None,
    ) -> None:
        self._weights, self._indices, self._history, self._name_of = weights, indices, history, name_of
        # Unlike the history, notes are not saved: they hold what a rule counts toward a warning.
        self._notes, self._partial = {} if notes is None else notes, partial
        self._last_norm: float | Tensor | None = None
        self._acted: bool | Tensor = False

    @property
    def weights(self) -> list[Tensor]:
        """The parameter that each tensor belongs to. Read them only."""
        if self._weights is None:
            raise _needs_an_optimizer("weights")
        return self._weights

    @property
    def indices(self) -> list[int]:
        """Each parameter's number in the optimizer, a lasting key: those without a gradient are left out."""
        if self._indices is None:
            raise _needs_an_optimizer("indices")
        return self._indices

    @property
    def history(self) -> dict[str, Any]:
        """The rule's own dict, empty at first and saved with the optimizer. Keep tensors and numbers in it."""
        if self._history is None:
            raise _needs_an_optimizer("history")
        return self._history()

    def norm(self, tensors: Sequence[Tensor], ord: float = 2, *, per_tensor: bool = False) -> Tensor:
        """The float64 norm of all the tensors together, or a vector of one each, across all shards."""
        ord = checks.real("ord", ord, "positive", "ord=2")
        if self._partial is not None and not per_tensor:
            raise ValueError(self._partial)
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not tensors:
            return torch.zeros((0,) if per_tensor else (), dtype=torch.float64, device="cpu")
        norms = Flow(tensors).norms(ord)
        self._last_norm = result = norms if per_tensor else joint(norms, ord)
        return result

    def _note(self, acted: bool | Tensor, norm: float | Tensor | None) -> None:
        self._last_norm = norm


def _needs_an_optimizer(name: str) -> RuntimeError:
    return RuntimeError(
        f"This rule asked for context.{name}, which only an optimizer has. "
        "Use the rule in gv.attach(optimizer, grads=rule) or in gv.optim.Chain."
    )
