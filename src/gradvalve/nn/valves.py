"""The rules of a recurrent module."""

from typing import Any

from torch import Tensor

from gradvalve import runner
from gradvalve.nn.recording import Recorder
from gradvalve.rules.tokens import Tokens
from gradvalve.runner import RuleLike

OPTIONS = ("gate_grad", "state_grad", "record")


class Valves:
    """A module's options, checked. It is replaced when one changes, so a pending backward is not affected."""

    def __init__(
        self, gate_grad: RuleLike | None = None, state_grad: RuleLike | None = None, record: bool = False
    ) -> None:
        check_flag("record", record)
        self.options: dict[str, Any] = dict(zip(OPTIONS, (gate_grad, state_grad, record), strict=True))
        self.gate_rules = () if gate_grad is None else runner.resolve(gate_grad, "gate_grad")
        self.state_rules = () if state_grad is None else runner.resolve(state_grad, "state_grad")
        self.has_rules = bool(self.gate_rules or self.state_rules)
        self.recorder = Recorder() if record else None
        # Compiled code finds the recorder and Python functions by this input.
        self.token = _tokens.issue(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Valves, tuple(self.options.values())

    @staticmethod
    def named_by(token: Tensor) -> "Valves":
        if (valves := _tokens.owner(token)) is None:
            raise RuntimeError(
                "A compiled recurrent layer was deleted, or its rules were replaced, between its forward and "
                "its backward pass. Change them after backward."
            )
        return valves


_tokens: Tokens[Valves] = Tokens()


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}.")
