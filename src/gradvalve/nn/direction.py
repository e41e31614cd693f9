"""One direction of one layer, with its rules: on a fast kernel where it can be, else on the reference."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve import kernels
from gradvalve._torch.amp import autocast_off
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.nodes import NodeInfo
from gradvalve._torch.operators import autograd_restored
from gradvalve._torch.tensors import derivatives_are_transformed, operations_are_traced, plain_addresses
from gradvalve.engine import bypass
from gradvalve.engine.backprop import hook_tree
from gradvalve.engine.rule import Rules, check_rules, count_calls, is_elementwise_rule, operation_of
from gradvalve.kernels.cpu import recurrent as cpu
from gradvalve.kernels.numerics import as_wide_tensor, widest_dtype
from gradvalve.kernels.program import Op
from gradvalve.kernels.recurrent import (
    Gradients,
    Operands,
    Scan,
    StepRules,
    Wanted,
    split,
)
from gradvalve.kernels.reference import recurrent as reference
from gradvalve.kernels.stepwise import recurrent as stepwise
from gradvalve.kernels.table import OPERATIONS
from gradvalve.masks.mode import masks_suspended
from gradvalve.masks.usage import has_nonfinite, is_finite, keep
from gradvalve.nn.recording import ON_GATES, ON_STATE, Probes, Recorder
from gradvalve.nn.step_masks import operand_masks
from gradvalve.rules import ClipNorm


@dataclasses.dataclass
class Direction(NodeInfo):
    """`row` is its position among the layer's directions, as in `h_n`."""

    scan: Scan
    gate_rules: Rules = ()
    state_rules: Rules = ()
    scale: Any = None
    recorder: Recorder | None = None
    row: int = 0

    def __post_init__(self) -> None:
        if bypass.is_on:
            self.gate_rules, self.state_rules, self.recorder = (), (), None
        self.rules = (*self.gate_rules, *self.state_rules)

    def can_fuse(self) -> bool:
        """Whether each rule is one kernel operation. A subclass may do anything, so types must be exact."""
        return all(
            is_elementwise_rule(rule) or (type(rule) is ClipNorm and rule.dim in (None, -1, 1, (-1,), (1,)))
            for rule in self.rules
        )

    def step_rules(self, device: torch.device, factor: Any) -> StepRules:
        """The rules as operations on a gradient that has been multiplied by `factor`."""
        check_rules(self.rules, [])
        ops = [_scaled_operation(rule, device, factor) for rule in self.rules]
        count, keep_nonfinite = len(self.gate_rules), self.scale is not None and self.scale.has_scaler
        return StepRules(ops[:count], ops[count:], keep_nonfinite, self.recorder is not None)

    def start_recording(self) -> None:
        if self.recorder is None:
            self.recorder, self.row = Recorder(), 0

    def timesteps(self) -> tuple[list[float], bool] | None:
        if self.recorder is None or (trace := self.recorder.read(self.row + 1)) is None:
            return None
        is_clipped = bool(trace.gate_clipped[-1].any() or trace.state_clipped[-1].any())
        return trace.gate_norm[-1].tolist()[:: 1 if self.scan.reverse else -1], is_clipped

    def reference(self, operands: Operands, apply_hook: Callable[..., Any] = hook_tree) -> list[Tensor]:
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
                    return (apply_hook(watched, tree[0], self.scale),)
                return apply_hook(watched, tree, self.scale)

            return hooked if torch.is_grad_enabled() and (rules or probes) else None

        hooks = hook(self.gate_rules, ON_GATES), hook(self.state_rules, ON_STATE)
        with autocast_off(input):
            output, state = reference.forward(self.scan, input, state, weights, *hooks)
        return [output, *state]

    def native(self, operands: Operands, save: bool) -> tuple[list[Tensor], Tensor | None]:
        return fast_kernel(operands).forward(self.scan, operands, save)

    def backward(self, operands: Operands, saved: Any, arriving: Gradients, wanted: Wanted) -> Gradients:
        """The backward pass of `native`, or, with nothing saved, of a forward pass that kept no graph."""
        if all(gradient is None for gradient in arriving):
            return [None] * len(operands)
        if saved is not None and not torch.is_grad_enabled() and self.can_fuse():
            with masks_suspended(arriving) as masks:
                if found := self._native_backward(operands, saved, arriving, wanted, masks):
                    return found
        return self._replay(operands, arriving, wanted)

    def _replay(self, operands: Operands, arriving: Gradients, wanted: Wanted) -> Gradients:
        """Runs the forward pass again on the reference kernel, and differentiates that."""
        create_graph = torch.is_grad_enabled()
        with autograd_restored(), autocast_off(operands[0]):
            # Aliases, so that the graph ends here even if one operand was computed from another.
            aliases: list[Any] = [
                x if x is None else x.view_as(x) if want and create_graph else x.detach().requires_grad_(want)
                for x, want in zip(operands, wanted, strict=True)
            ]
            pairs = zip(self.reference(aliases), arriving, strict=True)
            results, gradients = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
            sources = [alias for alias, want in zip(aliases, wanted, strict=True) if want]
            found = torch.autograd.grad(results, sources, gradients, None, create_graph, allow_unused=True)
        return among_operands(found, wanted)

    def _native_backward(
        self, operands: Operands, saved: Tensor, arriving: Gradients, wanted: Wanted, masks: Any
    ) -> Gradients | None:
        """None, with nothing counted, if no kernel can take these gradients or respect these masks."""
        given = [gradient for gradient in arriving if gradient is not None]
        able = [kernel for kernel in _kernels(saved.device) if _takes_gradients(kernel, operands, given)]
        if not able:
            return None
        factor = 1.0 if self.scale is None else _widened(self.scale.value(saved.device), saved.device)
        if able[0] is cpu:  # Only the C++ kernel may read it: on a GPU the host would wait.
            factor = float(factor)
        rules = self.step_rules(saved.device, factor)
        if (kernel := next((kernel for kernel in able if kernel.takes_rules(rules)), None)) is None:
            return None
        ops: list[Any] = [*rules.on_gates, *rules.on_state]
        if masks is not None:
            clamps = (op.scalars for op in ops if op.name == "clamp")
            if not all(low <= 0 <= high for low, high in clamps):
                return None
            masks_of = functools.partial(operand_masks, self.scan, operands)
            if (used_rows := masks_of(masks.arriving)[0]) is not None:
                # Zeros in the unused rows, so that their zero gradients stay zero.
                input, saved = (x if is_finite(x) else keep(x, used_rows) for x in (operands[0], saved))
                operands = [input, *operands[1:]]
        gradients, report = kernel.backward(self.scan, operands, saved, arriving, wanted, rules)
        if masks is not None:
            hid_nan = any(report.acted[k] for k, op in enumerate(ops) if op.name == "nan_to_num")
            if hid_nan or has_nonfinite(gradients):
                return None
            masks.hand_on(gradients, masks_of)
        for k, (rule, op) in enumerate(zip(self.rules, ops, strict=True)):
            size = report.compared[k] / factor if OPERATIONS[op.name].reports else None
            count_calls(rule, self.scan.steps, report.acted[k], size)
        if self.recorder is not None and report.trace is not None:
            report.trace[:, :, 0] /= factor
            self.recorder.write(self.row, report.trace)
        return gradients


