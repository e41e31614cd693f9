"""The doctor and the monitor see through a scan, and word their advice in its options."""

import re

import pytest
import torch

import gradvalve as gv
from gradvalve.scanning.compiled import function
from tests.doctor.running import PRELUDE, examine, run, written
from tests.doctor.test_command import doctor  # noqa: F401
from tests.scan.oracle import without_inductor

heavy = pytest.mark.heavy

SCRIPT = (
    PRELUDE
    + """\
class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(16, 16), {gain}))
    def forward(self, h, x):
        h = h @ self.weight  # product
        h = {activation}  # activation
        return h, h
cell, encoder, head = Cell(), nn.Linear(4, 16), nn.Linear(16, 1)
def function(h, x):
    return cell(h, x)
def by_hand(step, h, xs):
    for x in xs:
        h, _ = step(h, x)
    return h, None
xs, done = 0.1 * torch.randn({length}, 32, 16), torch.rand({length}, 32) < 0.02
kept = [torch.zeros(32, 16)]
def loss():
    state, ys = {loop}({step}, {init}, xs, {options})  # scan
    kept[0] = state
    return {loss}
{wrap}
train(SGD(nn.ModuleList([cell, head, {more}]).parameters(), {rate}), loss, {steps})
"""
)
DEFAULTS = {"gain": 4, "activation": "(h + x).tanh()", "length": 40, "loop": "gv.scan", "step": "cell"}
DEFAULTS |= {"init": "torch.zeros(32, 16)", "options": "", "loss": "F.mse_loss(head(state), Y)", "wrap": ""}
DEFAULTS |= {"more": "", "rate": 1e-9, "steps": 1}
ENCODED = {"init": "encoder(X)", "more": "encoder"}
HEALTHY = {"gain": 0.9, "length": 8, "rate": 0.01, "steps": 4}
ALL_OPTIONS = "checkpoint=7, reset=done, truncate=35, reverse=True, state_grad=gv.Record(), "


def script(**parts):
    return SCRIPT.format(**DEFAULTS | parts)


def line_of(mark):
    return next(n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith(f"# {mark}"))


def only_finding(folder, kind, mark, **parts):
    report = examine(folder, script(**parts))
    assert [(finding.kind, finding.line) for finding in report.findings] == [(kind, line_of(mark))], report
    return report.findings[0]


@pytest.fixture(autouse=True)
def never_compiled(request, monkeypatch):
    if "real_run" not in request.node.name:
        monkeypatch.delattr(function, "run")


@pytest.mark.parametrize(
    "parts",
    [
        {"options": "checkpoint=7, reset=done, "},
        pytest.param({}, marks=heavy),
        pytest.param({"options": "checkpoint=1, ", "step": "function"}, marks=heavy),
        pytest.param({"options": "compile=True, "}, marks=heavy),
        pytest.param({"options": "compile=True, " + ALL_OPTIONS, "loss": "ys.square().mean()"}, marks=heavy),
        pytest.param({"wrap": "loss = torch.compile(loss, fullgraph=True)"}, marks=heavy),
        pytest.param({"wrap": "loss = torch.compile(loss, backend='gradvalve')"}, marks=heavy),
        pytest.param({"options": "truncate=40, ", "length": 400, "loss": "ys.square().mean()"}, marks=heavy),
    ],
    ids=str,
)
def test_growth_is_one_finding_in_the_step_and_each_fix_removes_it(parts, tmp_path):
    fix = only_finding(tmp_path, "exploding-gradient", "product", **parts).fix
    assert f"the scan at line {line_of('scan')} " in fix and "detach" not in fix
    for option in re.search(r"(state_grad=gv.ClipNorm\(.*?\)).*(truncate=\d+)", fix).groups():
        others = re.sub(option.partition("=")[0] + "=.*?, ", "", parts.get("options", ""))
        report = examine(tmp_path, script(**parts | {"options": others + option}))
        assert report.clean, report


def test_a_hand_loop_has_the_same_finding_and_is_told_of_scan(tmp_path):
    by_hand = only_finding(tmp_path, "exploding-gradient", "product", loop="by_hand")
    assert by_hand.message == only_finding(tmp_path, "exploding-gradient", "product").message
    option = re.search(r"gv.scan\(step, h, xs, (state_grad=.*?\))\)", by_hand.fix)[1]
    assert examine(tmp_path, script(options=option)).clean


@heavy
@pytest.mark.cpu_only
def test_the_command_sees_growth_through_a_compiled_scan(doctor):  # noqa: F811
    status, *streams = doctor(script(options="compile=True"))
    printed = "".join(streams)
    assert status == 1 and f"script.py:{line_of('product')}" in printed and "state_grad=" in printed


