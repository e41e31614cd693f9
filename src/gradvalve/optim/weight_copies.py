"""Finds an optimizer that keeps weights of its own: schedule-free, Lookahead, or float32 masters.

`updates=` corrects the parameters after the step. Such a copy keeps the unclipped update, and a later step or
`eval()` brings it back. No list of names could cover other people's optimizers, so the copy is found by value:
it is a tensor of the optimizer's that equals the new weights, and not the old ones.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve.engine import shards
from gradvalve.optim.parameters import SHAPED_LIKE_THE_WEIGHT, Member

_SAMPLE = 4096  # Leading elements of a tensor that are compared.
_MAX_PROBES = 16
_MAX_DEPTH = 6
_MOMENTS = frozenset(SHAPED_LIKE_THE_WEIGHT) - {"ax"}


def refusal(optimizer: Optimizer, where: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__} keeps its own copy of the weights ({where}), which would keep what "
        "attach(updates=...) or weights= takes away. Use grads= or state= instead; if it wraps another optimizer, "
        "attach to that."
    )


def refuse_swapped_weights(optimizer: Any) -> None:
    """A schedule-free optimizer's copy differs from the weights after its first step, so it is known by its methods."""
    has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
    if has_modes and not isinstance(optimizer, torch.nn.Module):
        raise refusal(optimizer, "its train() and eval() swap them")


class _Probe(NamedTuple):
    """The leading elements of one weight, before and after the optimizer's own step."""

    size: int
    old: Tensor
    new: Tensor
    gradient: Tensor
    tolerance: float


class CopyWatch:
    """Compares each of an optimizer's buffers with the weights at every step, until it is far from them."""

    def __init__(self) -> None:
        self.found: str | None = None
        self._cleared: set[str] = set()
        self._settled_at: int | None = None  # How many entries the optimizer had when all were cleared.

    def check(self, optimizer: Optimizer, moved: list[Member], before: dict[int, Tensor]) -> None:
        """Raises if a buffer is a copy. Call it after the optimizer's own step, and before the rules."""
        entries = len(vars(optimizer)) + sum(len(e) for e in optimizer.state.values() if isinstance(e, dict))
        if entries == self._settled_at or not (probes := _probes(moved, before)):
            return
        buffers = _buffers(optimizer)
        for label in sorted(buffers.keys() - self._cleared):
            verdicts = {_compare(buffer, probe) for buffer in buffers[label] for probe in probes}
            if "copy" in verdicts:
                self.found = label
                raise refusal(optimizer, label)
            if "far" in verdicts and "near" not in verdicts:
                self._cleared.add(label)
            elif verdicts == {"unlike"}:
                del buffers[label]
        self._settled_at = entries if self._cleared.issuperset(buffers) else None


def _compare(buffer: Tensor, probe: _Probe) -> str:
    """Whether the buffer is a "copy" of the weight, "near" or "far" from it, "blank" (zeros) or "unlike" it in size.

    One that is near may yet prove a copy: Lookahead's slow weights are one only at every k-th step.
    """
    may_be_flat = buffer.ndim == 1 and buffer.numel() > probe.size > 1
    if buffer.numel() != probe.size and not may_be_flat:
        return "unlike"
    sample = _sample(buffer)[: len(probe.new)].to(probe.new.device)
    columns = [sample - probe.new, sample - probe.old, sample - probe.gradient, sample, probe.old]
    to_new, to_old, to_gradient, size, old_size = torch.stack(columns).norm(dim=1).tolist()
    if not size:
        return "blank"
    rounding = probe.tolerance * max(size, old_size)
    # From weights of zero, a stored update equals the new weights too; and so may a stored gradient.
    if to_new <= rounding and to_new < to_old and old_size and to_gradient > rounding:
        return "copy"
    return "near" if min(to_new, to_old) <= size / 2 else "far"


def _probes(moved: list[Member], before: dict[int, Tensor]) -> list[_Probe]:
    """One weight of each size and dtype, since an optimizer may keep copies of some only."""
    kinds = {(m.weight.numel(), m.weight.dtype): m for m in reversed(moved) if _is_comparable(m.weight)}
    probes = []
    for number, weight, _ in sorted(kinds.values(), key=lambda member: member.number)[:_MAX_PROBES]:
        old, new = _sample(before[number]), _sample(weight)
        has_gradient = weight.grad is not None and _is_comparable(weight.grad)
        gradient = _sample(weight.grad) if has_gradient else torch.zeros_like(new)
        tolerance = torch.finfo(weight.dtype).eps if weight.itemsize < 4 else 1e-6
        if gradient.shape == new.shape:
            probes.append(_Probe(shards.local(weight).numel(), old, new, gradient, tolerance))
    return probes


def _sample(tensor: Any) -> Tensor:
    return shards.local(tensor.detach()).flatten()[:_SAMPLE].float()


def _is_comparable(tensor: Tensor) -> bool:
    part = shards.local(tensor)
    is_plain = type(part) in (Tensor, torch.nn.Parameter) and part.layout is torch.strided
    return is_plain and not part.is_meta and part.is_floating_point() and part.numel() > 0


def _buffers(optimizer: Optimizer) -> dict[str, list[Tensor]]:
    """The optimizer's tensors, other than parameters, gradients and views of them, by where it keeps them."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    own = {_address(t) for w in weights for t in (w, w.grad) if t is not None and _is_comparable(t)}
    found: dict[str, list[Tensor]] = {}
    for label, tensor in _tensors_in(optimizer, "optimizer", set(), 0):
        if _is_comparable(tensor) and _address(tensor) not in own:
            found.setdefault(label, []).append(shards.local(tensor))
    return found


def viewed_by(optimizer: Optimizer, weights: list[Tensor]) -> list[Tensor]:
    """Those of the weights whose memory the optimizer also holds through a tensor that is no parameter."""
    own = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    held = (tensor for _, tensor in _tensors_in(optimizer, "optimizer", set(), 0) if id(tensor) not in own)
    addresses = {_address(tensor) for tensor in held if _is_comparable(tensor)}
    return [weight for weight in weights if _address(weight) in addresses]


def _address(tensor: Tensor) -> int:
    return shards.local(tensor).untyped_storage().data_ptr()


def _tensors_in(value: Any, label: str, seen: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield label, value
    elif isinstance(value, torch.nn.Module) and not isinstance(value, Optimizer):
        yield from ((label, x) for x in (*value.parameters(), *value.buffers()) if not is_lazy(x))
    elif isinstance(value, (Optimizer, dict, list, tuple)) and id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        named = vars(value) if isinstance(value, Optimizer) else value
        for key, item in named.items() if isinstance(named, dict) else enumerate(named):
            if not isinstance(key, str):
                yield from _tensors_in(item, label, seen, depth + 1)
            elif key not in _MOMENTS and key != "gradvalve":
                yield from _tensors_in(item, f"{label}.{key}", seen, depth + 1)
