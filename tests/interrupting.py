"""Raises KeyboardInterrupt at each line of a call in turn, as Ctrl-C might."""

import gc
import itertools
import sys


def interrupted_at(position, function, where="gradvalve"):
    """Whether the call got that far. The interrupt must then come out of it."""
    lines = itertools.count()

    def trace(frame, event, _):
        if where not in frame.f_code.co_filename.replace("\\", "/").rpartition("/tests/")[2]:
            return None
        # An exception from a trace function inside an `except` clause spoils the interpreter's own state.
        if event == "line" and sys.exc_info()[0] is None and next(lines) == position:
            raise KeyboardInterrupt
        return trace

    previous, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # The finalizers of other tests' garbage would swallow the interrupt.
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        if was_collecting:
            gc.enable()
    assert next(lines) <= position, "the interrupt was swallowed"
    return False
