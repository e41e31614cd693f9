"""What the recurrent layers assume of the dispatcher and of Dynamo."""

import inspect

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gradvalve as gv
from gradvalve._torch import operators, tensors


def test_dispatch_modes_and_transforms_are_noticed():
    assert not tensors.dispatch_mode_active()
    with FlopCounterMode(display=False):
        assert tensors.dispatch_mode_active()
    assert not tensors.derivatives_are_transformed()
    with torch.autograd.forward_ad.dual_level():
        assert tensors.derivatives_are_transformed()
    assert torch.vmap(lambda x: x * tensors.derivatives_are_transformed())(torch.ones(1))


def test_autograd_can_be_turned_off_and_on_again():
    x = torch.ones(1, requires_grad=True)
    with operators.below_autograd():
        assert not (2 * x).requires_grad
        with operators.autograd_restored():
            assert torch.autograd.grad(2 * x, x) == (2,)
        assert not (2 * x).requires_grad


def test_an_operator_reaches_the_kernel_that_suits_the_caller():
    def adding(number):
        return lambda x: x + number

    derivatives = adding(2), adding(3)
    probe = operators.opaque_operator(
        "probe", "(Tensor x) -> Tensor", adding(1), torch.empty_like, derivatives
    )
    with torch.inference_mode():
        assert probe(torch.zeros(1)) == 1
    assert probe(torch.zeros(1)) == 2
    assert torch.vmap(probe)(torch.zeros(1)) == 3


def test_dynamo_decides_on_recurrent_layers_where_we_step_in():
    from torch._dynamo.variables.builder import VariableBuilder

    gv.nn.RNN(1, 1)
    assert hasattr(VariableBuilder.wrap_module, "__wrapped__")
    assert "allow_rnn" in inspect.getsource(inspect.unwrap(VariableBuilder.wrap_module))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        layer = torch.nn.GRU(2, 3)
        torch.compile(lambda x: layer(x), fullgraph=True, backend="eager")(torch.ones(4, 2))
