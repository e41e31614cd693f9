"""The loop that a user would write, with `register_hook`, and the ways in which `scan` can run."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import gradvalve as gv
from gradvalve._torch import steps


def clip_value(limit):
    return lambda gradients: [gradient.clamp(-limit, limit) for gradient in gradients]


def clip_norm(limit):
    def clip(gradients):
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        return [gradient * (limit / norm.clamp(min=limit)) for gradient in gradients]

    return clip


class Joint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rule, *tensors):
        ctx.rule = rule
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx, *gradients):
        given = [gradient for gradient in gradients if gradient is not None]
        results = iter(ctx.rule(given) if given else ())
        return None, *(None if gradient is None else next(results) for gradient in gradients)


def hooked(rule, state):
    live = list({id(x): x for x in tree_leaves(state) if x is not None and x.requires_grad}.values())
    copies = dict(zip(map(id, live), Joint.apply(rule, *live), strict=True)) if live else {}
    return tree_map(lambda leaf: copies.get(id(leaf), leaf), state)


def on_tensors(function, *trees):
    return tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def loop(step, init, xs=None, *, length=None, state_grad=None, truncate=None, reset=None, reverse=False, **_):
    """`state_grad` is a function of the list of gradients."""
    length = length or len(next(x for x in tree_leaves(xs) if x is not None))
    state, ys = init, [None] * length
    for count, t in enumerate(range(length)[:: -1 if reverse else 1]):
        if reset is not None:
            state = on_tensors(
                lambda a, b, t=t: torch.stack([a[i] if r else b[i] for i, r in enumerate(reset[t])]),
                init,
                state,
            )
        if truncate and count and count % truncate == 0:
            state = on_tensors(torch.detach, state)
        if state_grad:
            state = hooked(state_grad, state)
        state, ys[t] = step(state, on_tensors(lambda x, t=t: x[t], xs))
    return state, on_tensors(lambda *column: torch.stack(column), *ys)


@contextlib.contextmanager
def without_inductor():
    """All of `compile=True` but the last and slowest stage: the loop's graph runs operation by operation."""
    with mock.patch.object(steps, "compiled", lambda module, _: lambda inputs: module(*inputs)):
        yield


def _traced(*args, **options):
    return gv.scan(*args, compile=True, **options)


def _inside(backend):
    def scan(*args, **options):
        torch.compiler.reset()
        return torch.compile(lambda: gv.scan(*args, **options), fullgraph=True, backend=backend)()

    return scan


WAYS = {
    "plain": gv.scan,
    "traced": _traced,
    "compiled": _traced,
    "inside aot_eager": _inside("aot_eager"),
    "inside inductor": _inside("inductor"),
}


def ways(*names, quick=("plain",)):
    """Runs a test with the fixture `scan` in each of these ways. Those that are not `quick` are heavy."""
    chosen = [pytest.param(name, marks=() if name in quick else pytest.mark.heavy) for name in names]
    return pytest.mark.parametrize("scan", chosen, indirect=True)


def results_and_gradients(run, sources, loss=None, seed=1):
    torch.manual_seed(seed)
    results = run()
    after = torch.rand(())
    if loss is None:
        leaves = [x for x in tree_leaves(results) if x is not None and x.requires_grad]
        total = sum((3 * x + i).sin().sum() * 3 for i, x in enumerate(leaves))
    else:
        total = loss(*results)
    return results, torch.autograd.grad(total, sources, allow_unused=True), after, torch.rand(())


def assert_like_the_loop(scan, step, init, xs, sources, *, rules=(None, None), loss=None, **options):
    """Also that both draw the same random numbers. `rules` are ours and the oracle's."""
    found = results_and_gradients(lambda: scan(step, init, xs, state_grad=rules[0], **options), sources, loss)
    expected = results_and_gradients(
        lambda: loop(step, init, xs, state_grad=rules[1], **options), sources, loss
    )
    if options.get("reset") is not None:  # The oracle leaves out of its graph what `where` gives zeros.
        pairs = zip(found[1], expected[1], strict=True)
        filled = tuple(torch.zeros_like(a) if a is not None and b is None else b for a, b in pairs)
        expected = expected[0], filled, *expected[2:]
    assert_close(found, expected, rtol=1e-8, atol=1e-9)
    return found


def doubles(*shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()


class NormalisedLSTM(torch.nn.Module):
    def __init__(self, inputs=3, hidden=5, dropout=0.0):
        super().__init__()
        self.from_input, self.from_state = (
            torch.nn.Linear(inputs, 4 * hidden),
            torch.nn.Linear(hidden, 4 * hidden),
        )
        self.gate_norm, self.cell_norm = torch.nn.LayerNorm(4 * hidden), torch.nn.LayerNorm(hidden)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, state, x):
        h, c = state
        i, f, g, o = self.gate_norm(self.from_input(self.dropout(x)) + self.from_state(h)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * self.dropout(g.tanh())
        h = o.sigmoid() * self.cell_norm(c).tanh()
        return (h, c), h


def lstm_case(length=7, batch=2, dropout=0.0):
    """The step, the first state, the inputs, and all that gets a gradient."""
    cell, init, xs = (
        NormalisedLSTM(dropout=dropout).double(),
        (doubles(batch, 5), doubles(batch, 5)),
        doubles(length, batch, 3),
    )
    return cell, init, xs, [*init, xs, *cell.parameters()]
