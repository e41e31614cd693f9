"""The private PyTorch APIs behind rules, hooks and optimizers still mean what gradvalve takes them to."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from gradvalve._torch import amp, backward, dynamo, operators, optimizers, pytree, tensors


def test_watchers_are_noticed():
    seen = []

    def look(x):
        seen.append(tensors.operations_are_traced())
        return x + 1

    look(x := torch.ones(1))
    make_fx(look)(x), torch.vmap(look)(x)
    with forward_ad.dual_level():
        look(x)
    assert seen == [False, True, True, True]


def test_what_lies_behind_a_tensor():
    leaf, seen = torch.ones(2, 3, requires_grad=True), []

    def look(x):
        seen.extend([tensors.transform_levels(x)[-1] is leaf, not x.requires_grad, tensors.is_readable(x)])
        return x

    torch.vmap(look)(leaf)
    leaf.register_hook(lambda gradient: seen.append(tensors.has_values(gradient)))
    torch.autograd.grad(leaf * 2, leaf, torch.ones(4, 2, 3), is_grads_batched=True)
    assert seen == [True, True, False, False]


def test_only_plain_memory_has_addresses():
    class Named(torch.nn.Parameter):
        pass

    class Scaled(torch.Tensor):
        __torch_function__ = classmethod(torch.Tensor.__torch_function__.__func__)

    x, freed = torch.ones(4), torch.ones(5)[1:]
    freed.untyped_storage().resize_(0)
    plain = [x, x[1::2], Named(x), torch.ones(0)]
    assert tensors.plain_addresses(plain) == [tensor.data_ptr() for tensor in plain]
    others = [freed, x.to_sparse(), x.to("meta"), torch.complex(x, x).conj().imag, x.as_subclass(Scaled)]
    others += [
        torch._efficientzerotensor(4),
        torch._subclasses.FakeTensorMode().from_tensor(x),
        x.to_mkldnn(),
    ]
    others.append(torch.nested.as_nested_tensor([x, x]))
    for transform in (torch.vmap, torch.func.functionalize):
        transform(lambda y: others.append(tensors.plain_addresses([y]) and y) or y)(x)
    assert [other is None or tensors.plain_addresses([x, other]) is None for other in others] == [True] * 11


def test_device_asserts_and_foreach():
    with pytest.raises(RuntimeError, match="the reason"):
        # On a GPU, a failed assertion would leave the process unusable.
        tensors.assert_on_device(torch.tensor(False, device="cpu"), "the reason")
    assert tensors.foreach_mul([torch.ones(1)] * 2, [2.0, 3.0]) == (2, 3)


def test_the_container_registry():
    class Box:
        def __init__(self, content):
            self.content = content

    assert pytree.open_registered(Box(1)) is None
    _pytree.register_pytree_node(Box, lambda box: ([box.content], None), lambda children, _: Box(*children))
    children, close = pytree.open_registered(Box(1))
    assert children == [1] and close([2]).content == 2


def test_the_scalers_tensor_is_updated_in_place():
    amp.create_scale(scaler := torch.amp.GradScaler("cpu", init_scale=8))
    scale = amp.live_scale(scaler)
    scaler.update(new_scale=2.0)
    assert scale == 2


def test_a_replay_runs_under_the_context_of_its_first_pass():
    seen = []

    def segment(x):
        seen.append((list(amp.enclosing_function_contexts()), backward.running_node()))
        return x * 2

    checkpoint(segment, torch.ones(1, requires_grad=True), use_reentrant=True).backward()
    ((context,), outside), (none, node) = seen
    assert node is context and outside is None and not none


def test_optimizer_hooks_run_are_copied_and_know_their_depth():
    class Companion:
        def __init__(self):
            self.calls = []

        def before_step(self, optimizer, args, kwargs):
            self.calls.append(optimizers.in_nested_step(optimizer))

        def after_load(self, optimizer):
            self.calls.append("loaded")

    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
    optimizers.install(original := Child([weight]), "test", Companion())
    twin = copy.deepcopy(original)
    twin.step()
    twin.load_state_dict(original.state_dict())
    assert optimizers.companion(twin, "test").calls == [False, True, "loaded"]


def test_code_can_be_kept_out_of_a_graph():
    inside = dynamo.never_compiled(lambda: operators.is_traced(None))
    assert torch.compile(lambda x: (x + 1, operators.is_traced(x), inside()), backend="eager")(torch.ones(1))[
        1:
    ] == (
        True,
        False,
    )


def test_a_shared_tensor_is_batched_only_inside_its_differentiation():
    dimensions = []

    def look(w, x):
        dimensions.append(tensors.transform_levels(w := tensors.batched_per_sample(w))[-1].ndim)
        return w * x

    w, xs = torch.ones(()), torch.ones(3)
    torch.vmap(torch.func.grad(look), (None, 0))(w, xs)
    torch.func.jacrev(torch.vmap(look, (None, 0)))(w, xs)
    torch.vmap(look, (None, 0))(w.requires_grad_(), xs)
    assert dimensions == [0, 1, 1]
