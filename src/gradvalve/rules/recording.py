"""The rule that only measures."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gradvalve import checks, trees
from gradvalve.engine import ops
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.context import Context, is_at_optimizer
from gradvalve.engine.ops import Tensors
from gradvalve.engine.rows import RowTally, calling_line


class Record(BuiltIn):
    """Changes nothing, and keeps the Euclidean norm of each call. It waits for no device until `norms` is read.

    Args:
        per_tensor: A norm for each tensor, in place of one over all of them together. A tensor keeps its column from
            call to call, and one that has no gradient gets 0.
        keep: How many of the latest calls to keep. `reset_stats()` drops them all.

    >>> record, h = gv.Record(), torch.ones(1, requires_grad=True)
    >>> for _ in range(3):
    ...     h = 2 * gv.hook(record, h)
    >>> h.backward()
    >>> record.norms
    tensor([2., 4., 8.], dtype=torch.float64)
    """

    reads_only = True
    _arguments = ("_has_columns",)  # A graph needs no `keep`, since the tally drops the old rows.

    def __init__(self, *, per_tensor: bool = False, keep: int = 10_000) -> None:
        self._has_columns = bool(per_tensor)
        self._keep = checks.count("Record's keep", keep, 1, "keep=10_000")
        super().__init__()
        if self._tally is not None:
            self._tally = RowTally(self.per_tensor, self.keep, calling_line())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(per_tensor={self.per_tensor}, keep={self.keep})"

    @property
    def per_tensor(self) -> bool:
        """As given. It cannot be changed."""
        return self._has_columns

    @property
    def keep(self) -> int:
        """As given. It cannot be changed."""
        return getattr(self, "_keep", 0)  # The copy that a graph runs has none.

    @property
    def norms(self) -> Tensor:
        """A new float64 tensor on the CPU, oldest call first: `(calls,)`, or with `per_tensor` `(calls, tensors)`.

        If calls had different numbers of tensors, the shorter rows end in zeros. It then warns, except at an optimizer.
        """
        if not isinstance(tally := self._tally, RowTally):
            raise RuntimeError(
                "This Record was made inside compiled code, and so has kept nothing. Make it outside, and pass it in."
            )
        if not (blocks := tally.blocks()):
            return torch.zeros((0, 0) if self.per_tensor else 0, dtype=torch.float64, device="cpu")
        fewest, *_, most = sorted([block.shape[1] for block in blocks] * 2)
        if fewest < most and not tally.has_lasting_columns:
            warnings.warn(
                f"This Record's calls had from {fewest} to {most} tensors. The shorter rows end in zeros, so a column "
                "may not be the same tensor in every row. Put None in the place of a tensor that is missing, and "
                "give each place a Record of its own.",
                RuntimeWarning,
                stacklevel=2,
            )
        rows = torch.cat([torch.nn.functional.pad(block, (0, most - block.shape[1])) for block in blocks])
        return rows if self.per_tensor else rows[:, 0]

    def __call__(self, tree: Any) -> Any:
        """A copy of the tree."""
        leaves, rebuild = trees.flatten(tree)
        tensors = [leaf for leaf in leaves if trees.is_differentiable(leaf)]
        if not (self.per_tensor and tensors and any(leaf is None for leaf in leaves)):
            return super().__call__(tree)
        # An empty tensor holds the column of each None.
        results = super().__call__([tensors[0].new_empty(0) if leaf is None else leaf for leaf in leaves])
        return rebuild([None if leaf is None else x for leaf, x in zip(leaves, results, strict=True)])

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        if isinstance(self._tally, RowTally) and is_at_optimizer(context):
            self._tally.has_lasting_columns = True
        ops.measure(tensors, context, per_tensor=self.per_tensor)
        return tensors
