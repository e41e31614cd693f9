"""The `gradvalve` command."""

import argparse
import platform
import sys
from collections.abc import Sequence
from typing import Any

import torch

import gradvalve
from gradvalve import _doctor, kernels
from gradvalve._torch import features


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
    if features.torch_version() > features.NEWEST_TESTED:
        print(
            "This torch is newer than any that gradvalve was tested on, so its features checked themselves."
        )
    for feature in features.ALL:
        if feature.has_check and (problem := feature.problem()):
            print(f"cannot run {feature.title}: {problem}")
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps. Write, say, --steps 100.")
    return int(text)


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(
            f"{text!r} is not the number of a step. Write, say, --from-step 5000."
        )
    return int(text)


def _add_doctor(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="run a script, and name the lines that break its gradients",
        usage="gradvalve doctor [--json FILE] [--html FILE] [--from-step N] [--steps N] "
        "(script.py | -m module) [args ...]",
        description="Runs a training script as it is, and names the lines that break its gradients.",
        epilog="The report ends by saying whether the run is learning, and what was not checked. Exit status: "
        "0 if nothing was found, 1 if there are findings, 2 if the script failed or ran no backward pass, or if "
        "one of the doctor's own checks failed.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="write the findings as JSON")
    parser.add_argument("--html", metavar="FILE", help="write one page with the findings and charts")
    parser.add_argument(
        "--from-step",
        metavar="N",
        type=_step,
        default=0,
        help="run at full speed until step N, counted from 0",
    )
    parser.add_argument("--steps", metavar="N", type=_positive, help="stop after watching N optimizer steps")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("target", metavar="script.py", help="all that follows it is the script's own")


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """The command's own arguments, up to the script's name, and the script's, which argparse must not see."""
    position = 1
    while position < len(words) and words[position].startswith("-"):
        position += 2 if words[position] in ("--json", "--html", "--steps", "--from-step") else 1
    return words[: position + 1], words[position + 1 :]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradvalve", description=gradvalve.__doc__)
    parser.add_argument("--version", action="version", version=f"gradvalve {gradvalve.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say which kernels are in use, and why")
    _add_doctor(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    ours, theirs = _split(words) if words[:1] == ["doctor"] else (words, [])
    options = parser.parse_args(ours)
    if options.command == "info":
        return info()
    try:
        _doctor.prepare()
    except RuntimeError as error:
        print(f"gradvalve: {error}", file=sys.stderr)
        return 2
    from gradvalve.diagnosis.command import run_script

    reports, steps = (options.json, options.html), (options.steps, options.from_step)
    return run_script(options.target, theirs, options.is_module, *reports, *steps)
