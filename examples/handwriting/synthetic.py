"""Pen strokes made from a Hershey script font, for when there is no real handwriting to learn from."""

import itertools
import math
import random
import string

from HersheyFonts import HersheyFonts

from .lines import Line, pen_of

SLANT, SIZE, JITTER = 0.25, 0.1, 0.12  # the jitter is in the font's units: an "x" is 9 high
LONGEST_MOVE = 6


def make(count=12_000):
    """Always the same lines, of random lower-case letters with now and then a space."""
    font, chance = HersheyFonts(), random.Random(0)
    font.load_default_font("scripts")
    glyphs = {c: (g.strokes, g.left_offset, g.char_width) for c, g in font.all_glyphs.items()}
    lines = []
    for _ in range(count):
        letters = chance.choices(string.ascii_lowercase, k=chance.randint(2, 5))
        if chance.random() < 0.3:
            letters.insert(chance.randrange(1, len(letters)), " ")
        text = "".join(letters)
        lines.append(Line(text, pen_of(_distorted(_typeset(text, glyphs), chance))))
    return lines


def _typeset(text, glyphs):
    strokes, left = [], 0
    for character in text:
        outline, offset, width = glyphs[character]
        for stroke in outline:
            points = _in_short_moves([(left + x - offset, y) for x, y in stroke])
            if strokes and strokes[-1][-1] == points[0]:
                strokes[-1] += points[1:]
            else:
                strokes.append(points)
        left += width
    return strokes


def _in_short_moves(points):
    """The font draws a stem as one long segment. A pen does not, and the network would rarely dare to."""
    moves = points[:1]
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        parts = math.ceil(math.hypot(x1 - x0, y1 - y0) / LONGEST_MOVE)
        moves += [(x0 + (x1 - x0) * i / parts, y0 + (y1 - y0) * i / parts) for i in range(1, parts + 1)]
    return moves


def _distorted(strokes, chance):
    slant, size = chance.uniform(-SLANT, SLANT), 1 + chance.uniform(-SIZE, SIZE)
    return [
        [(chance.gauss(size * (x - slant * y), JITTER), chance.gauss(size * y, JITTER)) for x, y in stroke]
        for stroke in strokes
    ]
