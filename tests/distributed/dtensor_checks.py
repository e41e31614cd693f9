"""Checks of rules on DTensors in every layout. Each runs on all ranks, against plain tensors."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Momentum, WeightDecay
from tests.compatibility.features import Halve, whole
from tests.oracles import ADAPTIVE, STATELESS

ALIKE = ("value-one-side", "value-tensor", "norm-tensor", "auto-100", "z-uncapped", "normalize-each")
RULES = {name: make for name, (make, _) in (STATELESS | ADAPTIVE).items() if name not in ALIKE} | {
    "context-norm": Halve,
    "function": lambda: lambda tensors: [tensor.clamp(-1, 1) * 2 for tensor in tensors],
    "norm-columns": lambda: gv.ClipNorm(1, dim=0, per_tensor=True),
}


@functools.cache
def meshes():
    size = dist.get_world_size()
    line, grid = (
        init_device_mesh("cpu", (size,)),
        init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("a", "b")),
    )
    return line, grid, grid["a"]


def layouts():
    """(shape, mesh, the weight's placements, the gradient's)"""
    line, grid, part = meshes()
    return [
        ((5, 3), line, [Shard(0)], [Shard(0)]),
        ((3,), None, None, None),
        ((1, 5), line, [Shard(0)], [Shard(0)]),  # Empty on all ranks but the first.
        ((4, 3), part, [Shard(1)], [Shard(1)]),
        ((2, 3), line, [Replicate()], [Replicate()]),
        ((3,), line, [Replicate()], [Partial()]),
        ((), line, [Replicate()], [Partial("avg")]),
        ((3, 5), grid, [Shard(1), Shard(0)], [Shard(1), Shard(0)]),
        ((3, 2), grid, [Replicate(), Shard(0)], [Partial(), Shard(0)]),
    ]


def spread(tensor, mesh, placements):
    """Without communication. A pending sum has large terms that cancel."""
    if mesh is None:
        return tensor.clone()
    settled = [Replicate() if placement.is_partial() else placement for placement in placements]
    part = distribute_tensor(tensor.clone(), mesh, settled, src_data_rank=None).to_local()
    for placement, size, position in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_partial():
            part = part / (size if placement.reduce_op == "sum" else 1) + (-1) ** position * 4
    return DTensor.from_local(part, mesh, placements, shape=tensor.shape, stride=tensor.stride())


class Twins:
    """The same parameters twice: spread over the ranks, and whole."""

    def __init__(self, chosen=None, dtype=torch.float64):
        self.layouts = chosen or layouts()
        self.plain = [torch.randn(shape, dtype=dtype).requires_grad_() for shape, *_ in self.layouts]
        pairs = zip(self.plain, self.layouts, strict=True)
        self.sharded = [spread(w.detach(), mesh, own).requires_grad_() for w, (_, mesh, own, _) in pairs]

    def gradients(self, size=1.0):
        plain = [size * torch.randn_like(weight) for weight in self.plain]
        pairs = zip(plain, self.layouts, strict=True)
        return [spread(g, mesh, placements) for g, (_, mesh, _, placements) in pairs], plain

    def give_gradients(self, size=1.0):
        sharded, plain = self.gradients(size)
        for weight, gradient in zip(self.sharded + self.plain, sharded + plain, strict=True):
            weight.grad = gradient

    def train(self, build, steps=4):
        optimizers = build(self.sharded), build(self.plain)
        for step in range(steps):
            self.give_gradients([1, 0.05, 2, 9][step % 4])
            for optimizer in optimizers:
                optimizer.step()
        assert_same(self.sharded, self.plain)
        assert [getattr(w, "placements", None) for w in self.sharded] == [
            own and tuple(own) for _, _, own, _ in self.layouts
        ]


def assert_same(sharded, plain):
    torch.testing.assert_close([whole(tensor.detach()) for tensor in sharded], [t.detach() for t in plain])


def attached(weights, kind=torch.optim.SGD, options=None, **rules):
    optimizer = kind(weights, 0.1, foreach=False, **({"momentum": 0.5} if options is None else options))
    gv.attach(optimizer, **rules)
    return optimizer


def steps_for(name):
    """A rule with no memory has shown all it does after a few."""
    return 20 if name in ("auto-window", "z", "adagc") else 3


def at_attach(name):
    make = RULES[name]
    Twins().train(
        lambda w: attached(w, grads=make(), updates=make(), state={"momentum_buffer": make()}),
        steps_for(name),
    )


def in_chain(name):
    make = RULES[name]
    Twins().train(
        lambda w: Chain(w, make(), Momentum(0.5), WeightDecay(0.1), LR(0.1), make()), steps_for(name)
    )


def in_hook(name):
    for scale in (None, 4):
        twins, results = Twins(), []
        for weights, gradients in zip((twins.sharded, twins.plain), twins.gradients(3), strict=True):
            gv.set_loss_scale(scale)
            outputs = gv.hook(RULES[name](), weights)
            gv.set_loss_scale(None)
            results.append(torch.autograd.grad(outputs, weights, gradients))
        assert_same(*results)


def called_on_tensors():
    for rule in (gv.ClipNorm(1), gv.ClipValue(0.5), gv.ClipRMS(0.1), Halve()):
        assert_same(*map(rule, Twins().gradients()))


def recorded_norms_are_global():
    for per_tensor in (False, True):
        twins, records = Twins(), [gv.Record(per_tensor=per_tensor) for _ in range(2)]
        for record, weights, gradients in zip(
            records, (twins.sharded, twins.plain), twins.gradients(), strict=True
        ):
            torch.autograd.grad(gv.hook(record, weights), weights, gradients)
            record([None, *gradients[1:]])
            for weight, gradient in list(zip(weights, gradients, strict=True))[1:]:
                weight.grad = gradient
            optimizer = attached(weights, grads=record, updates=record, state={"momentum_buffer": record})
            gv.attach(optimizer, weights=record)
            optimizer.step()
            Chain(weights, Momentum(0.5), record, LR(0.1)).step()
        assert len(records[0].norms) == 7
        torch.testing.assert_close(records[0].norms, records[1].norms)


def adam():
    rules = {"grads": gv.ClipNorm(2), "updates": gv.ClipNorm(0.3), "state": {"exp_avg": gv.ClipValue(0.1)}}
    Twins().train(lambda weights: attached(weights, torch.optim.AdamW, {}, **rules))
    Twins().train(lambda weights: Chain(weights, Adam(amsgrad=True), gv.ClipRMS(0.5), LR(0.1)))


def joint_rows():
    line, grid, _ = meshes()
    chosen = [
        ((5, 3), line, [Shard(0)], [Shard(0)]),
        ((5, 2), None, None, None),
        ((5, 4), grid, [Shard(1), Shard(0)], [Shard(1), Shard(0)]),
    ]
    Twins(chosen).train(lambda weights: attached(weights, grads=gv.ClipNorm(2, dim=-1)))


def gradient_placed_unlike_its_weight():
    line = meshes()[0]
    chosen = [((5, 3), line, [Shard(0)], [other]) for other in (Replicate(), Partial(), Shard(1))]
    Twins(chosen).train(lambda weights: Chain(weights, gv.AGC(0.3), gv.ClipNorm(1), Adam(), LR(0.1)))
    Twins(chosen).train(lambda weights: attached(weights, options={}, grads=[gv.AGC(0.3), gv.ClipNorm(1)]))


def other_dtypes():
    line = meshes()[0]
    chosen = [(shape, line, [Shard(0)], [Shard(0)]) for shape in ((5, 3), (1, 4))]
    for dtype in (torch.float32, torch.bfloat16, torch.complex64):
        twins = Twins(chosen, dtype)
        twins.train(lambda w: Chain(w, gv.ClipNorm(2), gv.ClipNorm(3, ord=1), gv.ClipValue(0.2), LR(0.5)))


def clip_functions():
    for order in (2, 1, 3, math.inf):
        twins = Twins()
        twins.give_gradients()
        found = gv.clip_grad_norm_(twins.sharded, 0.5, order)
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, torch.nn.utils.clip_grad_norm_(twins.plain, 0.5, order))
        gv.clip_grad_value_(twins.sharded, 0.01)
        torch.nn.utils.clip_grad_value_(twins.plain, 0.01)
        assert_same([w.grad for w in twins.sharded], [w.grad for w in twins.plain])


def huge_gradients():
    twins = Twins(layouts()[:5], torch.float32)
    twins.give_gradients(1e30)
    torch.testing.assert_close(gv.clip_grad_norm_(twins.sharded, 1), gv.clip_grad_norm_(twins.plain, 1))
    assert_same([w.grad for w in twins.sharded], [w.grad for w in twins.plain])


class Collectives(TorchDispatchMode):
    """Counts them, those inside DTensor's operations too."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = operation.name()
        self.count += "c10d" in name and any(
            word in name for word in ("gather", "reduce", "all", "broadcast")
        )
        return operation(*args, **(kwargs or {}))


