"""Runs a program over all the steps: in segments for `checkpoint`, and backward in runs of steps that are alike."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import steps as private
from gradvalve._torch.tensors import random_state_restored
from gradvalve.engine import scaling, tracing
from gradvalve.engine.rule import can_be_traced
from gradvalve.scanning.compiled.backward import Gradients
from gradvalve.scanning.compiled.program import Program
from gradvalve.scanning.compiled.tracing import EncodedRules, Flags, Like
from gradvalve.scanning.job import Job
from gradvalve.scanning.plain import Hook


class Passes:
    """The two passes of one scan. Its inputs are the first state, the rows and the constants, of the given `sizes`."""

    def __init__(self, program: Program, job: Job, hook: Hook, sizes: tuple[int, int]) -> None:
        self._program, self._hook, self._sizes = program, hook, sizes
        self._options, self._rules, self._scale = job.options, job.rules, job.scale
        self._has_reset = job.reset is not None
        self._random_states: list[
            private.RandomState
        ] = []  # At the start of each segment, if the step draws.
        self._needs: list[
            Flags
        ] = []  # For each step, which tensors of the state that it receives require grad.
        self.result_needs: Flags = ()

    def _split(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        size, rows = self._sizes
        return list(inputs[:size]), list(inputs[size : size + rows]), list(inputs[size + rows :])

    def _segments(self) -> list[tuple[int, int]]:
        length, size = self._options.length, self._options.checkpoint or self._options.length
        return [(start, min(start + size, length)) for start in range(0, length, size)]

    def forward(self, inputs: Sequence[Tensor], wanted: Flags = ()) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and what to save: all that the steps saved, or the state at the start of each segment."""
        state, rows, constants = self._split(inputs)
        forward, parts, kept = self._program.forward, [], []
        if wanted:
            self._follow_needs(tuple(wanted[: len(state)]))
        with private.autocast_disabled():
            fixed = forward.prepare(constants)
            for start, stop in self._segments():
                if wanted and forward.is_random:
                    self._random_states.append(private.RandomState(self._program.devices))
                first, own_rows = state, [row[start:stop] for row in rows]
                state, ys, saved = forward.run(first, own_rows, fixed, stop - start, counts=True)
                kept += first if self._options.checkpoint else saved
                parts.append(ys)
                del saved
        return state + [_joined(column) for column in zip(*parts, strict=True)], kept

    def _follow_needs(self, needs: Flags) -> None:
        size, flow, length = len(needs), self._program.flow, self._options.length
        while len(self._needs) < length:
            stop = min(length, len(self._needs) + (self._options.truncate or length))
            needs = (False,) * size if self._needs else needs
            while len(self._needs) < stop:
                following = flow(needs).needs[:size]
                self._needs += [needs] * (stop - len(self._needs) if following == needs else 1)
                needs = following
        of_outputs = zip(*(flow(one).needs[size:] for one in set(self._needs)), strict=True)
        self.result_needs = needs + tuple(map(any, of_outputs))

    def first_random_state(self) -> contextlib.AbstractContextManager[None]:
        return self._random_state(0)

    @contextlib.contextmanager
    def _random_state(self, segment: int) -> Iterator[None]:
        if not self._random_states:
            yield
            return
        with random_state_restored(self._program.devices):
            self._random_states[segment].restore()
            yield

    def backward(
        self, inputs: Sequence[Tensor], kept: Sequence[Tensor], arriving: Sequence[Any]
    ) -> Gradients:
        first, rows, constants = self._split(inputs)
        size, forward = len(first), self._program.forward
        gradients = _Gradients(list(arriving[:size]), rows, len(constants))
        with private.autocast_disabled():
            for segment, (start, stop) in reversed(list(enumerate(self._segments()))):
                if all(gradient is None for gradient in (*gradients.state, *arriving[size:])):
                    break
                saved = kept
                if self._options.checkpoint:
                    state, own_rows = kept[segment * size :][:size], [row[start:stop] for row in rows]
                    with self._random_state(segment):
                        saved = forward.run(state, own_rows, forward.prepare(constants), stop - start, False)[
                            2
                        ]
                while stop > start and any(x is not None for x in (*gradients.state, *arriving[size:])):
                    stop = self._run(start, stop, gradients, arriving[size:], inputs, saved)
        return _unshared([*gradients.state, *gradients.of_rows(), *gradients.constants])

    def _run(
        self,
        start: int,
        stop: int,
        gradients: "_Gradients",
        from_outputs: Sequence[Any],
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
    ) -> int:
        """Runs backward from `stop` for as long as the steps are alike. Returns the earliest step that it ran."""
        first, rows, constants = self._split(inputs)
        needs = self._needs[stop - 1]
        present = tuple(gradient is not None for gradient in gradients.state)
        has_rules = bool(self._rules) and any(present)
        is_ruled = has_rules and stop < self._options.length  # The last state is no step's input.
        rules, extras = self._encoded_rules() if is_ruled else (None, [])
        backward = self._program.backward(needs, present + tuple(g is not None for g in from_outputs), rules)
        earliest = stop - 1
        if backward.sent == present and is_ruled == has_rules:
            while earliest > start and self._needs[earliest - 1] == needs:
                earliest -= 1
            if earliest > start and self._may_join(earliest - 1, needs):
                earliest -= 1
        state, to_rows, to_constants = backward.run(
            [gradient for gradient in gradients.state if gradient is not None],
            [gradient[earliest:stop] for gradient in from_outputs if gradient is not None],
            [row[earliest:stop] for row in rows],
            [stack[earliest - start : stop - start] for stack in saved],
            constants + extras,
            stop - earliest,
            self._program.uses_inductor and stop - earliest > 1,
            self._python_rule(first, needs, present) if is_ruled and rules is None else None,
        )
        gradients.state = [g if need else None for g, need in zip(state, self._needs[earliest], strict=True)]
        if self._has_reset and earliest == self._options.length - 1:
            # No reset follows the last step, so it sends `init` nothing, which is not the same as zeros.
            to_constants[len(constants) - len(first) :] = [None] * len(first)
        gradients.add(earliest, stop, to_rows, to_constants)
        return earliest

    def _may_join(self, count: int, needs: Flags) -> bool:
        """Whether this step, whose state needs fewer gradients, can run like the next, with the others dropped."""
        own, flow = self._needs[count], self._program.flow
        is_fewer = all(need or not own_need for own_need, need in zip(own, needs, strict=True))
        is_cut = self._options.is_cut(count + 1)
        return (
            is_fewer and not is_cut and not self._program.step.has_own_operators and flow(own) == flow(needs)
        )

    def _encoded_rules(self) -> tuple[EncodedRules | None, list[Tensor]]:
        if not can_be_traced(self._rules):
            return None, []
        text, numbers, settings = tracing.encode(self._rules)
        factors, *flags = scaling.encode(self._scale)
        likes = (tuple(map(Like.of, tensors)) for tensors in (settings, factors))
        rules = EncodedRules(text, tuple(numbers), *likes, *flags)  # type: ignore[arg-type]
        return (rules, [*settings, *factors]) if self._program.admits(rules) else (None, [])

    def _python_rule(self, state: list[Tensor], needs: Flags, present: Flags) -> Callable[..., list[Tensor]]:
        """The rules as a function of the gradients that are present, by way of a hook on a stand-in for the state."""
        flow = self._program.flow(needs)
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(need) for x, need in zip(state, flow.needs, strict=False)]
            hooked = self._hook([leaves[first] for first in flow.firsts])
        positions = [i for i, is_present in enumerate(present) if is_present]
        owners = {flow.firsts[i]: i for i in reversed(positions)}  # A repeated tensor has one gradient.

        def rule(gradients: list[Tensor]) -> list[Tensor]:
            sources = [leaves[first] for first in owners]
            found = torch.autograd.grad([hooked[i] for i in positions], sources, gradients, retain_graph=True)
            by_position = dict(zip(owners.values(), found, strict=True))
            return [by_position[i] if i in by_position else torch.zeros_like(state[i]) for i in positions]

        return rule


