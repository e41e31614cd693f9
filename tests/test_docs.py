"""Every Python block of the README and the manual runs, top to bottom within its page."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

import gradvalve as gv

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
NEEDS_AN_EXTRA = ("trainers.md", "distributed.md", "gpu.md")


def pages():
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if BLOCK.search(path.read_text("utf-8")):
            yield pytest.param(path, id=path.name, marks=[pytest.mark.heavy] * (path.name in NEEDS_AN_EXTRA))


@pytest.mark.cpu_only
@pytest.mark.parametrize("page", list(pages()))
def test_the_blocks_run(page, tmp_path, monkeypatch):
    source = "\n".join(textwrap.dedent(code) for _, code in BLOCK.findall(page.read_text("utf-8")))
    (script := tmp_path / "page.py").write_text(source, "utf-8")
    monkeypatch.chdir(tmp_path)
    try:
        assert runpy.run_path(str(script), run_name="__main__")["gv"] is gv
    finally:
        gv.set_loss_scale(None)
