"""What a dataset is made of: the `Records` inside a Subset, a ConcatDataset or a user's wrapper.

A dataset tells of its files through two optional methods, `chunk_layout` and `shard_checksums`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Subset

from muster import dist
from muster.data import cache

from .orders import Chunks

LONGEST_LIST = 100_000  # A longer one holds samples, not datasets.

# Any of a task's code may build an index, and `data` knows nothing of ranks.
cache.long_work = dist.long_work
cache.shows_progress = dist.is_main_process


def inner_datasets(data: Any) -> list[Any]:
    """The datasets among the attributes of `data`, or in a list or dict that is one."""
    found: dict[int, Any] = {}
    for value in getattr(data, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, dict | list | tuple):
            items = [value]
        if len(items) <= LONGEST_LIST:
            found |= {id(item): item for item in items if _is_dataset(item)}
    return list(found.values())


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        return False
    return not isinstance(value, Mapping | str | list | tuple) and not hasattr(kind, "__array__")


def all_datasets(data: Any) -> Iterator[Any]:
    """`data` and every dataset inside it, each once."""
    seen = {id(data)}
    waiting = [data]
    for dataset in waiting:
        yield dataset
        for inner in inner_datasets(dataset):
            if id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)


def chunks_of(data: Any, known: dict[int, Chunks | None] | None = None) -> Chunks | None:
    """None if the dataset has no chunks. A wrong guess about a wrapper costs only speed."""
    known = {} if known is None else known
    if id(data) not in known:
        known[id(data)] = None  # Datasets may refer to each other.
        chunks = _guess_chunks(data, known)
        if chunks and 0 < chunks.lengths.sum() == len(data):
            known[id(data)] = chunks
    return known[id(data)]


def _guess_chunks(data: Any, known: dict[int, Chunks | None]) -> Chunks | None:
    if hasattr(type(data), "chunk_layout"):
        return Chunks(*data.chunk_layout())
    if isinstance(data, Subset):
        whole = chunks_of(data.dataset, known)
        return whole and _subset(whole, np.asarray(data.indices, np.int64))
    parts = [chunks for inner in inner_datasets(data) if (chunks := chunks_of(inner, known))]
    return _concatenate(parts) if parts else None


def _subset(whole: Chunks, indices: np.ndarray) -> Chunks:
    ends = np.cumsum(whole.lengths)
    places = indices % ends[-1] if whole.members is None else np.argsort(whole.members)[indices]
    chunk_of = np.searchsorted(ends, places, side="right")
    used, lengths = np.unique(chunk_of, return_counts=True)
    return Chunks(lengths, whole.shards[used], whole.window, np.argsort(chunk_of, kind="stable"))


def _concatenate(parts: list[Chunks]) -> Chunks:
    shards = []
    members = []
    first_shard = first_index = 0
    has_members = any(part.members is not None for part in parts)
    for part in parts:
        length = part.lengths.sum()
        shards.append(first_shard + part.shards)
        if has_members:
            members.append(
                first_index + (np.arange(length) if part.members is None else part.members)
            )
        first_shard += part.shards.max() + 1
        first_index += length
    return Chunks(
        np.concatenate([part.lengths for part in parts]),
        np.concatenate(shards),
        min(part.window for part in parts),
        np.concatenate(members) if has_members else None,
    )
