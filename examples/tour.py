"""The five problems that gradvalve exists for: stock PyTorch beside gradvalve, computed as it runs."""

import argparse
import statistics
import time

import text
import torch
from torch import nn

import gradvalve as gv
from gradvalve import kernels

LENGTH, BATCH, HIDDEN = 100, 32, 256


def show(label, result):
    print(f"   {label:<44}{result}", flush=True)


def numbers(*tensors):
    return ", ".join(f"{tensor.item():.4g}" for tensor in tensors)


def dead_clamp():
    print(
        "\n1. A clamp kills the gradient. A weight starts at 0.96, is clamped to [4, 6], and should reach 5."
    )
    for label, clamp in (("torch.clamp", torch.clamp), ("gv.clamp", gv.clamp)):
        weight = torch.tensor(0.96, requires_grad=True)
        optimizer = torch.optim.Adam([weight], lr=1e-3)
        for _ in range(6000):
            optimizer.zero_grad()
            (clamp(weight, 4, 6) - 5).abs().backward()
            optimizer.step()
        show(label, f"weight {weight.item():.2f} after 6,000 steps")


class CharacterModel(nn.Module):
    def __init__(self, kinds, layer, output_rule=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lstm, self.output = (
            nn.Embedding(kinds, 64),
            layer(64, HIDDEN),
            nn.Linear(HIDDEN, kinds),
        )
        self.optimizer = torch.optim.Adam(self.parameters(), lr=5e-3)
        self.output_rule, self.losses, self.seconds = output_rule, [], []

    def learn(self, inputs, targets):
        start = time.perf_counter()
        logits = self.output(self.lstm(self.embedding(inputs))[0])
        if self.output_rule is not None:
            logits = gv.hook(self.output_rule, logits)
        # Graves's limits are for a loss that is summed over the sequence.
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        self.optimizer.zero_grad()
        loss.backward()
        self.seconds.append(time.perf_counter() - start)
        self.optimizer.step()
        self.losses.append(loss.item() / targets.numel())

    def summary(self):
        last = statistics.fmean(self.losses[-10:])
        return (
            f"loss {self.losses[0]:.2f} -> {last:.2f}, {1e3 * statistics.median(self.seconds):.1f} ms a batch"
        )


def every_timestep(characters, kinds, steps):
    print(
        "\n2. Clipping during backprop. Through 200 steps of an unstable LSTM, the largest weight gradient is:"
    )
    for label, layer in (
        ("nn.LSTM, its output's gradient clipped to 10", nn.LSTM),
        (
            "gv.nn.LSTM(gate_grad=ClipValue(10))",
            lambda *sizes: gv.nn.LSTM(*sizes, gate_grad=gv.ClipValue(10)),
        ),
    ):
        torch.manual_seed(0)
        lstm = layer(4, 64)
        nn.init.normal_(lstm.weight_hh_l0, std=2.0)
        gv.hook(gv.ClipValue(10), lstm(torch.randn(200, 1, 4))[0]).sum().backward()
        show(label, f" {numbers(lstm.weight_hh_l0.grad.abs().max())}")

    print(f"   A character model on {len(characters):,} characters, {steps} batches, in turns:")
    gates, generator = gv.ClipValue(1), torch.Generator().manual_seed(0)
    stock = CharacterModel(kinds, nn.LSTM)
    ours = CharacterModel(kinds, lambda *sizes: gv.nn.LSTM(*sizes, gate_grad=gates), gv.ClipValue(100))
    for _ in range(steps):
        passages = text.batch(characters, LENGTH, BATCH, generator)
        stock.learn(*passages)
        ours.learn(*passages)
    show("nn.LSTM, unclipped", stock.summary())
    show("gv.nn.LSTM(gate_grad=ClipValue(1))", ours.summary())
    show("the clip acted at", f"{gates.stats.acted:,} of {gates.stats.calls:,} timesteps")
    show("kernel", kernels.describe())


def optimizer_update():
    print("\n3. Clipping what the optimizer does. One step of Adam at lr 0.1:")
    limit = gv.ClipValue(0.001)
    for label, rules in (
        ("the gradient clipped to 0.001", {"grads": limit}),
        ("gv.attach(updates=..., state=...)", {"updates": limit, "state": {"exp_avg": limit}}),
    ):
        weight = torch.tensor(0.0, requires_grad=True)
        optimizer = torch.optim.Adam([weight], lr=0.1)
        gv.attach(optimizer, **rules)
        (-50 * weight).backward()
        optimizer.step()
        show(label, f"update {numbers(weight)}, momentum {numbers(optimizer.state[weight]['exp_avg'].abs())}")


def joint_hook():
    print("\n4. One hook over several values. The gradient of 2x(y - 2) + 1 at (2, 3), normalised:")
    x, y = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    loss = 2 * x * (y - 2) + 1
    loss.register_hook(lambda gradient: gradient / gradient.norm())
    show("a hook on the loss", numbers(*torch.autograd.grad(loss, (x, y))))
    a, b = gv.hook(gv.Normalize(), (x, y))
    show("gv.hook(Normalize(), (x, y))", numbers(*torch.autograd.grad(2 * a * (b - 2) + 1, (x, y))))


def branch_not_taken():
    print(
        "\n5. NaN from the branch not taken. The gradients of where(x == 0, x, w / x) at x = 0, for x and w:"
    )
    for label, where in (("torch.where", torch.where), ("gv.where", gv.where)):
        x, w = torch.tensor(0.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
        show(label, numbers(*torch.autograd.grad(where(x == 0, x, w / x), (x, w))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", help="a text file for the character model (default: Python's manual)"
    )
    parser.add_argument("--steps", type=int, default=100, help="batches for the character model")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    characters, kinds = text.load(arguments.text, at_least=LENGTH + 1)
    dead_clamp()
    every_timestep(characters, kinds, arguments.steps)
    optimizer_update()
    joint_hook()
    branch_not_taken()


if __name__ == "__main__":
    main()
