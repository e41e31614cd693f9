"""What is particular to one rule, and bad arguments."""

import collections
import copy
import dataclasses
import math
import pickle

import pytest
import torch

import gradvalve as gv
from gradvalve.kernels.numerics import widest_dtype

NAN = math.nan


@pytest.mark.parametrize(
    "make",
    [
        lambda: gv.ClipValue(-1),
        lambda: gv.ClipValue(NAN),
        lambda: gv.ClipValue(2, 1),
        lambda: gv.ClipValue(0, NAN),
        lambda: gv.ClipValue(),
        lambda: gv.ClipValue(1, 2, 3),
        lambda: gv.ClipValue(limit=1, max=2),
        lambda: gv.ClipValue("1"),
        lambda: gv.ClipValue(True),
        lambda: gv.ClipValue(torch.ones(2)),
        lambda: gv.ClipValue(torch.tensor(-1.0, device="cpu")),
        lambda: gv.ClipNorm(-1),
        lambda: gv.ClipNorm(NAN),
        lambda: gv.ClipNorm(None),
        lambda: gv.ClipNorm(1, ord=0),
        lambda: gv.ClipNorm(1, dim=()),
        lambda: gv.ClipNorm(1, dim=0.5),
        lambda: gv.Normalize(math.inf),
        lambda: gv.ClipRMS(-1),
        lambda: gv.Scale(NAN),
        lambda: gv.NanToNum(NAN),
        lambda: gv.AGC(-1),
        lambda: gv.AutoClip(101),
        lambda: gv.AutoClip(history=0),
        lambda: gv.ZClip(alpha=1),
        lambda: gv.ZClip(warmup=0),
        lambda: gv.AdaGC(max_norm=-1),
        lambda: gv.SkipNonFinite(0),
        lambda: gv.each(3),
    ],
)
def test_bad_arguments_say_what_to_write(make):
    with pytest.raises((ValueError, TypeError), match="Write"):
        make()


def test_the_forms_of_clip_value():
    x = torch.tensor([-3.0, 3.0])
    assert gv.ClipValue(limit=1)(x).tolist() == gv.ClipValue(-1, max=1)(x).tolist() == [-1, 1]
    assert gv.ClipValue(min=0)(x).tolist() == gv.ClipValue(0, None)(x).tolist() == [0, 3]
    assert gv.ClipValue(1e300)(x.half()).tolist() == [-3, 3]


@pytest.mark.cpu_only
def test_a_limit_can_change_and_is_checked_again():
    rule = gv.ClipValue(limit := torch.tensor(1.0))
    limit.fill_(2)
    assert rule(torch.tensor(5.0)) == 2
    limit.fill_(-1)
    with pytest.raises(ValueError, match="zero or more"):
        rule(torch.tensor(5.0))
    rule.limit = 3
    assert rule(torch.tensor(5.0)) == 3


def test_dim_is_a_joint_norm_per_row():
    h, c = gv.ClipNorm(1, dim=-1)((torch.tensor([[3.0], [0.3]]), torch.tensor([[0.0, 4.0], [0.4, 0.0]])))
    torch.testing.assert_close(torch.cat([h, c], 1), torch.tensor([[0.6, 0, 0.8], [0.3, 0.4, 0]]))


def test_dims_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="per_tensor=True"):
        gv.ClipNorm(1, dim=-1)([torch.ones(3, 3), torch.ones(3)])
    with pytest.raises(ValueError, match="from -1 to 0"):
        gv.hook(gv.ClipNorm(1, dim=1), torch.ones(3, requires_grad=True))


@pytest.mark.parametrize(
    "rule", [gv.ClipNorm(1), gv.Normalize(), gv.ClipRMS(1), gv.ClipNorm(1, dim=-1), gv.ClipValue(1)]
)
def test_rules_can_be_differentiated_also_at_zero(rule):
    assert torch.autograd.gradcheck(rule, 3 * torch.randn(2, 3, dtype=torch.float64, requires_grad=True))
    zero = torch.zeros(3, requires_grad=True)
    assert torch.autograd.grad(rule(zero).sum(), zero)[0].tolist() == [1, 1, 1]


