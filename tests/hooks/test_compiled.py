"""Hooks that come or go after compilation, and backward passes that compiled code starts."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradvalve as gv

# Each in a process of its own, since the first hook_module changes Dynamo for good.
START = """
import pickle, sys, threading, torch, gradvalve as gv
make = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
compile = lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)
def learns(compiled):
    compiled.zero_grad()
    compiled(torch.ones(2, 4)).sum().backward()
    return bool(next(compiled.parameters()).grad.any())
"""
SCRIPTS = {
    "added, removed and added again": """
compiled = compile(model := make())
for rules in ({"outputs": gv.Scale(0.0)}, {"inputs": gv.Scale(0.0)}):
    assert learns(compiled)
    with gv.hook_module(model["inputs" in rules], **rules):
        assert not learns(compiled)
""",
    "a twin without hooks is compiled first, in another thread": """
gv.hook_module((hooked := make())[0], outputs=gv.Scale(0.0))
assert "torch._dynamo" not in sys.modules
import torch._dynamo
(thread := threading.Thread(target=learns, args=[compile(make())])).start()
thread.join()
assert not learns(compile(hooked))
""",
    "unpickled": """
assert learns(compile(make()))
assert not learns(compile(pickle.loads(bytes.fromhex(sys.argv[1]))))
""",
}


@pytest.mark.cpu_only
@pytest.mark.heavy
@pytest.mark.parametrize("name", SCRIPTS)
def test_compiled_code_notices_hook_module(name):
    gv.hook_module((model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))[0], outputs=gv.Scale(0.0))
    command = [sys.executable, "-c", START + SCRIPTS[name], pickle.dumps(model).hex()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_module_that_its_parent_never_calls_warns():
    with pytest.warns(RuntimeWarning, match="will never run"):
        gv.hook_module(nn.MultiheadAttention(4, 2).out_proj, outputs=gv.ClipValue(1))


def test_a_backward_pass_inside_a_compiled_function_is_not_traced():
    layer, graphs = gv.nn.LSTM(2, 3, gate_grad=gv.ClipValue(0.1)), []

    def loss(x):
        y = gv.hook(gv.ClipNorm(1), gv.clamp(layer(x)[0], -0.1, 0.1, grad="inward"))
        return gv.branch(y > 0, torch.sqrt, torch.neg, y).sum()

    def step(x):
        loss(x).backward()

    torch.compiler.reset()
    x = torch.randn(4, 1, 2)
    torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 1
    torch.testing.assert_close(layer.weight_ih_l0.grad, torch.autograd.grad(loss(x), layer.weight_ih_l0)[0])
