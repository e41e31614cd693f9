"""Peephole LSTMs, a soft window over the text, and a mixture of Gaussians for the pen's next move."""

import math
from functools import partial

import torch
from torch.nn import functional

import gradvalve as gv


class Synthesis(torch.nn.Module):
    def __init__(self, alphabet, *, hidden, layers, gaussians, windows, points_per_character=20, clip=True):
        super().__init__()
        self.compiles = False
        # The limits are Graves's, and assume a loss that is summed over each sequence.
        limits = {"gates": 10, "window": 10, "outputs": 100}
        self.clips = {name: gv.ClipValue(limit) for name, limit in limits.items()} if clip else {}
        options = {"peephole": True, "gate_grad": self.clips.get("gates")}
        self.first = gv.nn.LSTMCell(3 + alphabet, hidden, **options)
        self.window = torch.nn.Linear(hidden, 3 * windows)
        self.upper = torch.nn.ModuleList(
            gv.nn.LSTM(3 + alphabet + hidden, hidden, **options) for _ in range(layers - 1)
        )
        self.output = torch.nn.Linear(layers * hidden, 1 + 6 * gaussians)
        if clip:
            gv.hook_module(self.window, outputs=self.clips["window"])
            gv.hook_module(self.output, outputs=self.clips["outputs"])
        with torch.no_grad():  # The window starts out at the average speed of writing.
            self.window.bias.view(3, -1)[0] -= math.log(windows)
            self.window.bias.view(3, -1)[2] -= math.log(points_per_character)

    def attend(self, text, state, point):
        """One step of the first layer, which moves the window over the text and reads it at its next step."""
        first, seen, position = state
        first = self.first(torch.cat([point, seen], 1), first)
        importance, sharpness, advance = self.window(first[0]).exp().unsqueeze(2).chunk(3, 1)
        position, places = position + advance, torch.arange(text.shape[1], device=text.device)
        weights = (importance * (-sharpness * (position - places).square()).exp()).sum(1, keepdim=True)
        seen = (weights @ text).squeeze(1)
        return (first, seen, position), (first[0], seen, weights.detach().squeeze(1))

    def forward(self, pen, text, state=None):
        """The raw mixture after each point, the window's last weights on the text, and the state."""
        lower, upper = state or (self.start(text), [None] * len(self.upper))
        compile = self.compiles and torch.is_grad_enabled()
        if compile:  # Each length of text is compiled anew, and characters that are all zeros add nothing.
            text = functional.pad(text, (0, 0, 0, -text.shape[1] % 8))
        lower, (hiddens, seens, weights) = gv.scan(partial(self.attend, text), lower, pen, compile=compile)
        outputs, shared, states = [hiddens], torch.cat([pen, seens], 2), []
        for layer, before in zip(self.upper, upper, strict=True):
            output, after = layer(torch.cat([shared, outputs[-1]], 2), before)
            outputs.append(output)
            states.append(after)
        return self.output(torch.cat(outputs, 2)), weights[-1], (lower, states)

    def start(self, text):
        h, c = text.new_zeros(2, len(text), self.first.hidden_size)
        position = text.new_zeros(len(text), self.window.out_features // 3, 1)
        return (h, c), text.new_zeros(len(text), text.shape[2]), position

    def loss(self, batch):
        """The negative log-likelihood, summed over every point of every line."""
        previous = torch.cat([torch.zeros_like(batch.pen[:1]), batch.pen[:-1]])
        raw = self(previous, batch.text)[0]
        return -log_likelihood(raw[batch.is_point], batch.pen[batch.is_point]).sum()

    @torch.no_grad()
    def write(self, text, bias, most_points):
        """Draws points until the window has left the one-hot text. A higher `bias` is a neater hand."""
        length, text = len(text), functional.pad(text, (0, 0, 0, 1))[None]
        point, state, points = torch.zeros(3), None, []
        while len(points) < most_points:
            raw, weights, state = self(point.view(1, 1, 3), text, state)
            # The last character is a space, so nothing that begins there belongs to the text.
            if points and weights.argmax() >= (length - 1 if point[2] else length):
                break
            points.append(point := draw(raw.flatten(), bias))
        return torch.stack(points)


def _parts(raw):
    return raw[..., 0], *raw[..., 1:].chunk(6, -1)


def log_likelihood(raw, pen):
    lift, choice, mean_x, mean_y, log_x, log_y, tilt = _parts(raw)
    x, y = (pen[..., :1] - mean_x) * (-log_x).exp(), (pen[..., 1:2] - mean_y) * (-log_y).exp()
    # With the correlation tanh(tilt), 1 / sqrt(1 - correlation²) is cosh(tilt), which does not round to 1 / 0.
    log_density = (
        tilt.cosh().log() - log_x - log_y - (x.square() + (y * tilt.cosh() - x * tilt.sinh()).square()) / 2
    )
    move = (choice.log_softmax(-1) + log_density).logsumexp(-1) - math.log(2 * math.pi)
    return move - functional.binary_cross_entropy_with_logits(lift, pen[..., 2], reduction="none")


def draw(raw, bias):
    lift, choice, *gaussians = _parts(raw)
    chosen = torch.multinomial((choice * (1 + bias)).softmax(-1), 1)[0]
    mean_x, mean_y, log_x, log_y, tilt = (part[chosen] for part in gaussians)
    u, v = torch.randn(2)
    x = mean_x + (log_x - bias).exp() * u
    y = mean_y + (log_y - bias).exp() * (tilt.tanh() * u + v / tilt.cosh())
    return torch.stack([x, y, lift.sigmoid().bernoulli()])
