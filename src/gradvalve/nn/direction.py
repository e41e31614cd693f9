"""One direction of one layer, with its rules: on a fast kernel where it can be, else on the reference."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve import kernels, runner
from gradvalve._torch.backward import unseen_by_dynamo
from gradvalve._torch.recurrent import autograd_restored
from gradvalve._torch.tensors import is_plain_memory, operations_are_watched
from gradvalve.kernels.autocast import autocast_off
from gradvalve.kernels.cpu import recurrent as cpu
from gradvalve.kernels.program import moved, widest_dtype
from gradvalve.kernels.recurrent import Clip, Clipped, Scan, State, Weights
from gradvalve.kernels.reference import recurrent as reference
from gradvalve.masks.bypass import Bypass, bypassed
from gradvalve.masks.usage import is_finite
from gradvalve.nn import padding
from gradvalve.nn.recording import ON_GATES, ON_STATE, Probes, Recorder
from gradvalve.rules import ClipNorm, ClipValue
from gradvalve.runner import Rules

# The input, the initial state and the six weights, some of them None. Gradients come in the same order.
Operands = Sequence[Any]
Gradients = Sequence[Tensor | None]


def split(operands: Operands) -> tuple[Tensor, State, Weights]:
    return operands[0], tuple(operands[1:-6]), Weights(*operands[-6:])


class Direction(NamedTuple):
    scan: Scan
    gate_rules: Rules = ()
    state_rules: Rules = ()
    scale: Any = None
    recorder: Recorder | None = None
    row: int = 0

    def can_fuse(self) -> bool:
        """Whether the fast kernels know these rules. A subclass may do anything, so types must be exact."""
        return (
            len(self.gate_rules) <= 1
            and len(self.state_rules) <= 1
            and all(type(rule) is ClipValue for rule in self.gate_rules)
            and all(
                type(rule) is ClipValue or (type(rule) is ClipNorm and rule.dim in (None, -1, 1, (-1,), (1,)))
                for rule in self.state_rules
            )
        )

    def reference(
        self, operands: Operands, in_backprop: Callable[..., Any] = runner.in_backprop
    ) -> list[Tensor]:
        """The output and the last state, in PyTorch operations that autograd follows."""
        input, state, weights = split(operands)
        probes = None
        if self.recorder is not None:
            table = torch.zeros(self.scan.steps, 2, 2, dtype=widest_dtype(input.device), device=input.device)
            probes = Probes(self.recorder, self.row, table)

        def hook(rules: Rules, place: int) -> Callable[[int, Any], Any] | None:
            def hooked(time: int, tree: Any) -> Any:
                watched = probes.around(rules, place, time) if probes else rules
                if place == ON_STATE and len(tree) == 1:
                    return (in_backprop(watched, tree[0], self.scale),)
                return in_backprop(watched, tree, self.scale)

            return hooked if torch.is_grad_enabled() and (rules or probes) else None

        hooks = hook(self.gate_rules, ON_GATES), hook(self.state_rules, ON_STATE)
        with autocast_off(input):
            output, state = reference.forward(self.scan, input, state, weights, *hooks)
        return [output, *state]

    def native(self, operands: Operands, save: bool) -> tuple[list[Tensor], Tensor | None]:
        return _kernel(operands).forward(self.scan, *split(operands), save)

    def backward(
        self, operands: Operands, saved: Tensor | None, arriving: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        """The backward pass of `native`, or, with nothing saved, of a forward pass that kept no graph."""
        given = [gradient for gradient in arriving if gradient is not None]
        if not given:
            return [None] * len(operands)
        kernel = _kernel(operands)
        plain = saved is not None and all(map(is_plain_memory if kernel is cpu else kernel.is_plain, given))
        if saved is not None and plain and self.can_fuse() and not torch.is_grad_enabled():
            with bypassed(arriving) as bypass:
                if not operations_are_watched() and (kernel is cpu or bypass is None):
                    found = self._native_backward(kernel, operands, saved, arriving, wanted, bypass)
                    if found is not None:
                        return found
        return self._replay(operands, arriving, wanted)

    def _replay(self, operands: Operands, arriving: Gradients, wanted: Sequence[bool]) -> Gradients:
        create_graph = torch.is_grad_enabled()
        with autograd_restored(), autocast_off(operands[0]):
            # Aliases, so that the graph ends here even if one operand was computed from another.
            aliases: list[Any] = [
                x if x is None else x.view_as(x) if want and create_graph else x.detach().requires_grad_(want)
                for x, want in zip(operands, wanted, strict=True)
            ]
            used = [
                pair for pair in zip(self.reference(aliases), arriving, strict=True) if pair[1] is not None
            ]
            results, gradients = zip(*used, strict=True)
            sources = [alias for alias, want in zip(aliases, wanted, strict=True) if want]
            found = iter(
                torch.autograd.grad(results, sources, gradients, create_graph=create_graph, allow_unused=True)
            )
        return [next(found) if want else None for want in wanted]

    def _native_backward(
        self,
        kernel: Any,
        operands: Operands,
        saved: Tensor,
        arriving: Gradients,
        wanted: Sequence[bool],
        bypass: Bypass | None,
    ) -> Gradients | None:
        """None, with nothing counted, if masks are followed and leaving out whole steps is not enough."""
        number: Callable[..., Any] = _number if kernel is cpu else partial(_unread, saved.device)
        factor = 1.0 if self.scale is None else number(self.scale.value(), 1.0)
        places = self.gate_rules, self.state_rules
        clips = [self._clip(rules[0], factor, number) if rules else None for rules in places]
        input, state, weights = split(operands)
        if bypass is not None:
            if not all(clip is None or clip.low <= 0 <= clip.high for clip in clips):
                return None
            masks = padding.operand_masks(self.scan, len(input), len(state[0]), bypass.masks)
            input, saved = padding.cleared(input, masks[0]), padding.cleared(saved, masks[0])
        record = self.recorder is not None
        gradients, clipped = kernel.backward(
            self.scan, input, state, weights, saved, arriving, wanted, clips, record
        )
        if bypass is not None:
            if not all(gradient is None or is_finite(gradient) for gradient in gradients):
                return None
            bypass.hand_on(gradients, partial(padding.operand_masks, self.scan, len(input), len(state[0])))
        self._count(clipped, factor)
        return gradients

    def _count(self, clipped: Clipped, factor: Any) -> None:
        for place, rules in enumerate((self.gate_rules, self.state_rules)):
            if rules and rules[0]._tally is not None:
                rules[0]._tally.add(self.scan.steps, clipped.acted[place], clipped.compared[place] / factor)
        if self.recorder is not None and clipped.trace is not None:
            clipped.trace[:, :, 0] /= factor
            self.recorder.write(self.row, clipped.trace)

    def _clip(self, rule: Any, factor: Any, number: Callable[..., Any]) -> Clip:
        rule._check([])
        if type(rule) is ClipNorm:
            return Clip(0, number(rule.limit, 0) * factor, rule.ord, rule.dim is not None, rule.per_tensor)
        low, high = number(rule.min, -math.inf) * factor, number(rule.max, math.inf) * factor
        return Clip(low, high, keep_nonfinite=self.scale is not None and self.scale.has_scaler)


def has_native_kernel(operands: Operands) -> bool:
    if (chosen := kernels.backend(operands[0].device)) == "triton":
        return _kernel(operands).takes(*split(operands))
    return (
        chosen == "cpu"
        and operands[0].dtype in cpu.DTYPES
        and all(x is None or is_plain_memory(x) for x in operands)
    )


def _kernel(operands: Operands) -> Any:
    if kernels.backend(operands[0].device) != "triton":
        return cpu
    from gradvalve.kernels.triton import recurrent

    return recurrent


class OneNode(torch.autograd.Function):
    """A whole direction as one node of the graph, given the two functions that compute it."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *operands: Any) -> Any:
        results, saved = forward(operands, True)
        ctx.save_for_backward(saved, *operands)
        ctx.set_materialize_grads(False)
        ctx.compute_gradients = backward
        return tuple(results)

    @staticmethod
    @unseen_by_dynamo
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        saved, *operands = ctx.saved_tensors
        return None, None, *ctx.compute_gradients(operands, saved, arriving, ctx.needs_input_grad[2:])


def _number(value: float | Tensor | None, default: float) -> float:
    return default if value is None else float(value.detach() if isinstance(value, Tensor) else value)


def _unread(device: torch.device, value: float | Tensor | None, default: float) -> float | Tensor:
    """As `_number`, but a tensor stays one: reading it would wait for its device."""
    return (
        moved(value.detach(), device, torch.float64) if isinstance(value, Tensor) else _number(value, default)
    )
