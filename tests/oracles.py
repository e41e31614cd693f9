"""Every rule written the slow, obvious way, on lists of float64 tensors. Nothing here uses gradvalve's maths."""

import math
import statistics

import numpy as np
import torch

import gradvalve as gv


def norm(tensors, ord=2):
    values = [abs(v) for tensor in tensors for v in tensor.flatten().tolist()]
    if any(map(math.isnan, values)):
        return math.nan
    if ord == math.inf:
        return max(values, default=0.0)
    return math.hypot(*values) if ord == 2 else sum(v**ord for v in values) ** (1 / ord)


def clip_norm(tensors, limit, ord=2):
    size = norm(tensors, ord)
    return [t * (limit / size) for t in tensors] if limit < size < math.inf else tensors


def normalize(tensors, target):
    size = norm(tensors)
    return [t * (target / size) for t in tensors] if 0 < size < math.inf else tensors


def clip_rows(tensor, limits):
    rows = zip(tensor, limits, strict=False)
    return torch.stack([clip_norm([row], limit)[0] for row, limit in rows]) if len(tensor) else tensor


def clip_last_dim(tensor, limit):
    if tensor.ndim < 2:
        return clip_norm([tensor], limit)[0]
    return torch.stack([clip_last_dim(row, limit) for row in tensor]) if len(tensor) else tensor


class Shrink(gv.Rule):
    """A user's rule, with a norm from its context."""

    def apply(self, tensors, context):
        size = context.norm(tensors).nan_to_num(0, 0)
        return [(tensor.double() / (1 + size)) for tensor in tensors]


class LooseClip(gv.ClipValue):
    """A user's subclass of a built-in rule: fusing it as its parent would be wrong."""

    def apply(self, tensors, context):
        return [2 * tensor for tensor in super().apply(tensors, context)]


def _shrunk(tensors):
    size = norm(tensors)
    return [t / (1 + (size if math.isfinite(size) else 0)) for t in tensors]


# name: (a new rule, its oracle)
STATELESS = {
    "value": (lambda: gv.ClipValue(0.75), lambda ts: [t.clamp(-0.75, 0.75) for t in ts]),
    "value-range": (lambda: gv.ClipValue(0.25, 2), lambda ts: [t.clamp(0.25, 2) for t in ts]),
    "value-one-side": (lambda: gv.ClipValue(max=0.5), lambda ts: [t.clamp(max=0.5) for t in ts]),
    "value-tensor": (lambda: gv.ClipValue(torch.tensor(0.5)), lambda ts: [t.clamp(-0.5, 0.5) for t in ts]),
    "norm": (lambda: gv.ClipNorm(1.5), lambda ts: clip_norm(ts, 1.5)),
    "norm-tensor": (lambda: gv.ClipNorm(torch.tensor(1.5)), lambda ts: clip_norm(ts, 1.5)),
    "norm-1": (lambda: gv.ClipNorm(2, ord=1), lambda ts: clip_norm(ts, 2, 1)),
    "norm-3": (lambda: gv.ClipNorm(2, ord=3), lambda ts: clip_norm(ts, 2, 3)),
    "norm-inf": (lambda: gv.ClipNorm(1, ord=math.inf), lambda ts: clip_norm(ts, 1, math.inf)),
    "norm-each": (lambda: gv.ClipNorm(1, per_tensor=True), lambda ts: [clip_norm([t], 1)[0] for t in ts]),
    "norm-rows": (
        lambda: gv.ClipNorm(1, dim=-1, per_tensor=True),
        lambda ts: [clip_last_dim(t, 1) for t in ts],
    ),
    "normalize": (lambda: gv.Normalize(2), lambda ts: normalize(ts, 2)),
    "normalize-each": (lambda: gv.Normalize(per_tensor=True), lambda ts: [normalize([t], 1)[0] for t in ts]),
    "rms": (lambda: gv.ClipRMS(0.5), lambda ts: [clip_norm([t], 0.5 * t.numel() ** 0.5)[0] for t in ts]),
    "scale": (lambda: gv.Scale(-0.5), lambda ts: [-0.5 * t for t in ts]),
    "nan-to-num": (lambda: gv.NanToNum(1, 2, -3), lambda ts: [t.nan_to_num(1, 2, -3) for t in ts]),
    "record": (gv.Record, lambda ts: ts),
    "list": (
        lambda: [gv.ClipValue(1), gv.ClipNorm(1.5), gv.Scale(3), gv.ClipValue(2)],
        lambda ts: [(3 * t).clamp(-2, 2) for t in clip_norm([t.clamp(-1, 1) for t in ts], 1.5)],
    ),
    "each": (lambda: gv.each(torch.tanh), lambda ts: [t.tanh() for t in ts]),
    "in-place": (lambda: gv.each(lambda t: t.clamp_(-1, 1)), lambda ts: [t.clamp(-1, 1) for t in ts]),
    "users-rule": (Shrink, _shrunk),
    "subclass": (lambda: LooseClip(1), lambda ts: [2 * t.clamp(-1, 1) for t in ts]),
}


