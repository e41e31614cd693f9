"""What gradvalve._torch.backward assumes of the autograd engine and the dispatcher."""

import time
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from gradvalve._torch import backward, nodes, tensors

aten = torch.ops.aten


class Recorder(backward.NodeMode):
    def __init__(self):
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((backward.running_node(), operator))
        return operator(*args, **kwargs or {})


def test_a_mode_started_in_a_hook_lasts_for_that_node_and_the_sum_after_it():
    recorder, x = Recorder(), torch.ones(2, requires_grad=True)
    inner = x.sin()
    middle = inner * inner
    middle.grad_fn.register_prehook(lambda _: recorder.start())
    middle.cos().sum().backward()
    assert {node for node, _ in recorder.seen} == {middle.grad_fn}
    assert [operator for _, operator in recorder.seen] == [aten.mul.Tensor, aten.mul.Tensor, aten.add.Tensor]
    assert backward.pop_node_mode() is None


def test_popping_returns_the_mode():
    recorder = Recorder()
    recorder.start()
    assert backward.pop_node_mode() is recorder
    torch.ones(1)
    assert not recorder.seen


@pytest.mark.parametrize("fails", [False, True])
def test_a_pass_has_a_number_and_drops_its_callbacks(fails):
    def hook(_):
        def callback():
            events.append("ended")

        backward.when_pass_ends(callback)
        events.extend([backward.running_pass(), weakref.ref(callback)])
        if fails:
            raise KeyError

    events, y = [], torch.ones((), requires_grad=True).sin()
    y.register_hook(hook)
    with pytest.raises(KeyError) if fails else torch.enable_grad():
        y.backward()
    assert events[0] > backward.running_pass() == -1
    assert events[2:] == ([] if fails else ["ended"])
    deadline = time.monotonic() + 10
    while not fails and events[1]() and time.monotonic() < deadline:
        time.sleep(0.001)  # A device's own thread lets go of the pass a moment after it has ended.
    assert fails or events[1]() is None


def test_nodes():
    class Mine(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)

    x = torch.ones(2, requires_grad=True)
    old, start = x.sin(), nodes.next_node_number()
    new, mine = old.cumprod(0), Mine.apply(x)
    assert [nodes.is_made_since(y.grad_fn, start) for y in (old, new)] == [False, True]
    assert not nodes.is_made_since(old.grad_fn.next_functions[0][0], start)
    assert [nodes.kind_of(y.grad_fn) for y in (new, mine)] == ["Cumprod", nodes.CUSTOM]
    assert not nodes.is_compiled_node(mine.grad_fn)
    assert nodes.saved(new.grad_fn, "self") is old
    assert nodes.hold_sources(new.grad_fn) == ((old.grad_fn, 0),)


@pytest.mark.heavy
def test_a_compiled_region_is_recognised():
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    assert nodes.is_compiled_node(compiled(torch.ones(2, requires_grad=True)).grad_fn)


def test_views_share_a_storage_object_and_a_version():
    x = torch.ones(4)
    x[1:].add_(1)
    assert tensors.version(x) == 1
    assert weakref.ref(tensors.storage_of(x))() is tensors.storage_of(x[2:])
    assert tensors.storage_of(x.to_sparse()) is None


def test_wrappers_are_opened():
    x, found = torch.ones(2, 3), []
    torch.vmap(lambda row: found.extend(tensors.plain_tensors(row)) or row)(x)
    pair = TwoTensor(x, x.clone())
    assert found[0].shape == x.shape
    assert [tensors.is_dispatch_subclass(y) for y in (x, torch.nn.Parameter(x), pair)] == [
        False,
        False,
        True,
    ]
    assert [id(y) for y in tensors.plain_tensors(pair)] == [id(pair.a), id(pair.b)]
    assert tensors.is_fake(FakeTensorMode().from_tensor(x))


def test_saving_hooks_are_the_innermost():
    assert backward.saving_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        assert backward.saving_hooks() == (torch.clone, torch.detach)


def test_signatures():
    inplace, out, view = map(backward.Signature, (aten.add_.Tensor, aten.mm.out, aten.slice.Tensor))
    assert (inplace.name, inplace.written, inplace.defaults["alpha"]) == ("add", ["self"], 1)
    assert (inplace.is_pointwise, inplace.functional) == (True, aten.add)
    assert (out.outs, out.is_view, view.is_view) == (["out"], False, True)
    assert backward.Signature(aten.t_.default).is_inplace_view


def test_a_post_hook_can_run_its_node_again():
    x, again = torch.zeros(2, requires_grad=True), []
    y = x.exp()
    y.grad_fn.register_hook(lambda _, gradients: again.append(backward.running_node()(*gradients)))
    y.sum().backward()
    assert again[0].tolist() == x.grad.tolist() == [1, 1]


def test_a_saved_tensor_with_hooks_is_never_read():
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda kept: 1 / 0):
        node = torch.ones(2, requires_grad=True).sin().grad_fn
    assert not backward.can_run_again(node)
    assert backward.peek_at_saved(node, "self") is None and backward.peek_at_all_saved(node) is None


def test_a_pass_tells_which_nodes_it_will_run():
    first = torch.ones(2, requires_grad=True).sin()
    wanted = first.sin()
    between, answers = wanted.sin(), []
    last = between.sum()
    last.register_hook(lambda _: answers.extend(backward.will_run(x.grad_fn) for x in (first, between)))
    torch.autograd.grad(last, wanted)
    assert answers == [False, True]
