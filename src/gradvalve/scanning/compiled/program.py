"""All that has been traced and compiled for one step and one set of shapes."""

from gradvalve.scanning.compiled import tracing
from gradvalve.scanning.compiled.backward import Backward
from gradvalve.scanning.compiled.forward import Forward
from gradvalve.scanning.compiled.tracing import EncodedRules, Flags, Flow, Signature, Variant
from gradvalve.scanning.step_graph import StepGraph


class Program:
    """It has a backward pass for each variant, since a zero cannot stand in for a gradient that autograd leaves out.

    A zero times an infinite slope is NaN, and a rule on a joint norm leaves out what requires no grad. Usually only
    the first and the last step, and those beside a truncation, differ from the rest.
    """

    def __init__(
        self, step: StepGraph, signature: Signature, needs: Flags | None, uses_inductor: bool
    ) -> None:
        """`needs` says which of the rows and constants require grad, and is None if no gradient is wanted."""
        self.step, self._signature, self.uses_inductor = step, signature, uses_inductor
        self._needs = needs or (False,) * (len(signature.rows) + len(signature.constants))
        self._flows: dict[Flags, Flow] = {}
        self._backwards: dict[Variant, Backward] = {}
        self._numbers: dict[str, tuple[float, ...]] = {}
        self.devices = {like.device for like in (*signature.state, *signature.rows, *signature.constants)}
        floating = (like.dtype.is_floating_point or like.dtype.is_complex for like in signature.state)
        state = tuple(needs is not None and is_floating for is_floating in floating)
        flow = self.flow(state)
        traced = tracing.trace(step, signature, flow, Variant(state + self._needs, flow.needs, None))
        self.forward = Forward(traced, uses_inductor)

    def flow(self, state_needs: Flags) -> Flow:
        if state_needs not in self._flows:
            self._flows[state_needs] = tracing.flow_of(self.step, self._signature, state_needs + self._needs)
        return self._flows[state_needs]

    def backward(self, state_needs: Flags, arriving: Flags, rules: EncodedRules | None) -> Backward:
        if (variant := Variant(state_needs + self._needs, arriving, rules)) not in self._backwards:
            traced = tracing.trace(self.step, self._signature, self.flow(state_needs), variant)
            self._backwards[variant] = Backward(traced, arriving, self.forward.saved_keys)
        return self._backwards[variant]

    def admits(self, rules: EncodedRules) -> bool:
        """Whether to trace these rules. Not if their numbers have changed, as they may at every call."""
        return self._numbers.setdefault(rules.text, rules.numbers) == rules.numbers
