"""Remembers the latest in-place writes to each tensor's memory, to tell which one spoiled a saved tensor."""

import collections
import re
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import nodes, watching
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import storage_of, version
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import side_effects
from gradvalve.diagnosis.capture.events import Stepped
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Line

STEP = "step"  # The name of an optimizer's write.
_KEPT = 8  # Lines for each tensor, and steps.
_COMPLAINT = re.compile(r"\[([\d, ]*)\]\].* is at version (\d+); expected version (\d+)", re.DOTALL)


class Write(NamedTuple):
    """Of several writes in a row from one line, the last."""

    line: Line
    name: str
    is_recorded: bool  # Whether autograd recorded it, unlike an update of a buffer or a weight.
    version: int  # Of the tensor, afterwards.
    next_node: int  # The number of the first autograd node that was made after it.
    shape: tuple[int, ...]


class Complaint(NamedTuple):
    """What PyTorch's error says of the saved tensor."""

    shape: tuple[int, ...]
    version: int
    expected: int


def complaint_in(message: str) -> Complaint | None:
    if (found := _COMPLAINT.search(message)) is None:
        return None
    return Complaint(tuple(map(int, re.findall(r"\d+", found[1]))), int(found[2]), int(found[3]))


def find_saver(graph: list[Node], complaint: Complaint) -> tuple[Node | None, Tensor | None]:
    """The node that the error is about, and its saved tensor, as far as PyTorch shows them."""
    with side_effects.undone():  # On torch 2.9, reading a saved tensor may make a checkpoint recompute.
        for node in sorted(graph, key=nodes.number_of, reverse=True):
            for message, tensor in watching.overwritten_in(node):
                is_same = tensor is None or (tensor.shape, version(tensor)) == complaint[:2]
                if is_same and complaint_in(message) == complaint:
                    return node, tensor
    return None, None


class Writes:
    def __init__(self) -> None:
        self._by_storage: WeakIdDict[list[Write]] = WeakIdDict(weakref.ref)
        self._steps: collections.deque[tuple[Line, int, list[Weight]]] = collections.deque(maxlen=_KEPT)

    def note(self, name: str, tensor: Tensor, line: Line) -> None:
        if tensor.is_inference() or (storage := storage_of(tensor)) is None:
            return
        writes = self._by_storage.setdefault(storage, [])
        if writes and writes[-1].line == line:
            writes.pop()
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
        shape = () if tensor.is_nested else tensor.shape
        writes.append(Write(line, name, is_recorded, version(tensor), nodes.next_node_number(), shape))
        del writes[:-_KEPT]

    def note_step(self, event: Stepped) -> None:
        self._steps.append((event.line, nodes.next_node_number(), list(event.tensors)))

    def stepped_since(self, number: int) -> set[Weight]:
        """The weights that an optimizer has stepped since the node of this number was made."""
        return {weight for _, next_node, weights in self._steps if next_node > number for weight in weights}

    def latest(self, tensor: Tensor) -> Write | None:
        storage = storage_of(tensor)
        return None if storage is None else self._by_storage.get(storage, [None])[-1]

    def culprit(self, complaint: Complaint, saver: Node | None, tensor: Tensor | None) -> Write | None:
        """The first write to the tensor after it was saved. Without the tensor, any of its version may be it."""
        wanted, saved_at = None if tensor is None else storage_of(tensor), -1
        if saver is not None:
            saved_at = nodes.number_of(saver)
        histories = collections.defaultdict(list)
        for storage, write in self._all():
            if wanted is None or storage is wanted:
                histories[id(storage)].append(write)
        found = [
            write
            for writes in histories.values()
            if wanted is not None or any(write.version == complaint.version for write in writes)
            for write in writes
            if write.version > complaint.expected and write.next_node > saved_at
        ]
        if wanted is None:  # A linear layer saves its weight transposed.
            found = [write for write in found if sorted(write.shape) == sorted(complaint.shape)] or found
        choose = min if saver is not None else max
        return choose(found, key=lambda write: write.next_node, default=None)

    def _all(self) -> Iterator[tuple[object, Write]]:
        for line, next_node, weights in self._steps:
            for tensor in (weight.tensor() for weight in weights):
                if tensor is not None:
                    yield (
                        storage_of(tensor),
                        Write(line, STEP, False, version(tensor), next_node, tensor.shape),
                    )
        for storage, writes in self._by_storage.items():
            yield from ((storage, write) for write in writes)
