"""Fine-tunes DistilGPT2 in the Hugging Face Trainer, with ZClip on the gradients and a clip on the update.

    pip install "gradvalve[transformers]"
    python examples/finetune_gpt2.py --steps 100 [--text my_text.txt] [--output folder [--resume]]

The model is downloaded on first use. The default text is the language reference that ships with Python.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import gradvalve as gv
from gradvalve.integrations.transformers import GradvalveCallback

LEARNING_RATE = 5e-5


def blocks_of(text, tokenizer, length):
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return [{"input_ids": block, "labels": block} for block in tokens.split(length) if len(block) == length]


def finetune(model, blocks, options, folder):
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        per_device_train_batch_size=options.batch_size,
        max_grad_norm=0,  # ZClip must see the gradients unclipped.
        logging_steps=max(options.steps // 20, 1),
        save_strategy="steps" if options.output else "no",
        save_total_limit=1,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=blocks)
    # Adam moves a weight by about the learning rate, and by more only when its gradient jumps.
    rules = {"grads": gv.ZClip(warmup=10, max_norm=None), "updates": gv.ClipValue(1.5 * LEARNING_RATE)}
    trainer.add_callback(GradvalveCallback(trainer, **rules))
    trainer.train(resume_from_checkpoint=options.resume)
    for place, rule in rules.items():
        print(
            f"{type(rule).__name__} on the {place} acted in {rule.stats.acted} of {rule.stats.calls} steps."
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--output", help="a folder for checkpoints; without it nothing is kept")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.length - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")
    if options.resume and not options.output:
        parser.error("--resume needs --output")
    try:
        text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")

    set_seed(0)
    blocks = blocks_of(text, AutoTokenizer.from_pretrained(options.model), options.length)
    if not blocks:
        parser.error(f"the text has fewer than {options.length} tokens: use a longer one, or lower --length")
    with tempfile.TemporaryDirectory() as scratch:
        finetune(
            AutoModelForCausalLM.from_pretrained(options.model), blocks, options, options.output or scratch
        )


if __name__ == "__main__":
    main()