def count_collectives():
    """Meshes over the same ranks may share one."""
    sharded = [entry for entry in layouts() if entry[2] == entry[3]]
    for copies in (1, 7):
        for chosen, expected in ((sharded[:3], 1), (sharded, 3), ([sharded[1], sharded[4]], 0)):
            twins = Twins(chosen * copies)
            for step, norms in [
                (functools.partial(gv.clip_grad_norm_, twins.sharded, 1), 1),
                (attached(twins.sharded, grads=gv.ZClip()).step, 1),
                (attached(twins.sharded, updates=gv.ClipNorm(1, per_tensor=True)).step, 1),
                (attached(twins.sharded, grads=gv.ClipValue(1), updates=gv.ClipValue(1)).step, 0),
                (Chain(twins.sharded, gv.SkipNonFinite(), gv.AdaGC(), Adam(), LR(0.1)).step, 2),
            ]:
                twins.give_gradients()
                with Collectives() as seen:
                    step()
                assert min(expected, 1) * norms <= seen.count <= expected * norms, (
                    seen.count,
                    expected,
                    norms,
                )


def count_collectives_of_pending_sums():
    for copies in (1, 7):
        twins = Twins([layouts()[0], *[layouts()[5]] * copies])
        for optimizer in (
            attached(twins.sharded, grads=gv.ClipNorm(1e9)),
            attached(twins.sharded, grads=gv.ClipNorm(1)),
            Chain(twins.sharded, gv.ClipNorm(1), LR(0.1)),
        ):
            twins.give_gradients()
            with Collectives() as seen:
                optimizer.step()
            assert seen.count == 2, seen.count


