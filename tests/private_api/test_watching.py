"""Each of these fails if a private name that the doctor relies on moves or changes its meaning."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradvalve._torch import nodes, tensors, watching


class Listing(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def test_backward_and_grad_go_through_one_engine_call():
    seen, x = [], torch.ones((), requires_grad=True)

    def wrapper(run, roots, seeds, retain, create, inputs, *more, **options):
        seen.append((retain, create, len(inputs), options["accumulate_grad"]))
        return run(roots, seeds, retain, create, inputs, *more, **options)

    with watching.around_engine(wrapper):
        (x * x).backward(retain_graph=True)
        torch.autograd.grad(x * x, x)
    assert seen == [(True, False, 0, True), (False, False, 1, False)]


def test_a_function_is_seen():
    x = torch.ones((), requires_grad=True)
    with watching.around_functions(lambda apply, cls, args, kwargs: (cls, apply(*args, **kwargs))):
        function, y = Twice.apply(x)
    assert (function, y.item(), nodes.function_of(y.grad_fn)) == (Twice, 2, Twice)


def test_modes_see_no_grad_and_can_be_hidden():
    mode, x = Listing(), torch.ones(1)
    without_it = torch.overrides.has_torch_function((x,))  # A default device is a mode too.
    with watching.RemovableMode().entered(mode), watching.hidden_from_fast_paths(mode):
        assert torch.overrides.has_torch_function((x,)) == without_it
        with watching.unwatched():
            x.sin()
        with torch.no_grad():
            pass
    assert set(mode.calls) == {watching.GRAD_MODE_SWITCH}


def test_saved_tensors_can_be_freed():
    y = torch.ones((), requires_grad=True).exp()
    watching.free_saved_tensors(y.grad_fn)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


def test_a_reentrant_checkpoints_second_pass_can_be_wrapped():
    seen, y = [], checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    watching.around_recomputation(y.grad_fn, lambda function, x: seen.append(function) or function(x))
    y.backward()
    assert seen == [torch.sin]


def test_measurements_can_avoid_dispatch_modes_and_transforms():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        assert tensors.dispatch_mode_active()
        watching.undispatched(x.matmul, x)
    assert counter.get_total_flops() == 0
    assert tensors.base_of(x[0]) is x
    assert not watching.is_recording()
    assert torch.vmap(lambda row: row * watching.is_recording())(x).all()
