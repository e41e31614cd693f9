"""Measures each suite beside its peers and rewrites its section of docs/benchmarks.md."""

import argparse
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from benchmarks import suites
from benchmarks.page import measure, rewrite


def main():
    names = sorted(module.name for module in pkgutil.iter_modules(suites.__path__))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--print-only", action="store_true", help="leave the page as it is")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.suites) - set(names)):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(names)}")
    for name in arguments.suites or names:
        # What one suite leaves in the memory allocator would change the next one's times.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            section = process.submit(measure, name).result()
        if not arguments.print_only:
            rewrite(name, section, names)


if __name__ == "__main__":
    main()
