"""Every entry of a checkpoint is deleted or replaced in turn. It is then refused whole, or loads as the intact one."""

import collections
import copy
import io
import math

import numpy
import pytest
import torch
from torch import optim

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Momentum, WeightDecay
from tests.optim.test_checkpoints import every_history, new_weights, train

DELETED = object()
DAMAGE = [DELETED, None, "text", [], {}, math.nan, lambda: torch.ones(7, 7)]
RECORD = ("param_groups", 0, "gradvalve")


def attached(kind, **options):
    def make(weights):
        gv.attach(optimizer := kind(weights, 0.1, **options), grads=[gv.SkipNonFinite(), gv.ZClip(warmup=3)])
        return optimizer

    return make


MAKERS = {
    "chain": every_history,
    "two of a step": lambda weights: Chain(weights, Momentum(), Adam(), Adam(), WeightDecay(0.1), LR(0.1)),
    "AdamW": attached(optim.AdamW, amsgrad=True),
    "SGD": attached(optim.SGD, momentum=0.5),
}


def paths(tree, path=()):
    if isinstance(tree, (dict, list, tuple)):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield (*path, key)
            yield from paths(tree[key], (*path, key))


def damaged(tree, path, damage):
    """In place where it can be, as a user's own code would do it."""
    result, key = list(tree) if isinstance(tree, tuple) else tree, path[0]
    if len(path) > 1:
        result[key] = damaged(tree[key], path[1:], damage)
    elif damage is DELETED:
        del result[key]
    else:
        result[key] = damage() if callable(damage) else copy.copy(damage)
    return tuple(result) if isinstance(tree, tuple) else result


def saved_and_loaded(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def is_a_valid_checkpoint(path, damage):
    """The manual's way to start the histories afresh; no state at all; an option that is switched off."""
    if path in (RECORD, ("state",)):
        return damage is DELETED if path == RECORD else damage == {}
    return path[-1] in ("amsgrad", "decoupled_weight_decay") and damage is not DELETED


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", MAKERS)
def test_damage_is_refused_or_harmless(name):
    weights = copy.deepcopy(train(source := MAKERS[name](new_weights()), range(1, 7)))
    intact = saved_and_loaded(source.state_dict())
    later = train(source, range(7, 10))
    train(untouched := MAKERS[name](new_weights()), [1])
    target, refused, wrong = copy.deepcopy(untouched), 0, []
    for path in paths(intact):
        for damage in DAMAGE:
            if is_a_valid_checkpoint(path, damage):
                continue
            try:
                target.load_state_dict(damaged(copy.deepcopy(intact), path, damage))
            except ValueError:
                refused += 1
                continue
            for weight, value in zip(target.param_groups[0]["params"], weights, strict=True):
                weight.data.copy_(value)
            if not all(map(torch.equal, train(target, range(7, 10)), later)):
                wrong.append((path, damage))
            target = copy.deepcopy(untouched)
        assert repr(target.state_dict()) == repr(untouched.state_dict()), path
    assert refused > 150 and not wrong


@pytest.mark.parametrize("name", ["chain", "AdamW"])
@pytest.mark.parametrize("key", ["step", "exp_avg"])
def test_a_missing_moment_is_found_without_the_list_of_contents(name, key):
    train(source := MAKERS[name](new_weights()), [1])
    checkpoint = copy.deepcopy(source.state_dict())
    checkpoint["state"] = {
        number: {k: v for k, v in entry.items() if k != key} for number, entry in checkpoint["state"].items()
    }
    with pytest.raises(ValueError, match="Nothing was loaded"):
        MAKERS[name](new_weights()).load_state_dict(checkpoint)


def test_state_can_be_dropped_on_purpose_as_the_message_says():
    train(source := every_history(new_weights()), [1])
    state_dict, target = copy.deepcopy(source.state_dict()), every_history(new_weights())
    del state_dict["state"][1], state_dict["param_groups"][0]["gradvalve"]
    with pytest.raises(ValueError, match=r"\['state'\]\[1\].* on purpose"):
        target.load_state_dict(state_dict)
    state_dict["state"] = dict(state_dict["state"])
    target.load_state_dict(state_dict)
    assert len(target.state) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda group: [group.pop(key) for key in ("fused", "foreach", "capturable")],
        lambda group: group.update(betas=numpy.array(group["betas"]), lr=numpy.array(group["lr"])),
        lambda group: group.update(betas=collections.UserList(group["betas"]), amsgrad=numpy.True_),
    ],
    ids=["no kernel flags", "arrays", "configuration types"],
)
def test_harmless_edits_load(change):
    train(source := MAKERS["AdamW"](new_weights()), [1])
    checkpoint, target = copy.deepcopy(source.state_dict()), MAKERS["AdamW"](new_weights())
    change(checkpoint["param_groups"][0])
    target.load_state_dict(checkpoint)
    torch.testing.assert_close(target.state_dict()["state"], source.state_dict()["state"])
