"""A collective that torch.compile can trace."""

import warnings
from typing import Any

from torch import Tensor
from torch.distributed import _functional_collectives


def gather_rows(values: Tensor, group: Any) -> Tensor:
    """Every rank's vector, one row each."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        rows = _functional_collectives.all_gather_tensor(values[None], 0, group)
    return rows.wait() if isinstance(rows, _functional_collectives.AsyncCollectiveTensor) else rows
