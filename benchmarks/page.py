"""Turns a suite's rows into its section of docs/benchmarks.md."""

import importlib
import platform
import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
INTRODUCTION = """\
# Benchmarks

`python -m benchmarks` measures every figure and rewrites this page; `python -m benchmarks SUITE` does one
section. It needs `pip install ".[bench]"` and an otherwise idle machine.

Each section has a fresh process. Each timed row runs gradvalve and its peer in turns, after a warm-up. The ratio is
ours over the peer's, so lower is better: the median over the rounds, with the first and third quartile as its spread.
On a shared virtual machine, expect a ratio to move by about a tenth from run to run.
"""
HEADER = "| Work | Peer | Ours | Peer's | Ratio | Spread | Target |\n|---|---|--:|--:|--:|--:|---|"


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    facts = (
        dict(re.findall(r"^(.+?)\s*: (.*)", cpuinfo.read_text(), re.MULTILINE)) if cpuinfo.exists() else {}
    )
    if not {"model name", "cpu family", "model"} <= facts.keys():
        return platform.processor()
    return f"{facts['model name']}, family {facts['cpu family']}, model {facts['model']}"


def hardware():
    return (
        f"{processor()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} threads, {platform.system()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}"
    )


def table_line(row):
    spread = f"{row.spread[0]:.2f} to {row.spread[1]:.2f}" if row.spread else ""
    verdict, ratio = "", f"{row.ratio:.2f}"
    if row.target is not None:
        verdict = f"{row.target:g}, " + ("met" if row.ratio <= row.target else "**missed**")
        ratio = f"{row.ratio:.3f}" if float(ratio) <= row.target < row.ratio else ratio
    return f"| {row.work} | {row.peer} | {row.ours} | {row.theirs} | {ratio} | {spread} | {verdict} |"


def measure(name):
    """A suite is a module whose docstring gives its title and method.

    Its `rows()` measures times. One that only counts, on any hardware, has `table()` instead, which gives its lines.
    """
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    title, _, method = suite.__doc__.partition("\n")
    is_timed, lines = hasattr(suite, "rows"), []
    for line in map(table_line, suite.rows()) if is_timed else suite.table():
        lines.append(line)
        print(line, flush=True)
    above = (
        [f"Measured on {hardware()}.", "", HEADER]
        if is_timed
        else [f"Counted with torch {torch.__version__}.", ""]
    )
    return "\n".join(
        [f"## {title.rstrip('.')}", "", method.strip(), *(["", *above, *lines] if lines else [])]
    )


def rewrite(name, section, names):
    parts = re.split(r"<!-- suite: (\w+) -->\n", PAGE.read_text("utf-8") if PAGE.exists() else "")
    sections = {**dict(zip(parts[1::2], parts[2::2], strict=True)), name: section}
    kept = [f"<!-- suite: {key} -->\n{sections[key].strip()}\n" for key in names if key in sections]
    PAGE.write_text("\n".join([INTRODUCTION, *kept]), "utf-8")
