"""`Record` on the doctor's page, and under everything that runs a pass a second time."""

import json
import math
import re

import pytest
import torch

import gradvalve as gv
from tests.rules.test_record import assert_rows

HEADING = "Norms kept by each Record"


def plotted(report):
    return [[point.mean for point in one.curve.points] for one in report._session.charts().records[0]]


def backward_with(record, *factors):
    for factor in factors:
        (factor * gv.hook(record, torch.ones((), requires_grad=True))).backward()


def test_the_page_shows_the_rows_of_the_watched_run_by_the_line_that_made_them():
    in_hook, idle = gv.Record(keep=1), gv.Record()
    at_step = gv.Record(per_tensor=True)  # <b>
    backward_with([in_hook, idle], 9)
    weights = [torch.ones((), requires_grad=True) for _ in range(2)]
    gv.attach(optimizer := torch.optim.SGD(weights), grads=at_step)
    with gv.doctor() as report:
        for factor in (1, 2):
            optimizer.zero_grad()
            (factor * gv.hook(in_hook, 3 * weights[0] + 4 * weights[1])).backward()
            optimizer.step()
            at_step.reset_stats()
        in_hook(torch.tensor(7.0))
    backward_with(in_hook, 9)
    assert plotted(report) == [[1, 2, 7], [5, 10]]
    page = report.to_html()
    assert HEADING in page and "How often each rule acted" not in page
    assert re.search(r"test_records.py:\d+: <code>at_step = gv.Record\(per_tensor=True\)  # &lt;b&gt;", page)
    assert json.loads(report.to_json()) == {"version": 1, "findings": []}


def test_a_record_that_is_made_anew_at_each_step_has_one_plot():
    with gv.doctor() as report:
        for factor in (1, 2, 3):
            backward_with(gv.Record(), factor)
    assert plotted(report) == [[1, 2, 3]]


def test_the_page_is_bounded():
    records = [gv.Record() for _ in range(9)]
    with gv.doctor() as report:
        for record in records:
            norms = torch.rand(3000).index_fill(0, torch.tensor(1500), math.nan)
            record._tally.add_each(1, torch.zeros(3000, dtype=torch.bool), norms)
    page = report.to_html()
    assert page.count("Recorded norm by call") == 6 and len(page) < 80_000
    assert "Number 6 from this line, with 3,000 calls" in page and "There were more" in page
    assert "NaN or inf, first near call 1,488" in page


def test_the_doctors_second_pass_leaves_no_row():
    record, x = gv.Record(), torch.tensor([4.0, -1.0], requires_grad=True)
    with gv.doctor() as report:
        torch.where(x > 0, gv.hook(record, x).sqrt(), 0).sum().backward()
    assert [finding.kind for finding in report.findings] == ["masked-nan"]
    assert_rows(record, [math.nan])
    assert len(plotted(report)[0]) == 1


def test_check_gradients_leaves_no_row():
    record, x = gv.Record(), torch.ones(2, requires_grad=True)
    record(torch.tensor(3.0))
    assert gv.check_gradients(lambda: record(gv.hook(record, x)).square().sum(), [x]).clean
    assert_rows(record, [3])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_monitors_replay_leaves_no_row():
    record, model = gv.Record(keep=2), torch.nn.Linear(1, 1)
    gv.attach(optimizer := torch.optim.SGD(model.parameters()), grads=gv.SkipNonFinite())
    monitor = gv.monitor(model, optimizer)
    run = monitor.replayable(lambda factor: (factor * gv.hook(record, model(torch.ones(1)))).backward())
    for factor in (1.0, 2.0, math.inf):
        optimizer.zero_grad()
        run(factor)
        optimizer.step()
    monitor.remove()
    assert len(monitor.incidents) == 1
    assert_rows(record, [2, math.inf])
