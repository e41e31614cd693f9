"""Catches whatever would make the host wait for a GPU, or mix its tensors with the host's."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import standin

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.copy_.default)
# Other element-wise operations take a 0-d host tensor as a number. These may copy it, or refuse it.
_TAKE_NO_HOST_NUMBERS = (aten.where.self, aten.clamp.Tensor)
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.is_nonzero.default)


class _AsOnCuda(TorchDispatchMode):
    """Holds `meta` tensors to CUDA's rules, which are stricter."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        if operation in _READS and not on_host:
            raise RuntimeError(f"{operation} is a synchronizing read")
        result = operation(*args, **kwargs)
        if operation in _COPIES:
            if result.device != tensors[-1].device and not (kwargs.get("non_blocking") or any(args[2:])):
                raise RuntimeError(f"{operation} is a synchronizing copy")
        elif 0 < len(on_host) < len(tensors):
            takes_numbers = torch.Tag.pointwise in operation.tags and operation not in _TAKE_NO_HOST_NUMBERS
            if not takes_numbers or any(tensor.ndim for tensor in on_host):
                raise RuntimeError(f"{operation} mixes devices")
        return result


class _NoUploads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
            raise RuntimeError(f"{function.__name__} is a synchronizing copy")
        return result


@contextlib.contextmanager
def no_waiting(device):
    if device.type == "meta":
        with _AsOnCuda(), _NoUploads():
            yield
        return
    if device.type == standin.NAME:
        with standin.waits_forbidden():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
