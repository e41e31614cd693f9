"""Reads the IAM On-Line Handwriting Database: its `lineStrokes` and `ascii` archives, unpacked anywhere.

The strokes of line 2 of a form are in FORM-02.xml. Its text is the second line after "CSR:" in FORM.txt.
"""

import codecs
import math
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from .lines import Line, Refusal, pen_of

LONGEST_MOVE = 1000  # in the whiteboard's units; the sensor now and then reports a point far away


def read(folder):
    """The lines, and a reason for each file that was left out."""
    if not folder.is_dir():
        raise Refusal(f"{folder} is not a folder. Give the one that holds IAM-OnDB's lineStrokes and ascii.")
    transcriptions, forms = {}, defaultdict(dict)
    for path in _files(folder):
        if path.suffix.lower() == ".txt":
            transcriptions[path.stem] = path
        elif match := re.fullmatch(r"(.+)-(\d+)\.xml", path.name, re.IGNORECASE):
            forms[match[1]][int(match[2])] = path
    lines, left_out = [], []
    for form, paths in forms.items():
        try:
            texts = _texts(form, transcriptions, max(paths))
        except (ValueError, OSError) as error:
            left_out += [f"{path.name}: {error}" for path in paths.values()]
            continue
        for number, path in paths.items():
            try:
                lines.append(Line(_line(texts, number), _pen(path)))
            except (ValueError, OSError, LookupError, ElementTree.ParseError) as error:
                left_out.append(f"{path.name}: {error}")
    if len(lines) < 2:
        reason = f"The first that was left out is {left_out[0]!r}." if left_out else ""
        raise Refusal(
            f"{folder} holds {len(lines)} usable lines. Unpack IAM-OnDB's lineStrokes-all.tar.gz (files like "
            f"a01-000u-01.xml) and ascii-all.tar.gz (a01-000u.txt) into it. {reason}"
        )
    return lines, left_out


def _files(folder):
    """All that are not hidden, also behind links. A folder is read once, however many links lead to it."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _texts(form, transcriptions, last_number):
    if form not in transcriptions:
        raise ValueError(f"there is no {form}.txt")
    rows = [" ".join(row.split()) for row in _decoded(transcriptions[form].read_bytes()).splitlines()]
    if "CSR:" not in rows:
        raise ValueError(f"{form}.txt has no 'CSR:' line")
    texts = [row for row in rows[rows.index("CSR:") + 1 :] if row]
    if last_number != len(texts):  # Then any of the lines may be out of step with its strokes.
        cause = (
            "a line is missing"
            if last_number > len(texts)
            else "a line is wrapped, or the last strokes are missing"
        )
        raise ValueError(
            f"{form}.txt has {len(texts)} lines after 'CSR:', but the strokes go up to {last_number}: {cause}"
        )
    return texts


def _line(texts, number):
    if number < 1:
        raise ValueError("lines are numbered from 1")
    return texts[number - 1]


def _decoded(data):
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return unicodedata.normalize("NFC", data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _pen(path):
    strokes = [
        [(_coordinate(point, "x"), _coordinate(point, "y")) for point in stroke.iterfind("{*}Point")]
        for stroke in ElementTree.parse(path).iterfind(".//{*}Stroke")
    ]
    if not any(strokes):
        raise ValueError("it has no Stroke with a Point")
    return pen_of([stroke for stroke in strokes if stroke]).clamp(-LONGEST_MOVE, LONGEST_MOVE)


def _coordinate(point, name):
    try:
        if math.isfinite(value := float(point.get(name, ""))):
            return value
    except ValueError:
        pass
    raise ValueError(f"a Point has {name}={point.get(name)!r}, which is not a number")
