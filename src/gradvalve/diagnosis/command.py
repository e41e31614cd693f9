"""`gradvalve doctor`: runs the script under watch, and reports however it ends."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from gradvalve._torch.patches import Patch
from gradvalve.diagnosis import script
from gradvalve.diagnosis.capture.waiting import Countdown
from gradvalve.diagnosis.capture.watch import StopScript
from gradvalve.diagnosis.findings import counted
from gradvalve.diagnosis.report import Report, terminal
from gradvalve.diagnosis.session import Session

CLEAN, FINDINGS, FAILED = 0, 1, 2


class _Terminated(BaseException):
    pass


def run_script(
    target: str,
    arguments: list[str],
    is_module: bool,
    json: str | None,
    html: str | None,
    steps: int | None,
    first_step: int = 0,
) -> int:
    rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
    session = Session(steps, f"{target}, rank {rank}" if rank else target)
    report = Report(session)
    # Resolved before the run, because the script may change the working folder or replace the streams.
    stream = sys.stdout
    wanted = [(json, report.to_json), (html, report.to_html)]
    outputs = [(_for_rank(name, rank), render) for name, render in wanted if name is not None]
    if problem := _problem_with([path for path, _ in outputs], target):
        return _refuse(problem)

    process = os.getpid()

    def finish(has_failed: bool) -> int:
        if os.getpid() != process:  # The script has forked, and this is the child.
            return int(has_failed)
        if session.watch.was_stopped:
            session.remarks.append(f"The script was stopped after {counted(report.steps, 'step')}, as asked.")
        with _signal(signal.SIGTERM, signal.SIG_IGN):
            has_failed |= not _deliver(session, outputs, stream)
        return FAILED if has_failed else FINDINGS if report.findings else CLEAN if report.clean else FAILED

    def hard_exit(status: int, leave: Callable[[int], object] = os._exit) -> None:
        leave(finish(status != 0) if os.getpid() == process else status)

    try:
        with (
            _watching_from(session, first_step),
            _signal(signal.SIGTERM, _terminate),
            Patch(os, "_exit", hard_exit),
        ):
            (script.run_module if is_module else script.run_file)(target, arguments, session.watch.frames)
            _join_threads()
    except script.CannotRunError as error:
        return _refuse(str(error))
    except StopScript:
        pass
    except SystemExit as error:
        if os.getpid() != process:
            raise
        if error.code not in (None, 0):
            if not isinstance(error.code, int):
                print(error.code, file=sys.stderr)
            status = error.code if isinstance(error.code, int) else 1
            session.remarks.append(f"The script exited with status {status}.")
            return finish(True)
    except BaseException as error:
        was_interrupted = isinstance(error, (KeyboardInterrupt, _Terminated))
        if not isinstance(error, _Terminated):
            script.show_traceback(error)
        ending = "was interrupted" if was_interrupted else f"raised {type(error).__name__}"
        session.remarks.append(f"The script {ending}. This report covers what ran until then.")
        return finish(True)
    return finish(False)


@contextlib.contextmanager
def _watching_from(session: Session, first_step: int) -> Iterator[None]:
    def begin(step: int) -> None:
        session.watch.run.first_step = step
        stack.enter_context(session.watching())

    with contextlib.ExitStack() as stack:
        countdown = Countdown(first_step, begin)
        stack.enter_context(countdown if first_step else session.watching())
        try:
            yield
        finally:
            if first_step and not session.watch.run.passes:
                session.remarks.append(
                    f"The script ended after {counted(countdown.steps, 'step')}, and the doctor was to watch from "
                    f"step {first_step:,}, counted from 0 at the script's start."
                )


def _for_rank(name: str, rank: str | None) -> Path:
    path = Path(name).absolute()
    return path if rank is None or not path.name else path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def _problem_with(paths: list[Path], target: str) -> str | None:
    """Why the reports cannot be written to these paths. It is asked before the run, which may be long."""
    if len(paths) == 2 and paths[0].resolve() == paths[1].resolve():
        return "--json and --html name the same file. Give each its own."
    for path in paths:
        if path.suffix == ".py" or path.resolve() == Path(target).resolve():
            return (
                f"the report would overwrite {path}. Name its file first, as in --json report.json train.py."
            )
        is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not path.parent.is_dir() or not is_writable:
            return f"cannot write the report to {path}. Name a file in a folder that exists and is writable."
    return None


def _refuse(problem: str) -> int:
    print(f"gradvalve doctor: {terminal.printable(problem)}", file=sys.stderr)
    return FAILED


def _deliver(session: Session, outputs: list[tuple[Path, Callable[[], str]]], stream: TextIO) -> bool:
    is_written = True
    for path, render in outputs:
        try:
            path.write_text(render(), encoding="utf-8", errors="replace")
        except OSError as error:
            _refuse(f"cannot write {path}: {error.strerror}.")
            is_written = False
    # The script may have closed the stream, and so may the reader of a pipe.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        text = terminal.render(session.conclude(), terminal.wants_colour(stream))
        encoding = stream.encoding or "utf-8"
        stream.write(f"\n{text}\n".encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    return is_written


def _terminate(*_: object) -> None:
    raise _Terminated


def _let_child_be_terminated() -> None:
    if signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_child_be_terminated)


@contextlib.contextmanager
def _signal(number: int, handler: Any) -> Iterator[None]:
    """Sets a handler for the block. torchrun sends SIGTERM to the other ranks once one has exited with findings."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before or signal.SIG_DFL)


def _join_threads() -> None:
    """Waits for the script's threads, as Python would, except an executor's workers, which end only at exit."""
    for thread in threading.enumerate():
        module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__) or ""
        if not (thread.daemon or thread is threading.current_thread() or module.startswith("concurrent.")):
            thread.join()
