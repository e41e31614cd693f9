"""Each useless clip and bad update is named, and each fix that is offered gives the step of a closed form.

The loss is linear, so its gradient is SLOPE, of norm 5, and a step of rate 1 from zero is minus the clipped gradient.
"""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gradvalve as gv
from gradvalve._torch import watching

SLOPE, BY_NORM, BY_VALUE = [3.0, 4.0], [0.6, 0.8], [1.0, 1.0]
# Two micro-batches, whose gradients add up to SLOPE.
PARTS = [3.0, 0.0], [0.0, 4.0]


class Loop(nn.Module):
    """One weight, and the statements of a training step as methods."""

    def __init__(self, optimizer=torch.optim.SGD, lr=1.0):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2))
        self.optimizer = optimizer([self.w], lr)
        self.scaler = torch.amp.GradScaler(self.w.device.type)
        self.used_up = iter(())

    def loss(self, slope=SLOPE, through=lambda x: x):
        return (through(self.w * 1) * torch.tensor(slope)).sum()

    def backward(self, slope=SLOPE):
        self.loss(slope).backward()

    def scaled_backward(self, slope=SLOPE, through=lambda x: x):
        self.scaler.scale(self.loss(slope, through)).backward()

    def clip(self, limit=1.0):
        clip_grad_norm_([self.w], limit)

    def step(self):
        self.optimizer.step()

    def scaled_step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def unscale(self):
        self.scaler.unscale_(self.optimizer)

    def attach(self, **rules):
        if self.w.grad is None and not self.w.any():
            gv.attach(self.optimizer, **rules)


def trained(one_step, **options):
    """The findings of two steps, and the mean gradient that they applied."""
    try:
        with gv.doctor() as report:
            loop = Loop(**options)
            for _ in range(2):
                loop.optimizer.zero_grad()
                one_step(loop)
    finally:
        gv.set_loss_scale(None)
    assert not report._session.watch.failures
    return report.findings, (-loop.w / 2).tolist()


def hooked(function):
    def through(x):
        x.register_hook(function)
        return x

    return through


def with_hook(function):
    return lambda x: (x.loss(through=hooked(function)).backward(), x.step())


def with_scaled_hook(function):
    return lambda x: (x.scaled_backward(through=hooked(lambda g: function(g, x.scaler))), x.scaled_step())


def with_hook_on_loss(function):
    return lambda x: (hooked(function)(x.loss()).backward(), x.step())


def forgets_to_return(gradient):
    gradient = gradient / max(1, gradient.norm())


def clips_in_place(gradient):
    gradient.data.clamp_(-1, 1)


def clip_scale(gradient, _, clip_scale=1.0):
    return gradient.clamp(-clip_scale, clip_scale)


