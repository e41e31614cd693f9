"""Puts causes before their effects."""

from gradvalve.diagnosis.findings import Finding

# Within one step, a kind can cause only those after it. A kind that is not listed comes last.
_CAUSES_FIRST = (
    *("autograd-error", "not-optimized", "no-update", "stale-gradient", "suspect-loss", "wrong-gradient"),
    *("ineffective-clip", "detached", "diverging", "dead-gradient", "exploding-gradient"),
    *("vanishing-gradient", "nonfinite-loss", "masked-nan", "nonfinite-gradient", "bad-update"),
)
# For a kind, the kinds that it causes. Those are left out of the report if they come after it.
_EFFECTS = {
    "exploding-gradient": ("nonfinite-gradient", "nonfinite-loss", "bad-update", "dead-gradient"),
    "not-optimized": ("detached",),
    "no-update": ("ineffective-clip", "stale-gradient"),
    "stale-gradient": ("ineffective-clip", "diverging"),
}


def ranked(findings: list[Finding]) -> list[Finding]:
    """Causes before their effects, and without the effects that say nothing new."""
    ranks, kept = {kind: rank for rank, kind in enumerate(_CAUSES_FIRST)}, []
    explained: set[str] = set()
    for finding in sorted(findings, key=lambda one: (one.step, ranks.get(one.kind, len(ranks)))):
        if finding.kind not in explained:
            kept.append(finding)
            explained.update(_EFFECTS.get(finding.kind, ()))
    return kept
