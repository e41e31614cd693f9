"""Says which module, and which line of a library, a line of the user's was running."""

import os
import re
import weakref
from types import FrameType

from torch import distributions
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from gradvalve._torch.watching import WRAPPER_NAMES
from gradvalve.diagnosis.findings import Line

_DISTRIBUTIONS = os.path.dirname(distributions.__file__)
MODULE_CALL = Module.__call__.__code__
_INSTALL_FOLDER = re.compile(r".*-packages[/\\]|.*[/\\](?=(torch|gradvalve)[/\\])")


class CallingLine(Line):
    """A line of the user's, with what it was running. It is equal to the plain Line, and hashes like it."""

    module = ""  # Its path in the model, and its class.
    library: tuple[str, int] | None = None  # A file and a line in it.
    hides_masks = False  # Whether it is compiled by a backend that `respect_masks` cannot see into.
    scan_reach = 0  # If it has called `gv.scan`, the most steps that a gradient goes back through.
    is_made_by_scan = False


def hides_masks(line: Line) -> bool:
    return isinstance(line, CallingLine) and line.hides_masks


def is_in_distributions(line: Line) -> bool:
    """Whether the call is made by `torch.distributions`."""
    return (
        isinstance(line, CallingLine)
        and line.library is not None
        and line.library[0].startswith(_DISTRIBUTIONS)
    )


def describe_callee(line: Line) -> str:
    """A sentence to append to a message about this line, or nothing."""
    if not isinstance(line, CallingLine):
        return ""
    places = [f"in {line.module}"] if line.module else []
    if line.library is not None:
        places.append(f"at {_INSTALL_FOLDER.sub('', line.library[0], count=1)}:{line.library[1]}")
    return f" The call is {', '.join(places)}." if places else ""


class ModuleNames:
    """Names a module while it runs, since the model may be gone by the time of the report."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, weakref.ref[Module]]] = {}  # By id.

    def of(self, call: FrameType, stack: list[FrameType]) -> str:
        """`call` is a frame of `Module.__call__` on the stack. The path starts from the outermost module there."""
        module = call.f_locals["self"]
        if id(module) not in self._names:
            running = [frame.f_locals["self"] for frame in stack if frame.f_code is MODULE_CALL]
            for model in reversed(running):
                if id(module) not in self._names:
                    self._name_members(model)
        return self._names[id(module)][0]

    def _name_members(self, model: Module) -> None:
        names = self._names
        for path, module in Module.named_modules(model):
            parts = [part for part in path.split(".") if part and part not in WRAPPER_NAMES]
            if isinstance(model, (DataParallel, DistributedDataParallel)):
                del parts[:1]
            kind, key = type(module).__name__, id(module)
            name = f"the module {'.'.join(parts)} ({kind})" if parts else f"the module {kind}"
            names[key] = name, weakref.ref(module, lambda _, key=key: names.pop(key, None))  # type: ignore[misc]
