"""The protocol that every rule follows, and the functions with which hooks and optimizers check and run rules.

Every rule implements `apply(tensors, context)`. A user's rule is given copies of the tensors. A built-in rule is
given a `Flow` in their place, on which the functions of ops.py only queue their work, so that it can be fused.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve import checks, trees
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.operators import is_traced, operator
from gradvalve.engine import ops, shards, tracing, user_code
from gradvalve.engine.context import Context, SkipStep
from gradvalve.engine.flow import Flow
from gradvalve.engine.stats import Stats, Tally
from gradvalve.kernels import capture
from gradvalve.kernels.program import Op


def _calls_skip(method: Callable[..., Any]) -> bool:
    """Whether it calls `skip()`, with no arguments, on anything but `self`."""
    code = list(dis.get_instructions(inspect.unwrap(method)))
    return any(
        owner.argval != "self"
        and (name.opname in ("LOAD_METHOD", "LOAD_ATTR") and name.argval == "skip")
        and (call.opname in ("CALL_METHOD", "PRECALL", "CALL") and call.arg == 0)
        for owner, name, call in zip(code, code[1:], code[2:], strict=False)
    )


class Rule:
    """What to do with a gradient, wherever it passes. A subclass implements `apply`.

    >>> class Sign(gv.Rule):
    ...     def apply(self, tensors, context):
    ...         return [tensor.sign() for tensor in tensors]
    >>> Sign()({"a": torch.tensor([-3.0, 2.0])})
    {'a': tensor([-1.,  1.])}

    Attributes:
        needs_weights: Set it in a subclass that reads `context.weights`.
        keeps_history: Set it in a subclass that uses `context.history`. With either set, places other
            than an optimizer refuse the rule at once.
        reads_only: Set it in a subclass that only measures. It then gets the tensors themselves and no copies,
            must not write to them, and need not return them.
        may_skip: Whether it may call `context.skip()`, on which all ranks must then agree. It is set for a class
            whose own methods make that call. Set it yourself if the call is elsewhere.
    """

    needs_weights: ClassVar[bool] = False
    keeps_history: ClassVar[bool] = False
    reads_only: ClassVar[bool] = False
    may_skip: ClassVar[bool] = False
    _is_built_in: ClassVar[bool] = False
    _has_columns: bool = (
        False  # Whether it tells tensors by their positions, so that a missing one must keep its own.
    )
    # The settings that may be schedules, each with a value that stands in for one until there is a step.
    _schedulable: ClassVar[tuple[tuple[str, float], ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        methods = (method for method in vars(cls).values() if inspect.isfunction(method))
        if "may_skip" not in vars(cls) and any(map(_calls_skip, methods)):
            cls.may_skip = True

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        """Returns a tensor of the same shape for each of `tensors`, a flat list with no `None` in it."""
        raise NotImplementedError(f"{type(self).__name__} must implement apply(self, tensors, context).")

    def __call__(self, tree: Any) -> Any:
        """The transformed tree. The argument is left alone."""
        return trees.map_differentiable(lambda tensors: _call(self, tensors), tree)

    @property
    def stats(self) -> Stats:
        """How often the rule acted, and the last norm that it saw. Reading it waits for the device."""
        return (self._tally or Tally()).read()

    def reset_stats(self) -> None:
        """Starts counting anew."""
        if self._tally is not None:
            self._tally.restart()

    @functools.cached_property
    def _tally(self) -> Any:
        return Tally()

    def _check(self, tensors: list[Tensor]) -> None:
        """Raises now what `apply` would raise later, on tensors of these shapes."""

    def _check_history(self, history: dict[str, Any], parameter_count: int) -> str | None:
        """Why a stored history cannot be this rule's, if it cannot."""
        return None


class Function(Rule):
    """A user's plain function of the whole list of tensors."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return f"The function {getattr(self.function, '__name__', type(self.function).__name__)}"

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        return self.function(tensors)


RuleLike = Rule | Callable[[Any], Any] | Sequence["RuleLike"]
Rules = tuple[Rule, ...]
_NO_CONTEXT = Context()


def resolve(given: RuleLike, place: str, *, at_optimizer: bool = False) -> Rules:
    """A rule, a plain function or a list of them, as a flat tuple of rules that `place` can run."""
    if isinstance(given, Rule):
        if not at_optimizer:
            _refuse_without_optimizer(given, place)
        return (given,)
    if isinstance(given, (list, tuple)):
        items = trees.unnested(given)
        return tuple(rule for item in items for rule in resolve(item, place, at_optimizer=at_optimizer))
    if isinstance(given, type):
        name = given.__name__
        raise TypeError(f"{place} was given the class {name}. Write {name}(...) to make one.")
    if callable(given) and not isinstance(given, torch.nn.Module):
        return (Function(given),)
    raise TypeError(
        f"{place} takes a rule, a function or a list of them, not {type(given).__name__}. "
        "Write, say, gv.ClipValue(1.0) or gv.ClipNorm(1.0)."
    )


def _refuse_without_optimizer(rule: Rule, place: str) -> None:
    for setting, _ in rule._schedulable:
        if checks.is_schedule(getattr(rule, setting)):
            rule._check([])  # It says what is wrong with a schedule.
    if rule.needs_weights or rule.keeps_history:
        need = "needs the weights" if rule.needs_weights else "keeps a history from step to step"
        name = type(rule).__name__
        raise ValueError(
            f"{name} {need}, which only an optimizer has, so {place} cannot take it. "
            f"Write gv.attach(optimizer, grads={name}(...)), or put it in gv.optim.Chain."
        )


def is_built_in(rule: Rule) -> bool:
    return rule._is_built_in


def can_be_traced(rules: Sequence[Rule]) -> bool:
    """Whether they can be the arguments of an operator (tracing.py), and so lie inside a compiled graph."""
    return all(rule._is_built_in for rule in rules)


def may_raise(rules: Sequence[Rule]) -> bool:
    """Whether one of them may fail after `check_rules` has passed, as any code of the user's may."""
    return not all(rule._is_built_in for rule in rules)


