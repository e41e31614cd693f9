"""The monitor and several sets of rules in each real trainer, and the real loggers."""

import copy
import os
import pickle

import pytest
import torch
from torch import nn

import gradvalve as gv
from tests.monitor.runs import NAN_LINE, Net, assert_identical, batch, seed

pytestmark = [pytest.mark.heavy, pytest.mark.cpu_only]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x, y, weight):
        output = self.net(x, weight)
        return {"loss": (output - y).square().mean(), "output": output}


def lightning(model, optimizer, items, options, folder):
    import lightning.pytorch as pl
    from lightning.pytorch.loggers import Logger

    from gradvalve.integrations.lightning import GradvalveCallback

    logged = []

    class Module(pl.LightningModule):
        def training_step(self, item):
            self.log(
                "epoch loss", loss := self.model(**item)["loss"], on_step=False, on_epoch=True, batch_size=1
            )
            return {"loss": loss}

        def configure_optimizers(self):
            return optimizer

    class Recorder(Logger):
        name = version = "recorder"

        def log_hyperparams(self, params): ...

        def log_metrics(self, metrics, step):
            logged.append(metrics)

    (module := Module()).model = model
    quiet = dict.fromkeys(("enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    callbacks = [GradvalveCallback(**one) for one in options]
    settings = {"max_epochs": 1, "accumulate_grad_batches": 2, "log_every_n_steps": 5, "logger": Recorder()}
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, **settings, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(items, batch_size=None))
    return logged


def hugging_face(model, optimizer, items, options, folder):
    import transformers

    from gradvalve.integrations.transformers import GradvalveCallback

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *dataset):
            return torch.utils.data.SequentialSampler(items)

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings |= {"max_grad_norm": 0, "logging_steps": 5, "report_to": "none", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
    trainer = InOrder(model, arguments, lambda x: dict(x[0]), items, optimizers=(optimizer, None))
    for one in options:
        trainer.add_callback(GradvalveCallback(trainer, **one))
    trainer.train()
    return [
        {k: x for k, x in entry.items() if "time" not in k and "second" not in k}
        for entry in trainer.state.log_history
    ]


def accelerate(model, optimizer, items, options, folder, loss_of=lambda result, item: result["loss"]):
    from accelerate import Accelerator

    from gradvalve.integrations.accelerate import GradvalveCallback

    accelerator, logged = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    accelerator.log = lambda values, step: logged.append(values)
    model, optimizer = accelerator.prepare(model, optimizer)
    valves = [GradvalveCallback(accelerator, optimizer, **one) for one in options]
    for i, item in enumerate(items):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model(**item), item))
            optimizer.step()
            optimizer.zero_grad()
        if i % 10 == 9:
            valves[0].log(i // 2)
    for valve in reversed(valves):
        valve.remove()
    return logged


def accelerate_with_its_own_loss(*arguments):
    return accelerate(*arguments, loss_of=lambda result, item: (result["output"] - item["y"]).square().mean())


def train(trainer, options_of, folder, faults=()):
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    seed()
    model, names = Model(), ("x", "y", "weight")
    items = [dict(zip(names, batch(i, fault=dict(faults).get(i)), strict=True)) for i in range(20)]
    logged = trainer(model, torch.optim.AdamW(model.parameters(), 0.003), items, options_of(model), folder)
    return model.state_dict(), logged


def skipping():
    return [gv.SkipNonFinite(), gv.SkipSpike(warmup=4)]


@pytest.mark.parametrize("trainer", [lightning, hugging_face, accelerate, accelerate_with_its_own_loss])
def test_incidents_need_no_decorator_and_change_nothing(trainer, tmp_path):
    monitors, faults = [], {11: "nan", 14: "spike"}

    def watched(model):
        monitors.append(gv.monitor(model, every=5, depth=2, incidents=tmp_path / "incidents"))
        return [{"grads": skipping(), "monitor": monitors[0]}]

    state, logged = train(trainer, watched, tmp_path, faults)
    monitors[0].remove()
    expected, expected_logs = train(trainer, lambda _: [{"grads": skipping()}], tmp_path, faults)
    assert_identical(state, expected)
    assert repr([entry for entry in logged if "gradvalve/grad_norm" not in entry]) == repr(expected_logs)
    assert sum("gradvalve/update_ratio/net.last" in entry for entry in logged) == 2
    assert [incident.step for incident in monitors[0].incidents] == [5, 7]
    nan, spike = (incident.report.findings[0] for incident in monitors[0].incidents)
    assert nan.line == NAN_LINE and "micro-batch 1 " in nan.message, nan
    assert "came from micro-batch 0 " in spike.message and "net.last" in spike.message, spike
    assert len(torch.load(monitors[0].incidents[0].path / "batch.pt", weights_only=True)["calls"]) == 2


def test_accelerate_says_when_the_nan_comes_from_the_loss(tmp_path):
    def trainer(*arguments):
        return accelerate(*arguments, loss_of=lambda result, item: (result["output"] * 0).sqrt().sum())

    def options(model):
        monitors.append(gv.monitor(model))
        return [{"grads": gv.SkipNonFinite(patience=99), "monitor": monitors[0]}]

    monitors = []
    train(trainer, options, tmp_path)
    monitors[0].remove()
    ((finding,),) = (incident.report.findings for incident in monitors[0].incidents)
    assert "outputs are finite" in finding.message and finding.file == __file__


@pytest.mark.parametrize("trainer", [lightning, hugging_face, accelerate])
def test_sets_of_parameters_are_a_callback_each_and_nothing_is_logged_twice(trainer, tmp_path):
    def sets(model):
        first = {"params": model.net.first.parameters(), "grads": gv.ClipValue(1e-3)}
        return [first, {"params": model.net.last, "updates": gv.ClipNorm(1e-4), "weights": gv.ClipValue(0.2)}]

    state, logged = train(trainer, lambda model: [{"rules": sets(model)}], tmp_path)
    expected, expected_logs = train(trainer, sets, tmp_path)
    assert_identical(state, expected)
    assert logged == expected_logs and state["net.last.weight"].abs().max() <= 0.2
    assert sum("gradvalve/grads/ClipValue/0/rate" in entry for entry in logged) == 2


@pytest.mark.parametrize("trainer", [lightning, hugging_face, accelerate])
def test_a_second_run_with_a_new_optimizer_is_logged_in_full(trainer, tmp_path):
    def twice(model, optimizer, items, options, folder):
        trainer(model, optimizer, items[:4], options, folder)
        trainer(model, torch.optim.AdamW(model.parameters()), items[:4], options, folder)
        options[0]["monitor"].remove()

    logged = []
    train(twice, lambda model: [{"monitor": gv.monitor(model, log=lambda x, _: logged.append(x))}], tmp_path)
    assert ["update_ratio/net.last" in values for values in logged] == [True] * 4


def test_accelerate_counts_steps_that_a_scaler_skips_first_and_leaves_copies_of_the_model_alone(tmp_path):
    from accelerate import Accelerator

    from gradvalve.integrations.accelerate import GradvalveCallback

    def loop(model, optimizer, items, options, folder):
        steps, scaler = [], torch.amp.GradScaler("cpu", init_scale=1.0)
        with (
            gv.monitor(model, log=lambda _, step: steps.append(step)) as monitor,
            GradvalveCallback(Accelerator(cpu=True), optimizer, monitor=monitor),
        ):
            for item in items[:3]:
                optimizer.zero_grad(), scaler.scale(model(**item)["loss"]).backward()
                scaler.step(optimizer), scaler.update()
            for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                other(**items[1])
        return steps

    assert train(loop, lambda _: [], tmp_path, {0: "nan"})[1] == [0, 1, 2]


def logged_to(log):
    model, kept = nn.Sequential(nn.Linear(2, 1)), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gv.monitor(model, optimizer, log=log, every=2)
    gv.monitor(model, optimizer, log=lambda values, step: kept.update({step: values}), every=2)
    for _ in range(4):
        optimizer.zero_grad(), model(torch.randn(2)).backward(), optimizer.step()
    assert list(kept) == [1, 3]
    return kept


@pytest.mark.filterwarnings("error:The monitor")
def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        expected = logged_to(writer)
    events = EventAccumulator(str(tmp_path)).Reload()
    for name in expected[1]:
        assert {x.step: x.value for x in events.Scalars(name)} == pytest.approx(
            {n: x[name] for n, x in expected.items()}
        )


@pytest.mark.filterwarnings("error:The monitor")
def test_wandb_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    with wandb.init(mode="offline", settings=wandb.Settings(silent=True, console="off")) as run:
        expected = logged_to(wandb.log)
        run.log({}, commit=True)
        assert {name: run.summary[name] for name in [*expected[3], "_step"]} == {**expected[3], "_step": 3}
    wandb.teardown()
