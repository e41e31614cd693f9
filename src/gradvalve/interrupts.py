"""Keeps Ctrl-C from leaving work half done."""

import contextlib
import functools
import signal
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

from gradvalve._torch.dynamo import never_compiled


class Deferral:
    """Delays one Ctrl-C from `start()` to `end()`, and delivers it then. A second one is delivered at once."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_holding = False
        self._pending: tuple[int, Any] | None = None  # The arguments for the handler.

    @never_compiled
    def start(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._handler, self._is_holding = handler, True
            signal.signal(signal.SIGINT, self)

    @never_compiled
    def end(self) -> None:
        """It may be called more than once."""
        self._is_holding = False
        current: object = signal.getsignal(signal.SIGINT)
        if current is self:  # Or else the work has installed a handler of its own.
            signal.signal(signal.SIGINT, self._handler)
        self._deliver()

    def __call__(self, number: int, frame: Any) -> None:
        self._pending = (number, frame) if self._is_holding and not self._pending else None
        if not self._pending:
            self._handler(number, frame)

    def _deliver(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._handler(*pending)


@never_compiled
def set_holding(is_holding: bool) -> None:
    """Pauses or resumes the deferrals that are under way, around work that may be long, such as a closure."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    while isinstance(handler, Deferral):
        handler._is_holding = is_holding
        if not is_holding:
            handler._deliver()
        handler = handler._handler


class _Exit:
    """Gives each `with` statement an `__exit__` of its own. When Python drops that, the generator is closed."""

    def __get__(self, block: "Block | None", kind: type) -> Any:
        if block is None:
            return Block.leave
        leave, generator = functools.partial(Block.leave, block), block.generator
        block.watch = weakref.ref(leave, lambda _: generator.close())
        return leave


class Block(contextlib.ContextDecorator):
    """Like `contextlib.contextmanager(steps)()`, but the generator is closed even if Ctrl-C comes as `__exit__` begins.

    Python handles a signal that arrived during a block's last tensor operation just there. The generator would then
    stay open for as long as the traceback lives, which in a notebook is until the next error.
    """

    __exit__: Any = _Exit()

    def __init__(self, steps: Callable[[], Generator[Any, None, None]]) -> None:
        self._steps, self.generator = steps, steps()
        self.watch: weakref.ref[Any] | None = None

    def _recreate_cm(self) -> "Block":
        return Block(self._steps)

    def __enter__(self) -> Any:
        return next(self.generator)

    def leave(self, kind: type | None, error: BaseException | None = None, trace: Any = None) -> None:
        if kind is None:
            next(self.generator, None)
        elif error is None:
            self.generator.close()
        else:
            try:
                self.generator.throw(error)
            except BaseException as raised:
                if (
                    raised is not error and raised.__cause__ is not error
                ):  # A StopIteration comes back wrapped.
                    raise
            error.__traceback__ = trace
        self.watch = None
