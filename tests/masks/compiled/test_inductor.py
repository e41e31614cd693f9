"""The backend's options, and what a GPU needs of the compiled backward pass."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import gradvalve as gv
from benchmarks import force_field, transformer
from tests.masks.assertions import all_finite
from tests.masks.layers import BY_POSITION, BY_SAMPLE, SEQUENCE
from tests.waiting import no_waiting


def root_of_the_rest(x):
    return x.sqrt()[1:].sum()


def slope(function):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].tolist()


def test_both_backends_are_entry_points():
    assert {"gradvalve", "gradvalve_eager"} <= set(torch.compiler.list_backends())


@pytest.mark.heavy
@pytest.mark.needs("Inductor")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    assert slope(torch.compile(root_of_the_rest, backend="gradvalve", mode=mode)) == [0, 0.25]


@pytest.mark.heavy
@pytest.mark.needs("Inductor")
def test_options_reach_inductor():
    graphs = []
    options = {"post_grad_custom_post_pass": graphs.append}
    assert slope(torch.compile(root_of_the_rest, backend="gradvalve", options=options)) == [0, 0.25]
    assert len(graphs) == 2


@pytest.mark.parametrize("choice", [{"mode": "fastest"}, {"options": {"no_such_option": 1}}])
def test_an_unknown_mode_or_option_is_refused(choice):
    with pytest.raises(Exception, match="fastest|no_such_option"):
        slope(torch.compile(root_of_the_rest, backend="gradvalve", **choice))


@pytest.mark.heavy
@pytest.mark.needs("Inductor")
def test_a_graph_from_the_disk_cache_still_takes_and_gives_masks():
    def run():
        torch.compiler.reset()
        counters.clear()
        region = torch.compile(torch.log1p, backend="gradvalve")
        return slope(lambda x: gv.respect_masks(region(x.sqrt())[1:].sum()))

    assert run() == run() == pytest.approx([0, 1 / 12])
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


class Reads(TorchDispatchMode):
    """Records the operations whose result, or its shape, the host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            self.found.append(operation)
        return operation(*args, **kwargs or {})


@pytest.mark.cpu_only  # Dynamo cannot trace these models under a default device.
@pytest.mark.parametrize("module", [force_field, transformer], ids=["force field", "transformer"])
def test_the_backward_pass_of_a_model_reads_nothing_on_the_host(module, monkeypatch):
    monkeypatch.setattr(transformer, "LAYERS", 1)
    model = (force_field.ForceField if module is force_field else transformer.Transformer)()
    batch = module.padded_batch(torch.nan)
    loss = torch.compile(module.loss_of, backend="gradvalve_eager", fullgraph=True)(model, *batch)
    with Reads() as reads:
        loss.backward()
    assert not reads.found
    assert all_finite(parameter.grad for parameter in model.parameters())
    loss = gv.respect_masks(module.loss_of(model, *batch))
    with Reads() as reads:
        loss.backward()
    assert reads.found, "eager mode reads, and that should be seen"


@pytest.mark.parametrize("name", ["Softmax", "ReLU", "Conv2d", "GroupNorm", "MultiheadAttention"])
def test_masks_pass_from_region_to_region_without_a_read(name):
    """Meta tensors have no values to read, and show a mask that was made on the wrong device."""
    make, shape = BY_SAMPLE.get(name) or (BY_POSITION[name], SEQUENCE)
    with torch.device("meta"):
        layer, x = make(), torch.empty(shape, requires_grad=True)
        first = torch.compile(lambda x: (layer(x), x.cos()), backend="gradvalve_eager", fullgraph=True)
        second = torch.compile(
            lambda y: gv.respect_masks(y.sqrt().masked_fill(y < 0, 0).sum()), backend="gradvalve_eager"
        )
        loss = second(first(x)[0])
    with no_waiting(x.device):
        loss.backward()
    assert x.grad.shape == shape
