"""Turns a call of an operator into programs with a known gradient, without the help of gradvalve.

A loss takes some of the operator's results. An input is *unused* if PyTorch's gradient for it is exactly zero at
several nearby points, and moving it leaves every bit of those results as it is.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradvalve as gv

LARGEST = 700  # Elements in a sample's inputs.


def is_floating(x):
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def is_variable(x):
    return is_floating(x) and x.requires_grad and x.layout == torch.strided


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


class Program:
    """The operator as a function of one real vector, which holds all the inputs that require grad."""

    def __init__(self, op, args, kwargs=None, *, has_grid=False):
        self.op = op
        leaves, self.structure = tree_flatten((args, kwargs or {}))
        self.variables = {
            i: (as_real(x).shape, x.is_complex()) for i, x in enumerate(leaves) if is_variable(x)
        }
        self.leaves = [x.detach() if isinstance(x, Tensor) else x for x in leaves]
        parts = [as_real(self.leaves[i]).flatten().double() for i in self.variables]
        self.point = torch.cat(parts) if parts else torch.empty(0)
        # A NaN in a sampling grid makes PyTorch's own backward kernel write out of bounds.
        self.takes_nan = torch.ones_like(self.point, dtype=torch.bool)
        if has_grid:
            self.takes_nan[len(parts[0]) :] = False

    def results(self, vector):
        leaves = [
            x.clone() if is_floating(x) else x for x in self.leaves
        ]  # It may write to running statistics.
        parts = vector.split([shape.numel() for shape, _ in self.variables.values()])
        for (i, (shape, is_complex)), part in zip(self.variables.items(), parts, strict=True):
            part = part.view(shape).clone()
            leaves[i] = (torch.view_as_complex(part) if is_complex else part).to(leaves[i].dtype)
        args, kwargs = tree_unflatten(leaves, self.structure)
        results = filter(is_floating, tree_leaves(self.op(*args, **kwargs)))
        return [as_real(y if y.layout == torch.strided else y.to_dense()) for y in results]


class Trial(NamedTuple):
    """`expected` is the right gradient of `loss` at `point`, with NaN where no finite value is right."""

    kind: str
    selection: str
    loss: Callable[[Tensor], Tensor]
    point: Tensor
    expected: Tensor
    must_repair: Tensor  # Where a non-finite gradient is a failure to repair.


def gradient(loss, point):
    point = point.clone().requires_grad_()
    return torch.autograd.grad(loss(point), point, materialize_grads=True)[0]


def _selections(results, random):
    """Ways to pick results: all, the first slice along the first or the last dimension, and a few at random."""
    indices = torch.arange(sum(y.numel() for y in results)).split([y.numel() for y in results])
    grids = [torch.atleast_1d(index.view(y.shape)) for index, y in zip(indices, results, strict=True)]
    everything = torch.cat(indices)
    picks = {
        "all": everything,
        "first row": torch.cat([grid[:1].flatten() for grid in grids]),
        "first column": torch.cat([grid[..., :1].flatten() for grid in grids]),
        "a few": torch.randperm(len(everything), generator=random)[: 1 + len(everything) // 8].sort().values,
    }
    return {
        name: picks[name] for name in {tuple(pick.tolist()): name for name, pick in picks.items()}.values()
    }


def _nearby(point, random):
    return point + 1e-5 * torch.randn(point.shape, generator=random, dtype=point.dtype)


def trials(program):
    random = torch.Generator(program.point.device).manual_seed(0)
    point = _nearby(program.point, random)  # This breaks ties, where no gradient is the right one.
    try:
        if any(y.isnan().any() for y in program.results(point)):
            point = point.abs()
        results = program.results(point.clone().requires_grad_())
    except RuntimeError:  # The sample lies on the edge of the operator's domain.
        return
    if any(y.requires_grad and y.numel() for y in results):
        for name, chosen in _selections(results, random).items():
            yield from _trials_of(name, program, point, chosen, random)


def trials_at_ties(program):
    """With equal inputs, PyTorch's guards give zero slopes. An input that matters at points nearby is still used."""
    random = torch.Generator(program.point.device).manual_seed(0)

    def loss(x):
        values = torch.cat([y.flatten().double() for y in program.results(x)])
        return (values * torch.linspace(1, 2, len(values), dtype=values.dtype)).sum()

    for value in (0, 1):
        point = torch.full_like(program.point, value)
        try:
            if not loss(point).isfinite():
                continue
            steps = _nearby(torch.zeros_like(point), random).abs()
            slopes = torch.stack([gradient(loss, point + step) for step in (0, steps, -steps)])
        except (RuntimeError, ValueError):  # The point lies outside the operator's domain.
            continue
        expected = torch.zeros_like(point).masked_fill((slopes.abs() > 1e-9).any(0), torch.nan)
        steep = lambda z, point=point: loss(point + z.sqrt())  # noqa: E731
        yield Trial("tie", f"inputs of {value}", steep, torch.zeros_like(point), expected, expected > 0)


