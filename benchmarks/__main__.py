"""Measures each suite beside its peers and rewrites its section of docs/benchmarks.md."""

import argparse
import importlib
import pkgutil
import platform
import re
from pathlib import Path

import torch

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
INTRODUCTION = """\
# Benchmarks

`python -m benchmarks` measures every figure and rewrites this page; `python -m benchmarks SUITE` does one
section. It needs `pip install ".[bench]"` and an otherwise idle machine.

Each row runs gradvalve and its peer in turns, in one process, after a warm-up. The ratio is ours over the
peer's, so lower is better: the median over the rounds, with the first and third quartile as its spread.
"""
HEADER = "| Work | Peer | Ours | Peer's | Ratio | Spread | Target |\n|---|---|--:|--:|--:|--:|---|"


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.processor()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} threads, {platform.system()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}"
    )


def table_line(row):
    spread = f"{row.spread[0]:.2f} to {row.spread[1]:.2f}" if row.spread else ""
    verdict = ""
    if row.target is not None:
        verdict = f"{row.target:g}, " + ("met" if row.ratio <= row.target else "**missed**")
    return f"| {row.work} | {row.peer} | {row.ours} | {row.theirs} | {row.ratio:.2f} | {spread} | {verdict} |"


def measure(name):
    """A suite is a module whose docstring gives its title and method, and whose `rows()` measures."""
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    title, _, method = suite.__doc__.partition("\n")
    lines = []
    for row in suite.rows():
        lines.append(table_line(row))
        print(lines[-1], flush=True)
    table = ["", f"Measured on {hardware()}.", "", HEADER, *lines] if lines else []
    return "\n".join([f"## {title.rstrip('.')}", "", method.strip(), *table])


def rewrite(name, section, names):
    parts = re.split(r"<!-- suite: (\w+) -->\n", PAGE.read_text("utf-8") if PAGE.exists() else "")
    sections = {**dict(zip(parts[1::2], parts[2::2], strict=True)), name: section}
    kept = [f"<!-- suite: {key} -->\n{sections[key].strip()}\n" for key in names if key in sections]
    PAGE.write_text("\n".join([INTRODUCTION, *kept]), "utf-8")


def main():
    names = sorted(module.name for module in pkgutil.iter_modules([str(HERE / "suites")]))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--print-only", action="store_true", help="leave the page as it is")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.suites) - set(names)):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(names)}")
    for name in arguments.suites or names:
        section = measure(name)
        if not arguments.print_only:
            rewrite(name, section, names)


if __name__ == "__main__":
    main()
