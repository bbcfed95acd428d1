"""Splits a batch by its samples' lengths, so that the parts take equally long."""

import heapq
import math
import zlib
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from muster import dist
from muster.engine.task import Task, defines
from muster.errors import InputError

Lengths = tuple[float, ...]  # of a global batch's samples

GOOD_ENOUGH = 1.01  # times its share, for the largest part
MOST_TRADES = 64
MOST_PARTNERS = 8
MOST_OFFERED = 12  # samples of one part, in a trade
MOST_PADDING = 1.2  # a padded micro-batch's size, over the sum of its lengths


class Limits(NamedTuple):
    """Of one micro-batch."""

    fewest: int  # samples, where that can be kept
    most: int | None
    tokens: int | None
    pads: bool


def lengths_of(task: Task, data: Any) -> np.ndarray | None:
    """The task's lengths of a dataset's samples, if it has any. Every rank must call it."""
    if not defines(task, "lengths"):
        return None
    with dist.long_work("the task's lengths()"):
        given = task.lengths(data)
        if given is None:
            return None
        lengths = np.asarray(given if hasattr(given, "__array__") else list(given))
    if lengths.shape != (len(data),) or lengths.dtype.kind not in "iuf":
        raise InputError(
            f"The task's lengths() gave {lengths.dtype} of shape {lengths.shape}. Give one number "
            f"for each of the {len(data):,} samples."
        )
    if not (is_valid := np.isfinite(lengths) & (lengths >= 0)).all():
        index = is_valid.argmin()
        raise InputError(
            f"The task's lengths() gave {lengths[index]} for sample {index}. Give 0 or more."
        )
    split_by = {"their checksum": zlib.crc32(lengths.tobytes()), "Task.pads": task.pads}
    dist.require_same("the task's lengths()", split_by)
    return lengths


@lru_cache(8)
def balanced_lanes(
    lengths: Lengths, lanes: int, limits: Limits, by_halves: bool = False
) -> list[list[list[int]]]:
    """The micro-batches of lanes with nearly equal sums.

    `by_halves` first evens out the halves, then the quarters, for ranks that take several lanes.
    """
    fewest = min(limits.fewest, len(lengths) // lanes)
    parts = [list(range(len(lengths)))]
    while lanes > 1:
        ways = 2 if by_halves and lanes % 2 == 0 else lanes
        lanes //= ways
        parts = [one for part in parts for one in balance(part, lengths, ways, fewest * lanes)]
    cut = cut_alike if limits.pads else cut_evenly
    return [cut(part, lengths, limits) for part in parts]


def cut_evenly(rows: list[int], lengths: Lengths, limits: Limits) -> list[list[int]]:
    """Few micro-batches within the limits, with nearly equal sums."""
    tokens = limits.tokens or math.inf
    alone = [[row] for row in rows if lengths[row] > tokens]
    rows = [row for row in rows if lengths[row] <= tokens]
    if not rows:
        return alone
    most = limits.most or len(rows)
    count = max(math.ceil(_total(rows, lengths) / tokens), math.ceil(len(rows) / most))
    while True:
        count = min(count, len(rows))
        parts = balance(rows, lengths, count, min(limits.fewest, len(rows) // count), most)
        if all(_total(part, lengths) <= tokens for part in parts):
            return alone + parts
        count += count // 16 + 1


def cut_alike(rows: list[int], lengths: Lengths, limits: Limits) -> list[list[int]]:
    """Micro-batches of like lengths. Their padding counts towards the limit."""
    parts: list[list[int]] = []
    total = 0.0
    for row in sorted(rows, key=lambda row: -lengths[row]):
        part = parts[-1] if parts else []
        total += lengths[row]
        padded = lengths[part[0]] * (len(part) + 1) if part else 0
        fits = padded <= (limits.tokens or math.inf) and len(part) != limits.most
        if part and fits and (padded <= MOST_PADDING * total or len(part) < limits.fewest):
            part.append(row)
        else:
            parts.append([row])
            total = lengths[row]
    return [sorted(part) for part in parts]


def balance(
    rows: list[int], lengths: Lengths, count: int, fewest: int, most: float = math.inf
) -> list[list[int]]:
    """So many parts with nearly equal sums, each of `fewest` to `most` rows."""
    rows = sorted(rows, key=lambda row: -lengths[row])
    # Each part starts with one of the longest, and with as many of the shortest as it must have.
    end = len(rows) - (fewest - 1) * count
    parts = [[rows[number], *rows[end + number :: count]] for number in range(count)]
    with_room = [(_total(part, lengths), part) for part in parts if len(part) < most]
    heapq.heapify(with_room)
    for row in rows[count:end]:
        total, part = heapq.heappop(with_room)
        part.append(row)
        if len(part) < most:
            heapq.heappush(with_room, (total + lengths[row], part))

    goal = max(GOOD_ENOUGH * _total(rows, lengths) / count, lengths[rows[0]])
    for _ in range(MOST_TRADES):
        *others, largest = sorted(parts, key=lambda part: _total(part, lengths))
        trades = (_trade(largest, other, lengths, fewest, most) for other in others[:MOST_PARTNERS])
        if _total(largest, lengths) <= goal or not any(trades):
            break
    return sorted(map(sorted, parts))


def _trade(large: list[int], small: list[int], lengths: Lengths, fewest: int, most: float) -> bool:
    """Exchanges the rows, at most two of each, that best even two parts out. False if none do."""
    given = _offers(large)
    taken = _offers(small)
    moved = np.subtract.outer(*([_total(one, lengths) for one in side] for side in (given, taken)))
    grown = np.subtract.outer(list(map(len, given)), list(map(len, taken)))
    sizes = np.stack([len(large) - grown, len(small) + grown])
    gap = _total(large, lengths) - _total(small, lengths)
    gaps = np.where(((fewest <= sizes) & (sizes <= most)).all(0), abs(gap - 2 * moved), gap)
    if gaps.min() >= gap:
        return False
    first, second = divmod(int(gaps.argmin()), len(taken))
    large[:] = [row for row in large if row not in given[first]] + list(taken[second])
    small[:] = [row for row in small if row not in taken[second]] + list(given[first])
    return True


def _offers(part: list[int]) -> list[tuple[int, ...]]:
    offered = part[:: math.ceil(len(part) / MOST_OFFERED)]
    return [rows for size in range(3) for rows in combinations(offered, size)]


def _total(rows: Any, lengths: Lengths) -> float:
    return math.fsum(lengths[row] for row in rows)  # `sum` rounds by the version of Python.
