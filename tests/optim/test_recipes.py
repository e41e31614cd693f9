"""The optimizers of docs/recipes.md, as the page has them, against timm's and against their formulas."""

import importlib
import importlib.util
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import gradvalve as gv
from tests.test_docs import BLOCK, ROOT

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def recipes():
    names = {}
    for _, code in BLOCK.findall((ROOT / "docs" / "recipes.md").read_text("utf-8")):
        exec(textwrap.dedent(code), names)
    return names


def from_timm(module, name):
    """Without running timm's own `__init__`, which imports torchvision."""
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs pip install --no-deps timm")
    package = types.ModuleType("timm_optim")
    package.__path__ = [str(Path(spec.origin).parent / "optim")]
    with mock.patch.dict(sys.modules, timm_optim=package):
        return getattr(importlib.import_module(f"timm_optim.{module}"), name)


def train(build):
    torch.manual_seed(0)
    weights = [torch.randn(5, 3, 2), torch.zeros(4), torch.randn(7)]
    optimizer = build([weight.requires_grad_() for weight in weights])
    for size in (0.1, 0.1, 0.1, 30, 1, 0.1):
        for weight in weights:
            weight.grad = size * torch.randn_like(weight)
        optimizer.step()
    return weights


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("recipe", "module", "name", "options"),
    [
        ("lamb", "lamb", "Lamb", {}),
        ("cautious_adamw", "adamw", "AdamWLegacy", {"caution": True}),
        ("stable_adamw", "adamw", "AdamWLegacy", {"clipping_threshold": 1.0}),
    ],
)
def test_against_timm(recipes, recipe, module, name, options):
    found, theirs = train(lambda weights: recipes[recipe](weights, 0.05, 0.1)), from_timm(module, name)
    torch.testing.assert_close(found, train(lambda x: theirs(x, lr=0.05, weight_decay=0.1, **options)))
    assert not torch.allclose(
        found[0], train(lambda x: torch.optim.AdamW(x, 0.05, weight_decay=0.1))[0], 1e-3
    )


def test_centralisation(recipes):
    matrix, bias = recipes["centralise"]([torch.tensor([[[1.0, 3]], [[0, 8]]]), torch.ones(2)])
    assert (matrix.flatten().tolist(), bias.tolist()) == ([-1, 1, -4, 4], [1, 1])


def test_noise(recipes):
    weight = torch.zeros(50_000, requires_grad=True)
    gv.attach(optimizer := torch.optim.SGD([weight]), grads=recipes["Noise"](0.3))
    for step in range(4):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        assert weight.grad.var().item() == pytest.approx(0.3 / (1 + step) ** 0.55, rel=0.03)
