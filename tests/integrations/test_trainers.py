"""The callbacks, in the real Lightning, Transformers and Accelerate, against a plain loop."""

import dataclasses
import importlib
import math
import warnings

import pytest
import torch

import gradvalve as gv
from gradvalve.engine import scaling
from tests.compatibility import table
from tests.compatibility.features import (
    FEATURES,
    Feature,
    accumulate,
    batches,
    distance_from_plain_loop,
    train,
)

pytestmark = [pytest.mark.heavy, pytest.mark.cpu_only]
every_trainer = pytest.mark.parametrize("trainer", ["Lightning", "Hugging Face Trainer", "Accelerate"])

# A limit inside backprop, which needs the loss scale, and rules with a history.
BOTH = Feature(
    FEATURES["loss_scale"].middle,
    rules=lambda: {
        "grads": [gv.SkipNonFinite(), gv.ZClip(z=0.5, warmup=2, max_norm=2)],
        "updates": gv.AutoClip(30),
    },
)


@pytest.fixture
def trainers():
    """Imported late, because the default tests are collected without these packages."""
    yield importlib.import_module("tests.integrations.trainers")
    assert scaling.declared() is None


@pytest.fixture
def fit(trainers, trainer, tmp_path):
    def fit(feature, **options):
        fit.run = trainers.Run(feature, tmp_path, **options)
        return fit.run.train(trainers.TRAINERS[trainer])

    return fit


@every_trainer
@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, trainer, fit):
    table.check(name, trainer, lambda: distance_from_plain_loop(FEATURES[name], fit(FEATURES[name]), 4), 1e-4)


@every_trainer
def test_bf16(fit):
    assert 1e-4 < distance_from_plain_loop(BOTH, fit(BOTH, precision="bf16"), 4) < 0.03


@every_trainer
@pytest.mark.parametrize("fused", [False, True])
def test_fp16_and_an_overflow_in_the_first_step(fit, fused):
    feature = dataclasses.replace(
        BOTH, optimizer=lambda m: torch.optim.Adam(m.parameters(), eps=0.1, fused=fused)
    )
    data = batches(4).flatten(0, 1)
    found = fit(feature, steps=5, precision="fp16", data=torch.cat([data[:2], data]), spoil={1: 1e9})
    assert fit.run.scaler.get_scale() == 128
    assert 1e-5 < distance_from_plain_loop(feature, found, 4) < 0.005


@every_trainer
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_resuming_is_exact(fit, precision):
    data = batches(8).flatten(0, 1)
    fit(BOTH, steps=4, data=data[:8], precision=precision)
    resumed = fit(BOTH, steps=8, data=data, resume=True, precision=precision)
    assert torch.equal(resumed, fit(BOTH, steps=8, data=data, precision=precision))


@every_trainer
def test_two_callbacks_declare_the_scale_once(fit):
    assert distance_from_plain_loop(BOTH, fit(BOTH, callbacks=2), 4) < 1e-4


@every_trainer
def test_stats_reach_the_trainers_logger(fit):
    feature = dataclasses.replace(
        BOTH, rules=lambda: {"grads": gv.ClipNorm(1e-3), "updates": gv.ClipValue(9)}
    )
    fit(feature, watch=lambda model: {"hidden": model.middle.rules[0]})
    logged = {step: values for step, values in fit.run.logged if "gradvalve/hidden/rate" in values}
    assert list(logged) == [2, 4]
    rules, model = feature.rules(), feature.model()
    train(dataclasses.replace(feature, rules=lambda: rules), model, 4)
    assert logged[4]["gradvalve/grads/ClipNorm/0/norm"] == pytest.approx(rules["grads"].stats.norm, rel=1e-4)
    assert logged[4]["gradvalve/hidden/norm"] == pytest.approx(model.middle.rules[0].stats.norm, rel=1e-4)
    assert [logged[step]["gradvalve/grads/ClipNorm/0/acted"] for step in logged] == [2, 4]
    assert logged[4]["gradvalve/updates/ClipValue/0/rate"] == 0