class _Gradients:
    """What the steps that have run backward have sent."""

    def __init__(self, state: Gradients, rows: list[Tensor], constants: int) -> None:
        self.state, self._rows = state, rows
        self.constants: Gradients = [None] * constants
        self._to_rows: Gradients = [None] * len(rows)

    def add(self, start: int, stop: int, to_rows: Gradients, to_constants: Gradients) -> None:
        for i, (row, part) in enumerate(zip(self._rows, to_rows, strict=True)):
            if part is not None and len(part) == len(row):
                self._to_rows[i] = part
            elif part is not None:
                whole = self._to_rows[i] = (
                    row.new_zeros(row.shape) if self._to_rows[i] is None else self._to_rows[i]
                )
                whole[start:stop] = part  # type: ignore[index]
        for i, (total, part) in enumerate(zip(self.constants, to_constants, strict=True)):
            if part is not None:
                self.constants[i] = part if total is None else total + part

    def of_rows(self) -> Gradients:
        return self._to_rows


def _unshared(gradients: Gradients) -> Gradients:
    """Equal gradients are computed once. Autograd would keep two views of one as `.grad`, and add to it twice."""
    seen: set[int] = set()
    for i, gradient in enumerate(gradients):
        if gradient is not None:
            if (address := gradient.untyped_storage().data_ptr()) in seen:
                gradients[i] = gradient.clone()
            seen.add(address)
    return gradients


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