def agc(limit, eps):
    def step(tensors, weights):
        return [
            clip_rows(t, [limit * max(norm([row]), eps) for row in w])
            if t.ndim > 1
            else clip_norm([t], limit * max(norm([w]), eps))[0]
            for t, w in zip(tensors, weights, strict=True)
        ]

    return step


def auto_clip(percentile, window):
    seen = []

    def step(tensors, weights):
        if not 0 < norm(tensors) < math.inf:
            return tensors
        seen.append(norm(tensors))
        return clip_norm(tensors, np.percentile(seen[-window:] if window else seen, percentile))

    return step


def z_clip(alpha, z, warmup, max_norm, eps=1e-6):
    first, moments = [], {}

    def step(tensors, weights):
        size = target = norm(tensors)
        if not 0 < size < math.inf:
            return tensors
        if len(first) < warmup:
            first.append(size)
            moments.update(mean=statistics.fmean(first), variance=statistics.pvariance(first))
        else:
            deviation = math.sqrt(moments["variance"])
            score = (size - moments["mean"]) / (deviation + eps)
            if score > z:
                target = moments["mean"] + z * z * deviation / score
            moments["mean"] = alpha * moments["mean"] + (1 - alpha) * target
            moments["variance"] = alpha * moments["variance"] + (1 - alpha) * (target - moments["mean"]) ** 2
        return clip_norm(tensors, min(target, max_norm or math.inf))

    return step


def ada_gc(relative, beta, warmup, max_norm):
    gamma, counted = {}, []

    def step(tensors, weights):
        usable = 0 < norm(tensors) < math.inf
        results = list(clip_norm(tensors, max_norm))
        for i, tensor in enumerate(tensors):
            if len(counted) >= warmup and i in gamma:
                (results[i],) = clip_norm([tensor], relative * gamma[i])
                if 0 < norm([tensor]) < math.inf:
                    gamma[i] = beta * gamma[i] + (1 - beta) * norm([results[i]])
            elif usable and norm([tensor]) > 0:
                gamma[i] = min(gamma.get(i, math.inf), norm([results[i]]))
        counted.extend([1] * usable)
        return results

    return step


# name: (a new rule, a new oracle of (tensors, weights))
ADAPTIVE = {
    "agc": (lambda: gv.AGC(0.5, 0.1), lambda: agc(0.5, 0.1)),
    "auto": (lambda: gv.AutoClip(35), lambda: auto_clip(35, None)),
    "auto-100": (lambda: gv.AutoClip(100), lambda: auto_clip(100, None)),
    "auto-window": (lambda: gv.AutoClip(60, history=7), lambda: auto_clip(60, 7)),
    "z": (lambda: gv.ZClip(0.9, 1.5, 5, 20.0), lambda: z_clip(0.9, 1.5, 5, 20.0)),
    "z-uncapped": (lambda: gv.ZClip(warmup=4, max_norm=None), lambda: z_clip(0.97, 2.5, 4, None)),
    "adagc": (lambda: gv.AdaGC(1.2, 0.8, 4, 3.0), lambda: ada_gc(1.2, 0.8, 4, 3.0)),
}