def skipped_steps():
    last = dist.get_rank() == dist.get_world_size() - 1
    for build in (
        lambda weights, rule: attached(weights, grads=rule),
        lambda weights, rule: Chain(weights, rule, Adam(), LR(0.1)),
    ):
        twins, rule = Twins(), gv.SkipNonFinite(3)
        optimizers = build(twins.sharded, rule), build(twins.plain, gv.SkipNonFinite(3))
        # Which gradient is spoiled, on the last rank alone: a shard, a term of a sum, a shard on a 2-D mesh.
        for spoiled, value in [
            (None, 0),
            (3, math.nan),
            (5, math.inf),
            (None, 0),
            (7, math.nan),
            (3, -math.inf),
        ]:
            twins.give_gradients()
            if spoiled is not None:
                twins.plain[spoiled].grad.fill_(value)
                if last or (spoiled == 3 and meshes()[2].get_coordinate()[0] == 1):
                    twins.sharded[spoiled].grad.to_local().fill_(value)
            for optimizer in optimizers:
                optimizer.step()
        assert (rule.stats.calls, rule.stats.acted) == (6, 4)
        assert_same(twins.sharded, twins.plain)
        with pytest.raises(RuntimeError, match=r"3 steps in a row.*\[3\] of shape \[4, 3\]"):
            optimizers[0].step()


def unused_member_of_a_hooked_tree():
    twins, results = Twins(layouts()[:1] * 2), []
    for a, b in (twins.sharded, twins.plain):
        used, _ = gv.hook(lambda g: (g[0] + g[1] + 1, g[1]), (a, b))
        used.square().sum().backward()
        assert b.grad is None
        results.append([a.grad])
    assert_same(*results)


def surrogates():
    low = torch.tensor(-0.3, dtype=torch.float64)
    for function in (
        gv.round,
        gv.sign,
        lambda x: gv.clamp(x, -0.3, 0.4, grad="inward"),
        lambda x: gv.clamp(x, low, 0.4, grad=0.5),
        lambda x: gv.clamp(x, x.detach() * 0 - 0.3, 0.4, grad="zero"),
        lambda x: gv.clamp(x, max=x * x - 0.5),
        lambda x: gv.soft_clamp(x, -0.3, 0.4, softness=0.2),
        lambda x: gv.straight_through(x > 0, x.tanh()) + gv.stop_gradient(x),
    ):
        twins, results = Twins(), []
        for inputs, gradients in zip(twins.gradients(), twins.gradients(), strict=True):
            outputs = [function(x.requires_grad_()) for x in inputs]
            results.append([*outputs, *torch.autograd.grad(outputs, inputs, gradients)])
        assert_same(*results)


def compiled_hook():
    twins, results = Twins(layouts()[:5] + layouts()[7:8]), []
    for weights, gradients in zip((twins.sharded, twins.plain), twins.gradients(), strict=True):
        rules = [gv.ClipValue(1), gv.ClipNorm(2)]
        function = lambda weights, rules: gv.hook(rules, [gv.round(w) for w in weights])  # noqa: E731
        outputs = torch.compile(function, fullgraph=True, backend="aot_eager")(weights, rules)
        results.append(torch.autograd.grad(outputs, weights, gradients))
    assert_same(*results)


