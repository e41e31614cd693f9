"""The statistics of the rules in a step, which the loop returns as outputs and which are added up after it."""

from typing import Any

from gradvalve.engine.stats import tallies
from gradvalve.scanning.compiled.batched import Values
from gradvalve.scanning.compiled.graphs import Node


class Counts:
    """Takes the place of calls of `gradvalve::record`, each of which would return to Python at every step."""

    def __init__(self, calls: list[Node]) -> None:
        self._calls: list[Any] = [call.args for call in calls]
        self.tokens: list[Node] = [token for token, *_ in self._calls]
        self.nodes: list[Node] = [node for call in self._calls for node in call[2:] if node is not None]

    def add(self, stacks: Values, constants: Values, *, descending: bool) -> None:
        found: list[Any] = []
        for token, calls, acted, norm in self._calls:
            if (tally := tallies.owner(constants[token])) is not None:
                columns = [None if node is None else stacks[node] for node in (acted, norm)]
                found.append(
                    (tally, calls, *[x.flip(0) if descending and x is not None else x for x in columns])
                )
        if len({id(tally) for tally, *_ in found}) == len(found):
            for tally, *counts in found:
                tally.add_each(*counts)
            return
        for step in range(len(found[0][2])):  # One rule is in several places, and `Record` keeps their order.
            for tally, calls, acted, norms in found:
                tally.add(calls, acted[step], None if norms is None else norms[step])