def among_operands(gradients: Gradients, wanted: Wanted) -> Gradients:
    """The wanted gradients, with None for the other operands."""
    remaining = iter(gradients)
    return [next(remaining) if want else None for want in wanted]


def _scaled_operation(rule: Any, device: torch.device, factor: Any) -> Op:
    if type(rule) is ClipNorm:
        options = rule.ord, rule.dim is not None, bool(rule.per_tensor)
        return Op("clip_norm", (), (_widened(rule.limit, device) * factor, *options))
    op = operation_of(rule)
    factor = 1.0 if op.name == "scale" else factor
    return Op(op.name, (), tuple(_widened(x, device) * factor for x in op.scalars))


def _widened(value: Any, device: torch.device) -> Any:
    return as_wide_tensor(value.detach(), device) if isinstance(value, Tensor) else value


def fast_kernel(operands: Operands) -> Any:
    """The module of the first kernel that takes these operands, or None."""
    return next((kernel for kernel in _kernels(operands[0].device) if kernel.takes(operands)), None)


def _kernels(device: torch.device) -> list[Any]:
    """The kernels to try. All save the same rows, so the two passes need not run on the same one."""
    if (chosen := kernels.backend(device)) != "triton":
        return {"reference": [], "cpu": [cpu]}.get(chosen, [stepwise])
    from gradvalve.kernels.triton import recurrent

    return [recurrent, stepwise]


def _takes_gradients(kernel: Any, operands: Operands, given: list[Tensor]) -> bool:
    if kernel is stepwise:
        # A dispatch mode sees all of its work. But that is in place, which torch.func and forward mode refuse.
        return not derivatives_are_transformed() and stepwise.takes(given)
    is_plain = not operations_are_traced() and plain_addresses(given) is not None
    return is_plain and (kernel is cpu or kernel.takes(operands))


class FusedDirection(torch.autograd.Function):
    """A whole direction as one node of the graph."""

    @staticmethod
    def forward(ctx: Any, direction: Direction, *operands: Any) -> Any:
        results, saved = direction.native(operands, True)
        ctx.save_for_backward(saved, *operands)
        ctx.set_materialize_grads(False)
        ctx.gradvalve = direction
        return tuple(results)

    @staticmethod
    @skipped_by_dynamo
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        saved, *operands = ctx.saved_tensors
        return None, *ctx.gradvalve.backward(operands, saved, arriving, ctx.needs_input_grad[1:])
