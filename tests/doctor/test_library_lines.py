"""A finding on a line that runs a whole model names the module, and the library's own line."""

import gc
import linecache
import re
import runpy
import weakref
from pathlib import Path

import torch
from torch import nn

import gradvalve as gv
from tests.doctor.running import written

LIBRARY = """\
from torch import nn
class Quantise(nn.Module):
    def forward(self, x):
        return x.round()
def root(x):
    return x.sqrt()
"""


def installed(folder):
    (folder := folder / "site-packages" / "layers").mkdir(parents=True)
    return runpy.run_path(str(written(folder, LIBRARY, "parts.py")))


def test_a_layer_of_torch_is_named_by_its_path_class_and_line():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(nn.Tanh(), nn.LayerNorm(2, eps=0.0)))
    with gv.doctor() as report:
        model(torch.zeros(3, 2)).sum().backward()
    (finding,) = report.findings
    file, number = re.search(r"module 1\.1 \(LayerNorm\), at (torch\S+):(\d+)\.$", finding.message).groups()
    assert finding.file == __file__
    assert "layer_norm" in linecache.getline(str(Path(torch.__file__).parents[1] / file), int(number))


def test_a_module_of_a_package_is_named_after_the_model_is_gone(tmp_path):
    def train():
        model = nn.Sequential(nn.Linear(2, 2), installed(tmp_path)["Quantise"]())
        model(torch.ones(3, 2)).sum().backward()
        return weakref.ref(model[1])

    with gv.doctor() as report:
        alive = train()
        gc.collect()
        assert alive() is None
    (finding,) = report.findings
    assert finding.kind == "dead-gradient"
    assert finding.message.endswith(f"in the module 1 (Quantise), at {Path('layers/parts.py')}:4.")


def test_a_function_of_a_package_is_named_and_the_users_own_call_is_not(tmp_path):
    messages = []
    for root in installed(tmp_path)["root"], torch.sqrt:
        with gv.doctor() as report:
            root(torch.zeros(1, requires_grad=True)).backward()
        messages.append(report.findings[0].message)
    assert messages[0] == f"{messages[1]} The call is at {Path('layers/parts.py')}:6."
