"""`with gv.doctor()`: what it leaves behind, what it costs in memory, and what the report holds."""

import gc
import json
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradvalve as gv
from gradvalve.diagnosis.checks.exploding_gradient import ExplodingGradient
from tests.doctor.running import examine, scripts

SCRIPTS = scripts("*.txt")


def patched_spots():
    return [
        torch.autograd._engine_run_backward,
        torch.nn.utils.clip_grad_norm_,
        clip_grad_norm_,
        gv.clip_grad_value_,
        torch.amp.GradScaler.step,
        nn.Parameter.__new__,
        torch.overrides.has_torch_function,
        torch._C._len_torch_function_stack(),
        dict(vars(torch.autograd.function._SingleLevelFunction)),
        vars(torch.autograd.Function)["apply"],
        len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
    ]


def test_everything_is_put_back_even_after_an_error():
    before = patched_spots()
    with pytest.raises(ZeroDivisionError), gv.doctor() as report:
        torch.ones(1, requires_grad=True).round().backward()
        print(1 / 0)
    assert patched_spots() == before
    assert [finding.kind for finding in report.findings] == ["dead-gradient"]


def test_a_second_doctor_is_refused_and_the_first_goes_on():
    with gv.doctor() as report:
        with pytest.raises(RuntimeError, match="watching already"), gv.doctor():
            pass
        assert not report.clean
        torch.ones(1, requires_grad=True).backward()
        assert report.clean


def test_a_clip_that_was_imported_earlier_is_seen():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.1)
    with gv.doctor() as report:
        weight.sum().backward()
        optimizer.step()
        clip_grad_norm_([weight], 0.5)
    (finding,) = report.findings
    assert (finding.kind, finding.file, finding.parameters) == ("ineffective-clip", __file__, ["weight"])
    assert "after step()" in finding.message


def test_the_graph_is_freed_as_without_the_doctor():
    weight = torch.ones(3, requires_grad=True)
    with gv.doctor():
        data = torch.rand(3)
        alive, loss = weakref.ref(data.untyped_storage()), (weight * data).sum()
        del data
        loss.backward(retain_graph=True)
        assert alive() is not None
        loss.backward()
        assert alive() is None
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


def test_a_failing_check_is_reported_and_the_script_goes_on(monkeypatch):
    monkeypatch.setattr(ExplodingGradient, "conclude", lambda *_: 1 / 0)
    weight = torch.ones(1, requires_grad=True)
    with gv.doctor() as report:
        (2 * weight).backward()
    assert weight.grad == 2
    assert "ZeroDivisionError" in report.notes[0]
    assert report.backward_passes == 1


@pytest.mark.heavy
@pytest.mark.cpu_only
def test_a_very_deep_graph():
    weight = torch.ones((), requires_grad=True)
    with gv.doctor() as report:
        value = weight
        for _ in range(30_000):
            value = value + 1
        value.backward()
        del value
    assert report.clean


def test_names_steps_and_the_masking_line(tmp_path):
    (finding,) = examine(tmp_path, SCRIPTS["nanmean over missing targets, from a later step on"]).findings
    assert finding.step == 5
    assert finding.parameters == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert f"at 1 of 32 elements, and nanmean on line {finding.line + 2} drops" in finding.message


def test_two_models_with_the_same_names_are_told_apart(tmp_path):
    (finding,) = examine(tmp_path, SCRIPTS["a generator trained on detached samples"]).findings
    assert finding.parameters == ["g.0.weight", "g.0.bias", "g.2.weight", "g.2.bias"]


def test_a_nan_that_the_script_handles_is_a_note(tmp_path):
    report = examine(tmp_path, SCRIPTS["one bad batch that the script skips"])
    assert "in 1 backward pass of 10, and the script kept it from the weights" in report.notes[0]


def test_the_fix_for_a_clip_on_scaled_gradients(device):
    weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler(device.type)
    with gv.doctor() as report:
        scaler.scale(weight.sum()).backward()
        clip_grad_norm_([weight], 1.0)
        scaler.step(torch.optim.SGD([weight], 0.1))
    assert report.findings[0].fix.startswith("Call scaler.unscale_(optimizer) before it")


