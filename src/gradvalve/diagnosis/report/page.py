"""The report as HTML: no script, nothing fetched, and styles that stay inside it in a notebook."""

import dataclasses
import linecache
from collections.abc import Sequence

from gradvalve.diagnosis.findings import LEARNING, NOT_LEARNING, Conclusions, Finding, counted, source_line
from gradvalve.diagnosis.report import layer_map, plots
from gradvalve.diagnosis.report.charts import Charts, Curve
from gradvalve.diagnosis.report.markup import badge, caption, text
from gradvalve.diagnosis.report.style import PAGE_STYLE, STYLE
from gradvalve.diagnosis.report.terminal import short_path

_CONTEXT = 3
_MOST_CURVES = 6
_OFTEN, _ALWAYS = 0.5, 0.95  # Shares of a rule's calls in which it acts.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{text(f'gradvalve doctor {title}'.strip())}</title><style>{PAGE_STYLE}</style></head>\n"
        f"<body>{body}</body></html>\n"
    )


def fragment(found: Conclusions, data: Charts) -> str:
    last_steps = [curve.points[-1].step for curve in (*data.losses, *data.rates)]
    steps = max(1, found.steps, *last_steps)
    marked = [dataclasses.replace(one, step=one.step - found.first_step) for one in found.findings]
    maps = layer_map.LayerMaps(data, marked, steps)
    parts = [
        f'<h1>gradvalve doctor <span class="soft">{text(found.title)}</span></h1><p>{text(found.summary())}</p>',
        _verdict(found),
        *(caption(note) for note in found.other_notes()),
        *(_finding(rank, finding) for rank, finding in enumerate(found.findings, 1)),
        caption(f"In the charts, 0 is the run's step {found.first_step:,}.") if found.first_step else "",
        _section("Loss", _curves(data.losses, marked, steps, is_rate=False)),
        _section("Learning rate", _curves(data.rates, marked, steps, is_rate=True)),
        _section("Gradient norm by layer and step", maps.gradients()),
        _section("Gradient norm back through time", _profiles(data)),
        _section("Norms kept by each Record", _records(data)),
        _section("Update-to-weight ratio", maps.updates()),
        _section("How often each rule acted", _rules(data)),
        _section("Verdict", found.verdict and f"<p>{text(found.verdict)}</p>"),
        _section("Not checked", "".join(f'<p class="gap">{text(gap)}</p>' for gap in found.unchecked)),
    ]
    return f'<div class="gv"><style>{STYLE}</style>' + "\n".join(filter(None, parts)) + "</div>"


def _section(heading: str, content: str) -> str:
    return content and f"<h2>{heading}</h2>{content}"


def _verdict(found: Conclusions) -> str:
    """It is green only if nothing at all speaks against the run."""
    heading, colon, rest = found.verdict.partition(":")
    is_well = heading == LEARNING and found.is_complete and not found.findings
    tone = "bad" if heading == NOT_LEARNING else "good" if is_well else "warn"
    words = f"<b>{text(heading)}:</b>{text(rest)}" if colon else text(heading)
    return words and f'<p class="verdict {tone}">{words}</p>'


def _finding(rank: int, finding: Finding) -> str:
    last = min(finding.line + _CONTEXT, len(linecache.getlines(finding.file)))
    source = "".join(
        f'<span class="{"blamed" if number == finding.line else "context"}"><i>{number}</i>'
        f"{text(source_line(finding.file, number))}</span>"
        for number in range(max(1, finding.line - _CONTEXT), last + 1)
    )
    names = (
        f"<details><summary>{counted(len(finding.parameters), 'parameter')}</summary>"
        f"{text(', '.join(finding.parameters))}</details>"
    )
    return (
        f'<section class="finding"><h3>{badge([rank])} <span class="kind">{finding.kind}</span> '
        f'{text(short_path(finding.file))}:{finding.line} <span class="soft">(step {finding.step:,})</span></h3>'
        f"{f'<pre>{source}</pre>' if source else ''}<p>{text(finding.message)}</p>"
        f'<p class="fix"><b>Fix:</b> {text(finding.fix)}</p>{names if finding.parameters else ""}</section>'
    )


def _curves(curves: Sequence[Curve], findings: list[Finding], steps: int, is_rate: bool) -> str:
    parts = []
    longest = sorted(curves, key=lambda curve: -len(curve.points) * curve.values_per_point)[:_MOST_CURVES]
    for curve in (curve for curve in curves if curve in longest):
        remark = "The largest among the parameter groups." if is_rate else ""
        parts.append(_heading(curve, remark))
        parts.append(plots.by_step(curve, findings, steps, is_rate))
    if len(curves) > _MOST_CURVES:
        parts.append(caption(f"These are the {_MOST_CURVES} longest of {len(curves)}."))
    return "".join(parts)


def _heading(curve: Curve, remark: str) -> str:
    if any(point.low < point.high for point in curve.points):
        remark += f" The line joins means of {curve.values_per_point:,} values; the band is their range."
    source = text(source_line(*curve.line).strip())
    return f'<p class="soft">{text(str(curve.line))}: <code>{source}</code> {remark}</p>'


def _records(data: Charts) -> str:
    records, has_left_out = data.records
    lines = [one.curve.line for one in records]
    parts: list[str] = []
    for index, one in enumerate(records):
        remark = f"{counted(one.calls, 'call')}."
        if lines.count(line := one.curve.line) > 1:
            remark = f"Number {lines[: index + 1].count(line)} from this line, with {remark}"
        parts += _heading(one.curve, remark), plots.by_call(one)
    if has_left_out:
        parts.append(caption(f"These are the first {len(records)} that were filled. There were more."))
    return "".join(parts)


def _profiles(data: Charts) -> str:
    return "".join(
        f'<p class="soft">{text(str(line))}, in step {profile.step:,}: '
        f"<code>{text(source_line(*line).strip())}</code></p>{plots.through_time(profile)}"
        for line, profile in data.profiles.items()
    )


def _rules(data: Charts) -> str:
    rows = []
    for label, line, calls, acted in data.counts:
        share = acted / calls
        tone = "bad" if share >= _ALWAYS else "warn" if share > _OFTEN else "calm"
        words = "every time" if acted == calls else f"{share:.0%}" if acted else "never"
        rows.append(
            f"<tr><td>{text(label)}</td><td>{text(str(line))}</td><td>{acted:,} of {calls:,}</td>"
            f'<td class="{tone}"><span class="bar"><i style="width:{share:.0%}"></i></span> {words}</td></tr>'
        )
    table = (
        f"<table><tr><th>Rule</th><th>Line</th><th>Acted in</th><th>Share</th></tr>{''.join(rows)}</table>"
    )
    if any(acted >= _ALWAYS * calls for *_, calls, acted in data.counts):
        table += caption(
            "A clip that acts nearly every time does not catch rare spikes: it sets the size of every gradient. "
            "If that is not what you meant, raise its limit."
        )
    return table if rows else ""
