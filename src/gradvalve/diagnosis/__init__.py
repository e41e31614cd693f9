"""Watches a run and explains it. Nothing imports this until a doctor is asked for."""

import contextlib
from collections.abc import Iterator

from gradvalve.diagnosis.findings import Finding
from gradvalve.diagnosis.report import Report
from gradvalve.diagnosis.session import Session

__all__ = ["Finding", "Report"]


@contextlib.contextmanager
def examination() -> Iterator[Report]:
    session = Session()
    report = Report(session)
    with session.watching():
        yield report
    report.findings  # noqa: B018 (concluded now, while the weights are as the block left them)
