"""The report as HTML: no script, nothing fetched, and styles that stay inside it in a notebook."""

import linecache

from gradvalve.diagnosis.findings import Conclusions, Finding, counted, source_line
from gradvalve.diagnosis.report import charts
from gradvalve.diagnosis.report.charts import Charts, text
from gradvalve.diagnosis.report.terminal import short_path

_CONTEXT = 3
_STYLE = """
.gv {--ink: #1d2129; --soft: #5c6470; --paper: #fff; --tint: #f4f5f7; --rule: #d9dce1; --bad: #c01c30;
     --good: #17703f; --mark: #fde8ea; --curve: #30678d; color: var(--ink); background: var(--paper);
     font: 15px/1.5 system-ui, sans-serif; max-width: 920px; margin: auto; padding: 8px 20px 28px;
     overflow-wrap: anywhere}
@media (prefers-color-scheme: dark) {
  .gv {--ink: #e4e6ea; --soft: #a0a7b2; --paper: #16181d; --tint: #22252c; --rule: #3a3f49; --bad: #ff8591;
       --good: #72d69c; --mark: #47232a; --curve: #7cc0ee}
}
.gv h1 {font-size: 24px; margin: 16px 0 0}
.gv h2 {font-size: 18px; margin: 32px 0 2px}
.gv h3 {font-size: 15px; margin: 0}
.gv p {margin: 6px 0}
.gv .soft, .gv summary {color: var(--soft); font-weight: normal}
.gv .finding {border: 1px solid var(--rule); border-left: 4px solid var(--bad); border-radius: 6px;
              margin: 16px 0; padding: 12px 16px}
.gv .kind {color: var(--bad)}
.gv .fix b {color: var(--good)}
.gv pre {font: 13px/1.5 ui-monospace, monospace; background: var(--tint); color: inherit; margin: 10px 0;
         padding: 6px 0; overflow-x: auto; white-space: pre}
.gv pre > span {display: block; width: max-content; min-width: 100%}
.gv pre i {display: inline-block; width: 5ch; margin-right: 2ch; text-align: right; font-style: normal;
           color: var(--soft); user-select: none}
.gv .blamed {background: var(--mark); font-weight: bold}
.gv .chart {overflow-x: auto; margin-top: 10px}
.gv svg {width: 100%; min-width: 700px; font-size: 11px}
.gv svg rect {shape-rendering: crispEdges}
.gv svg text {fill: var(--soft)}
.gv .grid {stroke: var(--rule)}
.gv .curve {fill: none; stroke: var(--curve); stroke-width: 2}
.gv td + td {white-space: nowrap}
.gv table {border-collapse: collapse; width: 100%}
.gv th, .gv td {text-align: left; padding: 5px 12px 5px 0; border-bottom: 1px solid var(--rule)}
"""
_PAGE_STYLE = "body {margin: 0} @media (prefers-color-scheme: dark) {body {background: #16181d}}"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{text(f'gradvalve doctor {title}'.strip())}</title><style>{_PAGE_STYLE}</style></head>\n"
        f"<body>{body}</body></html>\n"
    )


def fragment(found: Conclusions, data: Charts) -> str:
    meaning = "As backward() left it, before any clip."
    parts = [
        f'<h1>gradvalve doctor <span class="soft">{text(found.title)}</span></h1><p>{text(found.summary())}</p>',
        *(f'<p class="soft">{text(note)}</p>' for note in found.other_notes()),
        *map(_finding, found.findings),
        _heat_map("Gradient norm by layer and step", meaning, *data.gradients),
        _profiles(data),
        _heat_map("Update-to-weight ratio", "The norm of a step over that of the weight.", *data.updates),
        _rules(data),
        *(f"<p>{text(words)}</p>" for words in (found.verdict, *found.unchecked)),
    ]
    return f'<div class="gv"><style>{_STYLE}</style>' + "\n".join(parts) + "</div>"


def _finding(finding: Finding) -> str:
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
        f'<section class="finding"><h3><span class="kind">{finding.kind}</span> '
        f'{text(short_path(finding.file))}:{finding.line} <span class="soft">(step {finding.step})</span></h3>'
        f"{f'<pre>{source}</pre>' if source else ''}<p>{text(finding.message)}</p>"
        f'<p class="fix"><b>Fix:</b> {text(finding.fix)}</p>{names if finding.parameters else ""}</section>'
    )


def _heat_map(heading: str, meaning: str, rows: charts.Rows, width: int) -> str:
    if not rows:
        return ""
    span = "" if width == 1 else f" and {width:,} steps"
    caption = f"{meaning} A cell shows the largest among its layer's parameters{span}."
    return f'<h2>{heading}</h2><p class="soft">{caption}</p>{charts.heat_map(rows, width, heading)}'


def _profiles(data: Charts) -> str:
    drawn = [
        f'<p class="soft">{text(str(line))}, in step {profile.step:,}: '
        f"<code>{text(source_line(*line).strip())}</code></p>{charts.through_time(profile)}"
        for line, profile in data.profiles.items()
    ]
    return "<h2>Gradient norm back through time</h2>" + "".join(drawn) if drawn else ""


def _rules(data: Charts) -> str:
    rows = [
        f"<tr><td>{text(label)}</td><td>{text(str(line))}</td><td>{acted:,} of {calls:,}</td>"
        f'<td><meter value="{acted}" max="{calls}"></meter> {acted / calls:.0%}</td></tr>'
        for label, line, calls, acted in data.counts
    ]
    head = "<h2>How often each rule acted</h2><table><tr><th>Rule</th><th>Line</th><th>Calls</th><th>Share</th></tr>"
    return f"{head}{''.join(rows)}</table>" if rows else ""
