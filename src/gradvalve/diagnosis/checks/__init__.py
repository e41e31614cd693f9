"""Each public module here has one `Check`, which turns the capture's events into findings. None knows another."""

from collections.abc import Iterable

from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Finding, Line, some

# Within one step, a kind can cause only those after it. A kind that is not listed comes last.
_CAUSES_FIRST = (
    *("ineffective-clip", "detached", "dead-gradient", "exploding-gradient"),
    *("nonfinite-loss", "masked-nan", "nonfinite-gradient", "bad-update"),
)
# For a kind, the kinds that it causes. Those are left out of the report if they come after it.
_EFFECTS = {"exploding-gradient": ("nonfinite-gradient", "nonfinite-loss", "bad-update", "dead-gradient")}


class Check:
    """Each doctor makes one of every subclass, and calls its `on_...` methods by the type of their `event`."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def conclude(self) -> Iterable[Finding | str]:
        """The findings so far, and notes that are not findings. It may be called more than once."""
        raise NotImplementedError

    def finding(
        self, kind: str, line: Line, step: int, weights: Iterable[Weight], message: str, fix: str
    ) -> Finding:
        """The names of the weights take the place of "{names}" in the message."""
        names = self.run.weights.names(weights)
        message = message.replace("{names}", some(names))
        return Finding(kind, line.file, line.number, step, names, message, fix)


def ranked(findings: list[Finding]) -> list[Finding]:
    """Causes before their effects, and without the effects that say nothing new."""
    ranks, kept = {kind: rank for rank, kind in enumerate(_CAUSES_FIRST)}, []
    explained: set[str] = set()
    for finding in sorted(findings, key=lambda one: (one.step, ranks.get(one.kind, len(ranks)))):
        if finding.kind not in explained:
            kept.append(finding)
            explained.update(_EFFECTS.get(finding.kind, ()))
    return kept
