"""Reads the scripts in scripts/, and runs scripts in this process.

A file there holds many scripts, each after a line `### name`. `#! kind` marks the line that must be blamed,
and `#> code` gives what a line becomes when the proposed fix is applied. A script may define `cured()`, which
says whether its gradient is right or it has learnt, and may use oracles.py.
One that ends in an error says so in a comment, as in
`# raises ValueError`, and `# advice NAME` says which text of checks/_advice.py a script puts to the test.
"""

import builtins
import contextlib
import io
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import gradvalve as gv

HERE = Path(__file__).parent
PRELUDE = """\
import copy, math
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint
import gradvalve as gv
torch.manual_seed(0)
DEVICE = torch.get_default_device().type
X = torch.randn(32, 4)
Y = X @ torch.randn(4, 1)
def mlp(outputs=1, inputs=4, between=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, 16), between(), nn.Linear(16, outputs))
def train(optimizer, loss_of, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
"""


def scripts(pattern):
    found = {}
    for path in sorted((HERE / "scripts").glob(pattern)):
        _, *parts = re.split(r"^### (.+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        found.update({name: PRELUDE + body for name, body in zip(parts[::2], parts[1::2], strict=True)})
    return found


def blamed(source):
    marks = ((re.search(r"#! ([\w-]+)", line), number) for number, line in enumerate(source.splitlines(), 1))
    return [(mark[1], number) for mark, number in marks if mark]


def fixed(source):
    return re.sub(r"^( *).*#> (.*)$", r"\1\2", source, flags=re.MULTILINE)


def error_of(source):
    """The class of the error in which a faulty script ends, if it does."""
    return (mark := re.search(r"# raises (\w+)", source)) and getattr(builtins, mark[1])


def advice_in(source):
    return re.findall(r"# advice (\w+)", source)


def run(path):
    """The script's variables, and what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch.object(sys, "argv", [str(path)]):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return runpy.run_path(str(path), run_name="__main__"), printed.getvalue()
        finally:
            gv.set_loss_scale(None)


def written(folder, source, name="script.py"):
    path = folder / name
    path.write_text(source, encoding="utf-8")
    return path


def examine(folder, source):
    with gv.doctor() as report:
        run(written(folder, source))
    assert not report._session.watch.failures
    return report
