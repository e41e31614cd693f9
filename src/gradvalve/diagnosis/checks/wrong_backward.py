"""`wrong-gradient`: a custom Function whose backward is not the derivative of its forward."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from gradvalve._torch.nodes import function_of
from gradvalve.diagnosis.capture.events import FunctionApplied, NodeRan, Run
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.capture.replay import has_other_ranks
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.differences import wording
from gradvalve.diagnosis.differences.functions import Kind, Verdict, examine
from gradvalve.diagnosis.findings import Finding, Line, Unchecked

# Steps to wait after each examination. A later one sees inputs that have moved away from a special start, such as 0.
_PAUSES = (3, 40, 400)
_MOST_USES = 32


@dataclasses.dataclass
class _Use:
    """One Function at one line."""

    name: str
    verdict: Verdict
    texts: tuple[str, str] = ("", "")
    examinations: int = 0
    due: int = 0  # The step of the next examination.
    # The arguments that have required grad in an examination. A recurrence's first state does not.
    examined: set[int] = dataclasses.field(default_factory=set)
    has_run: bool = False  # Whether its backward has.
    harm: tuple[int, list[Weight]] | None = (
        None  # The first step in which a wrong gradient left it, and whose it was.
    )


class WrongBackward(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._frames: UserFrames | None = None
        # By the line of `backward` and not by the class, which a script may define anew at each call.
        self._uses: dict[tuple[Line, Line], _Use] = {}

    @property
    def frames(self) -> UserFrames:
        self._frames = self._frames or UserFrames()
        return self._frames

    def on_function(self, event: FunctionApplied) -> None:
        written, line = wording.backward_line(event.function, self.frames), event.call.stack[0]
        if written is None or not any(x.requires_grad for x in tensors_in((event.result,))):
            return
        if (written, line) not in self._uses and len(self._uses) >= _MOST_USES:
            return
        use = self._uses.setdefault((written, line), _Use(event.function.__name__, Verdict(Kind.RIGHT)))
        live = {i for i, x in enumerate(event.args) if isinstance(x, Tensor) and x.requires_grad}
        is_due = use.examinations <= len(_PAUSES) and self.run.step >= use.due
        if use.verdict.kind > Kind.UNKNOWN or (live <= use.examined and not is_due):
            return
        use.examined |= live
        if is_due:
            use.due = self.run.step + _PAUSES[use.examinations % len(_PAUSES)]
            use.examinations += 1
        if has_other_ranks():
            verdict = Verdict(Kind.UNKNOWN, "running it again might make this rank wait for the others")
        else:
            verdict = examine(event.function, event.args, event.kwargs, self.frames)
        if verdict.kind is not Kind.UNKNOWN or use.examinations == 1:
            use.verdict, use.texts = verdict, wording.of_function(event.function, verdict, line, self.frames)

    def on_node(self, event: NodeRan) -> None:
        vertex = event.vertex
        if not (self._uses and vertex.is_custom):
            return
        written = wording.backward_line(function_of(vertex.node), self.frames)
        if written is None or (use := self._uses.get((written, vertex.line))) is None:
            return
        use.has_run = True
        if use.verdict.kind is Kind.WRONG and use.harm is None:
            arrived = [x for x in event.grad_outputs if x is not None]
            # A loss's backward may ignore a gradient that is always 1.
            if not (use.verdict.ignores_gradient and all(bool((x == 1).all()) for x in arrived)):
                use.harm = self.run.step, _weights_behind(vertex)

    def conclude(self) -> Iterator[Finding | str]:
        said: set[Line] = set()
        for (written, line), use in sorted(self._uses.items(), key=lambda item: item[1].harm is None):
            verdict, name = use.verdict, f"{use.name}.backward ({written})"
            if written in said or verdict.kind is Kind.RIGHT or not use.has_run:
                continue
            said.add(written)
            if use.harm is not None:
                message, fix = use.texts
                yield self.finding("wrong-gradient", line, *use.harm, message + " It reaches {names}.", fix)
            elif verdict.kind is Kind.UNKNOWN:
                yield Unchecked(f"{name} was not compared with its forward, since {verdict.reason}.")
            elif verdict.kind is Kind.WRONG:
                yield f"{name} ignores the gradient that arrives. That is right only while it is 1, as it was here."
            else:
                yield f"{name} is not the derivative of its forward. That looks deliberate, since {verdict.reason}."


def _weights_behind(vertex: Vertex) -> list[Weight]:
    found, seen = [vertex], {vertex}
    for one in found:
        new = [x for x in dict.fromkeys(one.producers) if x is not None and x not in seen]
        seen.update(new)
        found += new
    return [x.weight for x in found if x.weight is not None]
