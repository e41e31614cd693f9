"""`gv.check_gradients`: takes the gradient in the best precision that the code allows, searches it, and reports."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradvalve import interrupts, trees
from gradvalve._torch.tensors import are_plain, transforms_active
from gradvalve.diagnosis.capture import suspended
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.differences import precision, wording
from gradvalve.diagnosis.differences.calls import definition_of
from gradvalve.diagnosis.differences.functions import Kind, Verdict, examine
from gradvalve.diagnosis.differences.objective import Gradient, Objective
from gradvalve.diagnosis.differences.parameters import named_parameters
from gradvalve.diagnosis.differences.search import Fault, Search
from gradvalve.diagnosis.differences.slopes import Outcome
from gradvalve.diagnosis.differences.tracing import Trace
from gradvalve.diagnosis.findings import Conclusions, Finding, Line, counted, some
from gradvalve.diagnosis.report import Report
from gradvalve.diagnosis.report.charts import Charts
from gradvalve.diagnosis.session import Session
from gradvalve.engine.stats import counts_restored

_NONFINITE_KINDS = ("nonfinite-loss", "masked-nan", "nonfinite-gradient")
_OWN_FUNCTIONS = ("torch.", "gradvalve.")
_MOST_LINES = 5


class _Conclusions(Conclusions):
    def summary(self) -> str:
        if self.findings:
            return f"{counted(len(self.findings), 'finding')}."
        return "No findings." if self.is_complete else "No findings, but checking was incomplete."


@dataclasses.dataclass
class _Result:
    """What `Report` asks of a session."""

    conclusions: Conclusions
    empty_charts: Charts

    def progress(self) -> tuple[int, int]:
        return self.conclusions.steps, self.conclusions.passes

    def conclude(self) -> Conclusions:
        return self.conclusions

    def charts(self) -> Charts:
        return self.empty_charts


def check(loss_fn: Callable[[], Tensor], params: Any) -> Report:
    if not callable(loss_fn):
        raise TypeError(
            f"check_gradients takes a function that computes the loss, not {trees.describe(loss_fn)}. "
            "Write gv.check_gradients(lambda: loss_fn(model(x), y), model)."
        )
    if transforms_active():
        raise RuntimeError(
            "check_gradients cannot run inside a torch.func transform. Put the transform in loss_fn."
        )
    deferral = interrupts.Deferral()  # Ctrl-C waits until the present run of `loss_fn` has been undone.
    try:
        deferral.start()
        with counts_restored():  # Hooks are bypassed, but `loss_fn` may also call a rule.
            return _report_on(loss_fn, params)
    finally:
        deferral.end()


def _report_on(loss_fn: Callable[[], Tensor], params: Any) -> Report:
    with (
        suspended(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        frames = UserFrames()
        named, modules = named_parameters(params, frames)
        conclusions = _Check(loss_fn, named, modules, frames).run()
        return Report(_Result(conclusions, Session().charts()))


class _Check:
    def __init__(
        self, loss_fn: Any, named: list[tuple[str, Tensor]], modules: list[Module], frames: UserFrames
    ) -> None:
        self._frames, self._findings = frames, list[Finding]()
        self._notes, self._unchecked, self._verdict = list[str](), list[str](), ""
        if frozen := [name for name, x in named if not x.requires_grad]:
            self._notes.append(f"Frozen, and so left out: {some(frozen)}.")
        named = [(name, x) for name, x in named if x.requires_grad and x.numel()]
        if foreign := [name for name, x in named if not are_plain([x])]:
            self._unchecked.append(f"Sparse, sharded and meta tensors cannot be moved: {some(foreign)}.")
        self._names = [name for name, x in named if are_plain([x])]
        self._objective = Objective(loss_fn, [x for _, x in named if are_plain([x])], modules, frames)
        # For each Function's definition and line: its class, the verdict on it, and the leaves behind it.
        self._verdicts: dict[tuple[Any, Line], tuple[type, Verdict, frozenset[int]]] = {}

    def run(self) -> Conclusions:
        if self._names:
            native = self._objective.gradient()
            if native.is_finite:
                self._compare(native)
            else:
                self._explain_nonfinite(native)
        if self._frames.saw_compiled:
            self._notes.append(
                "Code under torch.compile ran eagerly, so the compiler's own gradient was not checked."
            )
        notes, is_complete = self._unchecked + self._notes, not self._unchecked
        return _Conclusions(
            "check_gradients", 0, 1, self._findings, notes, self._verdict, self._unchecked, is_complete
        )

    def _compare(self, native: Gradient) -> None:
        objective = self._objective
        self._examine_functions()
        gradient = self._in_best_precision(objective.gradient() if objective.passed else native)
        if not abs(objective.record() - gradient.loss) <= 100 * gradient.noise:
            self._unchecked.append(
                "loss_fn gives another loss each time at the same weights, so nothing could be compared. Take the "
                "batch, and make any other lasting change, outside it."
            )
            return
        search = Search(objective, gradient)
        search.run(list(range(len(self._names))))
        outcomes, faults = search.outcomes, search.faults
        if kinked := [i for i, outcome in outcomes.items() if outcome is Outcome.KINK]:
            for i, value in search.nudge(kinked).items():
                objective.point[i] = value
            if (nearby := objective.gradient()).is_finite:
                objective.record()
                (search := Search(objective, nearby)).run(kinked)
                outcomes, faults = outcomes | search.outcomes, faults + search.faults
            if beside := [i for i in kinked if outcomes[i] is not Outcome.KINK]:
                self._notes.append(
                    f"The loss has a kink in {self._some(beside)}, so the check was made just beside it."
                )
        self._add_findings(faults)
        self._sum_up(outcomes, gradient)

    def _examine_functions(self) -> None:
        """Finds the user's own surrogates, and what is wrong with each other Function."""
        objective, trace = self._objective, Trace(self._frames, is_detailed=False)
        objective.record(trace)
        for call in trace.calls.values():
            function, args, kwargs = call.application or (None, (), {})
            if function is None or function.backward.__module__.startswith(_OWN_FUNCTIONS) or not call.slots:
                continue
            use = definition_of(function), call.line
            if use not in self._verdicts and function not in objective.passed:
                verdict = examine(function, args, kwargs, self._frames)
                self._verdicts[use] = function, verdict, call.leaves
                if verdict.kind is Kind.SURROGATE:
                    objective.passed.update((function, use))
                    self._notes.append(
                        f"{function.__name__} ({call.line}) looks like a deliberate surrogate, since {verdict.reason}. "
                        "The check passed straight through it, and says nothing of its backward."
                    )

    def _in_best_precision(self, native: Gradient) -> Gradient:
        if (wide := precision.widest_gradient(self._objective, native)) is None:
            return native
        if spoiled := precision.spoiled_by_rounding(self._objective, native, wide):
            self._unchecked.append(
                f"The gradient of {self._some(spoiled)} is far from what the same code gives in {wide.dtype_name}, "
                f"and only that one was checked. The precision of {native.dtype_name} may be too low for it."
            )
        elif native.dtype.itemsize < min(4, wide.dtype.itemsize):
            self._notes.append(
                f"The precision of {native.dtype_name} is too low for finite differences, so the same code was "
                f"checked in {wide.dtype_name}."
            )
        return wide

    def _add_findings(self, faults: list[Fault]) -> None:
        params, failed = self._objective.params, sorted({i for fault in faults for i in fault.params})
        for culprit, difference, affected in ((x.culprit, x.difference, x.params) for x in faults):
            if culprit.cause == "unseen":
                self._unchecked.append(
                    f"The gradient of {self._some(sorted(affected))} differs from finite differences, but the loss "
                    "runs TorchScript or C++, in which a detach cannot be told from a fault. Run that as plain Python."
                )
                continue
            if culprit.function is None:
                message, fix = wording.of_culprit(culprit)
            else:
                use = definition_of(culprit.function), culprit.line
                verdict = self._verdicts[use][1] if use in self._verdicts else None
                message, fix = wording.of_function(culprit.function, verdict, culprit.line, self._frames)
            message += (
                f" Along one direction of {self._names[affected[0]]}, the gradient gives a slope of "
                f"{difference.claimed:.5g} and finite differences give {difference.measured:.5g}."
            )
            self._add("wrong-gradient", culprit.line, affected, message, fix)
        # A wrong Function behind another has no parameter of its own that would lead to it.
        named = {definition_of(fault.culprit.function) for fault in faults if fault.culprit.function}
        for (definition, line), (function, verdict, leaves) in self._verdicts.items():
            affected = [i for i in failed if id(params[i]) in leaves]
            if (
                verdict.kind is Kind.WRONG
                and affected
                and definition not in named
                and not verdict.ignores_gradient
            ):
                named.add(definition)
                self._add(
                    "wrong-gradient",
                    line,
                    affected,
                    *wording.of_function(function, verdict, line, self._frames),
                )

    def _sum_up(self, outcomes: dict[int, Outcome], gradient: Gradient) -> None:
        def having(outcome: Outcome) -> list[int]:
            return sorted(i for i, found in outcomes.items() if found is outcome)

        dtype, right = gradient.dtype_name, having(Outcome.AGREES)
        if noisy := having(Outcome.NOISE):
            advice = (
                ""
                if gradient.dtype is torch.float64
                else " Make loss_fn work in float64, on the CPU if need be."
            )
            self._unchecked.append(
                f"The precision ({dtype}) is too low to tell for {self._some(noisy)}.{advice}"
            )
        if kinked := having(Outcome.KINK):
            self._unchecked.append(
                f"The loss is too rough or chaotic, or its precision ({dtype}) too low, to tell for "
                f"{self._some(kinked)}."
            )
        if unused := [i for i in right if gradient.tensors[i] is None]:
            is_all = len(unused) == len(outcomes)
            (self._unchecked if is_all else self._notes).append(
                f"No gradient reaches {self._some(unused)}: unused, or used only through detach or no_grad."
            )
            right = [i for i in right if i not in unused]
        for line in self._objective.tape.edits if not self._findings else ():
            self._notes.append(
                f"{line} writes to a tensor without autograd's knowledge. That was taken as meant."
            )
        if cuts := sorted(self._objective.tape.cuts - self._objective.tape.edits.keys()):
            lines = ", ".join(map(str, cuts[:_MOST_LINES])) + " and more" * (len(cuts) > _MOST_LINES)
            self._notes.append(
                f"Values are taken without their graph at {lines}. That was taken as meant: no gradient passes there."
            )
        total = counted(len(outcomes), "parameter")
        self._verdict = f"The gradient agrees with finite differences in {dtype} for {len(right)} of {total}."

    def _explain_nonfinite(self, native: Gradient) -> None:
        """The doctor knows where a NaN comes from."""
        session = Session()
        with self._objective.isolated(), session.watching():
            self._objective.backward(self._objective.loss_fn())
        self._findings = [x for x in session.conclude().findings if x.kind in _NONFINITE_KINDS]
        if not self._findings:
            bad = [i for i, x in enumerate(native.tensors) if x is not None and not x.isfinite().all()]
            what = "gradient" if math.isfinite(native.loss) else "loss"
            fix = "Run one step under gv.doctor(), with a backward pass, to find the line."
            self._add(f"nonfinite-{what}", self._frames.user_line(), bad, f"The {what} is not finite.", fix)
        self._unchecked.append(
            "A loss or gradient that is not finite cannot be compared with finite differences."
        )

    def _add(self, kind: str, line: Line, params: list[int], message: str, fix: str) -> None:
        names = [self._names[i] for i in sorted(params)]
        self._findings.append(Finding(kind, line.file, line.number, 0, names, message, fix))

    def _some(self, params: list[int]) -> str:
        return some([self._names[i] for i in params])
