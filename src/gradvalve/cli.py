"""The `gradvalve` command."""

import argparse
import platform
import sys
from collections.abc import Sequence

import torch

import gradvalve
from gradvalve import kernels


def info() -> int:
    try:
        in_use = kernels.describe()
    except (ValueError, RuntimeError) as error:
        print(f"gradvalve: {error}", file=sys.stderr)
        return 2
    print(f"gradvalve {gradvalve.__version__}")
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
    print(f"kernels: {in_use}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradvalve", description=gradvalve.__doc__)
    parser.add_argument("--version", action="version", version=f"gradvalve {gradvalve.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say which kernels are in use, and why")
    parser.parse_args(argv)
    return info()
