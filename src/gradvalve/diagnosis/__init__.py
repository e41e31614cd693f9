"""The doctor, which is imported only when one is asked for.

capture/ watches a run and emits events, checks/ turn those into findings, and report/ shows the findings.
"""

from collections.abc import Generator

from gradvalve.diagnosis.findings import Finding
from gradvalve.diagnosis.report import Report
from gradvalve.diagnosis.session import Session

__all__ = ["Finding", "Report"]


def watched_block() -> Generator[Report, None, None]:
    session = Session()
    with session.watching():
        yield Report(session)
    session.conclude()  # Now, while the weights are as the block left them.
