"""CUDA graphs, and their stand-in: a record of the device's operations, replayed on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import standin


def captured(work, device):
    """Captures `work()` and returns the function that replays it. Capturing leaves the device's memory as it was."""
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay
    standin.state.is_capturing, recorder = True, _Recorder()
    try:
        with standin.waits_forbidden(), recorder:
            work()
    finally:
        standin.state.is_capturing = False
        recorder.undo()
    return recorder.replay


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    """Numbers and CPU tensors are recorded by value, as a kernel's arguments are."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    @classmethod
    def ignore_compile_internals(cls):
        """If not, Dynamo would run compiled functions uncompiled."""
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((a.name for a in operation._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in operation._schema.arguments if a.is_write]
        self.overwritten += [(x, x.clone()) for x in _tensors(written)]
        result = operation(*args, **kwargs)
        tensors = _tensors((args, kwargs, result))
        only_allocates = operation.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.empty_strided)
        if operation.is_view or only_allocates or all(tensor.is_cpu for tensor in tensors):
            return result
        is_copy = operation.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        if is_copy and any(x.is_cpu for x in tensors) and not _tensors(result)[0].is_cpu:
            raise RuntimeError("A copy from pageable host memory cannot be captured")
        kept = set(map(id, _tensors(written)))

        def by_value(tensor):
            return tensor.clone() if tensor.is_cpu and id(tensor) not in kept else tensor.detach()

        call = tree_map_only(torch.Tensor, by_value, (args, kwargs))
        self.calls.append((operation, *call, [] if written else [x.detach() for x in _tensors(result)]))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)
        self.overwritten = []

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, results in self.calls:
            for old, new in zip(results, _tensors(operation(*args, **kwargs)), strict=False):
                old.copy_(new)
