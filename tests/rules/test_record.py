"""`Record` in every place, against plain float64 norms."""

import contextlib
import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gradvalve as gv
from gradvalve import kernels
from gradvalve.engine.stats import counts_restored
from gradvalve.optim import LR, Adam, Chain, Route
from tests.oracles import norm
from tests.places import PLACES, give_gradients, leaves_like
from tests.rules.test_contract import gradients
from tests.standin.graphs import captured
from tests.waiting import no_waiting

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*too small for")
both_kinds = pytest.mark.parametrize("per_tensor", [False, True])


def assert_rows(record, expected, rtol=1e-5):
    expected = torch.tensor(expected, dtype=torch.float64, device="cpu")
    assert_close(record.norms, expected, rtol=rtol, atol=0, equal_nan=True)


def row_of(tensors, per_tensor):
    return [norm([tensor]) for tensor in tensors] if per_tensor else norm(tensors)


def on_kernel(is_reference):
    return kernels.forced("reference") if is_reference else contextlib.nullcontext()


@settings(max_examples=15)
@given(tensors=gradients(), per_tensor=st.booleans(), reference=st.booleans())
def test_every_place_adds_the_true_row(tensors, per_tensor, reference):
    record = gv.Record(per_tensor=per_tensor)
    with on_kernel(reference):
        for place in PLACES.values():
            assert_close(list(place(record, tensors)), tensors, rtol=0, atol=0, equal_nan=True)
    assert_rows(record, [row_of(tensors, per_tensor)] * len(PLACES), rtol=2e-6)
    assert (record.stats.calls, record.stats.acted) == (len(PLACES), 0)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_between_other_rules_it_changes_no_bit_and_no_count(dtype, reference):
    tensors = [torch.randn(200).to(dtype), torch.randn(3, 4).to(dtype)]
    for place in PLACES.values():
        record, clip = gv.Record(), gv.ClipValue(0.3)
        with on_kernel(reference):
            expected = place([gv.Scale(0.3), gv.ClipValue(0.3), gv.Scale(1.7)], tensors)
            found = place([gv.Scale(0.3), clip, record, gv.Scale(1.7)], tensors)
        assert all(map(torch.equal, found, expected))
        assert clip.stats.calls == 1
        assert_rows(record, [norm([(0.3 * t.float()).clamp(-0.3, 0.3) for t in tensors])], rtol=1e-2)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_optimizer_takes_the_same_steps(dtype, reference):
    def trained(record):
        torch.manual_seed(0)
        weights = [torch.randn(300).to(dtype).requires_grad_() for _ in range(3)]
        clipped = Chain(weights[:1], record, Adam(), record, LR(0.1), record, gv.ClipValue(0.03), record)
        optimizers = clipped, Chain(weights[1:2], Adam(), LR(0.1), record), torch.optim.Adam(weights[2:], 0.7)
        if record:
            places = dict.fromkeys(("grads", "updates", "weights"), record)
            gv.attach(optimizers[2], **places, state={"exp_avg": record})
        for _ in range(3):
            give_gradients(weights, list(map(torch.randn_like, weights)))
            for optimizer in optimizers:
                optimizer.step()
        return weights

    with on_kernel(reference):
        assert all(map(torch.equal, trained([record := gv.Record()]), trained([])))
    assert len(record.norms) == 27


def test_it_may_come_before_skipping_and_then_keeps_the_skipped_step():
    before, after, weights = gv.Record(), gv.Record(), gv.Record()
    optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)], 1.0)
    gv.attach(optimizer, grads=[before, gv.SkipNonFinite(), after], weights=weights)
    for value in (2.0, math.inf, 3.0):
        weight.grad = torch.tensor([value])
        optimizer.step()
    assert_rows(before, [2, math.inf, 3])
    assert_rows(after, [2, 3])
    assert_rows(weights, [2, 5])


@pytest.mark.parametrize("create_graph", [False, True])
def test_under_a_loss_scale_it_keeps_the_true_norm_and_the_scaled_bits(create_graph):
    record, x, gradient = gv.Record(), torch.ones(99, requires_grad=True), torch.randn(99)
    with gv.loss_scale(3.7):
        y = gv.hook(record, x)
    (found,) = torch.autograd.grad(y, x, gradient.requires_grad_(), create_graph=create_graph)
    assert torch.equal(found, gradient)
    assert_rows(record, [norm([gradient]) / 3.7])
    assert not record.norms.requires_grad


