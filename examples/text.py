"""Text for the examples' character models."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch


def load(path, at_least):
    """A file's characters as numbers, and how many kinds there are. The default is Python's own manual."""
    text = "".join(topics.values()) if path is None else read(Path(path))
    if len(text) < at_least:
        sys.exit(f"{str(path)!r} has {len(text)} characters. Name a text file with at least {at_least}.")
    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    return torch.tensor([alphabet[character] for character in text]), len(alphabet)


def read(path):
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read {str(path)!r}: {error.strerror}. Name a text file.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        print(f"{str(path)!r} is not UTF-8: reading it as Windows-1252.", file=sys.stderr)
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        sys.exit(f"{str(path)!r} does not look like text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def batch(characters, length, size, generator):
    """Random passages as (length, size) inputs, and the character that follows each of theirs."""
    starts = torch.randint(len(characters) - length, (size,), generator=generator)
    passages = characters[starts + torch.arange(length + 1)[:, None]]
    return passages[:-1], passages[1:]
