"""The HTML report, parsed here and drawn by Chromium."""

import re
import subprocess
from html.parser import HTMLParser

import pytest
import torch

import gradvalve as gv
from gradvalve.diagnosis.capture.events import PassEnded, Run
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.weights import WeightRegistry
from gradvalve.diagnosis.findings import Conclusions, Line
from gradvalve.diagnosis.history import History
from gradvalve.diagnosis.report import page
from gradvalve.diagnosis.report.charts import Charts, Layer, State
from tests.doctor.running import PRELUDE, examine

pytestmark = pytest.mark.cpu_only

MARKUP = "</pre><img src=x onerror=document.title='changed'><script>document.title='changed'</script>"
SCRIPT = f"""
net = nn.ModuleDict({{"<b>rnn</b>": nn.RNN(4, 16), "gate": nn.Linear(16, 1), "head": mlp(1, 16)}})
nn.init.normal_(net["<b>rnn</b>"].weight_hh_l0, std=1.0)
opt = Adam(net.parameters())
gv.attach(opt, grads=gv.ClipNorm(3e5), updates=gv.ClipValue(9e-4))
def loss():
    h = net["<b>rnn</b>"](torch.randn(40, 4, 4))[0][-1]
    gate = net["gate"](h).round()  # {MARKUP}
    return gv.hook(gv.ClipValue(0.3), net["head"](h) + gate).square().mean()
train(opt, loss, 12)
"""
HEADINGS = [
    "Loss",
    "Learning rate",
    "Gradient norm by layer and step",
    "Gradient norm back through time",
    "Update-to-weight ratio",
    "How often each rule acted",
    "Verdict",
    "Not checked",
]
STACK = """
def block():
    return nn.ModuleDict({"norm": nn.LayerNorm(4), "up": nn.Linear(4, 8), "down": nn.Linear(8, 4)})
def main(depth, cut):
    net = nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(depth)), "head": nn.Linear(4, 1)})
    net.blocks[cut + 1].requires_grad_(False)
    trained = [p for name, p in net.named_parameters() if p.requires_grad and "head" not in name]
    opt = Adam([{"params": [p for p in trained if p.ndim == n]} for n in (2, 1)])
    def loss():
        x = X.clone().requires_grad_()
        for index, b in enumerate(net.blocks):
            x = x.detach() if index == cut else x
            x = x + 0.1 * b.down(b.up(b.norm(x)))
        return F.mse_loss(net.head(x), Y)
    train(opt, loss)
"""


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return examine(tmp_path_factory.mktemp("page"), PRELUDE + SCRIPT)


def check(html):
    parsed = Parsed(html)
    assert [text for text in parsed.texts if text in HEADINGS] == HEADINGS
    assert {"dead-gradient", "exploding-gradient", "<b>rnn</b>"} <= set(parsed.texts)
    assert any(MARKUP in text for text in parsed.texts)
    assert parsed.tags.count("svg") == 3
    assert parsed.tags.count("tr") == 1 + 3
    assert not {"script", "img", "link"} & set(parsed.tags)
    assert not {"src", "href", "onerror"} & parsed.attributes


def test_the_page_is_whole_and_source_and_names_stay_text(report):
    check(report.to_html())


def test_a_notebook_gets_the_same_without_a_document_around_it(report):
    check(report._repr_html_())
    assert "<body" not in report._repr_html_()


def gradient_rows(html):
    """The words of each row of the gradient chart, by its label: first of the overview, then of all layers."""
    section = html.partition("<h2>Gradient norm by layer")[2].partition("<h2>")[0]
    row = r'class="gv-row map"><div><span[^>]*>(.*?)</span></div>(<div.*?</div><div>.*?</div>)'
    return [
        {label: "".join(Parsed(rest).texts) for label, rest in re.findall(row, part)}
        for part in section.split("<details>")
    ]


def test_cut_frozen_and_idle_layers_are_shown_in_the_order_of_the_model(tmp_path):
    report = examine(tmp_path, PRELUDE + STACK + "main(12, 6)")
    blocks, layers = gradient_rows(report.to_html())
    assert list(blocks) == [*(f"blocks.{index}" for index in range(12)), "head"]
    assert list(layers)[:-1] == [f"blocks.{i}.{name}" for i in range(12) for name in ("norm", "up", "down")]
    expected = ["no gradient"] * 6 + ["ends at", "frozen"] + ["ends at"] * 4 + ["never updated"]
    assert all(words in row for words, row in zip(expected, blocks.values(), strict=True)), blocks
    rank = 1 + [finding.kind for finding in report.findings].index("not-optimized")
    assert blocks["head"] == f"{rank} never updated"


