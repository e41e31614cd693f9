"""Trains a `Feature` with each real trainer and its callback, two micro-batches to a step."""

import dataclasses
import itertools
import math
import os

import lightning.pytorch as pl
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision

from gradvalve.integrations import accelerate as for_accelerate
from gradvalve.integrations import lightning as for_lightning
from gradvalve.integrations import transformers as for_transformers
from tests.compatibility.features import batches, weights_of


@dataclasses.dataclass
class Run:
    feature: object
    folder: object
    steps: int = 4
    precision: str = "no"
    clip: float = 0
    resume: bool = False
    # Micro-batches by position, and what their loss is multiplied by.
    spoil: dict = dataclasses.field(default_factory=dict)
    data: object = None
    callbacks: int = 1
    watch: object = lambda model: None

    def __post_init__(self):
        # Accelerate keeps its settings in singletons, which a second trainer may not change.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # Transformers 4 leaves the last run's here.
        self.model, self.logged = self.feature.model(), []
        self.scaler = torch.amp.GradScaler("cpu", 256) if self.precision == "fp16" else None
        self.data = batches(self.steps).flatten(0, 1) if self.data is None else self.data
        self.items = [{"x": x, "factor": self.spoil.get(i, 1.0)} for i, x in enumerate(self.data)]

    def make_callbacks(self, kind, *arguments):
        first = kind(*arguments, **self.feature.rules(), watch=self.watch(self.model))
        return [first, *[kind(*arguments) for _ in range(self.callbacks - 1)]]

    def loss(self, item):
        return self.model(item["x"]) * item["factor"]

    def train(self, trainer):
        with self.feature.declared():
            trainer(self)
        return weights_of(self.model)


def lightning(run):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = run.model

        def training_step(self, item):
            return run.loss(item)

        def on_before_optimizer_step(self, optimizer):
            run.feature.before_step(self.model)

        def configure_optimizers(self):
            return run.feature.optimizer(self.model)

    class Recorder(Logger):
        name = version = "recorder"

        def log_hyperparams(self, params): ...

        def log_metrics(self, metrics, step):
            run.logged.append((step + 1, metrics))

    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=2 if run.resume else 1,
        accumulate_grad_batches=2,
        callbacks=run.make_callbacks(for_lightning.GradvalveCallback),
        gradient_clip_val=run.clip or None,
        # Given precision="16-mixed" on a CPU, Lightning would use bfloat16.
        plugins=[MixedPrecision("16-mixed", "cpu", run.scaler)] if run.scaler else None,
        precision="bf16-mixed" if run.precision == "bf16" else None,
        logger=Recorder(),
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    # A resumed run is given the second half of the data as its next epoch.
    items = run.items[len(run.items) // 2 :] if run.resume else run.items
    path = run.folder / "last.ckpt"
    loader = torch.utils.data.DataLoader(items, batch_size=None)
    trainer.fit(Module(), loader, ckpt_path=path if run.resume else None)
    trainer.save_checkpoint(path)


def use_precision(accelerator, run):
    """On a CPU, Accelerate makes no GradScaler and no float16 autocast, so this stands in for a GPU's."""
    if run.scaler:
        accelerator.scaler = run.scaler
        run.model.forward = torch.autocast("cpu", torch.float16)(run.model.forward)


def hugging_face(run):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = run.model

        def forward(self, x, factor):
            return {"loss": run.loss({"x": x, "factor": factor})}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *dataset):
            return torch.utils.data.SequentialSampler(run.items)

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            run.feature.before_step(run.model)

        def on_log(self, args, state, control, logs, **kwargs):
            run.logged.append((state.global_step, dict(logs)))

    arguments = transformers.TrainingArguments(
        run.folder,
        use_cpu=True,
        max_steps=run.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=run.clip,
        lr_scheduler_type="constant",
        bf16=run.precision == "bf16",
        logging_steps=2,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = InOrder(
        Model(),
        arguments,
        data_collator=lambda items: items[0],
        train_dataset=run.items,
        callbacks=[Recorder()],
        optimizers=(run.feature.optimizer(run.model), None),
    )
    use_precision(trainer.accelerator, run)
    for callback in run.make_callbacks(for_transformers.GradvalveCallback, trainer):
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=run.resume)
    assert "training_step" not in vars(trainer)


def accelerate(run):
    class Recorder(GeneralTracker):
        name, requires_logging_directory, tracker = "recorder", False, None

        def log(self, values, step):
            run.logged.append((step, values))

    precision = "bf16" if run.precision == "bf16" else "no"
    accelerator = Accelerator(cpu=True, mixed_precision=precision, log_with=Recorder())
    accelerator.init_trackers("test")
    use_precision(accelerator, run)
    model, optimizer = accelerator.prepare(run.model, run.feature.optimizer(run.model))
    valves = run.make_callbacks(for_accelerate.GradvalveCallback, accelerator, optimizer)
    accelerator.gradient_accumulation_steps = 2
    try:
        if run.resume:
            accelerator.load_state(run.folder)
        for i, item in itertools.islice(enumerate(run.items), len(run.items) // 2 * run.resume, None):
            with accelerator.accumulate(model):
                accelerator.backward(run.loss(item))
                if accelerator.sync_gradients and run.clip:
                    accelerator.clip_grad_norm_(model.parameters(), run.clip)
                if accelerator.sync_gradients:
                    run.feature.before_step(model)
                optimizer.step()
                optimizer.zero_grad()
            if i % 4 == 3:
                valves[0].log(step=math.ceil(i / 2))
        accelerator.save_state(run.folder)
    finally:
        for valve in reversed(valves):
            valve.remove()
    assert "backward" not in vars(accelerator)


TRAINERS = {"Lightning": lightning, "Hugging Face Trainer": hugging_face, "Accelerate": accelerate}
