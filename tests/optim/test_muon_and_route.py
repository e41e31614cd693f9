"""`Muon` and `Route`, against `torch.optim`."""

import copy
import io
import math

import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Momentum, Muon, Route, WeightDecay

SHAPES = [(6, 10), (6,), (12, 4), (), (5, 5), (2, 3, 4), (1, 7)]


def is_matrix(weight):
    return weight.ndim == 2


def weights_of(shapes=SHAPES, dtype=None):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def train(weights, *optimizers, steps=range(5), before=lambda: None):
    for step in steps:
        torch.manual_seed(step + 1)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        before()
        for optimizer in optimizers:
            optimizer.step()
    return weights


def assert_same_moves(found, expected, start):
    """The iteration is in bfloat16, whose rounding depends on the order of each sum."""
    for a, b, first in zip(found, expected, start, strict=True):
        assert (a - b).norm() <= (0.02 if is_matrix(a) else 1e-4) * (b - first).norm()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 50.0},
    ],
)
def test_muon_is_torchs(options):
    shapes = [shape for shape in SHAPES if len(shape) == 2]
    ours, theirs = weights_of(shapes), weights_of(shapes)
    train(ours, chain := Chain(ours, Muon(**options), WeightDecay(0.1), LR(0.02)))
    train(theirs, reference := torch.optim.Muon(theirs, 0.02, 0.1, **options))
    assert_same_moves(ours, theirs, weights_of(shapes))
    torch.testing.assert_close(dict(chain.state_dict()["state"]), reference.state_dict()["state"])
    saved = copy.deepcopy([chain.state_dict(), reference.state_dict()])
    chain.load_state_dict(saved[1]), reference.load_state_dict(saved[0])
    assert_same_moves(train(ours, chain), train(theirs, reference), weights_of(shapes))


def test_muon_follows_its_formula_in_float64():
    (weight,), (start,) = weights_of([(9, 4)]), weights_of([(9, 4)])
    train([weight], Chain([weight], Muon(), LR(1)), steps=[0])
    x = weight.grad.cpu().double().T
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    assert ((start - weight).cpu() - math.sqrt(9 / 4) * x.T).norm() < 0.05 * 1.5 * x.norm()


def hybrid(weights, *first, **options):
    fork = Route(is_matrix, [Muon(), WeightDecay(0.1), LR(0.02)], [Adam(), WeightDecay(0.01), LR(0.003)])
    return Chain(weights, *first, fork, **options)


def torchs(weights, rates=(0.02, 0.003), decays=(0.1, 0.01)):
    matrices, others = [w for w in weights if is_matrix(w)], [w for w in weights if not is_matrix(w)]
    adamw = torch.optim.AdamW(others, rates[1], weight_decay=decays[1])
    return torch.optim.Muon(matrices, rates[0], decays[0]), adamw


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_the_hybrid_with_a_rate_on_each_side_follows_a_scheduler_and_a_global_clip():
    def schedulers(*optimizers):
        return [torch.optim.lr_scheduler.CosineAnnealingLR(one, 6, eta_min=1e-3) for one in optimizers]

    ours, theirs = weights_of(), weights_of()
    chain, pair = hybrid(ours, gv.ClipNorm(1)), torchs(theirs)
    train(ours, chain, *schedulers(chain))
    train(theirs, *pair, *schedulers(*pair), before=lambda: nn.utils.clip_grad_norm_(theirs, 1))
    assert_same_moves(ours, theirs, weights_of())


def test_the_hybrid_with_one_rate_keeps_its_groups():
    ours, theirs = weights_of(), weights_of()
    chain = Chain(ours, Route(is_matrix, Muon(), Adam()), WeightDecay(0.05), LR(0.01))
    assert len(chain.param_groups) == 1
    train(theirs, *torchs(theirs, (0.01, 0.01), (0.05, 0.05)))
    assert_same_moves(train(ours, chain), theirs, weights_of())
    assert [sorted(chain.state[w]) for w in ours[:2]] == [
        ["momentum_buffer"],
        ["exp_avg", "exp_avg_sq", "step"],
    ]


@pytest.mark.parametrize("seed", range(6))
def test_rules_and_routes_in_any_arrangement_match_a_plain_loop(seed):
    def is_large(weight):
        return weight.numel() > 6 + 4 * seed

    inner = Route(is_large, gv.Normalize(2), gv.Scale(-1)) if seed % 2 else gv.Scale(-1)
    fork = Route(is_matrix, [Momentum(0.5), gv.ClipNorm(3)], inner)
    ours, theirs = weights_of(), weights_of()
    last = [Route(is_large, gv.ClipValue(0.02))] * (seed > 2)
    train(ours, Chain(ours, gv.ClipNorm(9), fork, gv.ClipNorm(3.5), LR(0.1), *last))
    velocities = {}

    def scale(tensors, chosen, factor_of):
        norm = math.hypot(*(tensors[weight].norm() for weight in chosen))
        tensors.update({weight: tensors[weight] * factor_of(norm) for weight in chosen})

    @torch.no_grad()
    def step():
        x, matrices = {weight: weight.grad for weight in theirs}, list(filter(is_matrix, theirs))
        scale(x, theirs, lambda norm: min(1, 9 / norm))
        velocities.update({weight: 0.5 * velocities.get(weight, 0) + x[weight] for weight in matrices})
        x |= velocities
        scale(x, matrices, lambda norm: min(1, 3 / norm))
        normalised = [w for w in theirs if not is_matrix(w) and is_large(w) and seed % 2]
        scale(x, normalised, lambda norm: 2 / norm)
        scale(x, set(theirs) - {*matrices, *normalised}, lambda _: -1)
        scale(x, theirs, lambda norm: min(1, 3.5 / norm))
        for weight in theirs:
            weight -= (0.1 * x[weight]).clamp(-0.02, 0.02) if last and is_large(weight) else 0.1 * x[weight]

    torch.testing.assert_close(ours, train(theirs, before=step))


