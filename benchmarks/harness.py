"""Times work beside its peer, interleaved, and describes the result as a row of the benchmark page."""

import gc
import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    ratio: float
    target: float | None = None
    ours: str = ""
    theirs: str = ""
    spread: tuple[float, float] | None = None


def interleave(contenders, *, seconds=2.0, min_rounds=7, warmup=2):
    """Seconds per call of each contender: one list each, one sample per round."""
    for _ in range(warmup):
        fastest = min(_sample(contender, 1) for contender in contenders)
    calls = max(1, round(2e-3 / fastest))
    samples = [[] for _ in contenders]
    turns = list(zip(contenders, samples, strict=True))
    gc.collect()
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < min_rounds or time.perf_counter() < deadline:
        for contender, times in turns:
            times.append(_sample(contender, calls))
        # Whoever runs second finds the caches as the first left them, so they take turns.
        turns.reverse()
    return samples


def compare(work, ours, peer, theirs, *, target=None, **options):
    """The median ratio of `ours()` to `theirs()` over interleaved rounds, with its quartiles."""
    our_times, their_times = interleave([ours, theirs], **options)
    ratios = [a / b for a, b in zip(our_times, their_times, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return Row(work, peer, middle, target, _duration(our_times), _duration(their_times), (low, high))


def geometric_mean(work, rows, *, target=None):
    return Row(work, rows[0].peer, statistics.geometric_mean(row.ratio for row in rows), target)


def compare_bytes(work, ours, peer, theirs, *, target=None):
    return Row(work, peer, ours / theirs, target, f"{ours / 2**20:.1f} MiB", f"{theirs / 2**20:.1f} MiB")


def _sample(contender, calls):
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    return (time.perf_counter() - start) / calls


def _duration(times):
    seconds = statistics.median(times)
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
