"""The loop in ordinary autograd operations. It defines what `scan` computes, and every transform can follow it."""

from __future__ import annotations  # Or Dynamo would have to evaluate those of the inner functions.

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gradvalve._torch.tensors import transforms_active

Leaves = list[Any]  # Of a tree, in order. Not all of them are tensors.
Step = Callable[[Leaves, Leaves], tuple[Leaves, Leaves]]
Hook = Callable[[Leaves], Leaves]


class Options(NamedTuple):
    length: int
    truncate: int | None
    reverse: bool
    checkpoint: int | None

    def is_cut(self, count: int) -> bool:
        """Whether the step that has `count` steps before it sends nothing back."""
        return self.truncate is not None and count > 0 and count % self.truncate == 0


def run(
    step: Step,
    hook: Hook | None,
    init: Leaves,
    xs: Leaves,
    reset: Tensor | None,
    options: Options,
    first: Leaves | None = None,
) -> tuple[Leaves, Leaves]:
    """The last state and the stacked outputs. `hook` puts `state_grad` on a state.

    `first`, if given, is the first step's state, to which the reset and the hook have already been applied.
    """
    length, direction = options.length, -1 if options.reverse else 1
    # The backward of `unbind` is one `stack`. That of `x[t]` would fill a whole sequence with zeros at every step.
    inputs = [[None] * length if x is None else x.unbind()[::direction] for x in xs]
    resets = None if reset is None else reset.unbind()[::direction]

    def received(count: int, state: Leaves) -> Leaves:
        if count == 0 and first is not None:
            return first
        if resets is not None:
            state = restarted(resets[count], init, state)
        if options.truncate is not None and options.is_cut(count):
            return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in state]
        return state if hook is None else hook(state)

    def steps(start: int, stop: int, state: Leaves) -> tuple[Leaves, list[Leaves]]:
        outputs = []
        for count in range(start, stop):
            state, y = step(received(count, state), [x[count] for x in inputs])
            outputs.append(y)
        return state, outputs

    if options.checkpoint is None or transforms_active() or not torch.is_grad_enabled():
        state, outputs = steps(0, length, init)
        return state, _joined(torch.stack, outputs[::direction])

    def segment(start: int, stop: int, _: Leaves, *state: Any) -> tuple[Leaves, Leaves]:
        # Copies, since a step may write to its state, and the second run must start from the same values.
        last, outputs = steps(start, stop, [x.clone() if isinstance(x, Tensor) else x for x in state])
        return last, _joined(torch.stack, outputs[::direction])

    state, parts = init, []
    for start in range(0, length, options.checkpoint):
        stop = min(start + options.checkpoint, length)
        # `xs` is passed only so that the random state of its devices is saved.
        state, part = checkpoint(segment, start, stop, xs, *state, use_reentrant=False)
        parts.append(part)
    return state, _joined(torch.cat, parts[::direction])


def restarted(flags: Tensor, init: Leaves, state: Leaves) -> Leaves:
    """The state, with the samples whose flag is set taken from `init`."""
    return [
        None if leaf is None else torch.where(flags.reshape(-1, *[1] * (leaf.ndim - 1)), first, leaf)
        for first, leaf in zip(init, state, strict=True)
    ]


def _joined(join: Callable[[tuple[Tensor, ...]], Tensor], parts: list[Leaves]) -> Leaves:
    return [None if column[0] is None else join(column) for column in zip(*parts, strict=True)]
