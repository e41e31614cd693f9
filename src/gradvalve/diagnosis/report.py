"""What `gv.doctor()` hands over."""

import json
import os
from pathlib import Path

from gradvalve.diagnosis import page, terminal
from gradvalve.diagnosis.findings import Finding, counted
from gradvalve.diagnosis.session import Session

JSON_VERSION = 1


class Report:
    """What the doctor has seen so far. `print` it, or leave it as the last value of a notebook cell.

    Attributes:
        findings: A list of `Finding`, causes first.
        notes: Remarks on the run that are not findings.
        steps: How many optimizer steps were taken.
        backward_passes: How many backward passes ran.
        clean: True if there was a backward pass and nothing was found.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._remarks: list[str] = []
        self._final: tuple[list[Finding], list[str]] | None = None
        self._title = ""

    def _conclusions(self) -> tuple[list[Finding], list[str]]:
        if self._final is None and not self._session.is_open:
            self._final = self._session.conclude()
        return self._final or self._session.conclude()

    @property
    def findings(self) -> list[Finding]:
        return list(self._conclusions()[0])

    @property
    def notes(self) -> list[str]:
        return [*self._remarks, *self._conclusions()[1]]

    @property
    def steps(self) -> int:
        return self._session.step

    @property
    def backward_passes(self) -> int:
        return self._session.passes

    @property
    def clean(self) -> bool:
        return self.backward_passes > 0 and not self.findings

    def _summary(self) -> str:
        run = f"{counted(self.steps, 'step')} ({counted(self.backward_passes, 'backward pass')})"
        if findings := self.findings:
            return f"{counted(len(findings), 'finding')} in {run}."
        return (
            f"No findings in {run}."
            if self.backward_passes
            else "No backward pass ran, so nothing was checked."
        )

    def to_json(self) -> str:
        """The findings, as `--json` writes them."""
        content = {"version": JSON_VERSION, "findings": [finding.as_dict() for finding in self.findings]}
        return json.dumps(content, indent=2) + "\n"

    def to_html(self) -> str:
        """One page that needs no network, as `--html` writes it."""
        return page.document(self._title, self._repr_html_())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to a path that ends in `.html`, or the JSON to one that ends in `.json`."""
        renderers = {".html": self.to_html, ".htm": self.to_html, ".json": self.to_json}
        if (render := renderers.get(Path(path).suffix.lower())) is None:
            raise ValueError(
                f"Cannot tell the format from {os.fspath(path)!r}. End the name in .html or .json."
            )
        Path(path).write_text(render(), encoding="utf-8", errors="replace")

    def _text(self, colour: bool) -> str:
        return terminal.render(self._title, self._summary(), self.findings, self.notes, colour)

    def __repr__(self) -> str:
        return self._text(colour=False)

    def _repr_html_(self) -> str:
        session = self._session
        return page.fragment(
            self._title, self._summary(), self.findings, self.notes, session.history, session.weights.name
        )
