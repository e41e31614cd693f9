"""Optimizers and gradient clipping.

One step on float32 parameters shaped like a transformer's, with fixed random gradients: 23M in 74 tensors
(width 512, 6 layers, 8,000 tokens) and 231M (width 1,024, 16 layers, 29,000 tokens). Each contender has
weights and state of its own, and every limit is low enough to act. The clip functions get a
limit a little lower each time, so that every call has something to clip.
"""

import itertools

import torch

import gradvalve as gv
from benchmarks.harness import compare, compare_bytes
from gradvalve.optim import LR, Adam, Chain, WeightDecay

FUSED = "fused AdamW"


def transformer_shapes(width, layers, tokens):
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = matrices + [(rows,) for rows, _ in matrices] + [(width,)] * 4
    return [(tokens, width), *block * layers, (width,)]


SMALL, LARGE = transformer_shapes(512, 6, 8000), transformer_shapes(1024, 16, 29_000)


def parameters(shapes):
    weights = [torch.empty(shape).uniform_(-0.05, 0.05).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.empty_like(weight).uniform_(-1, 1)
    return weights


def chain(shapes, *front):
    return Chain(parameters(shapes), *front, Adam(), gv.ClipValue(0.5), WeightDecay(0.01), LR(1e-5))


def adamw(shapes, **options):
    return torch.optim.AdamW(parameters(shapes), 1e-5, **options)


def attached(shapes):
    gv.attach(optimizer := adamw(shapes, fused=True), updates=gv.ClipValue(5e-6))
    return optimizer


def step_rows(size, shapes, seconds):
    peer = adamw(shapes, fused=True)
    for work, build, target in [
        ("`Chain(Adam, ClipValue, WeightDecay, LR)`", chain, 1.05),
        ("The same with `ClipNorm` in front", lambda shapes: chain(shapes, gv.ClipNorm(1)), 1.35),
        ("Fused AdamW with `attach(updates=ClipValue)`", attached, 1.9),
    ]:
        yield compare(f"{work}, {size}", build(shapes).step, FUSED, peer.step, target=target, seconds=seconds)


def bytes_allocated(optimizer):
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def clip_rows():
    ours, theirs = parameters(SMALL), parameters(SMALL)
    for work, target, limit in [
        ("nothing to clip", 0.5, lambda n: 1e9),
        ("clipping", 1.0, lambda n: 0.999**n),
    ]:
        ours_calls, their_calls = itertools.count(), itertools.count()
        yield compare(
            f"`clip_grad_norm_`, {work}, 23M",
            lambda limit=limit, calls=ours_calls: gv.clip_grad_norm_(ours, limit(next(calls))),
            "torch's",
            lambda limit=limit, calls=their_calls: torch.nn.utils.clip_grad_norm_(theirs, limit(next(calls))),
            target=target,
        )


def rows():
    yield from step_rows("23M", SMALL, 3)
    yield from step_rows("231M", LARGE, 3)
    extra = bytes_allocated(attached(SMALL)) - bytes_allocated(adamw(SMALL, fused=True))
    weights = sum(weight.nbytes for weight in parameters(SMALL))
    yield compare_bytes(
        "Extra memory of `attach(updates=ClipValue)`", extra, "the weights", weights, target=1.001
    )
    yield from clip_rows()
    tiny = [(16,)] * 2000
    yield compare(
        "The chain, 2,000 tensors of 16",
        chain(tiny).step,
        "foreach AdamW",
        adamw(tiny, foreach=True).step,
        target=1,
    )
