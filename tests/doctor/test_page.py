"""The HTML report, parsed here and drawn by Chromium."""

import subprocess
from html.parser import HTMLParser

import pytest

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
    "Gradient norm by layer and step",
    "Gradient norm back through time",
    "Update-to-weight ratio",
    "How often each rule acted",
]


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return examine(tmp_path_factory.mktemp("page"), PRELUDE + SCRIPT)


def check(page):
    parsed = Parsed(page)
    assert [text for text in parsed.texts if text in HEADINGS] == HEADINGS
    assert {"dead-gradient", "exploding-gradient", "<b>rnn</b>"} <= set(parsed.texts)
    assert any(MARKUP in text for text in parsed.texts)
    assert parsed.tags.count("svg") == 3
    assert parsed.tags.count("meter") == 3
    assert not {"script", "img", "link"} & set(parsed.tags)
    assert not {"src", "href", "onerror"} & parsed.attributes


def test_the_page_is_whole_and_source_and_names_stay_text(report):
    check(report.to_html())


def test_a_notebook_gets_the_same_without_a_document_around_it(report):
    check(report._repr_html_())
    assert "<body" not in report._repr_html_()


@pytest.mark.heavy
def test_in_chromium(report, tmp_path):
    report.save(page := tmp_path / "report.html")
    picture = tmp_path / "report.png"
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    browser += ["--no-first-run", f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1000,1750"]
    done = subprocess.run(
        [*browser, f"--screenshot={picture}", "--dump-dom", page.as_uri()],
        capture_output=True,
        check=True,
        timeout=240,
    )
    check(done.stdout.decode())
    assert b"<title>gradvalve doctor</title>" in done.stdout
    assert picture.stat().st_size > 40_000