def test_a_hook_that_updates_its_parameter_is_not_blamed_for_a_nan_gradient():
    def descend(weight):
        weight.data -= 0.1 * weight.grad

    weight = nn.Parameter(torch.tensor([0.0, 1.0]))
    with gv.doctor() as report:
        weight.register_post_accumulate_grad_hook(descend)
        weight.sqrt()[1].backward()
    (finding,) = report.findings
    assert finding.message.startswith("sqrt has no finite slope")


def test_reading_the_report_early_does_not_change_it():
    weight = nn.Parameter(torch.ones(1))
    with gv.doctor() as report:
        assert (-weight).log().isnan()
        assert [finding.kind for finding in report.findings] == ["nonfinite-loss"]
        weight.log().backward()
    assert report.clean


def test_a_pass_that_raises_leaves_no_tensor_behind():
    def count_masks():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.shape == (14,) for x in gc.get_objects())

    weight, before = nn.Parameter(torch.ones(7)), count_masks()
    with gv.doctor():
        joined = torch.cat([weight, weight])
        joined.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            joined.relu().sum().backward()
        del joined
        assert count_masks() == before


def test_the_update_chart_ends_with_the_last_finite_step(tmp_path):
    report = examine(tmp_path, SCRIPTS["a learning rate that diverges"])
    assert all(row[-1] is not None for row in report._session.charts().updates[0].values())


def test_the_charts_hold_the_true_numbers():
    layer, x = nn.Linear(3, 2, bias=False), torch.randn(5, 3)
    optimizer, rule = torch.optim.SGD(layer.parameters(), 0.1), gv.ClipValue(1e9)
    old = layer.weight.detach().clone()
    with gv.doctor() as report:
        gv.hook(rule, layer(x)).square().sum().backward()
        optimizer.step()
    charts = report._session.charts()
    ((gradient,),), ((ratio,),) = charts.gradients[0].values(), charts.updates[0].values()
    assert gradient == pytest.approx(layer.weight.grad.norm().item())
    assert ratio == pytest.approx(((layer.weight - old).norm() / old.norm()).item())
    assert [count[2:] for count in charts.counts] == [(1, 0)]


@pytest.mark.parametrize("layer_type", [nn.LSTM, gv.nn.LSTM])
def test_the_norm_through_a_fused_layer_is_that_of_a_plain_loop(layer_type):
    layer, x = layer_type(3, 5), torch.randn(9, 2, 3)
    with gv.doctor() as report:
        layer(x)[0][-1].sum().backward()
    h, c, gates = torch.zeros(2, 5), torch.zeros(2, 5), []
    for frame in x:
        gates.append(
            frame @ layer.weight_ih_l0.T + h @ layer.weight_hh_l0.T + layer.bias_ih_l0 + layer.bias_hh_l0
        )
        i, f, g, o = gates[-1].chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    (profile,) = report._session.charts().profiles.values()
    assert profile.norms == pytest.approx(
        [g.norm().item() for g in torch.autograd.grad(h.sum(), gates)], rel=1e-3
    )


def test_save(tmp_path):
    with gv.doctor() as report:
        pass
    report.save(tmp_path / "r.json")
    report.save(tmp_path / "r.html")
    assert json.loads((tmp_path / "r.json").read_text()) == {"version": 1, "findings": []}
    assert "No backward pass ran" in (tmp_path / "r.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save(tmp_path / "r.txt")


@pytest.mark.heavy
@pytest.mark.cpu_only
def test_memory_is_flat_over_ten_thousand_steps():
    model = nn.ModuleDict({"used": nn.Linear(2, 1), "spare": nn.Linear(2, 1)})
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.01), []
    with gv.doctor() as report:
        for step in range(10_000):
            optimizer.zero_grad()
            x = gv.hook(gv.ClipValue(1.0), torch.randn(2, requires_grad=True))
            model["used"](x).square().backward()
            optimizer.step()
            if step in (2_000, 9_999):
                gc.collect()
                sizes.append(sys.getallocatedblocks())
    assert report.clean
    assert sizes[1] - sizes[0] < 1_000


@pytest.mark.heavy
@pytest.mark.cpu_only
def test_importing_gradvalve_does_not_load_the_diagnosis():
    check = "import sys, gradvalve.cli; assert 'gradvalve.diagnosis' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