def refusals():
    weight = Twins(layouts()[:1]).sharded[0]
    with pytest.raises(RuntimeError, match="without create_graph"):
        torch.autograd.grad(gv.hook(gv.ClipNorm(1), weight).square().sum(), weight, create_graph=True)
    with pytest.raises(TypeError, match="Return the same kind"):
        gv.each(lambda tensor: tensor.full_tensor())(weight.detach())
    outside = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)], src_data_rank=None)
    if dist.get_rank():
        with pytest.raises(ValueError, match="mesh that leaves out this rank"):
            gv.ClipNorm(1)(outside)
    else:
        assert gv.ClipNorm(1)(outside).to_local().tolist() == [0.5] * 4


def older_fsdp_is_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        model = FullyShardedDataParallel(
            torch.nn.Linear(3, 3), device_id=torch.device("cpu"), use_orig_params=original
        )
        model(torch.ones(3)).sum().backward()
        for use in (
            lambda model: attached(model.parameters(), grads=gv.ClipNorm(1)),
            lambda model: Chain(model, gv.ClipNorm(1), LR(0.1)),
            lambda model: gv.clip_grad_norm_(model, 1),
        ):
            with pytest.raises(ValueError, match="fully_shard"):
                use(model)


def older_fsdp_after_the_rules():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for make in (
        lambda model: attached(model.parameters(), grads=gv.ClipNorm(0.1)),
        lambda model: Chain(model, gv.ClipNorm(0.1), LR(1)),
    ):
        optimizer = make(model := torch.nn.Linear(3, 3))
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        model(torch.ones(3)).sum().backward()
        before = [weight.detach().clone() for weight in model.parameters()]
        with pytest.raises(ValueError, match="fully_shard"):
            optimizer.step()
        assert all(map(torch.equal, model.parameters(), before))


def inside_zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Spanning(gv.Rule):
        def apply(self, tensors, context):
            return [tensor / context.norm(tensors) for tensor in tensors]

    def step(rule, in_chain):
        weights = [torch.zeros(4, requires_grad=True) for _ in range(2)]
        inner = (lambda groups, lr: Chain(groups, rule, LR(lr))) if in_chain else torch.optim.SGD
        optimizer = ZeroRedundancyOptimizer(weights, inner, lr=1.0)
        if not in_chain:
            gv.attach(optimizer.optim, grads=rule)
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
        return torch.cat(weights).tolist()

    for in_chain in (False, True):
        for rule in (gv.ClipValue(0.25), gv.ClipNorm(0.5, per_tensor=True), gv.each(lambda x: x / 4)):
            assert step(rule, in_chain) == [-0.25] * 8
        for rule in (
            gv.ClipNorm(0.1),
            gv.ZClip(),
            gv.AutoClip(),
            gv.AdaGC(),
            gv.SkipNonFinite(),
            gv.Normalize(),
        ):
            with pytest.raises(ValueError, match="Call gv.attach on the ZeroRedundancyOptimizer"):
                step(rule, in_chain)
        with (
            pytest.warns(RuntimeWarning, match="a rule of your own"),
            pytest.raises(ValueError, match="context.norm"),
        ):
            step(Spanning(), in_chain)
    overlapped = ZeroRedundancyOptimizer(
        [torch.zeros(4, requires_grad=True)], torch.optim.SGD, overlap_with_ddp=True
    )
    with pytest.raises(ValueError, match="overlap_with_ddp"):
        gv.attach(overlapped, grads=gv.ClipValue(1))


def inside_deepspeed():
    """DeepSpeed is known by the module that calls `step`, so a function that claims that module stands in for it."""
    step = eval("lambda optimizer: optimizer.step()", {"__name__": "deepspeed.runtime.zero.stage_1_and_2"})
    (weight := torch.zeros(2, requires_grad=True)).grad = torch.ones(2)
    step(Chain([weight], gv.ClipValue(0.5), LR(1)))
    for rule in (gv.ClipNorm(1), gv.ClipNorm(1, per_tensor=True), gv.AGC()):
        with pytest.raises(ValueError, match="DeepSpeed gives this optimizer only flat slices"):
            step(attached([weight], grads=rule))
    assert weight.tolist() == [-0.5, -0.5]


CHECKS = {
    **{f"attach-{name}": functools.partial(at_attach, name) for name in RULES},
    **{f"chain-{name}": functools.partial(in_chain, name) for name in RULES},
    **{f"hook-{name}": functools.partial(in_hook, name) for name in RULES if name not in ADAPTIVE},
} | {
    check.__name__: check
    for check in (
        called_on_tensors,
        recorded_norms_are_global,
        adam,
        joint_rows,
        gradient_placed_unlike_its_weight,
        other_dtypes,
        clip_functions,
        huge_gradients,
        count_collectives,
        count_collectives_of_pending_sums,
        skipped_steps,
        unused_member_of_a_hooked_tree,
        surrogates,
        compiled_hook,
        refusals,
        older_fsdp_is_refused,
        older_fsdp_after_the_rules,
        inside_zero_redundancy,
        inside_deepspeed,
    )
}
