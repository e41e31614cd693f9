"""Counts what some work asks of a device. On meta tensors that needs neither a device nor memory."""

import collections
import dataclasses
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_OVERWRITE = (aten.copy_, aten._foreach_copy_, aten.zero_, aten.fill_)


@dataclasses.dataclass
class Cost:
    operations: int = 0
    bytes_moved: int = 0
    temporaries: int = 0
    by_operator: collections.Counter = dataclasses.field(default_factory=collections.Counter)


def cost_of(work):
    with _Counter() as counter:
        work()
    return counter.cost


def _on_device(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]


def _size(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.cost, self._live = Cost(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result, inputs = operation(*args, **kwargs), _on_device((args, kwargs))
        if operation.is_view or not (inputs or _on_device(result)):
            return result
        given = dict(zip((a.name for a in operation._schema.arguments), args, strict=False)) | kwargs
        written = _on_device([given.get(a.name) for a in operation._schema.arguments if a.is_write])
        new = [] if written else _on_device(result)
        for storage in map(torch.Tensor.untyped_storage, new):
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        if operation.overloadpacket not in _ALLOCATIONS:
            is_overwritten = operation.overloadpacket in _OVERWRITE or "out" in kwargs
            self.cost.bytes_moved += sum(map(_size, inputs + new + ([] if is_overwritten else written)))
            self.cost.operations += (count := _launches(operation, args))
            self.cost.by_operator[operation.__name__] += count
            if "dtype" in kwargs and operation.overloadpacket is aten.linalg_vector_norm:
                # PyTorch converts the input first.
                self._hold(
                    copy := inputs[0].numel() * new[0].itemsize * (new[0].itemsize == 8 > inputs[0].itemsize)
                )
                self._hold(-copy)
        return result

    def _hold(self, size):
        self._live += size
        self.cost.temporaries = max(self.cost.temporaries, self._live)


def _launches(operation, args):
    """CUDA runs a foreach operation tensor by tensor unless its lists agree in dtype, shape and strides."""
    if not operation.__name__.startswith("_foreach"):
        return 1
    lists = [x for x in args if isinstance(x, (list, tuple)) and _on_device(x)]
    dtypes = [{x.dtype for x in _on_device(argument)} for argument in args if _on_device(argument)]
    if operation.overloadpacket is not aten._foreach_copy_:  # It converts from one dtype to another.
        dtypes = [set().union(*dtypes)]
    layouts = [[_layout(tensor) for tensor in tensors] for tensors in lists]
    is_batched = all(len(found) == 1 for found in dtypes) and all(found == layouts[0] for found in layouts)
    return 1 if is_batched else len(lists[0])


def _layout(tensor):
    return [
        (size, stride if size > 1 else None)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
