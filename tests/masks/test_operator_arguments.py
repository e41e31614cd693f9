"""Operators whose masks depend on their options, over those options. The oracle is in operator_trials.py."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import gradvalve as gv
from gradvalve._torch import nodes
from gradvalve.masks import nodes as mask_nodes
from gradvalve.masks.call import MASK_RULES, mask_rule
from tests.masks.assertions import assert_repaired, gradients
from tests.masks.operator_trials import Program, outcome, trials
from tests.masks.reported_cases import INF, NAN, const, noise, put, var


def variable(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def check(function, *args, has_grid=False, **kwargs):
    program = Program(function, args, kwargs, has_grid=has_grid)
    outcomes = {(trial.kind, trial.selection): outcome(trial) for trial in trials(program)}
    assert outcomes
    assert {name: found for name, found in outcomes.items() if found != "repaired"} == {}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_convolution(seed, transposed):
    choose = random.Random(seed).randint
    rank, groups, inputs, outputs = choose(1, 2), choose(1, 2), choose(1, 2), choose(1, 3)
    kernel, stride, dilation = ([choose(1, top) for _ in range(rank)] for top in (3, 3, 2))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    padding = [choose(0, (span - 1) // 2 if transposed else span) for span in spans]
    sizes = [choose(0, 3) + max(1, span - 2 * pad) for span, pad in zip(spans, padding, strict=True)]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    extra = [choose(0, step - 1) * transposed for step in stride]
    operands = variable(2, groups * inputs, *sizes), variable(*channels, *kernel), variable(groups * outputs)
    check(torch.convolution, *operands, stride, padding, dilation, transposed, extra, groups)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [2, 5, 9, 15])
@pytest.mark.parametrize(
    ("mode", "rank", "antialias"),
    [
        ("linear", 1, False),
        ("trilinear", 3, False),
        *itertools.product(("bilinear", "bicubic"), [2], (False, True)),
    ],
)
def test_interpolation(mode, rank, antialias, size, align_corners):
    image = variable(2, 2, *(5, 3, 2)[:rank])
    check(F.interpolate, image, size, mode=mode, align_corners=align_corners, antialias=antialias)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
class TestGridSample:
    def test_with_a_variable_grid(self, mode, padding, align_corners):
        grid = var(1.5 * torch.randn(2, 3, 4, 2))
        check(F.grid_sample, variable(2, 2, 4, 5), grid, mode, padding, align_corners, has_grid=True)

    def test_with_a_constant_grid_on_the_pixels(self, mode, padding, align_corners):
        identity = const([[[1, 0, 0], [0, 1, 0]]])
        size = (1, 2, 3, 5) if align_corners else (1, 2, 2, 4)
        grid = F.affine_grid(identity, size, align_corners)
        check(F.grid_sample, variable(*size), grid, mode, padding, align_corners)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("weight", [None, const([1.0, 0.0, 2.0, 0.0])])
@pytest.mark.parametrize("p", [1, 2])
def test_multi_margin_loss(p, weight, reduction):
    scores, classes = var(2 * torch.randn(8, 4)), torch.arange(8) % 4
    check(F.multi_margin_loss, scores, classes, p, 0.5, weight, reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_multilabel_margin_loss(reduction):
    labels = torch.tensor([[3, 0, -1, 1], [-1, 0, 0, 0], [0, 1, 2, 3], [2, 2, -1, 0]] * 3)
    check(F.multilabel_margin_loss, var(2 * torch.randn(12, 4)), labels, reduction=reduction)


@pytest.mark.parametrize("create_graph", [False, True])
def test_logit_is_flat_outside_its_bounds(create_graph):
    z = var([0.0, 0.25, 0.0, 0.0])
    loss = (z.sqrt() + const([0.125, 0.0, 0.875, 0.25])).logit(0.25).sum()
    (found,) = torch.autograd.grad(gv.respect_masks(loss), z, create_graph=create_graph)
    assert found.tolist() == [0, 4, 0, INF]


def test_prelu():
    check(F.prelu, variable(2, 6), variable(6))
    check(F.prelu, variable(4, 3), const([0.0, 0.5, 0.0]))
    check(F.prelu, const([[0.0, 1.0, -1.0]]), variable(3))


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize(("upper", "first", "unit"), list(itertools.product([False, True], repeat=3)))
def test_triangular_solves(upper, first, unit):
    matrix, rhs = var(torch.randn(2, 4, 4) + 4 * torch.eye(4)), variable(2, 4, 4)
    check(torch.linalg.solve_triangular, matrix, rhs, upper=upper, left=first, unitriangular=unit)
    check(lambda *args: torch.triangular_solve(*args).solution, rhs, matrix, upper, first, unit)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.cpu_only  # Only the CPU has this kernel.
def test_sparse_product_with_a_reduction(reduce):
    matrix = const([[1, 0, 2, 0], [0, 0, 0, 0], [0, 3, -1, 0]]).to_sparse_csr()
    check(torch.sparse.mm, matrix, variable(4, 3), reduce)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_nan_in_a_dropped_row_of_a_sparse_matrix():
    def first_row(bad):
        return lambda x: torch.sparse.mm(const([[1, 2], [bad, 3]]).to_sparse_csr(), x, "sum")[0].sum()

    assert_repaired(lambda: (var(noise(1, 2, 3)),), first_row(NAN), first_row(1))


@pytest.mark.parametrize(
    "normalise",
    [
        lambda x, w: F.layer_norm(x, (3,), w),
        lambda x, w: F.group_norm(x, 1, w),
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
    ],
)
def test_a_nan_input_does_not_cancel_against_its_nan_mean(normalise):
    x = put(noise(1, 2, 3), (0, 0), NAN)
    (found,) = gradients(lambda w: normalise(x, w)[0, 0], (var([1.0, 2.0, 3.0]),), gv.respect_masks)
    torch.testing.assert_close(found, const([NAN, 0, 0]), equal_nan=True)


def test_a_nan_in_a_used_frame_of_ctc_is_not_lost_among_unlikely_alignments():
    log_probs = var(put((4 * noise(1, 40, 2, 5)).log_softmax(2), (20, 0, 0), NAN))

    def loss(x):
        return F.ctc_loss(x, torch.tensor([[1, 2, 3]] * 2), (40, 40), (3, 3), reduction="none")[0]

    ours, stock = gradients(loss, (log_probs,), gv.respect_masks), gradients(loss, (log_probs,))
    torch.testing.assert_close(ours, stock, equal_nan=True)


def test_many_softmaxes_walk_their_shared_views_once(monkeypatch):
    looks = []
    monkeypatch.setattr(mask_nodes, "kind_of", lambda node: looks.append(1) or nodes.kind_of(node))

    def count(length):
        looks.clear()
        x = var([0.0, 4.0, 9.0])
        y, loss = x.sqrt() + const([-INF, 0, 0]), 0
        for _ in range(length):
            y = y.view(3)
            loss = loss + y.softmax(0)[1]
        assert torch.autograd.grad(gv.respect_masks(loss), x)[0][0] == 0
        return len(looks)

    assert count(400) < 2.2 * count(200)


def test_a_rule_for_an_operator_outside_aten_is_used(request):
    @torch.library.custom_op("gradvalve_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_autograd(lambda ctx, gradient: doubled(gradient))

    def slope():
        return gradients(lambda x: doubled(x.sqrt())[1], (var([0.0, 4.0]),), gv.respect_masks)[0]

    with pytest.warns(RuntimeWarning, match="gradvalve_tests.doubled"):
        assert slope()[0].isnan()
    request.addfinalizer(lambda: MASK_RULES.pop("gradvalve_tests::doubled"))
    mask_rule("gradvalve_tests::doubled")(lambda call: call.term(call[0]))
    assert slope().tolist() == [0, 0.5]