# Words of a fix, what they tell the user to write, and the gradient that must then be applied.
IN_PLACE = lambda x: (x.backward(), x.clip(), x.step())  # noqa: E731
ATTACH = (
    "gv.attach(optimizer, grads=gv.ClipNorm(1",
    lambda x: (x.attach(grads=gv.ClipNorm(1)), x.backward(), x.step()),
)
MOVE = {"between backward() and step()": (IN_PLACE, BY_NORM), ATTACH[0]: (ATTACH[1], BY_NORM)}
SCALED_ATTACH = lambda x: (x.attach(grads=gv.ClipNorm(1)), [*map(x.scaled_backward, PARTS)], x.scaled_step())  # noqa: E731
HEED_SCALE = {
    "Multiply the limit by scaler.get_scale()": (
        with_scaled_hook(lambda g, scaler: g.clamp(-scaler.get_scale(), scaler.get_scale())),
        BY_VALUE,
    ),
    "gv.set_loss_scale(scaler)": (
        lambda x: (
            gv.set_loss_scale(x.scaler),
            x.scaled_backward(through=lambda h: gv.hook(gv.ClipValue(1), h)),
            x.scaled_step(),
        ),
        BY_VALUE,
    ),
}
POSITIVE = {
    "a limit above zero": (IN_PLACE, BY_NORM),
    "skip the call": (lambda x: (x.backward(), x.step()), SLOPE),
}
FAULTS = {
    "early": (lambda x: (x.clip(), x.backward(), x.step()), "before backward()", MOVE),
    "late": (lambda x: (x.backward(), x.step(), x.clip()), "after step()", MOVE),
    "empty": (
        lambda x: (x.backward(), clip_grad_norm_(x.used_up, 1), x.step()),
        "no parameters",
        {"Pass a list": (IN_PLACE, BY_NORM)},
    ),
    "nothing": (
        lambda x: (x.backward(), clip_grad_norm_([x.w.grad], 1), x.step()),
        "never have a .grad",
        {"Pass the parameters": (IN_PLACE, BY_NORM)},
    ),
    "negative": (lambda x: (x.backward(), x.clip(-1), x.step()), "reverses", POSITIVE),
    "negative value": (
        lambda x: (x.backward(), clip_grad_value_([x.w], -1), x.step()),
        "overwrites",
        POSITIVE,
    ),
    "zero": (lambda x: (x.backward(), x.clip(0), x.step()), "zeroes", POSITIVE),
    "after each micro-batch": (
        lambda x: ([(x.backward(part), x.clip()) for part in PARTS], x.step()),
        "partial sum",
        {
            "out of the accumulation loop": (
                lambda x: ([*map(x.backward, PARTS)], x.clip(), x.step()),
                BY_NORM,
            )
        },
    ),
    "scaled": (
        lambda x: (x.scaled_backward(), x.clip(), x.scaled_step()),
        "before unscale_()",
        {
            "scaler.unscale_(optimizer) before it": (
                lambda x: (x.scaled_backward(), x.unscale(), x.clip(), x.scaled_step()),
                BY_NORM,
            ),
            ATTACH[0]: (SCALED_ATTACH, BY_NORM),
        },
    ),
    "scaled, after each micro-batch": (
        lambda x: ([(x.scaled_backward(part), x.clip()) for part in PARTS], x.scaled_step()),
        "65,536 times",
        {
            "out of the accumulation loop": (
                lambda x: ([*map(x.scaled_backward, PARTS)], x.unscale(), x.clip(), x.scaled_step()),
                BY_NORM,
            ),
            ATTACH[0]: (SCALED_ATTACH, BY_NORM),
        },
    ),
    "a clamp on the loss": (with_hook_on_loss(lambda g: g.clamp(-1, 1)), "on the loss", MOVE),
    "a division by the norm on the loss": (with_hook_on_loss(lambda g: g / g.abs().max()), "on the loss", {}),
    "a factor from Python on the loss": (
        with_hook_on_loss(lambda g: g * min(1, 2 / g.norm().item())),
        "on the loss",
        {},
    ),
    "our rule as a tensor hook on the loss": (with_hook_on_loss(gv.ClipNorm(1)), "on the loss", {}),
    "a function given to gv.hook on the loss": (
        lambda x: (gv.hook(lambda g: g.tanh(), x.loss()).backward(), x.step()),
        "on the loss",
        {},
    ),
    "not returned": (
        with_hook(forgets_to_return),
        "does not return",
        {"Return the clipped": (with_hook(lambda g: g / max(1, g.norm())), BY_NORM)},
    ),
    "a result of gv.hook that is not used": (
        lambda x: (x.loss(through=lambda h: (gv.hook(gv.ClipNorm(1), h), h)[1]).backward(), x.step()),
        "hooked copy",
        {
            "x = gv.hook(rule, x)": (
                lambda x: (x.loss(through=lambda h: gv.hook(gv.ClipNorm(1), h)).backward(), x.step()),
                BY_NORM,
            ),
            **MOVE,
        },
    ),
    "a scaled hook whose limit is named like a scale": (
        with_scaled_hook(clip_scale),
        "GradScaler",
        HEED_SCALE,
    ),
    "a scaled hook in place": (with_scaled_hook(lambda g, _: clips_in_place(g)), "GradScaler", {}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_useless_clip_is_named_and_each_fix_applies_the_clipped_gradient(name):
    faulty, words, cures = FAULTS[name]
    findings, applied = trained(faulty)
    assert findings[0].kind == "ineffective-clip"
    assert words in findings[0].message
    for advice, (fixed, expected) in cures.items():
        assert advice in findings[0].fix
        assert applied != pytest.approx(expected, rel=0.01)
        assert trained(fixed) == ([], pytest.approx(expected, rel=1e-4))


def test_a_clamp_out_of_place_is_cured_by_its_underscore():
    def dropped(x):
        x.backward()
        x.w.grad.clamp(-1, 1)
        x.step()

    assert "Write clamp_" in trained(dropped)[0][0].fix
    assert trained(lambda x: (x.backward(), x.w.grad.clamp_(-1, 1), x.step())) == ([], BY_VALUE)


def test_both_fixes_for_a_clip_that_adam_undoes_give_steps_of_that_size():
    adam = torch.optim.Adam
    (finding,), applied = trained(
        lambda x: (x.backward(), clip_grad_value_([x.w], 1e-3), x.step()), optimizer=adam
    )
    assert applied == pytest.approx([1, 1], rel=1e-3)
    assert "lower the learning rate" in finding.fix
    assert "updates=gv.ClipValue(0.001)" in finding.fix
    small = [], pytest.approx([1e-3, 1e-3], rel=1e-3)
    assert trained(lambda x: (x.backward(), x.step()), optimizer=adam, lr=1e-3) == small
    assert (
        trained(lambda x: (x.attach(updates=gv.ClipValue(1e-3)), x.backward(), x.step()), optimizer=adam)
        == small
    )


normalizer, kept = 4.0, []
HEALTHY = {
    "a constant named like a norm": with_hook_on_loss(lambda g: g / normalizer),
    "a function of gv.hook with that constant": lambda x: (
        gv.hook(lambda g: g / normalizer, x.loss()).backward(),
        x.step(),
    ),
    "a logged norm and a fixed factor": with_hook_on_loss(lambda g: (g.norm().item(), g / 2)[1]),
    "a clamp that is logged": with_hook(lambda g: kept.append((g.clamp(-1, 1) != g).sum().item())),
    "a clamp that is kept": with_hook(lambda g: kept.append(g.clamp(min=0))),
    "a fixed factor under a scaler": with_scaled_hook(lambda g, _: g / normalizer**8),
    "a limit that has the scale in it": with_scaled_hook(lambda g, _: g.clamp(-65536, 65536)),
    "a clip with no gradient to clip": lambda x: (x.backward(), x.optimizer.zero_grad(), x.clip(), x.step()),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_hook_or_a_clip_is_judged_by_what_it_does(name):
    assert "ineffective-clip" not in [finding.kind for finding in trained(HEALTHY[name])[0]]


def test_a_clip_after_each_micro_batch_that_never_acts_is_a_note():
    with gv.doctor() as report:
        loop = Loop()
        for part in PARTS:
            loop.backward(part)
            loop.clip(100)
        loop.step()
    assert not report.findings
    assert any("after each micro-batch" in note for note in report.notes)


def descend(optimizer, dtype=torch.float32, start=0.0, spoil=None, guard=None):
    """The findings of a run towards `start + 1`, and whether it has come nearer. `spoil` is one step's gradient."""
    with gv.doctor() as report:
        w = nn.Parameter(torch.full((2,), start, dtype=dtype))
        optimizer = optimizer([w])
        for step in range(8):
            optimizer.zero_grad()
            is_spoilt = spoil is not None and step == 0
            ((w[0].float() - start - 1).abs() * (spoil if is_spoilt and spoil > 0 else 1)).backward()
            if is_spoilt and math.isnan(spoil):
                with watching.unwatched():  # As from another rank.
                    w.grad[0] = spoil
            if guard is None or guard(w):
                optimizer.step()
    return [x for x in report.findings if x.kind == "bad-update"], 0.5 < w[0].item() - start < 1.5 and w[
        1
    ] == start


def attached(optimizer, rule):
    gv.attach(optimizer, grads=rule)
    return optimizer


def adam(weights, lr=0.125, **options):
    return torch.optim.Adam(weights, lr, **options)


def sgd(weights, lr=0.125):
    return torch.optim.SGD(weights, lr)


# The arguments of a bad run, and for words of its fix, those that change.
UPDATES = {
    "a gradient from elsewhere": (
        dict(optimizer=sgd, spoil=math.nan),
        {
            "isfinite": dict(guard=lambda w: w.grad.isfinite().all()),
            "gv.SkipNonFinite()": dict(optimizer=lambda w: attached(sgd(w), gv.SkipNonFinite())),
        },
    ),
    "an overflow of the state": (
        dict(optimizer=adam, spoil=1e24),
        {
            "clip_grad_norm_": dict(guard=lambda w: (clip_grad_norm_([w], 1.0), True)),
            "gv.ClipNorm(1.0)": dict(optimizer=lambda w: attached(adam(w), gv.ClipNorm(1.0))),
        },
    ),
    "an overflow of the update": (
        dict(optimizer=lambda w: sgd(w, 1e38), spoil=4.0),
        {"Lower the learning rate": dict(optimizer=sgd)},
    ),
    "an eps of zero": (
        dict(optimizer=lambda w: adam(w, eps=0.0)),
        {"an eps above zero": dict(optimizer=adam)},
    ),
    "float16": (dict(optimizer=adam, dtype=torch.float16), {"in float32": dict(dtype=torch.float32)}),
    "a very large weight": (dict(optimizer=adam, start=1e7), {"bring these weights near 1": dict(start=1.0)}),
    "a large weight": (
        dict(optimizer=lambda w: adam(w, 1e-3), start=1e5),
        {"Raise the learning rate": dict(optimizer=adam)},
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_bad_update_is_named_and_each_fix_lets_the_run_learn(name):
    faulty, cures = UPDATES[name]
    (finding,), has_learnt = descend(**faulty)
    assert not has_learnt
    for advice, changes in cures.items():
        assert advice in finding.fix
        assert descend(**faulty | changes) == ([], True)
