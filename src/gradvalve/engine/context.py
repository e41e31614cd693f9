"""What a rule's `apply` is told of its tensors, and what it may ask of the optimizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve.engine.flow import Flow
from gradvalve.kernels.numerics import joint_norm


class SkipStep(Exception):
    """Tells the optimizer to leave weights and state as they are."""


class Columns(NamedTuple):
    """Where a call's tensors stand among all those of its place, some of which may have no gradient."""

    positions: Sequence[int]
    total: int


class Site(Protocol):
    """One rule's place at an optimizer, in one step."""

    weights: list[Tensor]
    indices: list[int]
    why_partial: str | None  # If the tensors are only a share of those that the rule is for, the reason.
    why_no_skip: str | None

    def history(self) -> dict[str, Any]: ...

    def scratch(self) -> dict[str, Any]:
        """A dict that lasts from step to step like the history, but is not saved: for counts toward a warning."""

    def step(self) -> int: ...

    def names(self) -> list[str]: ...

    def describe(self, index: int) -> str: ...

    def columns(self) -> Columns: ...

    def rank_groups(self) -> tuple[str, ...]:
        """The process groups across which the weights are sharded or replicated."""


class Context:
    """The second argument of `Rule.apply`. gradvalve makes it; all but `norm` needs an optimizer."""

    def __init__(self, site: Site | None = None, columns: Columns | None = None) -> None:
        self._site, self._columns = site, columns
        self._norm: float | Tensor | None = None  # The last norm that the rule measured.
        self._skips = False

    @property
    def weights(self) -> list[Tensor]:
        """The parameter that each tensor belongs to. Read them only."""
        return site_of(self, "weights").weights

    @property
    def indices(self) -> list[int]:
        """Each parameter's number in the optimizer, a lasting key: those without a gradient are left out."""
        return site_of(self, "indices").indices

    @property
    def names(self) -> list[str]:
        """Each parameter's name, from `named_parameters()` or from a model that gradvalve was given."""
        return site_of(self, "names").names()

    @property
    def step(self) -> int:
        """How many steps came before this one, those that a rule skipped included. It is saved with the optimizer."""
        return site_of(self, "step").step()

    @property
    def history(self) -> dict[str, Any]:
        """The rule's own dict, empty at first and saved with the optimizer. Keep tensors and numbers in it."""
        return site_of(self, "history").history()

    def skip(self) -> NoReturn:
        """Ends the rule and skips the whole step, so that weights and state stay as they are."""
        if reason := site_of(self, "skip()").why_no_skip:
            raise RuntimeError(f"A rule called context.skip() {reason}")
        self._skips = True
        raise SkipStep

    def norm(self, tensors: Sequence[Tensor] | Flow, ord: float = 2, *, per_tensor: bool = False) -> Tensor:
        """The float64 norm of all the tensors together, or a vector of one each, across all shards."""
        ord = checks.real("ord", ord, "positive", "ord=2")
        if self._site is not None and self._site.why_partial is not None and not per_tensor:
            raise ValueError(self._site.why_partial)
        if not isinstance(tensors, Flow):
            if not (listed := [tensors] if isinstance(tensors, Tensor) else list(tensors)):
                return torch.zeros((0,) if per_tensor else (), dtype=torch.float64, device="cpu")
            tensors = Flow(listed)
        norms = tensors.norms(ord)
        self._norm = result = norms if per_tensor else joint_norm(norms, ord)
        return result

    def _report(self, acted: bool | Tensor, norm: float | Tensor | None) -> None:
        """`run_rule` replaces this for a built-in rule. Whether a user's rule acted is found by comparing tensors."""
        self._norm = norm


def is_at_optimizer(context: Context) -> bool:
    return context._site is not None


def site_of(context: Context, wanted: str = "history") -> Site:
    if context._site is None:
        raise RuntimeError(
            f"This rule asked for context.{wanted}, which only an optimizer has. "
            "Use the rule in gv.attach(optimizer, grads=rule) or in gv.optim.Chain."
        )
    return context._site