def _trials_of(name, program, point, chosen, random):
    weights = 1 + torch.rand(len(chosen), generator=random, dtype=torch.float64)

    def taken(x):
        return torch.cat([y.flatten().double() for y in program.results(x)])[chosen]

    def loss(x):
        return (taken(x) * weights).sum()

    def changes_nothing(elements, replacement):
        try:
            return torch.equal(taken(torch.where(elements, replacement, point).requires_grad_()), values)
        except RuntimeError:  # Some operators refuse a NaN.
            return False

    try:
        values = taken(point.clone().requires_grad_()).detach()
        slope, *others = (gradient(loss, x) for x in (point, _nearby(point, random), _nearby(point, random)))
    except RuntimeError:  # It has no derivative for these arguments.
        return
    if not all(x.isfinite().all() for x in (values, slope, *others)):
        return
    flat = (slope == 0) & (others[0] == 0) & (others[1] == 0)
    unused = flat if changes_nothing(flat, _nearby(point, random)) else torch.zeros_like(flat)

    # A gradient within rounding of zero may be a true zero, so for it either answer is right.
    expected = torch.where(slope.abs() > 1e-9, torch.nan, torch.zeros_like(slope))
    yield Trial(
        "infinite slope", name, lambda z: loss(point + z.sqrt()), torch.zeros_like(point), expected, unused
    )

    # A NaN wins a comparison and survives a zero factor, so not every unused input can hold one.
    poisoned = unused & program.takes_nan
    if poisoned.any() and not changes_nothing(poisoned, torch.nan):
        poisoned, candidates = torch.zeros_like(unused), poisoned.nonzero()[:, 0]
        for i in candidates[torch.randperm(len(candidates), generator=random)[:6]]:
            more = poisoned.index_fill(0, i, True)
            poisoned = more if changes_nothing(more, torch.nan) else poisoned
    if poisoned.any():
        everywhere = torch.ones_like(unused)
        yield Trial("unused NaN", name, loss, point.masked_fill(poisoned, torch.nan), slope, everywhere)

    # With a NaN in a used input too, the gradients that depend on that input have no right finite value.
    if poisoned.any() and not flat.all():
        spoiled = torch.zeros_like(flat).index_fill(0, (slope.abs() * program.takes_nan).argmax(), True)
        moved = gradient(loss, torch.where(spoiled, _nearby(point, random), point))
        expected = slope.masked_fill((moved - slope).abs() > 1e-10 * (1 + slope.abs()), torch.nan)
        start = point.masked_fill(poisoned | spoiled, torch.nan)
        try:
            stock, now = gradient(loss, start), taken(start)
        except RuntimeError:
            return
        # An operator may also drop the NaN, or take another branch because of it.
        if now.isnan().any() and torch.equal(now[~now.isnan()], values[~now.isnan()]):
            expected = torch.where(stock.isfinite(), stock, expected)
            yield Trial("used NaN", name, loss, start, expected, torch.zeros_like(flat))


def outcome(trial):
    """One of "wrong", "silent" and "warned", which both leave a NaN of an unused element, and "repaired"."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = gradient(lambda x: gv.respect_masks(trial.loss(x)), trial.point)
    finite = found.isfinite()
    if not torch.allclose(found[finite], trial.expected[finite], rtol=1e-6, atol=1e-8):
        return "wrong"
    if finite[trial.must_repair].all():
        return "repaired"
    return "warned" if any("gradvalve" in str(warning.message) for warning in caught) else "silent"


def programs(op, count):
    """Up to `count` of the operator's small samples, spread evenly over them."""
    dtypes = [x for x in (torch.float64, torch.complex128) if x in op.supported_backward_dtypes("cpu")]
    samples = op.sample_inputs("cpu", dtypes[0], requires_grad=True) if dtypes else ()
    every = (Program(op, (x.input, *x.args), x.kwargs, has_grid="grid_sample" in op.name) for x in samples)
    found = [program for program in every if len(program.point)]
    limit = max(LARGEST, min((len(program.point) for program in found), default=0))
    small = [program for program in found if len(program.point) <= limit]
    return small if len(small) <= count else [small[i * len(small) // count] for i in range(count)]
