"""Imports gradvalve into a PyTorch that has been altered, and reports how each feature fares.

`python -m tests.private_api.altered_torch CHANGE...` forks once for each change, and prints the outcomes as JSON.
A change is a name to remove, or one of `SPOILERS`, which come with a version number from the future.
"""

import functools
import json
import multiprocessing
import sys
import warnings

import torch
import torch._dynamo


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def slope(result, x):
    return torch.autograd.grad(result.sum(), x)[0].tolist()


def clamp(gv):
    x = leaf(0.0)
    return slope(gv.clamp(x, 4, 6) + gv.clamp(x, torch.tensor(4.0)), x) == [2]


def hook(gv):
    x, y = leaf(0.0), leaf(0.0)
    return (
        slope(5 * gv.hook(gv.ClipValue(1), x), x) == slope(5 * gv.hook(gv.ClipNorm(1), [x, y])[0], x) == [1]
    )


def per_sample(gv):
    clipped = torch.func.grad(lambda w, x: gv.hook(gv.ClipValue(1), w) * x)
    return torch.vmap(clipped, (None, 0))(torch.ones(()), torch.tensor([0.5, 3])).tolist() == [0.5, 1]


def scaled(gv):
    with gv.loss_scale(torch.amp.GradScaler("cpu", 4.0)):
        return slope(20 * gv.hook(gv.ClipValue(1), x := leaf(0.0)), x) == [4]


def recurrent(gv):
    layer = gv.nn.RNN(1, 1, gate_grad=gv.ClipValue(1))
    return slope(1e6 * layer(torch.zeros(3, 1, 1))[0], layer.bias_ih_l0) == [3]


def optimizers(gv):
    (x := leaf(0.0)).grad = torch.ones(1)
    gv.attach(optimizer := torch.optim.SGD([x], 1), updates=gv.ClipValue(0.25))
    optimizer.step()
    gv.optim.Chain([x], gv.optim.Momentum(), gv.optim.LR(1)).step()
    return x == -1.25 and gv.clip_grad_norm_(x, 0.5) == 1


def branch(gv):
    x = leaf(0.0, 4.0)
    return slope(gv.branch(x > 0, torch.sqrt, torch.neg, x), x) == [-1, 0.25]


def masks(gv):
    x = leaf(0.0, 4.0)
    return (
        slope(gv.where(x > 0, x.sqrt(), x), x) == slope(gv.respect_masks(x.sqrt()[1] + x[0]), x) == [1, 0.25]
    )


def doctor(gv):
    with gv.doctor() as report:
        (leaf(0.5).clamp(4, 6) - 5).square().backward()
    return [finding.kind for finding in report.findings] == ["dead-gradient"]


USES = [clamp, hook, per_sample, scaled, recurrent, optimizers, branch, masks, doctor]


def backward_by_another_way(loss):
    seeds = (torch.ones_like(loss),)
    torch.autograd.graph._engine_run_backward(
        (loss,), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def without_post_hooks(*tables):
    return [hook for table in tables for hook in table if "after_step" not in str(hook)]


# Each is an owner, a name that stays, and its new meaning.
SPOILERS = {
    "nothing": (torch, "sin", torch.sin),
    "modes are not pushed": (torch._C, "_push_on_torch_dispatch_stack", lambda mode: None),
    "vmap has no levels": (torch._C._functorch, "get_interpreter_stack", lambda: None),
    "the engine is called another way": (torch.Tensor, "backward", backward_by_another_way),
    "post hooks do not run": (sys.modules["torch.optim.optimizer"], "chain", without_post_hooks),
    "no tensor is lazily negated": (torch.Tensor, "is_neg", lambda _: False),
}


def remove(name):
    *path, last = name.split(".")
    delattr(functools.reduce(getattr, path, torch), last)


def trial(change):
    if change in SPOILERS:
        torch.__version__ = type(torch.__version__)("2.99.0.dev20300101+cpu")
        setattr(*SPOILERS[change])
    else:
        try:
            remove(change)
        except (AttributeError, TypeError):  # It is inherited, part of a C type, or not in this release.
            return {}
    import gradvalve as gv

    outcomes = {}
    for use in USES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = "right" if use(gv) else "wrong"
            except Exception as error:
                outcome = "refused" if "gradvalve cannot run" in str(error) else _blamed(error)
        is_slow = any("slower PyTorch kernels" in str(warning.message) for warning in caught)
        outcomes[use.__name__] = outcome + " on the reference kernels" * is_slow
    return outcomes


class Stock(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())


def _blamed(error):
    """PyTorch's own code uses some of these names, and then fails with or without gradvalve."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    if trace.tb_frame.f_globals["__name__"].startswith("torch"):
        return "PyTorch itself fails"
    try:
        Stock.apply(torch.ones(1))
    except AttributeError:  # Raised from C++, so no frame of PyTorch's shows.
        return "PyTorch itself fails"
    return repr(error)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(sys.argv[1:], pool.map(trial, sys.argv[1:], 1), strict=True))))
