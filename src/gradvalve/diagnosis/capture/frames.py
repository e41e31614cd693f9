"""Finds the lines of the user's own code on the call stack."""

import contextlib
import itertools
import linecache
import operator
import os
import site
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from gradvalve._torch.backward import running_node
from gradvalve._torch.compiling import backends_of_call
from gradvalve._torch.patches import call_stack
from gradvalve._torch.watching import is_compile_wrapper
from gradvalve.diagnosis.capture import scans
from gradvalve.diagnosis.capture.library_lines import MODULE_CALL, CallingLine, ModuleNames
from gradvalve.diagnosis.findings import Line
from gradvalve.masks.compiled.backend import includes_ours

_OURS = str(Path(__file__).parents[2])
_TORCH = os.path.realpath(os.path.dirname(torch.__file__))

_CODE, _INSTRUCTION = operator.attrgetter("f_code"), operator.attrgetter("f_lasti")
_MOST_CACHED = 4096

# The user's frames, innermost first. It is never empty.
Stack = tuple[Line, ...]


class _Place(NamedTuple):
    """What a call stack was found to be when its frames last stood at the same instructions."""

    codes: list[CodeType]  # Kept so that their ids stay theirs.
    module_depth: int | None  # Of the frame that says which module is running.
    scan_depth: int | None  # Of the frame of the innermost scan's loop.
    stacks: dict[tuple[str, int], Stack]  # By that module's name and that scan's reach.


class UserFrames:
    """Tells the user's frames from those of Python and of installed packages."""

    def __init__(self) -> None:
        paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
        paths += [*site.getsitepackages(), _TORCH, _OURS]
        self._libraries = tuple({os.path.join(os.path.realpath(path), "") for path in paths})
        self._claimed: tuple[str, ...] = ()
        self._files: dict[str, str | None] = {}
        self._packages: set[str] = set()  # The files of installed packages whose lines are worth naming.
        self._modules = ModuleNames()
        self._places: dict[tuple[int, ...], _Place] = {}
        self._callers: dict[int, list[FrameType]] = {}  # The frames of each thread that is calling backward.
        self.pinned: Stack = ()  # Stands in for the real stack while an earlier call is observed.
        self.saw_compiled = False
        self.respects_masks = False  # Whether the latest stack lies in a function compiled with our backend.

    def claim(self, path: str) -> None:
        """Counts this file or folder as the user's, even if it is installed."""
        self._claimed += (os.path.realpath(path),)
        self._files.clear()
        self._places.clear()

    def own_file(self, code: CodeType) -> str | None:
        if (name := code.co_filename) not in self._files:
            file = self._files[name] = self._classify(name)
            if file is not None:
                # Read now, so that the report shows what ran even if the file is edited meanwhile.
                linecache.checkcache(file)
                linecache.getlines(file)
        return self._files[name]

    @contextlib.contextmanager
    def calling_backward(self) -> Iterator[None]:
        try:
            self._callers[threading.get_ident()] = list(call_stack())
            yield
        finally:
            self._callers.pop(threading.get_ident(), None)

    def whole_stack(self) -> Iterator[FrameType]:
        """Innermost first. A device's nodes run on a thread of its own, whose stack lacks the call of backward."""
        if self._callers and threading.get_ident() not in self._callers and running_node() is not None:
            return itertools.chain(call_stack(), *list(self._callers.values())[-1:])
        return call_stack()

    def user_stack(self) -> Stack:
        """Its first line is a CallingLine if it has called a library's module or function, or is compiled."""
        if self.pinned:
            return self.pinned
        frames, self.respects_masks = list(self.whole_stack()), False
        codes = list(map(_CODE, frames))
        key = (*map(id, codes), *map(_INSTRUCTION, frames))
        if (place := self._places.get(key)) is not None:
            module = (
                "" if place.module_depth is None else self._modules.of(frames[place.module_depth], frames)
            )
            reach = 0 if place.scan_depth is None else scans.reach_of(frames[place.scan_depth])
            if stack := place.stacks.get((module, reach)):
                return stack
        stack, module_call, loop = self._read(frames)
        if not (self.saw_compiled and any(map(is_compile_wrapper, codes))):  # Its backend is in its locals.
            if len(self._places) >= _MOST_CACHED:
                self._places.clear()
            depths = module_call and frames.index(module_call), loop and frames.index(loop)
            place = self._places.setdefault(key, _Place(codes, *depths, {}))
            place.stacks[getattr(stack[0], "module", ""), scans.reach_of(loop) if loop else 0] = stack
        return stack

    def _read(self, frames: list[FrameType]) -> tuple[Stack, FrameType | None, FrameType | None]:
        """The user's stack, the frame of the module that its first line is running, and that of a scan's loop."""
        lines: list[Line] = []
        files, is_compiled = self._files, False
        module_call = forward = in_package = None  # The innermost such frames, inside the user's line.
        loop, lines_in_scan, is_in_step = None, 0, False
        for frame in frames:
            code = frame.f_code
            # The hottest loop, so a cached file skips the call.
            file = files[name] if (name := code.co_filename) in files else self.own_file(code)
            if file is not None:
                lines.append(Line(file, frame.f_lineno or code.co_firstlineno))
            elif code is MODULE_CALL:
                if not (lines or module_call):
                    module_call = frame
            elif code is scans.STEP_CALL:
                is_in_step |= loop is None
            elif code is scans.LOOP:
                if loop is None:
                    loop, lines_in_scan = frame, len(lines)
            elif name in self._packages:
                if not (lines or in_package):
                    in_package = frame
            elif code.co_name == "forward":
                if not (lines or module_call):
                    forward = frame
            elif is_compile_wrapper(code):
                self.saw_compiled, backends = True, backends_of_call(frame)
                self.respects_masks |= includes_ours(backends)
                # The backend "eager" leaves autograd's nodes as they are.
                is_compiled |= not any(getattr(one, "__name__", "") == "eager" for one in backends)
        if not lines:
            return (Line("<unknown>", 0),), None, None
        if module_call or in_package or is_compiled:
            first = lines[0] = tuple.__new__(CallingLine, lines[0])
            first.hides_masks = is_compiled and not self.respects_masks
            if module_call:
                first.module = self._modules.of(module_call, frames)
            if inner := in_package or forward:
                first.library = inner.f_code.co_filename, inner.f_lineno
        if loop and lines_in_scan < len(lines):
            if not isinstance(caller := lines[lines_in_scan], CallingLine):
                caller = lines[lines_in_scan] = tuple.__new__(CallingLine, caller)
            caller.scan_reach, caller.is_made_by_scan = scans.reach_of(loop), not is_in_step
        return tuple(lines), module_call, loop

    def user_line(self) -> Line:
        return self.user_stack()[0]

    def _classify(self, name: str) -> str | None:
        if name.startswith("<"):
            generated = name.startswith(("<frozen", "<eval_with_key", "<@", "<decorator", "<attrs"))
            return None if generated else name
        path = os.path.realpath(name)
        installed = path.startswith(self._libraries) or "site-packages" in path or "dist-packages" in path
        if not installed or path.startswith(self._claimed):
            self._packages.discard(name)
            return os.path.abspath(name)
        is_ours_or_torch = path.startswith((_OURS + os.sep, _TORCH + os.sep))
        if path.startswith(os.path.join(_TORCH, "distributions")) or (
            "-packages" in path and not is_ours_or_torch
        ):
            self._packages.add(name)
        return None