@heavy
@pytest.mark.parametrize("options", ["", "compile=True, checkpoint=7"])
def test_a_fade_is_one_finding_and_its_fix_removes_it(options, tmp_path):
    parts = ENCODED | {"gain": 0.3, "length": 16, "rate": 1e-3, "steps": 32}
    by_hand = only_finding(tmp_path, "vanishing-gradient", "product", loop="by_hand", **parts)
    finding = only_finding(tmp_path, "vanishing-gradient", "product", options=options, **parts)
    assert finding.message == by_hand.message and "capture their output" in finding.fix
    step = "lambda h, x, code=encoder(X): cell(h, x + code)"
    assert not examine(tmp_path, script(step=step, options=options, **parts)).findings


@pytest.mark.parametrize(
    "parts",
    [
        {"options": "truncate=3, checkpoint=2, reset=done, state_grad=gv.ClipNorm(0.01)"},
        pytest.param(
            {**ENCODED, "options": "truncate=1", "loss": "F.mse_loss(head(ys), Y + xs[..., :1])"}, marks=heavy
        ),
        pytest.param(
            {**ENCODED, "options": "truncate=3", "loss": "ys.square().mean() + head(state).mean()"},
            marks=heavy,
        ),
        pytest.param({**ENCODED, "options": "reset=~done, compile=True"}, marks=heavy),
        pytest.param({"options": "checkpoint=3", "activation": "F.dropout(h + x).tanh()"}, marks=heavy),
        pytest.param(
            {"options": "state_grad=lambda g: g.clamp(-1e-3, 1e-3)", "gain": 4, "length": 40}, marks=heavy
        ),
        pytest.param({"init": "kept[0].detach()", "options": "state_grad=gv.ClipNorm(100)"}, marks=heavy),
    ],
    ids=str,
)
def test_what_scan_does_itself_is_no_fault(parts, tmp_path):
    report = examine(tmp_path, script(**HEALTHY | parts))
    assert report.clean and not report.notes, report


def test_an_encoder_that_truncation_cuts_off_is_told_so(tmp_path):
    finding = only_finding(tmp_path, "detached", "scan", options="truncate=3", **HEALTHY | ENCODED)
    assert finding.message.startswith("With truncate,") and finding.parameters == [
        "encoder.weight",
        "encoder.bias",
    ]
    assert examine(tmp_path, script(options="state_grad=gv.ClipNorm(1.0)", **HEALTHY | ENCODED)).clean


@pytest.mark.parametrize("options", ["", pytest.param("compile=True, " + ALL_OPTIONS, marks=heavy)])
@pytest.mark.parametrize(
    ("kind", "activation"),
    [("nonfinite-loss", "(h + x).sqrt()"), ("masked-nan", "torch.where(h + x > 0, (h + x).sqrt(), x)")],
)
def test_a_nan_is_named_on_the_line_of_the_step(kind, activation, options, tmp_path):
    only_finding(tmp_path, kind, "activation", activation=activation, options=options, length=8)


def test_a_state_that_keeps_its_graph_is_blamed_on_the_scan_and_not_on_its_step(tmp_path):
    with pytest.raises(RuntimeError, match="second time"), gv.doctor() as report:
        run(written(tmp_path, script(init="kept[0]", **HEALTHY)))
    assert [(finding.kind, finding.line) for finding in report.findings] == [
        ("autograd-error", line_of("scan"))
    ]


@heavy
@pytest.mark.cpu_only
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_monitor_names_the_line_in_the_step_of_a_real_run_that_is_compiled(is_inside):
    layer, xs = torch.nn.Linear(4, 4), torch.rand(5, 2, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    gv.attach(optimizer, grads=gv.SkipNonFinite())
    monitor = gv.monitor(layer, optimizer)

    def step(h, x):
        h = (layer(h).sigmoid() + x).sqrt()
        return h, h

    def loss(xs):
        return gv.scan(step, torch.zeros(2, 4), xs, compile=not is_inside, checkpoint=2)[1].square().mean()

    forward = torch.compile(loss, backend="aot_eager", fullgraph=True) if is_inside else loss
    batch = monitor.replayable(lambda xs: forward(xs).backward())
    with without_inductor():
        for inputs in (xs, xs - 2, xs):
            optimizer.zero_grad()
            batch(inputs)
            optimizer.step()
    torch.compiler.reset()
    ((finding,),) = (incident.report.findings for incident in monitor.incidents)
    assert (finding.kind, finding.file) == ("nonfinite-loss", __file__)
    assert finding.line == step.__code__.co_firstlineno + 1
