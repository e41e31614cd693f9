"""The rules of one call to `attach`, and how they act on gradients, updates and state."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradvalve.kernels.program import Op
from gradvalve.optim import freezing, histories
from gradvalve.optim.in_place import transform_gradients, write_back
from gradvalve.optim.parameters import Member, OverlapCheck, refuse_overlaps
from gradvalve.rules import storage
from gradvalve.rules.encoding import can_encode
from gradvalve.rules.flow import Flow
from gradvalve.runner import Rules

GRADS, UPDATES, STATE = "grads", "updates", "state."


class Attachment:
    def __init__(self, places: dict[str, Rules], only: list[Tensor] | None) -> None:
        self.places, self.only = places, only
        self.keys: dict[str, list[str]] = {}
        self._alarm, self._overlaps = freezing.FreezeAlarm(), OverlapCheck()
        self._state_is_known = not any(place.startswith(STATE) for place in places)

    def claim_histories(self, optimizer: Optimizer) -> None:
        keys = iter(
            histories.claim(optimizer, [(place, r) for place, rules in self.places.items() for r in rules])
        )
        self.keys = {place: [next(keys) for _ in rules] for place, rules in self.places.items()}

    def chosen(self, members: list[Member]) -> list[Member]:
        if self.only is None:
            return members
        wanted = {id(weight) for weight in self.only}
        return [member for member in members if id(member.weight) in wanted]

    @property
    def may_fail_after_the_step(self) -> bool:
        """Then the old weights of all parameters must be at hand, to be put back."""
        late = [rule for place, rules in self.places.items() if place != GRADS for rule in rules]
        on_state = [rule for place, rules in self.places.items() if place.startswith(STATE) for rule in rules]
        # The state of a parameter that gets its first gradient later may not suit these.
        minds_shapes = any(rule.needs_weights or getattr(rule, "dim", None) is not None for rule in on_state)
        return not self._state_is_known or not can_encode(late) or minds_shapes

    def check(self, members: list[Member], *, is_stepping: bool = False) -> None:
        """Raises before the step all that can be known before it."""
        weights = [member.weight for member in self.chosen(members) if member.weight.requires_grad]
        if UPDATES in self.places:
            (self._overlaps if is_stepping else refuse_overlaps)(weights)
        for place, rules in self.places.items():
            for rule in rules:
                rule._check([] if place.startswith(STATE) else weights)

    def on_gradients(self, optimizer: Optimizer, stepping: list[Member]) -> None:
        if GRADS in self.places and (chosen := self.chosen(stepping)):
            taken = {member.number for member in chosen}
            neighbours = [member.weight for member in stepping if member.number not in taken]
            weights = [member.weight for member in chosen]
            transform_gradients(weights, lambda flow: self._run(GRADS, flow, optimizer, chosen), neighbours)

    def on_updates(self, optimizer: Optimizer, stepping: list[Member], before: dict[int, Tensor]) -> None:
        if UPDATES not in self.places or not (chosen := self.chosen(stepping)):
            return
        weights, old = [member.weight for member in chosen], [before[member.number] for member in chosen]
        flow = Flow.of_changes(old, weights)
        new = flow.program[0].buffers[1]
        self._run(
            UPDATES,
            flow,
            optimizer,
            chosen,
            [storage.holding(*pair) for pair in zip(weights, old, strict=True)],
        )
        if not flow.is_untouched:
            flow.finish(
                Op("restore", (old, new), (freezing.tolerances(self.places[UPDATES], new),), self._alarm)
            )

    def on_state(self, optimizer: Optimizer, stepping: list[Member]) -> None:
        if not (chosen := self.chosen(stepping)):
            return
        keys = [place.removeprefix(STATE) for place in self.places if place.startswith(STATE)]
        holders = {key: self._holders(optimizer, chosen, key) for key in keys}
        for key, members in holders.items():
            if members:
                self._on_state_key(optimizer, members, key)
        self._state_is_known = True

    def _on_state_key(self, optimizer: Optimizer, holders: list[Member], key: str) -> None:
        states = [optimizer.state[member.weight] for member in holders]
        tensors = [state[key] for state in states]
        for rule in self.places[STATE + key]:
            rule._check(tensors)
            if rule.needs_weights and any(
                t.shape != m.weight.shape for t, m in zip(tensors, holders, strict=True)
            ):
                raise ValueError(
                    f"{rule!r} needs tensors shaped like the weights, and {key!r} is not. Use ClipNorm."
                )
        flow = Flow(tensors)
        self._run(STATE + key, flow, optimizer, holders)
        write_back(flow, tensors, lambda i, result: states[i].update({key: result}), [])

    def _holders(self, optimizer: Optimizer, chosen: list[Member], key: str) -> list[Member]:
        kept = [_clippable(optimizer.state.get(member.weight, {})) for member in chosen]
        holders = [member for member, keys in zip(chosen, kept, strict=True) if key in keys]
        if not holders and not self._state_is_known:
            raise ValueError(_unknown_key(type(optimizer).__name__, key, sorted(set().union(*kept))))
        return holders

    def _run(
        self,
        place: str,
        flow: Flow,
        optimizer: Optimizer,
        chosen: list[Member],
        weights: list[Tensor] | None = None,
    ) -> None:
        for rule, key in zip(self.places[place], self.keys[place], strict=True):
            rule._run(flow, histories.context_for(optimizer, key, chosen, weights))


def _clippable(state: dict[str, Any]) -> set[str]:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}
    return {key for key, value in tensors.items() if value.is_floating_point() or value.is_complex()}


def _unknown_key(optimizer: str, key: str, kept: list[str]) -> str:
    if not kept:
        return (
            f"attach(state=...) names {key!r}, but this {optimizer} keeps no state to clip. "
            "Give it a momentum, or write updates=ClipValue(...) instead."
        )
    best = next((name for name in ("momentum_buffer", "exp_avg") if name in kept), None)
    return (
        f"attach(state=...) names {key!r}, but {optimizer} keeps {' and '.join(map(repr, kept))}. "
        f'To clip {"its momentum" if best else "one"}, write state={{"{best or kept[0]}": ClipValue(1.0)}}.'
    )
