"""Writes an incident's folder, which is either whole or absent."""

import dataclasses
import io
import itertools
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve.diagnosis import Report
from gradvalve.monitoring.calls import Call

BATCH_VERSION = 1
MOST_FOLDERS = 32  # For each rank, those of earlier runs included.


class FolderFullError(OSError):
    pass


def checked_folder(folder: Any) -> Path:
    """It is made at the first incident, but a path that cannot work is refused now."""
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(
            f'incidents must be a path, not {type(folder).__name__}. Write, say, incidents="incidents".'
        )
    path = Path(folder).expanduser().absolute()
    if not (nearest := next(one for one in (path, *path.parents) if one.exists())).is_dir():
        raise ValueError(f"incidents must name a folder, and {nearest} is a file. Name another.")
    return path


def write(folder: Path, step: int, rank: int | None, report: Report, calls: list[Call]) -> Path:
    """Raises OSError if it cannot, and then leaves nothing behind."""
    suffix = "" if rank is None else f"-rank{rank}"
    earlier = [
        path for path in folder.glob(f"step-*{suffix}") if rank is not None or "-rank" not in path.name
    ]
    if len(earlier) >= MOST_FOLDERS:
        raise FolderFullError(f"it holds {MOST_FOLDERS} incidents already; move some away")
    stems = (f"step-{step:06}" + f"-{count}" * (count > 1) for count in itertools.count(1))
    path = next(path for stem in stems if not (path := folder / (stem + suffix)).exists())
    batches = [dict(zip(("args", "kwargs"), _plain(call.arguments), strict=True)) for call in calls]
    torch.save({"version": BATCH_VERSION, "step": step, "calls": batches}, batch := io.BytesIO())
    texts = {"report.txt": f"{report}\n", "report.html": report.to_html(), "report.json": report.to_json()}
    contents = {name: text.encode("utf-8", "replace") for name, text in texts.items()}
    unfinished = folder / f".unfinished-{uuid.uuid4().hex}"
    try:
        unfinished.mkdir(parents=True)
        for name, content in {**contents, "batch.pt": batch.getvalue()}.items():
            _write_through(unfinished / name, content)
        return unfinished.replace(path)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    """The old file stays until the new one is whole."""
    unfinished = path.with_name(f".unfinished-{uuid.uuid4().hex}")
    try:
        _write_through(unfinished, text.encode("utf-8", "replace"))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _write_through(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _plain(value: Any, depth: int = 0) -> Any:
    """As `torch.load(weights_only=True)` takes it: tensors on the CPU, numbers and text in lists, tuples and dicts."""
    if type(value) in (bool, int, float, str, bytes, type(None)):
        return value
    if isinstance(value, Tensor):
        local = value.to_local() if hasattr(value, "to_local") else value
        if local.is_nested:
            return [_plain(row) for row in local.detach().unbind()]
        if local.layout is not torch.strided:
            return local.detach().cpu()
        return local.detach().as_subclass(Tensor).to("cpu", copy=True)
    if type(value).__module__ == "numpy" and hasattr(value, "dtype"):
        is_numbers = value.ndim and value.dtype.isnative and value.dtype.kind in "biufc"
        return torch.from_numpy(value.copy()) if is_numbers else _plain(value.tolist(), depth + 1)
    if depth < trees.DEEPEST:
        if dataclasses.is_dataclass(type(value)):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {k if type(k) is int else str(k): _plain(item, depth + 1) for k, item in value.items()}
        if isinstance(value, (tuple, list)):
            return (tuple if isinstance(value, tuple) else list)(_plain(item, depth + 1) for item in value)
    return f"<{type(value).__name__}>"