def test_a_tensor_of_a_hook_keeps_its_column():
    record, (a, b, c) = gv.Record(per_tensor=True), leaves_like(torch.ones(3, 1))
    for tree in [(a, b, c), (a, b.detach(), c), (a, None, c), (a, a, c)]:
        first, _, last, *others = gv.hook(record, (*tree, "name", torch.arange(2), b * 1))
        (2 * first + 3 * last).backward()
        assert others[0] == "name"
    assert_rows(record, [[2, 0, 3, 0]] * 4)


def test_a_none_in_a_call_keeps_its_column():
    record = gv.Record(per_tensor=True)
    assert record({"a": None, "b": torch.tensor(2.0)}) == {"a": None, "b": 2}
    assert record({"a": torch.tensor(3.0), "b": None}) == {"a": 3, "b": None}
    assert_rows(record, [[0, 2], [3, 0]])


def test_calls_with_different_numbers_of_tensors_are_padded_with_a_warning():
    record = gv.Record(per_tensor=True)
    record(torch.tensor(1.0)), record([torch.tensor(2.0), torch.tensor(3.0)])
    with pytest.warns(RuntimeWarning, match="from 1 to 2 tensors"):
        assert_rows(record, [[1, 0], [2, 3]])


def step_with(optimizers, weights, values):
    for weight, value in zip(weights, values, strict=True):
        weight.grad = value and torch.full_like(weight, value)
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("place", ["grads", "updates", "chain", "route"])
def test_a_parameter_keeps_its_column(place):
    record, weights = gv.Record(per_tensor=True), leaves_like(torch.ones(4, 1))
    if place in ("chain", "route"):
        optimizer = Chain(weights[:3], record if place == "chain" else Route(lambda _: True, record), LR(1))
    else:
        gv.attach(optimizer := torch.optim.SGD(weights[:3], 1.0), **{place: record})
    step_with([optimizer], weights, [None, 2, None, None])
    step_with([optimizer], weights, [1, None, 3, None])
    optimizer.add_param_group({"params": weights[3:]})
    step_with([optimizer], weights, [1, None, 3, 4])
    assert_rows(record, [[0, 2, 0, 0], [1, 0, 3, 0], [1, 0, 3, 4]])


def test_several_optimizers_take_turns_in_the_columns():
    total, each, updates = gv.Record(), gv.Record(per_tensor=True), gv.Record(per_tensor=True)
    weights = leaves_like(torch.ones(3, 1))
    optimizers = [torch.optim.SGD(weights[:2], 1.0), torch.optim.SGD(weights[2:], 1.0)]
    with pytest.raises(ValueError, match="per_tensor=True"):
        gv.attach(optimizers, updates=total)
    gv.attach(optimizers, grads=[total, each], updates=updates)
    step_with(optimizers, weights, [1, 2, 2])
    step_with(optimizers, weights, [None, 3, 4])
    assert_rows(total, [3, 5])
    assert_rows(each, [[1, 2, 2, 0], [0, 4, 3, 0]])
    assert_rows(updates, [[1, 0, 2, 0], [0, 2, 0, 0], [0, 0, 3, 0], [0, 4, 0, 0]])


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("is_cell", [False, True])
def test_a_row_for_each_timestep_from_the_last(kind, is_cell):
    seen = {"gate_grad": [], "state_grad": []}
    records = {"gate_grad": gv.Record(), "state_grad": gv.Record(per_tensor=True)}

    class Note(gv.Rule):
        def __init__(self, place):
            self.place = place

        def apply(self, tensors, context):
            seen[self.place].append(row_of(tensors, self.place == "state_grad"))
            return tensors

    for rules in (records, {place: Note(place) for place in seen}):
        torch.manual_seed(0)
        layer, xs = getattr(gv.nn, kind + "Cell" * is_cell)(2, 3, **rules), torch.randn(4, 2, 2)
        state = None
        for x in xs if is_cell else ():
            state = layer(x, state)
        (state[0] if is_cell else layer(xs)[0][-1]).sum().backward()
    for place, record in records.items():
        assert len(seen[place]) == 4
        assert_rows(record, seen[place])


