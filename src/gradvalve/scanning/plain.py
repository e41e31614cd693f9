"""The loop in ordinary autograd operations. It defines what `scan` computes, and every transform can follow it."""

from __future__ import annotations  # Or Dynamo would have to evaluate those of the inner functions.

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gradvalve._torch.tensors import transforms_active
from gradvalve.scanning.recomputing import Recomputation, versions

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
        if options.is_cut(count):
            return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in state]
        return state if hook is None else hook(state)

    def steps(start: int, stop: int, state: Leaves) -> tuple[Leaves, list[Leaves]]:
        # A step that writes to its arguments would change `init`, `xs` or an earlier output. So the first step gets
        # copies, and if it writes to one, so do the others.
        outputs, writes = [], True
        for count in range(start, stop):
            state, x = received(count, state), [x[count] for x in inputs]
            if writes:
                state, y, writes = _on_copies(step, state, x)
            else:
                state, y = step(state, x)
            outputs.append(y)
        return state, outputs

    if options.checkpoint is None or transforms_active() or not torch.is_grad_enabled():
        state, outputs = steps(0, length, init)
        return state, _joined(torch.stack, outputs[::direction])

    guard = None if torch.compiler.is_compiling() else Recomputation([*init, *xs, reset])

    def segment(start: int, stop: int, _: Leaves, *state: Any) -> tuple[Leaves, Leaves]:
        if guard is not None:
            guard.check_arguments()
        last, outputs = steps(start, stop, list(state))
        part = _joined(torch.stack, outputs[::direction])
        if guard is not None:
            guard.check_results(start, last + part)
        return last, part

    state, parts = init, []
    for start in range(0, length, options.checkpoint):
        stop = min(start + options.checkpoint, length)
        # `xs` is passed only so that the random state of its devices is saved.
        state, part = checkpoint(segment, start, stop, xs, *state, use_reentrant=False, early_stop=False)
        parts.append(part)
    return state, _joined(torch.cat, parts[::direction])


def _on_copies(step: Step, state: Leaves, x: Leaves) -> tuple[Leaves, Leaves, bool]:
    """The step's results, and whether it may have written to its arguments."""
    if torch.compiler.is_compiling() or transforms_active():
        return *step(_copies(state), _copies(x)), True
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # Inference tensors count no writes.
            state, x = _copies(state), _copies(x)
    else:
        state, x = _copies(state), _copies(x)
    before = versions(given := state + x)
    return *step(state, x), versions(given) != before


def _copies(leaves: Leaves) -> Leaves:
    """A repeated tensor has one copy, so that a hook in the step still sees one gradient for it."""
    if not torch.compiler.is_dynamo_compiling():  # `id` would make Dynamo guard on these very tensors.
        by_id = {id(leaf): leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)}
        return [by_id.get(id(leaf), leaf) for leaf in leaves]
    copies: Leaves = []
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            copies.append(leaf)
            continue
        earlier = [copy for i, copy in enumerate(copies) if leaves[i] is leaf]
        copies.append(earlier[0] if earlier else leaf.clone())
    return copies


def restarted(flags: Tensor, init: Leaves, state: Leaves) -> Leaves:
    """The state, with the samples whose flag is set taken from `init`."""
    return [
        None if leaf is None else torch.where(flags.reshape(-1, *[1] * (leaf.ndim - 1)), first, leaf)
        for first, leaf in zip(init, state, strict=True)
    ]


def _joined(join: Callable[[tuple[Tensor, ...]], Tensor], parts: list[Leaves]) -> Leaves:
    return [None if column[0] is None else join(column) for column in zip(*parts, strict=True)]