def test_groups_are_split_with_their_names_and_settings():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    chain = hybrid([{"params": model[0].named_parameters(), "weight_decay": 0}])
    chain.add_param_group({"params": [("last", model[1].bias)], "lr": 0.5})
    found = [(g["param_names"], g["lr"], g["weight_decay"], g["weight_decay_2"]) for g in chain.param_groups]
    assert found == [(["weight"], 0.02, 0, 0), (["bias"], 0.003, 0, 0), (["last"], 0.5, 0.1, 0.01)]
    with pytest.raises(ValueError, match="more than one"):
        chain.add_param_group({"params": model[1].named_parameters()})
    assert len(chain.param_groups) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["state_dict", "deepcopy"])
def test_it_resumes_bit_for_bit(way, dtype):
    first = weights_of(dtype=dtype)
    chosen = {first[0], first[2]}
    train(first, chain := Chain(first, Route(lambda w: w in chosen, [Muon(), LR(0.1)], [Adam(), LR(0.01)])))
    second, twin = copy.deepcopy((first, chain))
    if way == "state_dict":
        torch.save(chain.state_dict(), file := io.BytesIO())
        twin = Chain(second, Route({second[0], second[2]}.__contains__, [Muon(), LR(1)], [Adam(), LR(1)]))
        twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(train(second, twin), train(first, chain), rtol=0, atol=0)


def test_a_checkpoint_that_was_routed_otherwise_is_refused():
    weights = weights_of([(2, 2), (3, 3)])
    train(weights, first := Chain(weights, Route(lambda w: len(w) == 2, Muon(), Adam()), LR(1)))
    with pytest.raises(ValueError, match="keeps the state"):
        Chain(weights, Route(lambda w: len(w) == 3, Muon(), Adam()), LR(1)).load_state_dict(
            first.state_dict()
        )


def test_a_skip_holds_for_both_sides_and_missing_gradients_are_left_out():
    weights = weights_of()
    chain = hybrid(weights, gv.SkipNonFinite())
    train(weights, chain, before=lambda: weights[1].grad.fill_(math.nan))
    assert not chain.state
    train(weights[:1], chain, before=lambda: [setattr(weight, "grad", None) for weight in weights[1:]])
    assert [not torch.equal(*pair) for pair in zip(weights, weights_of(), strict=True)] == [True] + [
        False
    ] * 6


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Chain(weights_of(), Muon(), LR(1)), ValueError, r"shape \[6\].*Route"),
        (lambda: Chain(weights_of(), Route(is_matrix, LR(1))), ValueError, "each of its sides"),
        (lambda: Chain(weights_of(), Route(is_matrix, LR(1)), LR(1)), ValueError, "has 2"),
        (lambda: Chain(weights_of(), Route(is_matrix, gv.SkipNonFinite()), LR(1)), ValueError, "come first"),
        (lambda: Route(Muon(), Adam()), TypeError, "function of a parameter"),
        (lambda: Route(is_matrix, Muon), TypeError, r"Write Muon\("),
        (lambda: Muon(weights_of()), TypeError, "takes no parameters"),
        (lambda: Muon(lr=0.02), TypeError, "takes no parameters"),
        (lambda: Muon(adjust_lr_fn="adamw"), ValueError, "match_rms_adamw"),
        (lambda: Muon(ns_coefficients=(1, 2)), TypeError, "three numbers"),
    ],
)
def test_misuse_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_an_error_on_one_side_leaves_the_others_count_and_moments_in_step():
    matrix, vector = weights = weights_of([(2, 2), (2,)])
    optimizer = Chain(weights, Route(is_matrix, Adam(), lambda tensors: 1 / 0), LR(0.1))
    matrix.grad, vector.grad, before = torch.ones(2, 2), torch.ones(2), matrix.clone()
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    state = optimizer.state[matrix]
    assert state["step"] == 1 and torch.allclose(state["exp_avg"], torch.tensor(0.1))
    assert torch.equal(matrix, before)


def test_the_names_of_another_optimizers_group_are_split_with_it():
    group = {"params": weights_of([(2, 2), (2,)]), "param_names": ["matrix", "vector"]}
    assert [group["param_names"] for group in hybrid([group]).param_groups] == [["matrix"], ["vector"]]


def test_a_lazy_parameter_is_never_routed_before_it_has_its_shape():
    with pytest.raises(ValueError, match="one forward pass"):
        hybrid(layer := nn.LazyLinear(3))
    optimizer = Chain(layer, Route(is_matrix, Muon(), Adam()), LR(0.1))
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    assert list(optimizer.state[layer.weight]) == ["momentum_buffer"]


def test_muon_refuses_a_vector_in_a_later_group_and_adds_nothing():
    matrix, vector = weights_of([(2, 2), (2,)])
    optimizer = Chain([matrix], Muon(), LR(0.1))
    with pytest.raises(ValueError, match="real matrices"):
        optimizer.add_param_group({"params": [vector]})
    assert len(optimizer.param_groups) == 1


def test_a_test_that_looks_in_a_list_is_told_to_use_a_set():
    weights = weights_of()
    with pytest.raises(RuntimeError, match="a set"):
        Chain(weights, Route(lambda weight: weight in weights[:1], Muon(), Adam()), LR(0.1))
