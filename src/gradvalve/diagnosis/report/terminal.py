"""The report as text."""

import os
import textwrap
import unicodedata
from typing import TextIO

from gradvalve.diagnosis.findings import NOT_LEARNING, Conclusions, source_line

_WIDTH = 100
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Unicode's categories of controls, surrogates and line breaks.
_BOLD, _DIM, _RED, _GREEN, _CYAN = "1", "2", "1;31", "32", "36"


def wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")


def printable(text: str) -> str:
    """Spells out control characters, so that a name or a line of code cannot send escape sequences."""
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) in _INVISIBLE else x for x in text.expandtabs(4))


def short_path(file: str) -> str:
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # The script has removed its working folder.
        return file


def render(found: Conclusions, colour: bool) -> str:
    def styled(text: str, style: str) -> str:
        return f"\x1b[{style}m{printable(text)}\x1b[0m" if colour else printable(text)

    def wrapped(text: str, indent: str, bullet: str = "") -> list[str]:
        first, later = indent + bullet, indent + " " * len(bullet)
        wrapper = textwrap.TextWrapper(_WIDTH, first, later, break_long_words=False, break_on_hyphens=False)
        return wrapper.wrap(printable(text))

    lines = []
    for finding in found.findings:
        place = styled(f"{short_path(finding.file)}:{finding.line}", _BOLD)
        lines.append(f"{place}  {styled(finding.kind, _RED)}  {styled(f'(step {finding.step})', _DIM)}")
        if source := source_line(finding.file, finding.line).strip():
            lines.append("    " + styled(source, _CYAN))
        lines += wrapped(finding.message, "  ")
        lines += [styled(line, _GREEN) for line in wrapped(f"Fix: {finding.fix}", "  ")]
        lines.append("")
    for note in found.other_notes():
        lines += [styled(line, _DIM) for line in wrapped(f"Note: {note}", "")]
    title = f" ({found.title})" if found.title else ""
    lines.append(styled(f"gradvalve doctor{title}: {found.summary()}", _BOLD))
    is_failing = found.verdict.startswith(NOT_LEARNING)
    lines += [styled(line, _RED) if is_failing else line for line in wrapped(found.verdict, "")]
    if found.unchecked:
        gaps = [line for gap in found.unchecked for line in wrapped(gap, "  ", "- ")]
        lines += [styled(line, _DIM) for line in ("Not checked:", *gaps)]
    return "\n".join(lines)
