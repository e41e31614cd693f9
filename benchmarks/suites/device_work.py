"""Work on an accelerator: counts, not times.

One step after the first, on meta tensors shaped like GPT-2 small's parameters (148 tensors, 124M elements). An
operation is one call of a PyTorch operator on the device, other than a view or an allocation. A foreach operation
counts once if CUDA can batch its lists, though CUDA then splits it into several launches, and otherwise once for
each tensor. Bytes are those of each operation's inputs and outputs. Temporaries are the most memory that the step
holds at a time, here and for a single bfloat16 embedding of 1 GiB; the copy of the weights that `updates=` keeps
from step to step is not among them. PyTorch's figure follows each of ours: its function of the same name, or
unclipped AdamW, with `foreach=True`.
"""

from unittest import mock

import torch

import gradvalve as gv
from benchmarks.counting import cost_of
from gradvalve.optim import LR, Adam, Chain, WeightDecay


def gpt2_shapes(layers=12, width=768, tokens=50_257):
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = matrices + [(columns,) for _, columns in matrices] + [(width,)] * 4
    return [(tokens, width), (1024, width), *block * layers, (width,), (width,)]


GPT2, EMBEDDING = gpt2_shapes(), [(2**17, 2**12)]


def adamw(weights):
    return torch.optim.AdamW(weights, foreach=True)


def attached(**rules):
    def build(weights):
        gv.attach(optimizer := adamw(weights), **rules)
        return optimizer.step

    return build


def chain(**options):
    def build(weights):
        steps = gv.ClipNorm(1), Adam(), WeightDecay(0.01), LR(1e-3), gv.ClipValue(0.1)
        return Chain(weights, *steps, **options).step

    return build


def clipping(function):
    # PyTorch refuses foreach=True on a device that is not in this list.
    on_meta = mock.patch(
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["meta"]
    )
    return lambda weights: on_meta(lambda: function(weights, 1.0, foreach=True))


def unclipped(weights):
    return adamw(weights).step


# Each takes the weights and returns the step. Then come the peer's, and the most operations on GPT-2.
WORK = {
    "`clip_grad_norm_`": (clipping(gv.clip_grad_norm_), clipping(torch.nn.utils.clip_grad_norm_), 40),
    "`clip_grad_value_`": (clipping(gv.clip_grad_value_), clipping(torch.nn.utils.clip_grad_value_), 20),
    "AdamW with `updates=ClipValue`": (attached(updates=gv.ClipValue(0.1)), unclipped, 150),
    "`Chain(ClipNorm, Adam, WeightDecay, LR, ClipValue)`": (chain(), unclipped, 150),
    "The same with `capturable=True`": (chain(capturable=True), unclipped, None),
    "AdamW with `grads=ZClip`": (attached(grads=gv.ZClip()), unclipped, None),
    "AdamW with `grads=AGC`": (attached(grads=gv.AGC()), unclipped, 4 * len(GPT2)),
}


def step_cost(build, shapes, dtype, device="meta"):
    weights = [torch.zeros(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (step := build(weights))()
    return cost_of(step)


def table():
    yield "| Work | dtype | Operations | At most | GiB moved | GiB of temporaries | For the embedding |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    for work, (*builders, most) in WORK.items():
        for dtype in (torch.float32, torch.bfloat16):
            costs = [step_cost(build, GPT2, dtype) for build in builders]
            large = [step_cost(build, EMBEDDING, dtype) for build in builders if dtype.itemsize == 2]
            cells = [
                " / ".join(str(cost.operations) for cost in costs),
                most or "",
                _gibibytes(cost.bytes_moved for cost in costs),
                _gibibytes(cost.temporaries for cost in costs),
                _gibibytes(cost.temporaries for cost in large),
            ]
            yield f"| {work} | {str(dtype).removeprefix('torch.')} | {' | '.join(map(str, cells))} |"


def _gibibytes(sizes):
    return " / ".join(f"{size / 2**30:.2f}" for size in sizes)
