"""The report that `gv.doctor()` gives: as text, as JSON and as a page."""

import json
import os
from pathlib import Path
from typing import Protocol

from gradvalve.diagnosis.findings import Conclusions, Finding
from gradvalve.diagnosis.report import page, terminal
from gradvalve.diagnosis.report.charts import Charts

JSON_VERSION = 1


class SessionLike(Protocol):
    def progress(self) -> tuple[int, int]: ...  # The steps and the backward passes so far.

    def conclude(self) -> Conclusions: ...

    def charts(self) -> Charts: ...


class Report:
    """What the doctor has seen so far. `print` it, or leave it as the last value of a notebook cell.

    Attributes:
        findings: A list of `Finding`, causes first.
        notes: Remarks on the run that are not findings.
        verdict: Whether the run is learning, in a sentence or two.
        unchecked: What could not be checked, a sentence for each.
        steps: How many optimizer steps were taken.
        backward_passes: How many backward passes ran.
        clean: True if there was a backward pass, nothing was found, and none of the doctor's checks failed.
    """

    def __init__(self, session: SessionLike) -> None:
        self._session = session

    @property
    def findings(self) -> list[Finding]:
        return self._session.conclude().findings

    @property
    def notes(self) -> list[str]:
        return self._session.conclude().notes

    @property
    def verdict(self) -> str:
        return self._session.conclude().verdict

    @property
    def unchecked(self) -> list[str]:
        return list(self._session.conclude().unchecked)

    @property
    def steps(self) -> int:
        return self._session.progress()[0]

    @property
    def backward_passes(self) -> int:
        return self._session.progress()[1]

    @property
    def clean(self) -> bool:
        found = self._session.conclude()
        return found.passes > 0 and found.is_complete and not found.findings

    def to_json(self) -> str:
        """The findings, as `--json` writes them."""
        content = {"version": JSON_VERSION, "findings": [finding.as_dict() for finding in self.findings]}
        return json.dumps(content, indent=2) + "\n"

    def to_html(self) -> str:
        """One page that needs no network, as `--html` writes it."""
        return page.document(self._session.conclude().title, self._repr_html_())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to a path that ends in `.html`, or the JSON to one that ends in `.json`."""
        Path(path).write_text(render_for(self, path), encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        return terminal.render(self._session.conclude(), colour=False)

    def _repr_html_(self) -> str:
        return page.fragment(self._session.conclude(), self._session.charts())


def render_for(report: Report, path: str | os.PathLike[str]) -> str:
    renderers = {".html": report.to_html, ".htm": report.to_html, ".json": report.to_json}
    name = os.fspath(path)
    if (render := renderers.get(Path(name).suffix.lower())) is None:
        raise ValueError(f"Cannot tell the format from {name!r}. End the name in .html or .json.")
    return render()
