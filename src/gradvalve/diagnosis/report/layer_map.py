"""Heat maps with a row for each layer or block, and a column for each step. Every layer is in them."""

import collections
import itertools
import math
from typing import NamedTuple

from gradvalve.diagnosis.findings import Finding, counted
from gradvalve.diagnosis.report.blocks import Group, blocks_of, overview
from gradvalve.diagnosis.report.charts import Charts, Row, Rows, State, largest
from gradvalve.diagnosis.report.markup import badge, caption, row, step_axis, text

_FEW_LAYERS = (
    24  # Up to this many are drawn one by one. More are drawn by block, with the layers folded away.
)
_MOST_BLOCKS, _MOST_LAYERS = 48, 200
_LONGEST_LABEL = 32
_USUAL_RATIOS = (-6, 0)  # The update chart has fixed decades, so that a colour means the same in every run.
_LARGE_RATIO = 0.1
# Dark for small, light for large, and readable without colour vision.
_RAMP = ((38, 35, 94), (48, 103, 141), (53, 166, 133), (163, 213, 78), (252, 240, 140))
_SHADES = 32
_ZERO, _NONFINITE, _BLANK = "#9aa0a6", "#e5263c", "#0000"
# The most serious first.
_STATES = {
    State.NO_GRADIENT: "got no gradient",
    State.ZERO_GRADIENT: "got a gradient of exactly zero",
    State.NEVER_UPDATED: "got a gradient but never changed",
    State.FROZEN: "stayed frozen",
}


class _Map(NamedTuple):
    rows: Rows
    decades: tuple[int, int]
    is_gradient: bool


