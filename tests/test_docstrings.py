"""Every example in a docstring runs, and prints what it says."""

import doctest
import importlib
from pathlib import Path

import pytest
import torch

import gradvalve as gv

PACKAGE = Path(gv.__file__).parent
# These need an extra.
HEAVY = ("gradvalve.integrations", "gradvalve.kernels.triton")


def modules_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " in path.read_text("utf-8"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
            yield pytest.param(name, marks=[pytest.mark.heavy] * name.startswith(HEAVY))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples(name):
    module = importlib.import_module(name)
    result = doctest.testmod(module, extraglobs={"gv": gv, "torch": torch}, optionflags=doctest.ELLIPSIS)
    assert result.attempted and not result.failed
