"""Input past a stated limit is refused at once, and below it the work is linear."""

import sys

import pytest
import torch

import gradvalve as gv
from gradvalve.optim import LR, Chain

TREE_TAKERS = [
    lambda tree: gv.hook(gv.ClipNorm(1), tree),
    gv.ClipNorm(1),
    gv.respect_masks,
    gv.stop_gradient,
]


def leaf():
    return torch.ones(1, requires_grad=True)


def nested(inner, depth, wrap=lambda x: [x]):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def cyclic(item):
    tree = [item]
    tree.append(tree)
    return tree


@pytest.mark.parametrize("take", TREE_TAKERS)
@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, lambda x: (x, None)])
def test_trees_may_be_200_deep(take, wrap):
    assert type(take(nested(leaf(), 200, wrap))) is type(wrap(0))
    for tree in (nested(leaf(), 201, wrap), nested(leaf(), 5000, wrap), cyclic(leaf())):
        with pytest.raises(ValueError, match="more than 200 deep"):
            take(tree)


def test_a_shallow_tree_that_doubles_at_each_level_is_refused():
    with pytest.raises(ValueError, match="more than 1,000,000 items"):
        gv.stop_gradient(nested([leaf()] * 1000, 60, lambda x: [x, x]))


@pytest.mark.parametrize(
    "take",
    [
        lambda rules: gv.hook(rules, leaf()),
        lambda rules: Chain([leaf()], rules, LR(1)),
        lambda rules: gv.attach(torch.optim.SGD([leaf()]), grads=rules),
        lambda rules: gv.nn.GRU(1, 1, gate_grad=rules),
    ],
)
def test_lists_of_rules_have_the_same_limit(take):
    for rules in (cyclic(gv.Scale(2)), nested(gv.Scale(2), 5000)):
        with pytest.raises(ValueError, match="more than 200 deep"):
            take(rules)


def test_a_rule_that_returns_a_cycle_gets_a_short_message():
    with pytest.raises(ValueError, match="Return the same structure") as error:
        gv.hook(cyclic, [leaf()])[0].backward()
    assert len(str(error.value)) < 400


def test_counts_have_limits():
    assert gv.AutoClip(history=10**7).history == 10**7
    with pytest.raises(ValueError, match="at most 10,000,000"):
        gv.AutoClip(history=10**12)
    with pytest.raises(ValueError, match="at most"):
        gv.ZClip(warmup=10**30)


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_endless_sequence_is_refused(batch_first):
    x = torch.ones(1, 1, 2).expand(2**33, 1, 2)
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        gv.nn.LSTM(2, 3, batch_first=batch_first, gate_grad=gv.ClipValue(1))(x.transpose(0, int(batch_first)))


@pytest.mark.parametrize("rule", [gv.ClipNorm(1), lambda gradients: gradients], ids=["built-in", "function"])
def test_a_hook_is_linear_in_its_tensors(rule):
    def lines_run(count):
        tensors, lines = [leaf() for _ in range(count)], []

        def trace(*_):
            lines.append(None)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            torch.cat(gv.hook(rule, tensors)).sum().backward()
        finally:
            sys.settrace(previous)
        return len(lines)

    lines_run(2)
    assert lines_run(500) < 11 * lines_run(50)