def is_elementwise_rule(rule: Any) -> bool:
    return rule._is_built_in and rule._is_elementwise


def check_rules(rules: Sequence[Rule], tensors: list[Tensor]) -> None:
    """Raises now what the rules would raise later, on tensors of these shapes."""
    for rule in rules:
        rule._check(tensors)


def fault_in_history(rule: Rule, history: dict[str, Any], parameter_count: int) -> str | None:
    return rule._check_history(history, parameter_count)


def count_calls(rule: Rule, calls: int, acted: Any, norm: float | Tensor | None) -> Tensor | None:
    """Adds to the rule's statistics. While tracing it returns a tensor for `Flow.recorded`."""
    return None if rule._tally is None else rule._tally.add(calls, acted, norm)


def run_rule(rule: Rule, flow: Flow, context: Context) -> bool | Tensor:
    """Applies the rule to the flow. Returns whether it acted, or False while its work is still queued."""
    site = context._site
    if site is None or not capture.is_capturing(flow.device):
        return _run_rule(rule, flow, context)
    if rule.may_skip:
        capture.refuse_host_reads(flow.device, repr(rule))
    with contextlib.ExitStack() as guards:
        history = site.history

        @functools.cache
        def watched_history() -> dict[str, Any]:
            guards.enter_context(capture.updated_in_place(repr(rule), [found := history()]))
            return found

        site.history = watched_history  # type: ignore[method-assign]
        return _run_rule(rule, flow, context)


def _run_rule(rule: Rule, flow: Flow, context: Context) -> bool | Tensor:
    if not rule._is_built_in:
        return _run_users_rule(rule, flow, context)
    outcome: bool | Tensor = False
    recorded = flow.recorded  # The flow will hold `report`, so using `flow` there would make a cycle.

    def report(acted: bool | Tensor, norm: float | Tensor | None) -> None:
        nonlocal outcome
        outcome = acted
        if (one := count_calls(rule, 1, acted, norm)) is not None:
            recorded.append(one)

    context._report = report  # type: ignore[method-assign]
    rule.apply(flow, context)  # type: ignore[arg-type]
    return outcome


def operation_of(rule: Any) -> Op:
    """The kernel operation of an element-wise rule, for code that calls a kernel without a `Flow`."""
    return rule.apply(ops.OpCollector(), _NO_CONTEXT).op


def _run_users_rule(rule: Rule, flow: Flow, context: Context) -> bool | Tensor:
    acted: bool | Tensor = False
    with contextlib.suppress(SkipStep):
        acted = (user_code.run_without_copies if rule.reads_only else user_code.run_on_copies)(
            rule, flow, context
        )
    skips = context._skips
    if (site := context._site) is not None and not site.why_no_skip and (skips or rule.may_skip):
        if (groups := site.rank_groups()) and not rule.may_skip:
            raise RuntimeError(
                f"{type(rule).__name__} called context.skip(), on which all ranks must agree, and they did not know "
                "that it might. Write may_skip = True in its class."
            )
        skips = shards.on_any_rank(skips, groups, flow.device)
    count_calls(rule, 1, skips or acted, context._norm)
    if skips:
        raise SkipStep
    return acted


def _call(rule: Rule, tensors: list[Tensor]) -> list[Tensor]:
    _refuse_without_optimizer(rule, "rule(tree)")
    if not is_traced(tensors):
        return _call_eagerly(rule, tensors)
    if can_be_traced([rule]):
        return _call_in_graph(tensors, *tracing.encode([rule]))
    return _call_outside_graph(rule, tensors)


def _call_eagerly(rule: Rule, tensors: list[Tensor]) -> list[Tensor]:
    rule._check(tensors)
    run_rule(rule, flow := Flow(tensors), Context())
    pairs = zip(tensors, flow.results(), strict=True)
    return [result.clone() if result is tensor else result for tensor, result in pairs]


_call_outside_graph = never_compiled(_call_eagerly)


@operator("apply_rule", f"Tensor[] tensors, {tracing.SCHEMA}", "Tensor[]")
def _call_in_graph(tensors: list[Tensor], *encoded: Any) -> list[Tensor]:
    return _call_eagerly(tracing.decode(*encoded)[0], tensors)