def test_a_large_norm_keeps_its_digits(device):
    rule = gv.ClipNorm(math.inf)
    rule(values := torch.full((10_000_000,), 0.1))
    tolerance = 1e-9 if widest_dtype(device) == torch.float64 else 2e-7
    assert rule.stats.norm == pytest.approx(values[0].item() * 10_000_000**0.5, rel=tolerance)


def test_half_precision_factor_does_not_underflow():
    clipped = gv.ClipNorm(1e-3)(torch.full((4,), 30_000.0, dtype=torch.float16))
    assert clipped.tolist() == pytest.approx([5e-4] * 4, rel=1e-3)


def test_the_result_never_shares_memory_with_the_argument():
    x = torch.ones(2)
    gv.ClipNorm(9)(x).zero_()
    assert x.tolist() == [1, 1]


@dataclasses.dataclass(frozen=True, slots=True)
class Pose:
    position: torch.Tensor
    label: str


class Row(list):
    pass


def test_trees_keep_their_types_and_other_leaves():
    Pair = collections.namedtuple("Pair", "a b")
    big, index = torch.tensor(9.0), torch.tensor(9)
    tree = {
        "p": Pose(big, "x"),
        "n": Pair(big, None),
        "r": Row([big, index]),
        "c": collections.Counter(k=big),
    }
    tree["m"] = torch.tensor([9.0]).max(0)
    result = gv.ClipValue(1)(tree)
    assert [type(value) for value in result.values()] == [type(value) for value in tree.values()]
    assert (result["p"].position, result["n"].a, result["r"][0], result["c"]["k"], result["m"].values) == (
        1,
    ) * 5
    assert result["r"][1] is index and result["p"].label == "x" and tree["r"][0] == 9


def test_copies_count_on_their_own():
    rule = gv.ClipNorm(1)
    rule(torch.tensor(2.0))
    for twin in (copy.deepcopy(rule), pickle.loads(pickle.dumps(rule))):
        twin(torch.tensor(0.5))
        assert (twin.stats.calls, twin.stats.acted, rule.stats.calls) == (2, 1, 1)
    rule.reset_stats()
    assert (rule.stats.calls, rule.stats.rate, rule.stats.norm) == (0, 0, None)


def test_the_context_says_when_it_has_no_weights():
    class Undeclared(gv.Rule):
        def apply(self, tensors, context):
            return context.weights

    with pytest.raises(RuntimeError, match="only an optimizer"):
        Undeclared()(torch.ones(1))


def test_adagc_keeps_each_tensors_history_when_another_has_no_gradient():
    large, small = weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    gv.attach(optimizer := torch.optim.SGD(weights), grads=gv.AdaGC(relative=2, warmup=1, max_norm=None))
    large.grad, small.grad = torch.tensor([100.0]), torch.tensor([1.0])
    optimizer.step()
    large.grad, small.grad = None, torch.tensor([50.0])
    optimizer.step()
    assert small.grad.item() == pytest.approx(2)


@pytest.mark.parametrize("call", [gv.ClipNorm(1), gv.stop_gradient], ids=["rule", "stop_gradient"])
def test_tensors_in_a_view_or_an_iterator_are_not_passed_over(call):
    for hidden in ({"a": torch.ones(1)}.values(), [iter([torch.ones(1)])]):
        with pytest.raises(TypeError, match="Pass a list"):
            call(hidden)
    assert call([torch.ones(1), {"a tag"}])[1] == {"a tag"}


def test_an_unsigned_limit_is_refused():
    with pytest.raises(ValueError, match="signed 0-d tensor"):
        gv.ClipValue(torch.tensor(1, dtype=torch.uint8))


def test_zclip_keeps_a_usable_history_after_a_huge_norm_in_its_warm_up():
    weight = torch.zeros(1, requires_grad=True)
    gv.attach(optimizer := torch.optim.SGD([weight], 0.0), grads=gv.ZClip(warmup=3))
    for gradient in (1.0, 1e20, 1.0, 1.0):
        weight.grad = torch.tensor([gradient])
        optimizer.step()
    ((_, history),) = optimizer.state_dict()["param_groups"][0]["gradvalve"]["histories"]
    assert history["variance"].isfinite()
