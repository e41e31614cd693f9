"""Lines of handwriting, and their form as the network's input."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence


class Refusal(Exception):
    """Something that the user can put right. It is shown without a traceback."""


class Line(NamedTuple):
    text: str
    pen: torch.Tensor  # a row per point: Δx, Δy (downward), and 1 if the pen is lifted after it


class Batch(NamedTuple):
    text: torch.Tensor  # (batch, characters, alphabet), one-hot
    pen: torch.Tensor  # (points, batch, 3), standardised
    is_point: torch.Tensor  # (points, batch), false in the padding


def pen_of(strokes):
    """Strokes, each a non-empty list of (x, y), as offsets."""
    points = torch.tensor([point for stroke in strokes for point in stroke], dtype=torch.float32)
    lifts = torch.zeros(len(points), 1)
    lifts[torch.tensor([len(stroke) for stroke in strokes]).cumsum(0) - 1] = 1
    return torch.cat([points.diff(dim=0, prepend=points[:1]), lifts], 1)


def strokes_of(pen):
    ends = (pen[:-1, 2].nonzero()[:, 0] + 1).tolist()
    return [stroke.tolist() for stroke in pen[:, :2].cumsum(0).tensor_split(ends)]


@dataclass(frozen=True)
class Coding:
    alphabet: str
    mean: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, lines):
        deviation, mean = torch.std_mean(torch.cat([line.pen[:, :2] for line in lines]), 0, correction=0)
        alphabet = "".join(sorted(set(" ").union(*(line.text for line in lines))))
        return cls(alphabet, [*mean.tolist(), 0.0], [*deviation.clamp(min=1e-6).tolist(), 1.0])

    def one_hot(self, text):
        """With a space at the end, which tells the network that the last word is complete."""
        if unknown := sorted(set(text) - set(self.alphabet)):
            raise Refusal(f"This model never saw {''.join(unknown)!r}. It can write {self.alphabet!r}.")
        return torch.eye(len(self.alphabet))[[self.alphabet.index(character) for character in text + " "]]

    def batch(self, lines):
        pen = pad_sequence([line.pen for line in lines])
        is_point = torch.arange(len(pen))[:, None] < torch.tensor([len(line.pen) for line in lines])
        text = pad_sequence([self.one_hot(line.text) for line in lines], batch_first=True)
        return Batch(text, (pen - torch.tensor(self.mean)) / torch.tensor(self.deviation), is_point)

    def restore(self, pen):
        return pen * torch.tensor(self.deviation) + torch.tensor(self.mean)
