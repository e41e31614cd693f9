"""A small compiled language model, trained with Muon and AdamW on data that holds two bad batches.

It skips both, logs each layer to TensorBoard, and leaves a report on each. With --clean the data has no bad batch.

    pip install tensorboard
    python examples/long_run.py
    tensorboard --logdir long_run
"""

import argparse
from pathlib import Path

import text
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Muon, Route, WeightDecay

WIDTH, HEADS, LAYERS, LENGTH, BATCH, MICRO_BATCHES = 64, 4, 2, 64, 16, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mix, self.before_mlp = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, inputs, targets, counted):
        """The mean over passages of the mean loss of their `counted` positions."""
        logits = self.head(self.norm(self.blocks(self.tokens(inputs) + self.positions.weight)))
        losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        return ((losses * counted).sum(1) / counted.sum(1)).mean()


def batch(characters, generator, fault=None):
    inputs, targets = (x.T.contiguous() for x in text.batch(characters, LENGTH, BATCH, generator))
    counted = torch.ones(BATCH, LENGTH)
    if fault == "outlier":  # One rare character over and over, as scraped text often has.
        inputs[:] = targets[:] = characters.bincount().argmin()
    elif fault == "empty":  # A passage of which nothing counts.
        counted[5] = 0
    return inputs, targets, counted


def train(options):
    torch.manual_seed(0)
    characters, vocabulary = text.load(options.text, at_least=20 * LENGTH)
    held_out, characters = characters.tensor_split([len(characters) // 10])
    network = LanguageModel(vocabulary)
    model = torch.compile(network)

    hidden = {weight for weight in network.blocks.parameters() if weight.ndim == 2}
    muon, adamw = [Muon(), WeightDecay(0.01), LR(0.02)], [Adam((0.9, 0.95)), WeightDecay(0.01), LR(3e-3)]
    guards = gv.SkipNonFinite(), gv.SkipSpike(), gv.ClipNorm(1.0)
    optimizer = Chain(network, *guards, Route(lambda weight: weight in hidden, muon, adamw))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    writer = SummaryWriter(options.folder)
    monitor = gv.monitor(model, optimizer, log=writer, every=10, incidents=options.folder / "incidents")

    @monitor.replayable
    def forward_and_backward(inputs, targets, counted):
        loss = model(inputs, targets, counted)
        (loss / MICRO_BATCHES).backward()
        return loss

    # By step and micro-batch.
    faults = (
        {} if options.clean else {(options.steps // 2, 1): "outlier", (3 * options.steps // 4, 0): "empty"}
    )
    generator = torch.Generator().manual_seed(0)
    for step in range(options.steps):
        optimizer.zero_grad()
        for part in range(MICRO_BATCHES):
            forward_and_backward(*batch(characters, generator, faults.get((step, part))))
        optimizer.step()
        scheduler.step()

    writer.close()
    monitor.save(options.folder / "run.html")
    for incident in monitor.incidents:
        print(f"{incident.report}\n")
    with torch.no_grad():
        loss = sum(network(*batch(held_out, generator)).item() for _ in range(20)) / 20
    print(
        f"Loss on held-out text: {loss:.3f}. Steps skipped: {guards[0].stats.acted + guards[1].stats.acted}."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", help="a text file; the default is Python's own manual")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--folder", type=Path, default=Path("long_run"), help="for the logs and the reports")
    parser.add_argument("--clean", action="store_true", help="leave the two bad batches out")
    if (options := parser.parse_args()).steps < 100:
        parser.error(
            "--steps must be at least 100, so that SkipSpike knows the usual norm by the first bad batch."
        )
    train(options)


if __name__ == "__main__":
    main()
