import copy
import dataclasses
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gradvalve as gv


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_in_place_operations_may_follow_and_do_not_reach_the_argument(mode):
    x = leaf(1.0, -1.0)
    with mode():
        assert gv.hook(gv.ClipValue(1), x).relu_().tolist() == [1, 0]
    assert x.tolist() == [1, -1]


def test_a_view_followed_by_an_in_place_operation():
    x = leaf(1.0, 2.0)
    (5 * gv.hook(gv.ClipValue(1), (x * 1).view(2, 1)).relu_()).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_nothing_piles_up_on_a_leaf():
    x = leaf(1.0)
    assert [torch.autograd.grad(gv.hook(gv.Scale(0.5), x), x)[0].item() for _ in range(3)] == [0.5] * 3


def test_only_this_use_is_affected_even_by_a_function_that_writes_in_place():
    x, y = leaf(1.0), leaf(1.0)
    (5 * (gv.hook(lambda g: g.clamp_(-1, 1), x) + y) + 7 * x).backward()
    assert (x.grad.item(), y.grad.item()) == (8, 5)
    gv.hook(lambda g: g.zero_(), x).backward(incoming := torch.ones(1))
    assert incoming == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    x = leaf(1.0)
    checkpoint(lambda x: 5 * gv.hook(gv.ClipValue(1), 3 * x), x, use_reentrant=reentrant).backward()
    assert x.grad.item() == 3


@pytest.mark.parametrize("rule", [gv.Normalize(), lambda gs: gv.Normalize()(gs)])
def test_unused_frozen_and_repeated_members(rule):
    used, unused, frozen, index = leaf(1.0), leaf(0.0), torch.ones(1), torch.tensor([1])
    a, again, _, c, d = gv.hook(rule, (used, used, unused.sqrt(), frozen, index))
    (3 * a + 2 * again + 4 * c).backward()
    assert (used.grad.item(), unused.grad, c.requires_grad) == (1, None, False) and d is index


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    name: str


def test_a_function_gets_the_users_own_tree():
    x, y = leaf(1.0), leaf(1.0)

    def swap(tree):
        assert tree["batch"].name == "first"
        return {"y": [tree["batch"].x], "batch": Batch(tree.pop("y")[0], "any")}

    out = gv.hook(swap, {"batch": Batch(x, "first"), "y": (y,)})
    (2 * out["batch"].x + 3 * out["y"][0]).backward()
    assert (x.grad.item(), y.grad.item()) == (3, 2)


def test_a_function_runs_without_autocast():
    x, matrix = leaf(1.0), torch.tensor([[1.001]])
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        gv.hook(lambda g: g @ matrix, x).backward()
    assert x.grad == matrix


def test_forward_mode_passes_also_with_some_tangents_missing():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(leaf(1.0), torch.tensor([5.0]))
        plain = forward_ad.make_dual(torch.ones(1), torch.tensor([7.0]))
        outputs = gv.hook(gv.ClipValue(1), (dual, leaf(2.0), plain))
        assert [forward_ad.unpack_dual(output).tangent.item() for output in outputs] == [5, 0, 7]


def test_the_clip_is_part_of_a_created_graph():
    x = leaf(0.01, 5.0)
    (first,) = torch.autograd.grad((gv.hook(gv.ClipValue(1), x) ** 2).sum() / 4, x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [0.5, 0]


def test_batched_gradients_are_clipped_one_by_one():
    x = leaf(1.0, 1.0)
    rows = torch.tensor([[3.0, 4.0], [0.3, 0.4]])
    (found,) = torch.autograd.grad(gv.hook(gv.ClipNorm(1), x), x, rows, is_grads_batched=True)
    torch.testing.assert_close(found, torch.tensor([[0.6, 0.8], [0.3, 0.4]]))


@pytest.mark.parametrize("rule", [gv.ClipNorm(1), lambda g: g])
def test_the_graph_keeps_no_tensor_alive(rule):
    gc.disable()
    try:
        middle = leaf(1.0) * 2
        result, reference = gv.hook(rule, {"a": middle}), weakref.ref(middle)
        del middle
        assert reference() is None and result["a"].requires_grad
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "tree",
    [
        nn.Linear(1, 1),
        nn.Linear(1, 1).parameters(),
        [nn.ReLU(), leaf(1.0)],
        [],
        torch.tensor([1]),
        {"a": 1.0},
    ],
)
def test_what_cannot_be_hooked_points_to_attach(tree):
    with pytest.raises(TypeError, match="gv.attach"):
        gv.hook(gv.ClipValue(1), tree)


@pytest.mark.parametrize("rule", [1.0, gv.Normalize, None, leaf(1.0), [gv.Scale(1), "clip"]])
def test_what_is_not_a_rule(rule):
    with pytest.raises(TypeError, match="Write"):
        gv.hook(rule, leaf(1.0))


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, reloaded])
def test_module_hooks_survive_copies_and_change_no_key(duplicate):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, 3)
    gv.hook_module(layer, inputs=gv.Scale(-1), outputs=gv.ClipValue(2))
    layer, x = duplicate(layer), leaf(1.0)
    (100 * layer(input=x).relu_()).backward()
    assert (x.grad.item(), layer.bias.grad.item(), list(layer.state_dict())) == (-6, 2, ["weight", "bias"])


def test_module_inputs_are_joint_and_the_handle_removes_both_hooks():
    layer, x, y = nn.Bilinear(1, 1, 1), leaf(3.0), leaf(4.0)
    nn.init.ones_(layer.weight)
    with gv.hook_module(layer, inputs=gv.Normalize(), outputs=gv.Scale(-1)):
        assert torch.cat(torch.autograd.grad(layer(x, y), (x, y))).tolist() == pytest.approx([-0.8, -0.6])
    assert torch.cat(torch.autograd.grad(layer(x, y), (x, y))).tolist() == [4, 3]


def test_a_refused_module_hook_installs_nothing():
    layer, x = nn.Identity(), leaf(1.0)
    with pytest.raises(ValueError, match="optimizer"):
        gv.hook_module(layer, inputs=gv.Scale(2), outputs=gv.ZClip())
    assert layer(x) is x
    for module, rules in [
        (layer, {}),
        (x, {"inputs": gv.Scale(2)}),
        (nn.ModuleList(), {"inputs": gv.Scale(2)}),
    ]:
        with pytest.raises(TypeError):
            gv.hook_module(module, **rules)


def test_an_output_that_hides_its_tensors_is_refused():
    gv.hook_module(layer := nn.Identity(), outputs=gv.Scale(2))
    with pytest.raises(TypeError, match="no floating-point tensor"):
        layer(torch.distributions.Normal(leaf(0.0), 1))


def test_each_pass_over_one_graph_has_the_limit_of_its_own_time():
    rule, x = gv.ClipValue(1), torch.ones(3, requires_grad=True)
    y, incoming = gv.hook(rule, x), torch.tensor([-3.0, 0.5, 3.0])
    for rule.limit in (1.0, 2.0, 0.25, 1.0):
        (found,) = torch.autograd.grad(y, x, incoming, retain_graph=True)
        assert torch.equal(found, incoming.clamp(-rule.limit, rule.limit))
