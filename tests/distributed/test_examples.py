"""The examples for many machines and for the Trainer, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.cpu_only]
EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_sharded_training_survives_its_bad_batches_and_resumes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [EXAMPLES / "sharded_training.py", "--checkpoint", tmp_path]
    first, second = (output_of(*torchrun, *script, "--steps", steps) for steps in (12, 50))
    rows = re.findall(r"step (\d+): loss (\S+), clipped (\d+), skipped (\d+)", first + second)
    steps, losses, clipped, skipped = (
        [float(value) for value in column] for column in zip(*rows, strict=True)
    )
    assert steps == [10, 20, 30, 40, 50] and skipped == [0, 0, 1, 1, 1]
    # Without its history, ZClip would still be warming up at the wild batch.
    assert clipped[0] == 0 < clipped[1]
    assert losses[-1] < losses[0] / 2


def test_finetuning_a_tiny_gpt2(tmp_path):
    import tokenizers
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abcde")}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=5, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("abcdeedcba" * 50)
    output = output_of(
        EXAMPLES / "finetune_gpt2.py", "--model", tmp_path, "--text", text, "--steps=12", "--length=8"
    )
    assert "gradvalve/grads/ZClip/0/norm" in output
    assert re.search(r"ClipValue on the updates acted in \d+ of 12 steps", output)
