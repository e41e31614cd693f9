"""The page's styles. All of STYLE applies inside `.gv` only, so that it leaves a notebook alone."""

PAGE_STYLE = "body {margin: 0} @media (prefers-color-scheme: dark) {body {background: #16181d}}"

STYLE = """
.gv {--ink: #1d2129; --soft: #5c6470; --paper: #fff; --tint: #f1f2f5; --rule: #d9dce1; --bad: #c01c30;
     --warn: #946000; --good: #17703f; --mark: #fde8ea; --curve: #30678d; --left: 170px; --right: 140px;
     color: var(--ink); background: var(--paper); font: 15px/1.5 system-ui, sans-serif; max-width: 920px;
     margin: auto; padding: 8px 20px 28px; overflow-wrap: anywhere; print-color-adjust: exact}
@media (prefers-color-scheme: dark) {
  .gv {--ink: #e4e6ea; --soft: #a0a7b2; --paper: #16181d; --tint: #22252c; --rule: #3a3f49; --bad: #ff8591;
       --warn: #f0bd5a; --good: #72d69c; --mark: #47232a; --curve: #7cc0ee}
}
@media (max-width: 640px) {
  .gv {--left: 84px; --right: 64px; padding: 4px 10px 20px}
  .gv .wide, .gv td .bar {display: none}
}
.gv h1 {font-size: 24px; margin: 16px 0 0}
.gv h2 {font-size: 18px; margin: 24px 0 2px}
.gv h3 {font-size: 15px; margin: 0}
.gv p {margin: 6px 0}
.gv .soft, .gv summary {color: var(--soft); font-weight: normal}
.gv p.soft, .gv summary {font-size: 13px}
.gv p.gap {display: list-item; margin-left: 20px}
.gv .bad, .gv .kind {color: var(--bad)}
.gv .warn {color: var(--warn)}
.gv .good, .gv .fix b {color: var(--good)}
.gv .calm {color: var(--curve)}
.gv .verdict {border-left: 4px solid; border-radius: 6px; background: var(--tint); padding: 10px 16px}
.gv .finding {border: 1px solid var(--rule); border-left: 4px solid var(--bad); border-radius: 6px;
              margin: 16px 0; padding: 12px 16px}
.gv .badge {display: inline-block; background: var(--bad); color: var(--paper); border-radius: 8px;
            padding: 0 5px; font: bold 11px/15px system-ui, sans-serif; white-space: nowrap}
.gv h3 .badge {vertical-align: 2px}
.gv pre {font: 13px/1.5 ui-monospace, monospace; background: var(--tint); color: inherit; margin: 10px 0;
         padding: 6px 0; white-space: pre-wrap; overflow-wrap: anywhere}
.gv pre > span {display: block; padding-left: 7ch; text-indent: -7ch}
.gv pre i {display: inline-block; text-indent: 0; width: 5ch; margin-right: 2ch; text-align: right; font-style: normal;
           color: var(--soft); user-select: none}
.gv code {background: var(--tint); color: inherit; padding: 1px 4px; margin-right: 4px}
.gv .blamed {background: var(--mark); font-weight: bold}
.gv .gv-row {display: grid; grid-template-columns: var(--left) minmax(0, 1fr) var(--right); gap: 8px;
             font-size: 11px; line-height: 16px; color: var(--soft)}
.gv .gv-row > div {position: relative}
.gv .gv-row > :first-child {text-align: right}
.gv .plot {height: 150px; margin-top: 18px}
.gv .plot.low {height: 64px}
.gv .plot > :first-child span {position: absolute; right: 0; margin-top: -8px; white-space: nowrap}
.gv svg {position: absolute; width: 100%; height: 100%; overflow: visible}
.gv svg * {vector-effect: non-scaling-stroke}
.gv svg path {stroke: var(--rule)}
.gv polyline {fill: none; stroke: var(--curve); stroke-width: 2; stroke-linecap: round; stroke-linejoin: round}
.gv .band {fill: var(--curve); opacity: 0.2}
.gv .nan {fill: var(--bad); opacity: 0.3}
.gv .mark {position: absolute; top: 0; bottom: 0; border-left: 1px dashed var(--bad)}
.gv .mark .badge {position: absolute; top: -15px; transform: translateX(-50%)}
.gv .axis {margin-top: 3px}
.gv .axis > :last-child {padding-left: 16px}
.gv .steps span {position: absolute; transform: translateX(-50%); white-space: nowrap}
.gv .ends {display: flex; justify-content: space-between}
.gv .map {margin-top: 1px}
.gv .map > :first-child {display: flex; justify-content: flex-end; overflow: hidden; white-space: nowrap}
.gv .model {margin-top: 8px; font-size: 13px; color: var(--ink)}
.gv .block {margin: 6px 0}
.gv .cells {background-color: var(--tint); min-height: 16px}
.gv .empty {text-align: center; font-weight: bold; text-shadow: 0 0 3px var(--paper), 0 0 3px var(--paper);
            background: repeating-linear-gradient(135deg, color-mix(in srgb, currentColor 34%, transparent) 0 4px,
                                                  color-mix(in srgb, currentColor 12%, transparent) 0 8px)}
.gv .empty.calm {background: color-mix(in srgb, currentColor 16%, transparent); text-shadow: none}
.gv .legend {display: flex; flex-wrap: wrap; justify-content: center; gap: 0 20px; margin-top: 6px;
             font-size: 11px; color: var(--soft)}
.gv .legend i {display: inline-block; width: 11px; height: 11px; vertical-align: -1px; background: var(--tint);
               outline: 1px solid var(--rule)}
.gv .bar {display: inline-block; width: min(80px, 12vw); height: 10px; background: var(--rule)}
.gv .bar i {display: block; height: 100%; background: currentColor}
.gv td.bad {font-weight: bold}
.gv table {border-collapse: collapse; width: 100%; font-size: 13px}
.gv th, .gv td {text-align: left; padding: 5px 12px 5px 0; border-bottom: 1px solid var(--rule)}
"""
