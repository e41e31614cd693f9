"""With no rule, or one that never acts, the layers are torch.nn's."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import PackedSequence

import gradvalve as gv

from .cases import Case, assert_same, make, pack, widest

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = ["LSTM", "GRU", "RNN"]
CELLS = ["LSTMCell", "GRUCell", "RNNCell"]


def pair(name, *args, **options):
    torch.manual_seed(1)
    theirs = getattr(torch.nn, name)(*args, **options)
    torch.manual_seed(1)
    return getattr(gv.nn, name)(*args, **options, gate_grad=gv.ClipValue(1e9)), theirs


def leaves(result):
    if isinstance(result, PackedSequence):
        return [part for part in result if part is not None]
    return (
        [result] if isinstance(result, torch.Tensor) else [leaf for part in result for leaf in leaves(part)]
    )


def assert_same_call(ours, theirs, *arguments, **tolerances):
    outcomes = []
    for module in (ours, theirs):
        torch.manual_seed(2)
        results = leaves(module(*arguments))
        loss = sum(result.sin().sum() for result in results if result.is_floating_point())
        grads = torch.autograd.grad(loss, [p for _, p in sorted(module.named_parameters())])
        outcomes.append([*results, *grads])
    torch.testing.assert_close(*outcomes, **tolerances)


@pytest.mark.parametrize("lengths", [None, [5, 3, 3, 1], [2, 5, 1]])
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.needs("float64"))]
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (name, options)
        for name in LAYERS
        for options in ({}, {"bias": False, "num_layers": 3, "bidirectional": True})
    ]
    + [("LSTM", {"proj_size": 3, "num_layers": 2, "bidirectional": True}), ("RNN", {"nonlinearity": "relu"})],
)
def test_outputs_and_gradients(kernel, name, options, dtype, lengths):
    ours, theirs = pair(name, 4, 19, dtype=dtype, **options)
    case = Case(theirs, lengths=lengths)
    assert_same(case.run(ours), case.run(theirs))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("form", ["batched", "unbatched", "strided", "expanded", "sorted", "no samples"])
def test_calling_forms_with_dropout(kernel, name, batch_first, form):
    ours, theirs = pair(
        name, 4, 5, 2, batch_first=batch_first, dropout=0.3, bidirectional=True, dtype=torch.float64
    )
    x = torch.randn(6, 3, 8, dtype=torch.float64)
    x = {
        "batched": x[..., :4].contiguous(),
        "unbatched": x[:, 0, :4],
        "strided": x[..., ::2].transpose(0, 1),
        "expanded": x[:1, :1, :1].expand(6, 3, 4),
        "sorted": pack([x[:, 0, :4], x[:2, 1, :4]]),
        "no samples": x[:0, :, :4] if batch_first else x[:, :0, :4],
    }[form]
    assert_same_call(ours, theirs, x)
    state = theirs(x)[1]
    state = tuple(part.detach() for part in state) if name == "LSTM" else state.detach()
    assert_same_call(ours.eval(), theirs.eval(), x, state)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(leaves(ours(x, hx=state)), leaves(theirs(x, hx=state)))


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("shape", [(4,), (3, 4), (0, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_cells(kernel, name, shape, bias):
    ours, theirs = pair(name, 4, 5, bias)
    x, h = torch.randn(shape), torch.randn(*shape[:-1], 5)
    assert_same_call(ours, theirs, x)
    assert_same_call(ours, theirs, x, (h, h) if name == "LSTMCell" else h)


@pytest.mark.parametrize("name", LAYERS + CELLS)
def test_initialisation_state_dict_and_copies(name):
    ours, theirs = pair(name, 4, 5)
    assert isinstance(ours, type(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == f"{name}(4, 5, gate_grad={ours.gate_grad!r})"
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for clone in (
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        torch.load(file, weights_only=False),
    ):
        assert_same_call(clone, theirs, torch.randn(3, 4))
        assert clone.gate_grad.stats.calls > 0 == ours.gate_grad.stats.calls


def test_peepholes_leave_the_other_initial_weights_alone():
    _, theirs = pair("LSTM", 4, 5, 2, bidirectional=True)
    torch.manual_seed(1)
    ours = gv.nn.LSTM(4, 5, 2, bidirectional=True, peephole=True)
    extra = {name: value for name, value in ours.state_dict().items() if name not in theirs.state_dict()}
    assert [value.shape for value in extra.values()] == [(3, 5)] * 4
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict() | extra, rtol=0, atol=0)


def test_a_layer_made_on_the_meta_device_works_there_and_afterwards(device):
    with torch.device("meta"):
        layer = gv.nn.LSTM(4, 5, peephole=True, gate_grad=gv.ClipValue(1))
        assert layer(torch.ones(3, 2, 4))[0].shape == (3, 2, 5)
    layer.to_empty(device=device).reset_parameters()
    layer(torch.ones(3, 2, 4))[0].sum().backward()
    assert layer.weight_peephole_l0.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        torch.nn.utils.weight_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_parametrizations_follow_training(kernel, name, change):
    modules = pair(name, 4, 5, dtype=widest())
    x = torch.randn(3, 2, 4, dtype=widest())
    for module in modules:
        torch.manual_seed(3)
        change(module, "weight_hh_l0")
        module(x)[0].sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    assert_same_call(*modules, x)


@pytest.mark.parametrize("name", LAYERS + CELLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_the_float32_result_rounded(kernel, name, dtype):
    ours, theirs = pair(name, 4, 5, dtype=dtype)
    x = torch.randn(20, 4, dtype=dtype)
    with gv.loss_scale(1):
        found, expected = leaves(ours(x))[0], leaves(theirs.float()(x.float()))[0]
    torch.testing.assert_close(found, expected.to(dtype))
    grads = [
        torch.autograd.grad(y.sum(), next(m.parameters()))[0] for y, m in ((found, ours), (expected, theirs))
    ]
    torch.testing.assert_close(grads[0], grads[1].to(dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", LAYERS + CELLS)
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_dtypes(kernel, name, input_dtype):
    ours, theirs = pair(name, 4, 5)
    x = torch.randn(3, 4, dtype=input_dtype)
    if name == "LSTM" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        with torch.autocast("cpu", torch.bfloat16):  # nn.LSTM raises on such a processor.
            found = leaves(ours(x))
        torch.testing.assert_close(found, [y.bfloat16() for y in leaves(theirs(x.float()))])
    else:
        with torch.autocast("cpu", torch.bfloat16):
            assert_same_call(ours, theirs, x, rtol=0.05, atol=0.05)


def other_dtype():
    return torch.float64 if widest() == torch.float64 else torch.float16


def wrong_layer_calls(name):
    def state(*shape, **options):
        return (torch.ones(shape, **options),) * 2 if name == "LSTM" else torch.ones(shape, **options)

    x = torch.ones(3, 2, 4)
    yield from [
        (torch.ones(4),),
        (torch.ones(1, 3, 2, 4),),
        (torch.ones(3, 2, 7),),
        (x.to(other_dtype()),),
        (x.long(),),
    ]
    yield from [(x[:0],), (x, state(2, 5)), (x[0], state(1, 1, 5)), (x, state(1, 3, 5)), (x, state(2, 2, 5))]
    yield from [(x, state(1, 2, 6)), (x[0], state(2, 5)), (x, state(1, 2, 5, dtype=other_dtype()))]
    yield (x, torch.ones(1, 2, 5) if name == "LSTM" else (torch.ones(1, 2, 5),) * 2)
    if name != "LSTM":
        yield from [(pack([torch.ones(3, 7)]),), (pack([x[0]]), state(1, 2, 5))]


def wrong_cell_calls(name):
    def state(*shape):
        return (torch.ones(shape),) * 2 if name == "LSTMCell" else torch.ones(shape)

    x = torch.ones(2, 4)
    yield from [(torch.ones(()),), (x[None],), (torch.ones(2, 7),), (x.to(other_dtype()),)]
    yield from [(x, state(3, 5)), (x, state(2, 6)), (x, state(1, 2, 5))]


@pytest.mark.parametrize("name", LAYERS + CELLS)
def test_wrong_calls_raise_torchs_errors(name):
    ours, theirs = pair(name, 4, 5)
    for arguments in (wrong_layer_calls if name in LAYERS else wrong_cell_calls)(name):
        with pytest.raises(Exception) as expected:
            theirs(*arguments)
        with pytest.raises(expected.type) as found:
            ours(*arguments)
        assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("sizes", [[2, 3], [3, 3], [2, 2], [6, -1], [], [0]])
def test_a_packed_sequence_that_contradicts_itself_is_refused(kernel, sizes):
    packed = PackedSequence(torch.ones(5, 4), torch.tensor(sizes, dtype=torch.int64, device="cpu"))
    with pytest.raises(RuntimeError):
        gv.nn.LSTM(4, 5, gate_grad=gv.ClipValue(1))(packed)


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_may_be_changed_in_place(kernel, name):
    ours, theirs = pair(name, 4, 5)
    x = torch.randn(3, 2, 4)
    ours(x)[0].relu_().sum().backward()
    theirs(x)[0].relu().sum().backward()
    torch.testing.assert_close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad)


@pytest.mark.parametrize("kind", ["LSTM", "peephole", "GRU"])
def test_decoding_step_by_step_gives_the_whole_sequence(kind):
    layer, x, state = (
        make(kind, batch_first=True, gate_grad=gv.ClipValue(1)),
        torch.randn(2, 3, 4, dtype=widest()),
        None,
    )
    with torch.no_grad():
        for step, expected in zip(x.split(1, 1), layer(x)[0].split(1, 1), strict=True):
            found, state = layer(step, state)
            torch.testing.assert_close(found, expected)


def test_convert_keeps_the_objects_and_adds_the_rules():
    shared = torch.nn.LSTM(4, 5)
    model = torch.nn.ModuleDict({name: getattr(torch.nn, name)(4, 5) for name in LAYERS + CELLS})
    model["again"] = torch.nn.Sequential(shared, shared)
    model["ours"] = gv.nn.GRU(4, 5, state_grad=(kept := gv.ClipNorm(1)))
    parametrizations.weight_norm(model["GRU"], "weight_hh_l0")
    original, parameters, rule = copy.deepcopy(model), list(model.parameters()), gv.ClipValue(1e9)
    assert gv.nn.convert(model.eval(), gate_grad=rule) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    assert (type(shared), model["ours"].gate_grad, model["ours"].state_grad) == (gv.nn.LSTM, rule, kept)
    for name in LAYERS + CELLS:
        calls = rule.stats.calls
        assert_same_call(model[name], original[name], torch.randn(3, 4))
        assert isinstance(model[name], getattr(gv.nn, name))
        assert rule.stats.calls > calls
    assert type(parametrize.remove_parametrizations(model["GRU"], "weight_hh_l0")) is gv.nn.GRU


def test_convert_changes_nothing_if_it_cannot_change_everything():
    class Custom(torch.nn.GRU):
        pass

    model = torch.nn.ModuleDict({"first": torch.nn.LSTM(2, 3), "second": Custom(2, 3)})
    with pytest.raises(TypeError, match="second, a Custom"):
        gv.nn.convert(model, gate_grad=gv.ClipValue(1))
    with pytest.raises(TypeError, match="gate_grad takes a rule"):
        gv.nn.convert(model["first"], gate_grad=10)
    assert type(model["first"]) is torch.nn.LSTM
    with pytest.warns(UserWarning, match="no recurrent layer"):
        gv.nn.convert(torch.nn.Linear(2, 3))


def test_the_output_can_be_detached_in_place():
    assert not gv.nn.GRU(3, 4)(torch.ones(5, 2, 3))[0].detach_().requires_grad


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_a_cell_can_skip_its_initialisation(name):
    cell = torch.nn.utils.skip_init(getattr(gv.nn, name), 3, 4, gate_grad=gv.ClipValue(1))
    assert cell.weight_hh.is_cpu and cell.gate_grad.limit == 1
