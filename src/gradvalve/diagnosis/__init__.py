"""Watches a run and explains it. Nothing imports this until a doctor is asked for."""

from collections.abc import Generator

from gradvalve.diagnosis.findings import Finding
from gradvalve.diagnosis.report import Report
from gradvalve.diagnosis.session import Session

__all__ = ["Finding", "Report"]


def examination() -> Generator[Report, None, None]:
    """The steps of a `with gv.doctor()` block."""
    session = Session()
    report = Report(session)
    with session.watching():
        yield report
    report.findings  # noqa: B018 (concluded now, while the weights are as the block left them)
