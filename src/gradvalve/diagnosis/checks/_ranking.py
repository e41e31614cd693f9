"""Puts causes before their effects."""

import dataclasses

from gradvalve.diagnosis.findings import Finding

# Within one step, a kind can cause only those after it. A kind that is not listed comes last.
_CAUSES_FIRST = (
    *("autograd-error", "not-optimized", "no-update", "stale-gradient", "suspect-loss", "wrong-gradient"),
    *("ineffective-clip", "detached", "vanishing-gradient", "dead-gradient", "exploding-gradient"),
    *("diverging", "nonfinite-loss", "masked-nan", "nonfinite-gradient", "bad-update"),
)
_OVERFLOWS = ("nonfinite-gradient", "nonfinite-loss", "bad-update")
# For a kind, the kinds that it causes. Those are left out of the report if they come after it.
_EFFECTS = {
    "no-update": ("ineffective-clip", "stale-gradient"),
    "stale-gradient": ("ineffective-clip",),
}
# The same, but only if the two findings have a parameter in common, or one of them names none.
_EFFECTS_ON_PARAMETERS = {
    "stale-gradient": ("diverging",),
    "not-optimized": ("detached",),
    "wrong-gradient": (
        *("diverging", "vanishing-gradient", "exploding-gradient"),
        *("detached", "dead-gradient", "nonfinite-gradient", "masked-nan"),
    ),
    "diverging": (*_OVERFLOWS, "masked-nan", "dead-gradient", "exploding-gradient", "vanishing-gradient"),
    "vanishing-gradient": ("dead-gradient", "bad-update"),
    "exploding-gradient": (*_OVERFLOWS, "dead-gradient", "diverging"),
}


@dataclasses.dataclass(frozen=True)
class WideCause(Finding):
    """A finding whose effects also show on parameters that it does not name."""

    also_affects: list[str] = dataclasses.field(default_factory=list)


def ranked(findings: list[Finding]) -> list[Finding]:
    """Causes before their effects, and without the effects that say nothing new."""
    ranks = {kind: rank for rank, kind in enumerate(_CAUSES_FIRST)}
    ordered = sorted(findings, key=lambda one: (one.step, ranks.get(one.kind, len(ranks))))
    kept = (one for i, one in enumerate(ordered) if not any(_explains(cause, one) for cause in ordered[:i]))
    return [Finding(*(getattr(one, field.name) for field in dataclasses.fields(Finding))) for one in kept]


def _explains(cause: Finding, effect: Finding) -> bool:
    if effect.kind in _EFFECTS_ON_PARAMETERS.get(cause.kind, ()):
        ours, theirs = set(cause.parameters), effect.parameters
        ours.update(cause.also_affects if isinstance(cause, WideCause) else ())
        return not (ours and theirs and ours.isdisjoint(theirs))
    return effect.kind in _EFFECTS.get(cause.kind, ())
