"""gradvalve as a new user meets it: built, installed elsewhere and imported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.cpu_only
USE = """
import torch, gradvalve as gv
from gradvalve.cli import main
main(["info"])
print(gv.__file__)
for _ in range(2):
    gv.nn.LSTM(2, 3, gate_grad=gv.ClipValue(1))(torch.ones(4, 1, 2))[0].sum().backward()
    assert gv.ClipValue(1)(torch.tensor(5.0)) == 1
"""


def python(*arguments, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GRADVALVE_")}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_importing_loads_no_compiler_and_no_extra(tmp_path):
    script = (
        "import sys, torch; before = set(sys.modules); import gradvalve; print(*set(sys.modules) - before)"
    )
    added = python("-c", script, folder=tmp_path).stdout.split()
    others = {name for name in added if name.partition(".")[0] not in {"gradvalve", *sys.stdlib_module_names}}
    assert not [
        name for name in others if not name.startswith("torch.") or "dynamo" in name or "inductor" in name
    ]
    assert not [name for name in added if "diagnosis" in name or "triton" in name]


@pytest.mark.heavy
@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_sdist_builds_a_wheel_that_works_elsewhere(has_compiler, tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "site", "*.egg-info", "*.so", "__pycache__")
    source, target = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers), tmp_path / "site"
    compiler = {} if has_compiler else {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    python("-m", "build", folder=source, **compiler)
    (wheel,) = source.glob("dist/*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", target, wheel, folder=tmp_path)
    result = python("-W", "always", "-c", USE, folder=tmp_path, PYTHONPATH=str(target))
    assert str(target) in result.stdout and (target / "gradvalve" / "py.typed").exists()
    assert ("kernels: cpu" if has_compiler else "kernels: reference") in result.stdout
    assert result.stderr.count("slower PyTorch kernels") == (0 if has_compiler else 1)
