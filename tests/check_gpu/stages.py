"""Runs commands one after another against one clock, and says how each of them ended."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass

PASSED, FAILED, CUT_SHORT, NOT_RUN = "passed", "failed", "cut short", "not run"
_NO_TESTS = 5  # pytest's exit status.
# A line of `pytest -v`. The outcome follows the test's name, or with xdist the worker and the progress.
_OUTCOME = re.compile(
    r"^(?:\[gw\d+\] (?:\[ *\d+%\] )?|\S+::.* )(PASSED|FAILED|ERROR|SKIPPED)\b", re.MULTILINE
)


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # Of the time, beside the shares of the stages after it.
    command: list[str]
    obstacle: str = ""  # Why it cannot be run.


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    detail: str
    seconds: float = 0.0

    def __str__(self):
        return f"{self.name:<16}{self.status:<11}{self.seconds:4.0f} s  {self.detail}".rstrip()


def run_all(stages, deadline, logs, **options):
    """Yields each stage's result. `deadline` is by `time.monotonic`. Time that one leaves goes to those after it."""
    for index, stage in enumerate(stages):
        log = logs / f"{stage.name}.log"
        log.unlink(missing_ok=True)
        if stage.obstacle or (left := deadline - time.monotonic()) <= 0:
            yield Result(stage.name, NOT_RUN, stage.obstacle or "no time was left")
        else:
            shares = sum(later.share for later in stages[index:] if not later.obstacle)
            yield _run(stage, left * stage.share / shares, log, options)


def run_for(command, seconds, log, **options):
    """The exit status, or None if the time ran out. Nothing that the command started outlives it."""
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, start_new_session=True, **streams, **options) as process,
    ):
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _run(stage, seconds, log, options):
    start = time.monotonic()
    code = run_for(stage.command, seconds, log, **options)
    counts = collections.Counter(_OUTCOME.findall(log.read_text("utf-8", "replace")))
    details = [f"{count} {outcome.lower()}" for outcome, count in sorted(counts.items())]
    if code == _NO_TESTS or (code == 0 and counts and not counts["PASSED"]):
        status, details = NOT_RUN, [*details, "no test ran"]
    elif code or counts["FAILED"] or counts["ERROR"]:
        status, details = FAILED, [*details, CUT_SHORT if code is None else f"exit status {code}"]
    else:
        status = CUT_SHORT if code is None else PASSED
    return Result(stage.name, status, ", ".join(details), time.monotonic() - start)