class LayerMaps:
    def __init__(self, data: Charts, findings: list[Finding], steps: int) -> None:
        self._data, self._steps, self._width = data, steps, data.gradients[1]
        self._blocks = blocks_of(data.layers)
        self._has_several = len({layer.model for layer in data.layers}) > 1
        self._ranks = collections.defaultdict(set)  # Of the findings that name each parameter.
        for rank, finding in enumerate(findings, 1):
            for name in finding.parameters:
                self._ranks[name].add(rank)

    def gradients(self) -> str:
        if not self._data.layers:
            return ""
        rows = self._data.gradients[0]
        exponents = [math.log10(x) for values in rows.values() for x in values if x and x < math.inf]
        low = math.floor(min(exponents, default=0))
        decades = low, max(math.ceil(max(exponents, default=0)), low + 1)
        meaning = f"As backward gave it, before any clip. A cell is the largest in its row{self._span()}."
        return self._census() + caption(meaning) + self._chart(_Map(rows, decades, True))

    def updates(self) -> str:
        if not (rows := self._data.updates[0]):
            return ""
        meaning = (
            "The norm of a step over that of the layer's weights; about 0.001 is usual. It is measured "
            f"only in steps that are examined in full, or logged. A cell is the largest in its row{self._span()}."
        )
        return caption(meaning) + self._chart(_Map(rows, _USUAL_RATIOS, False))

    def _span(self) -> str:
        return f" and {self._width:,} steps" if self._width > 1 else ""

    def _census(self) -> str:
        layers, sentences = self._data.layers, []
        for state, words in _STATES.items():
            if names := [layer.name for layer in layers if layer.state is state]:
                tone = self._tone(Group([layer for layer in layers if layer.state is state], "", ""), state)
                which = (
                    ", ".join(names) if len(names) <= 3 else f"the first is {names[0]}, the last {names[-1]}"
                )
                count = f"{len(names):,} of {counted(len(layers), 'layer')}"
                sentences.append(f'<p><b class="{tone}">{count} {words}:</b> {text(which)}.</p>')
        return "".join(sentences)

    def _chart(self, chart: _Map) -> str:
        count, footer = len(self._data.layers), step_axis(self._steps) + _legend(chart)
        if count <= _FEW_LAYERS:
            return self._by_layer(chart) + footer
        drawn = self._with_models([(x, self._row(x, chart)) for x in overview(self._blocks, _MOST_BLOCKS)])
        if count > _MOST_LAYERS:
            return drawn + footer
        details = f"<summary>All {count} layers</summary>{self._by_layer(chart)}{step_axis(self._steps)}"
        return f"{drawn}{footer}<details>{details}</details>"

    def _by_layer(self, chart: _Map) -> str:
        drawn = []
        for block in self._blocks:
            rows = "".join(self._row(Group([x], x.path, x.path), chart) for x in block.layers)
            drawn.append((block, f'<div class="block">{rows}</div>' if len(block.layers) > 1 else rows))
        return self._with_models(drawn)

    def _with_models(self, drawn: list[tuple[Group, str]]) -> str:
        parts = []
        for model, pairs in itertools.groupby(drawn, lambda pair: pair[0].layers[0].model):
            if self._has_several:
                parts.append(row(f"<b>{text(model or 'other tensors')}</b>", "<div></div>", kind="model"))
            parts += [html for _, html in pairs]
        return "".join(parts)

    def _row(self, group: Group, chart: _Map) -> str:
        layers, label = group.layers, group.label
        states = collections.Counter(layer.state for layer in layers)
        state = next((state for state in _STATES if state in states), State.UPDATED)
        values = list(map(largest, itertools.zip_longest(*(chart.rows.get(x.name, ()) for x in layers))))
        tone = self._tone(group, state)
        is_hatched = len(states) == 1 and state is not State.UPDATED
        if is_hatched and not (chart.is_gradient and state is State.NEVER_UPDATED):
            cells, remark = f'<div class="cells empty {tone}">{state.value}</div>', ""
        else:
            cells = (
                f'<div class="cells" style="background-image:{self._stripes(values, chart.decades)}"></div>'
            )
            share = f"{states[state]} of {len(layers)}: " * (len(states) > 1)
            remark = f'<b class="{tone}">{share}{state.value}</b>'
            remark = self._ending(values, chart) if state is State.UPDATED else remark
        what = layers[0].kind if len(layers) == 1 else counted(len(layers), "layer")
        if len(layers) == 1 and label.rpartition(".")[2].isdecimal():  # A number says little.
            label, what = f"{label} {what}", ""
        short = label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
        name = f'<span title="{text(f"{label} ({what})" if what else label)}">{text(short)}</span>'
        return row(name, cells, f"{badge(self._ranks_of(group))} {remark}", "map")

    def _ending(self, values: Row, chart: _Map) -> str:
        if not values:
            return ""
        if not chart.is_gradient:
            peak = largest(values) or 0.0
            words = f'<span class="wide">up to</span> {peak:.2g}'
            return words if peak < _LARGE_RATIO else f'<b class="warn">{words}</b>'
        if (end := len(values) * self._width) < 0.7 * self._steps - self._width:
            return f'<b class="warn">none from step {end:,}</b>'
        return f'<span class="wide">ends at</span> {values[-1]:.2g}'

    def _ranks_of(self, group: Group) -> list[int]:
        names = (name for layer in group.layers for name in layer.parameters)
        return sorted({rank for name in names for rank in self._ranks.get(name, ())})

    def _tone(self, group: Group, state: State) -> str:
        """A layer that no finding names may be idle on purpose."""
        return "calm" if state is State.FROZEN else "bad" if self._ranks_of(group) else "warn"

    def _stripes(self, values: Row, decades: tuple[int, int]) -> str:
        """A CSS gradient with hard stops, which is far smaller than an element for each cell."""
        stops, column = [], 0
        for colour, cells in itertools.groupby(_colour(value, *decades) for value in values):
            column += len(list(cells))
            stops.append(f"{colour} 0 {min(column * self._width / self._steps, 1):.1%}")
        return f"linear-gradient(90deg,{','.join([*stops, f'{_BLANK} 0 100%'])})"


def _colour(value: float | None, low: int, high: int) -> str:
    if value is None or not math.isfinite(value):
        return _BLANK if value is None else _NONFINITE
    if value == 0:
        return _ZERO
    share = max(0.0, min((math.log10(value) - low) / (high - low), 1.0))
    position = round(share * _SHADES) / _SHADES * (len(_RAMP) - 1)
    index = min(int(position), len(_RAMP) - 2)
    pairs = zip(_RAMP[index], _RAMP[index + 1], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * (position - index)):02x}" for a, b in pairs)


def _legend(chart: _Map) -> str:
    ramp = ",".join(f"rgb{colour}" for colour in _RAMP)
    low, high = chart.decades
    keys = [
        f'1e{low} <i style="width:120px;background:linear-gradient(90deg,{ramp})"></i> 1e{high}',
        f'<i style="background:{_ZERO}"></i> exactly zero',
        f'<i style="background:{_NONFINITE}"></i> NaN or inf',
        f"<i></i> {'no gradient in these steps' if chart.is_gradient else 'not measured'}",
    ]
    return f'<div class="legend">{"".join(f"<span>{key}</span>" for key in keys)}</div>'
