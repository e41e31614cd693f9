"""A pytest plugin that prints each failure at once, so that a stage that is cut short still has them in its log."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


pytest_collectreport = pytest_runtest_logreport
