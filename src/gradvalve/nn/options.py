"""The rules of a recurrent module."""

from typing import Any

from torch import Tensor

from gradvalve.engine.rule import RuleLike, resolve
from gradvalve.engine.stats import Tokens
from gradvalve.nn.recording import Recorder

OPTIONS = ("gate_grad", "state_grad", "record")


class RuleOptions:
    """A module's options, checked. It is replaced when one changes, so a pending backward is not affected."""

    def __init__(
        self, gate_grad: RuleLike | None = None, state_grad: RuleLike | None = None, record: bool = False
    ) -> None:
        check_flag("record", record)
        self.given: dict[str, Any] = dict(zip(OPTIONS, (gate_grad, state_grad, record), strict=True))
        self.gate_rules = () if gate_grad is None else resolve(gate_grad, "gate_grad")
        self.state_rules = () if state_grad is None else resolve(state_grad, "state_grad")
        self.has_rules = bool(self.gate_rules or self.state_rules)
        self.recorder = Recorder() if record else None
        # Compiled code finds the recorder and Python functions by this input.
        self.token = _tokens.issue(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return RuleOptions, tuple(self.given.values())

    @staticmethod
    def named_by(token: Tensor) -> "RuleOptions":
        if (options := _tokens.owner(token)) is None:
            raise RuntimeError(
                "A compiled recurrent layer was deleted, or its rules were replaced, between its forward and "
                "its backward pass. Change them after backward."
            )
        return options


_tokens: Tokens[RuleOptions] = Tokens()


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}.")
