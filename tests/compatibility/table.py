"""Reads the tables of docs/compatibility.md, so that a cell's word is what its test expects."""

import functools
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
# What a refusal or a warning must tell the user to do.
ADVICE = {
    "Rule": "built-in rules",
    "where": r"use gv\.branch|wrap its loss",
    "respect_masks": r"use gv\.branch|wrap its loss",
    "rule(tree)": r"full_tensor\(\)",
    "nn.LSTM": r"full_tensor\(\)",
    "nn.LSTMCell": r"full_tensor\(\)",
}


@functools.cache
def tables():
    """Each table of the page, as a list of rows."""
    blocks = re.findall(r"(?:^\|.*\n)+", PAGE.read_text("utf-8"), re.MULTILINE)
    return [[[cell.strip() for cell in line.split("|")[1:-1]] for line in b.splitlines()] for b in blocks]


def names_in(cell):
    return re.findall(r"`(.+?)`", cell)


@functools.cache
def cells():
    """The words by (the row's first name, the column's title)."""
    return {
        (names_in(row[0])[0], setting): word
        for (title, *settings), _, *rows in tables()
        if title == "Feature"
        for row in rows
        for setting, word in zip(settings, row[1:], strict=True)
    }


def check(name, setting, distance, tolerance):
    """`distance()` trains in that setting, and says how far from the plain loop the weights end up."""
    word = cells()[name, setting]
    if word == "refused":
        with pytest.raises(Exception, match=ADVICE[name]):
            distance()
    elif word == "warns":
        with pytest.warns(RuntimeWarning, match=ADVICE[name]):
            distance()
    else:
        assert word == "yes"
        assert (found := distance()) < tolerance, found
