"""The switch by which `check_gradients` gets the derivative that backprop would give with no rule in its way."""

import contextlib
from collections.abc import Iterator

is_on = False  # For the whole process, since each device runs its backward pass on a thread of its own.


@contextlib.contextmanager
def rules_bypassed() -> Iterator[None]:
    global is_on
    before, is_on = is_on, True
    try:
        yield
    finally:
        is_on = before