def test_the_curves_hold_the_true_losses_and_rates_and_a_finding_is_marked_at_its_step():
    weight, losses = torch.nn.Parameter(torch.tensor(3.0)), []
    optimizer = torch.optim.SGD([weight], 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with gv.doctor() as report:
        for step in range(20):
            optimizer.zero_grad()
            loss = (weight * (-1 if step == 15 else 1)).log()
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
            schedule.step()
    charts = report._session.charts()
    assert [point.mean for point in charts.losses[0].points] == pytest.approx(losses, nan_ok=True)
    assert [point[:2] for point in charts.rates[0].points] == [(step, 0.1 / 2**step) for step in range(20)]
    assert report.to_html().count('<div class="mark" style="left:75.0%">') == 2
    assert "NaN or inf, first at step 15" in report.to_html()


def drawn(charts, steps=1):
    return page.fragment(Conclusions("", steps, steps, [], []), charts)


@pytest.mark.parametrize(("acted", "tone"), [(3, "calm"), (70, "warn"), (100, "bad")])
def test_a_clip_that_always_acts_stands_out(acted, tone):
    html = drawn(Charts(counts=[("clip_grad_norm_", Line("train.py", 1), 100, acted)]))
    assert f'<td class="{tone}">' in html
    assert ("raise its limit" in html) == (acted == 100)


def test_a_report_without_charts_has_no_empty_section():
    assert "<h2>" not in drawn(Charts())


def test_a_thousand_layers_make_a_small_page_that_shows_where_the_cut_is():
    paths = [f"blocks.{index}.{name}" for index in range(250) for name in "abcd"]
    states = [State.NO_GRADIENT] * 4 * 101 + [State.UPDATED] * 4 * 149
    layers = [Layer(x, "net", x, "Linear", state, []) for x, state in zip(paths, states, strict=True)]
    rows = {path: [10.0 ** -(column % 7) for column in range(96)] for path in paths[4 * 101 :]}
    html = drawn(Charts((rows, 1), (rows, 1), layers=layers), 96)
    (blocks,) = gradient_rows(html)
    assert [label for label, words in blocks.items() if "no gradient" in words][-1] == "blocks.96 … 100"
    assert len(html) < 150_000


def history_of(losses):
    run = Run(WeightRegistry(UserFrames()))
    history, tensor = History(run), torch.nn.Parameter(torch.ones(1))
    weight = run.weights.of(tensor)
    weight.was_looked_up = weight.has_moved = True
    for loss in losses:
        event = PassEnded((Line("train.py", 1),), loss, {weight: abs(loss)}, True, True, False, False)
        for listener in history.listeners[:2]:
            listener.on_pass(event)
        run.step = run.passes = run.passes + 1
    return history


def test_a_long_run_makes_a_small_page_that_keeps_its_one_spike():
    history = history_of(1e4 if step == 77_777 else 2 - step / 1e5 for step in range(100_000))
    ((row,), width) = history.charts().gradients[0].values(), history.charts().gradients[1]
    assert row.index(1e4) == 77_777 // width
    html = drawn(history.charts(), 100_000)
    assert ">1e4<" in html and len(html) < 25_000
    assert history.verdict().startswith("Learning: the loss fell from 2 to 1;")


@pytest.mark.parametrize(
    "values",
    [[0.0], [5e-324, 0.0], [1.7e308, -1.7e308], [1.7e308, 1e-320], [float("nan")], [-3.0, float("inf")]],
)
@pytest.mark.parametrize("repeats", [1, 600])
def test_any_loss_can_be_judged_and_drawn(values, repeats):
    history = history_of(values * repeats)
    assert history.verdict().startswith(("Cannot tell", "Not learning"))
    spots = re.findall(r'points="(.*?)"', drawn(history.charts(), len(values) * repeats))
    assert all(0 <= float(number) <= 1000 for part in spots for number in re.split("[ ,]", part))


def test_a_model_that_is_copied_at_every_step_has_one_row_for_each_layer(tmp_path):
    loop = "net = mlp()\nfor _ in range(12):\n    net = copy.deepcopy(net)\n"
    report = examine(
        tmp_path, PRELUDE + loop + "    train(SGD(net.parameters(), 0.1), lambda: net(X).sum(), 1)"
    )
    assert list(gradient_rows(report.to_html())[0]) == ["0 Linear", "2 Linear"]
    assert "4 of 4 parameters moved" in report.verdict


@pytest.mark.heavy
def test_in_chromium(report, tmp_path):
    report.save(path := tmp_path / "report.html")
    picture = tmp_path / "report.png"
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    browser += ["--no-first-run", f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1000,1750"]
    done = subprocess.run(
        [*browser, f"--screenshot={picture}", "--dump-dom", path.as_uri()],
        capture_output=True,
        check=True,
        timeout=240,
    )
    check(done.stdout.decode())
    assert b"<title>gradvalve doctor</title>" in done.stdout
    assert picture.stat().st_size > 40_000