@every_trainer
def test_built_in_clipping_beside_gradient_rules_warns(fit):
    for feature in (BOTH, FEATURES["optim.Chain"]):
        with pytest.warns(UserWarning, match="clipped twice"):
            fit(feature, steps=1, clip=1.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*clipped twice")
        fit(BOTH, steps=1)
        fit(Feature(rules=lambda: {"updates": gv.ClipValue(1)}), steps=1, clip=1.0)


@every_trainer
def test_an_error_in_training_leaves_no_scale_declared(fit):
    with pytest.raises(RuntimeError, match="1 steps in a row"):
        fit(Feature(rules=lambda: {"grads": gv.SkipNonFinite(1)}), spoil={2: math.nan})
    assert scaling.declared() is None
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(BOTH, data=torch.ones(8, 5, 3))


@pytest.mark.parametrize("trainer", ["Hugging Face Trainer"])
def test_a_last_step_with_fewer_micro_batches(fit):
    data, model = batches(2).flatten(0, 1)[:3], BOTH.model()
    found = fit(BOTH, steps=2, data=data)
    pairs = iter([data[:2], data[2:]])
    torch.testing.assert_close(found, train(BOTH, model, 2, lambda model, _: accumulate(model, next(pairs))))


@pytest.mark.parametrize("trainer", ["Hugging Face Trainer"])
def test_resuming_without_a_history_warns(fit):
    fit(Feature(), steps=2)
    with pytest.warns(RuntimeWarning, match="start afresh"):
        fit(BOTH, steps=4, resume=True)


def test_a_language_model_that_divides_by_all_the_steps_tokens(trainers, tmp_path):
    import transformers

    def language_model():
        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
        gv.hook_module(model.lm_head, inputs=(rule := gv.ClipNorm(0.01)))
        return model, torch.optim.SGD(model.parameters(), 0.5), rule

    tokens = torch.randint(11, (2, 6))
    trainers.Run(BOTH, tmp_path)
    model, optimizer, rule = language_model()
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=2,
        max_grad_norm=0, save_strategy="no", report_to="none",
    )  # fmt: skip
    # No token predicts the first. Older releases of transformers count it all the same, unless it is ignored.
    data = [{"input_ids": row, "labels": row.index_fill(0, torch.tensor(0), -100)} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.add_callback(trainers.for_transformers.GradvalveCallback(trainer))
    trainer.train()
    assert trainer.model_accepts_loss_kwargs and rule.stats.acted == 2

    expected, optimizer, _ = language_model()
    optimizer.param_groups[0]["lr"] /= 2
    for row in tokens[:, None]:
        expected(row, labels=row).loss.backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_training_twice_attaches_once(trainers, tmp_path):
    import transformers

    run, rule = trainers.Run(Feature(), tmp_path), gv.Scale(0.5)

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": self[0](x)}

    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, max_grad_norm=0, report_to="none"
    )
    trainer = transformers.Trainer(Model(run.model), arguments, lambda items: items[0], run.items)
    trainer.add_callback(trainers.for_transformers.GradvalveCallback(trainer, grads=rule))
    trainer.train()
    trainer.train()
    assert rule.stats.calls == 2


def test_a_further_division_by_the_trainers_accelerator_is_declared(trainers, tmp_path):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": 5 * gv.hook(gv.ClipValue(1), self.bias).sum()}

    run, model = trainers.Run(Feature(), tmp_path), Model(1, 1)
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, max_grad_norm=0, report_to="none"
    )
    trainer = transformers.Trainer(model, arguments, lambda items: items[0], run.items)
    trainer.accelerator.gradient_accumulation_steps = 4
    trainer.add_callback(trainers.for_transformers.GradvalveCallback(trainer))
    model.bias.register_hook((seen := []).append)
    trainer.train()
    assert seen == [0.25]


def test_bad_arguments_say_what_to_write(trainers, tmp_path):
    with pytest.raises(TypeError, match=r"GradvalveCallback\(trainer, grads=rule\)"):
        trainers.for_transformers.GradvalveCallback(grads=gv.ClipNorm(1))
    with pytest.raises(TypeError, match="rules by name"):
        trainers.for_lightning.GradvalveCallback(watch=[gv.ClipNorm(1)])
    optimizer = Feature().optimizer(trainers.Run(BOTH, tmp_path).model)
    accelerator, make = trainers.Accelerator(cpu=True), trainers.for_accelerate.GradvalveCallback
    with pytest.raises(TypeError, match="then the optimizer"):
        make(accelerator, grads=gv.ClipNorm(1))
    with pytest.raises(TypeError, match="takes an optimizer"):
        make(accelerator, optimizer, "another", grads=gv.ZClip())
    assert "gradvalve" not in optimizer.param_groups[0]


def test_engines_that_hide_the_gradients_are_refused(trainers, tmp_path, monkeypatch):
    from accelerate import DistributedType
    from lightning.pytorch.strategies import DeepSpeedStrategy

    trainers.Run(BOTH, tmp_path)
    accelerator, trainer = (
        trainers.Accelerator(cpu=True),
        trainers.pl.Trainer(accelerator="cpu", logger=False),
    )
    monkeypatch.setattr(type(accelerator), "distributed_type", DistributedType.DEEPSPEED)
    monkeypatch.setattr(type(trainer), "strategy", object.__new__(DeepSpeedStrategy))
    with pytest.raises(ValueError, match="Use DDP or FSDP2"):
        trainers.for_accelerate.GradvalveCallback(accelerator)
    with pytest.raises(ValueError, match="Use DDP or FSDP2"):
        trainers.for_lightning.GradvalveCallback().setup(trainer, None, "fit")


def test_lightning_rules_follow_an_optimizer_that_is_made_during_the_fit():
    import lightning.pytorch as pl

    from gradvalve.integrations.lightning import GradvalveCallback

    class Restarting(pl.LightningModule):
        def training_step(self, x):
            return self.weight.sum()

        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    module = Restarting()
    module.weight = torch.nn.Parameter(torch.zeros(1))
    callbacks = [GradvalveCallback(updates=gv.ClipValue(0.25))]
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True, callbacks=callbacks)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(2, 1)))
    assert module.weight == -1


def test_a_layer_wise_optimizer_is_refused():
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    with pytest.raises(TypeError, match="steps during the backward pass"):
        gv.attach(LayerWiseDummyOptimizer({}), grads=gv.ClipValue(1))


def test_accelerate_callbacks_may_be_removed_in_any_order():
    from accelerate import Accelerator

    from gradvalve.integrations.accelerate import GradvalveCallback

    accelerator, x = Accelerator(cpu=True), torch.ones(1, requires_grad=True)
    first = GradvalveCallback(accelerator)
    with GradvalveCallback(accelerator):
        first.remove()
        accelerator.gradient_accumulation_steps = 4
        accelerator.backward(5 * gv.hook(gv.ClipValue(1), x).sum())
    assert x.grad == 0.25
