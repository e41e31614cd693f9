"""A PyTorch that has lost a private name, or changed its meaning, costs one feature and never a wrong result."""

import ast
import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradvalve as gv
from gradvalve._torch import features

ROOT = Path(__file__).parents[2]
NAMES = sorted({name for feature in features.ALL for choice in feature.names for name in choice.split("|")})
# Those of Dynamo are reached only while it runs, and those of the collectives only inside one. The last two
# have a fallback.
UNLISTED = ("_dynamo", "ops._c10d_functional", "_C._dynamo", "_disable_dynamo")
pytestmark = pytest.mark.cpu_only


def trials(*changes):
    command = [sys.executable, "-m", "tests.private_api.altered_torch", *changes]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    return {
        name: {use: how for use, how in found.items() if how != "right"}
        for name, found in outcomes.items()
        if found
    }


def test_every_private_name_is_listed_and_there():
    used = set()
    for path in Path(gv.__file__).parent.rglob("*.py"):
        nodes = (
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)
        )
        paths = (re.fullmatch(r"torch\.((\w+\.)*_[A-Za-z][\w.]*)", ast.unparse(node)) for node in nodes)
        used |= {match[1] for match in paths if match}
    listed = [name + "." for name in (*NAMES, *UNLISTED)]
    assert len(used) > 40
    assert not [u for u in used if not any(n.startswith(u + ".") or (u + ".").startswith(n) for n in listed)]
    assert not [feature.title for feature in features.ALL if feature.problem()]


@pytest.mark.heavy
def test_a_missing_name_or_a_new_meaning_disables_its_feature_alone():
    slow = "right on the reference kernels"
    expected = {
        "nothing": {},
        "_C._current_graph_task_id": {"masks": "refused"},
        "_C._current_autograd_node": {"scaled": "refused", "masks": "refused", "doctor": "refused"},
        "utils._python_dispatch.TorchDispatchMode": {"masks": "refused", "doctor": "refused"},
        "modes are not pushed": {"masks": "refused"},
        "vmap has no levels": {"per_sample": "refused"},
        "the engine is called another way": {"doctor": "refused"},
        "post hooks do not run": {"optimizers": "refused"},
        "no tensor is lazily negated": {"hook": slow},
    }
    assert trials(*expected) == expected


@pytest.mark.heavy
def test_no_missing_name_breaks_the_import_or_fails_obscurely():
    outcomes = trials(
        # Without OpOverload, torch.library itself can register no operator.
        *(name for name in NAMES if ":" not in name and name != "_ops.OpOverload"),
        "_disable_dynamo",
        "_C._dynamo.eval_frame._FrameAction",
        "jit.is_tracing",
    )
    allowed = ("refused", "right", "PyTorch itself fails")
    assert len(outcomes) > 40
    assert not [
        (name, use, how)
        for name, found in outcomes.items()
        for use, how in found.items()
        if not how.startswith(allowed)
    ]


@pytest.fixture
def untested_torch(monkeypatch):
    """Every feature checks itself again."""
    monkeypatch.setattr(features, "NEWEST_TESTED", (2, 0, 0))
    for feature in features.ALL:
        monkeypatch.setattr(feature, "_is_examined", False)
        monkeypatch.setattr(feature, "_problem", None)


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize(
    "setting",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        torch.autograd.detect_anomaly,
        torch.autograd.forward_ad.dual_level,
        lambda: gv.loss_scale(8),
        torch._subclasses.FakeTensorMode,
    ],
)
def test_the_checks_pass_in_any_setting_and_draw_no_random_number(setting, untested_torch):
    state = torch.get_rng_state()
    with setting():
        assert not [(f.title, f.problem()) for f in features.ALL if f.problem()]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("how", ["compile", "export", "vmap", "doctor"])
def test_a_first_use_may_lie_anywhere(how, untested_torch, monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return gv.branch(x > 0, torch.sqrt, torch.neg, gv.round(gv.hook(gv.ClipValue(0.5), x)))

    torch.compiler.reset()
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    with gv.doctor() if how == "doctor" else contextlib.nullcontext() as report:
        model = Model()
        if how == "compile":
            model = torch.compile(model, fullgraph=True, backend="aot_eager")
        elif how != "doctor":
            model = torch.vmap(model) if how == "vmap" else torch.export.export(model, (x.detach(),)).module()
        assert torch.autograd.grad(gv.respect_masks(model(x).sum()), x)[0].tolist() == [-0.5, 0.25]
    assert report is None or report.backward_passes == 1
    assert features.FUNCTIONS._is_examined and features.GRAPHS._is_examined


def test_a_check_runs_once_and_only_on_an_untested_torch(monkeypatch):
    monkeypatch.setattr(features, "ALL", [])
    for newest, runs in (((99, 0, 0), 0), ((2, 0, 0), 1)):
        monkeypatch.setattr(features, "NEWEST_TESTED", newest)
        calls = []
        (feature := features.Feature("this", "")).checked_by(lambda calls=calls: calls.append(1))
        feature.require(), feature.require()
        assert len(calls) == runs
