"""The examples run as their docs say, from any folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import text

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.cpu_only


def run(script, *arguments, folder):
    command = [sys.executable, EXAMPLES / script, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_tour(tmp_path):
    (tmp_path / "my text.txt").write_text("Ça va très bien. " * 20, "utf-8")
    output = run("tour.py", "my text.txt", "--steps", "3", folder=tmp_path)
    for line in (
        r"gv.clamp +weight 5.00",
        "340 characters",
        "of 300 timesteps",
        "0.4472, 0.8944",
        r"gv.where +1, 0",
    ):
        assert re.search(line, output), output


@pytest.mark.heavy
def test_clipping_tames_the_loss_spikes(tmp_path):
    output = run("loss_spikes.py", "--steps", "160", folder=tmp_path)
    unclipped, *clipped = map(float, re.findall(r"first third (\S+)", output))
    assert len(clipped) == 5 and not unclipped <= max(clipped)
    assert (tmp_path / "loss_spikes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.heavy
def test_the_long_run_skips_and_explains_both_bad_batches(tmp_path):
    spoiled, clean = (run("long_run.py", "--steps=100", *flag, folder=tmp_path) for flag in ([], ["--clean"]))
    assert re.findall(r"  ([\w-]+)  \(step (\d+)\)", spoiled) == [
        ("diverging", "50"),
        ("nonfinite-loss", "75"),
    ]
    assert "counted.sum(1)" in spoiled and "skipped: 2" in spoiled and "skipped: 0" in clean
    found, expected = (float(re.search(r"text: (\d\.\d+)", output)[1]) for output in (spoiled, clean))
    assert found == pytest.approx(expected, rel=0.02) and expected < 3
    assert (
        len(list(tmp_path.glob("long_run/incidents/*/batch.pt")))
        == 2
        == len(list(tmp_path.glob("*/events.*")))
    )


@pytest.mark.heavy
def test_a_rule_at_every_step_fits_the_chaotic_system(tmp_path):
    output = run("chaos.py", "--seeds=1", folder=tmp_path)
    errors = dict(re.findall(r"^(.+?) +(\d+\.\d+)$", output, re.MULTILINE))
    assert len(errors) == 4 and float(errors["a clip at every step"]) < 1
    assert (tmp_path / "chaos.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_however_it_was_saved(encoding, tmp_path):
    (path := tmp_path / "text").write_bytes("café\r\n“x”".encode(encoding))
    assert text.read(path) == "café\n“x”"


@pytest.mark.parametrize("content", [None, b"short", b"\0\1" * 100])
def test_unusable_text_is_explained(content, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="Name a text file|Save it as"):
        text.load(tmp_path / "text", at_least=100)
