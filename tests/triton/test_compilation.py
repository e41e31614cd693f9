"""Every kernel compiles for sm_90, with or without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gradvalve import kernels

pytestmark = [pytest.mark.heavy, pytest.mark.triton, pytest.mark.cpu_only]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
    }
    command = [sys.executable, "-m", "tests.triton.ahead_of_time"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_becomes_a_cubin(compiled):
    sources = "".join(path.read_text() for path in Path(kernels.__file__).with_name("triton").glob("*.py"))
    assert {name for name, _, _ in compiled} == set(re.findall(r"launch\(\s*\w+\.(\w+),", sources))
    assert all(size > 0 and ".target sm_90" in ptx for _, size, ptx in compiled)


def test_element_wise_roots_and_quotients_are_correctly_rounded(compiled):
    ptx = "".join(ptx for name, _, ptx in compiled if name in ("run_program", "finish_norms"))
    assert set(re.findall(r"\b(?:sqrt|div)\.(\w+)(?:\.ftz)?\.f(?:32|64)", ptx)) == {"rn"}