@settings(max_examples=20)
@given(keep=st.sampled_from([1, 3, 70]), sizes=st.lists(st.sampled_from([0, 1, 2, 66, 150]), max_size=4))
def test_only_the_latest_rows_are_held(keep, sizes):
    """Rows come one at a time, as from a rule, and then all at once, as from a loop."""
    record, values = gv.Record(keep=keep), []
    tally = record._tally
    for size in sizes:
        new = torch.rand(2, size)
        values += new.flatten().tolist()
        for one in new[0]:
            tally.add(1, False, one)
        tally.add_each(1, torch.zeros(size, dtype=torch.bool), new[1])
        new.zero_()
        assert sum(block.untyped_storage().nbytes() for block in tally._blocks) <= 3 * keep * new.itemsize
    assert_rows(record, values[-keep:], rtol=0)
    assert record.stats.calls == len(values)


def test_many_steps_of_many_tensors_at_once():
    record, rows = gv.Record(per_tensor=True), torch.rand(5, 3, 2)
    record._tally.add_each(1, torch.zeros(5, 3, dtype=torch.bool), rows)
    assert_rows(record, rows.view(15, 2).tolist(), rtol=0)


@both_kinds
def test_reset_copies_and_restoring(per_tensor):
    record, rows = gv.Record(per_tensor=per_tensor, keep=2), lambda *x: [[v] if per_tensor else v for v in x]
    for value in (1.0, 2.0, 3.0):
        record(torch.tensor(value))
    with counts_restored():
        record(torch.tensor(9.0))
    record.norms.zero_()
    for other in (copy.deepcopy(record), pickle.loads(pickle.dumps(record))):
        assert_rows(other, rows(2, 3))
        other(torch.tensor(4.0))
        assert_rows(other, rows(3, 4))
        assert (other.stats.calls, repr(other)) == (4, f"Record(per_tensor={per_tensor}, keep=2)")
    assert_rows(record, rows(2, 3))
    record.reset_stats()
    assert (record.norms.shape, record.stats.calls) == ((0, 0) if per_tensor else (0,), 0)


def test_a_subclass_keeps_rows():
    class Named(gv.Record):
        pass

    record = Named(per_tensor=True)
    for place in PLACES.values():
        place(record, [torch.tensor([3.0, 4.0]), torch.tensor(2.0)])
    assert_rows(record, [[5, 2]] * len(PLACES))


@pytest.mark.parametrize(("keep", "error"), [(0, ValueError), (1.5, TypeError), (None, TypeError)])
def test_a_bad_keep_is_refused(keep, error):
    with pytest.raises(error, match="Record's keep"):
        gv.Record(keep=keep)


@pytest.mark.accelerator
@both_kinds
def test_it_waits_for_no_device(per_tensor, device):
    record, tensors = gv.Record(per_tensor=per_tensor), [torch.randn(3), torch.randn(2, 2)]
    weights = leaves_like([*tensors, tensors[0]])
    gv.attach(optimizer := torch.optim.SGD(weights), grads=record)
    give_gradients(weights[1:], tensors[::-1])
    with no_waiting(device):
        for _ in range(70):
            optimizer.step()
        record._tally.add_each(1, torch.zeros(2, dtype=torch.bool), torch.ones((2, 3) if per_tensor else 2))
    assert len(record.norms) == 72


@pytest.mark.accelerator
def test_rows_from_several_devices_stay_in_order():
    record = gv.Record()
    for value in range(4):
        record(torch.tensor(float(value)).cpu() if value % 2 else torch.tensor(float(value)))
    assert_rows(record, [0, 1, 2, 3])


@pytest.mark.accelerator
@pytest.mark.parametrize("place", ["call", "hook", "grads", "chain"])
def test_a_cuda_graph_is_refused(place, device):
    record, tensors = gv.Record(), [torch.ones(2)]
    with pytest.raises(RuntimeError, match="A Record cannot be captured.*replay"):
        captured(lambda: PLACES[place](record, tensors), device)
    assert not len(record.norms)
