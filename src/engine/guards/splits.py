"""Looks for evaluation samples in the training set."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import numpy as np
from torch.utils.data import Subset

from muster import dist
from muster.engine.parts.seeds import seed_all
from muster.engine.reading.contents import inner_datasets
from muster.engine.reading.streams import as_shards, read_shard
from muster.engine.task import Task
from muster.errors import InputError

from .digests import as_bytes, digest, parts_of

SECONDS = 0.25  # for the training set, and as many for each evaluation set
FEWEST_SAMPLES = 32  # if they are slow to read
SEEDS = 4  # An augmented sample is recognised only under the same seed.
SMALLEST_INPUT = 32  # bytes; a smaller part, such as a label, does not tell samples apart
PROBES = 16

REMEDY = (
    "Split the data once, with a seed of its own, and give one part each to train_data(), "
    "eval_data() and test_data(). Two calls of random_split() draw two different splits. If the "
    "overlap is meant, give the task the attribute evaluates_on_training_data = True."
)


def held_out(sets: dict[str, Any], kind: str = "evaluation set") -> dict[str, Any]:
    """By title. A set whose name starts with `train` shows how well the training set is fitted."""
    return {
        f"the {kind} {name}".strip(): data
        for name, data in sets.items()
        if not name.startswith("train")
    }


def require_one_split(
    task: Task, used: dict[str, Any], sets: dict[str, Any], both_drew: bool
) -> None:
    """Raises if the data was split twice, in two ways. Every rank must call it.

    `sets` must be held out from those that are `used`. Both are by title. `both_drew` says that
    the task drew random numbers for each side.
    """
    if getattr(task, "evaluates_on_training_data", False):
        return
    finding = ""
    pairs = product(used.items(), sets.items()) if dist.is_main_process() else ()
    for (source, training), (title, data) in pairs:
        is_indexed = not as_shards(training) and not as_shards(data)
        if is_indexed and (shared := _split_twice(training, data, both_drew)):
            finding = f"{shared} samples of {title} are in {source} too."
    if finding := dist.broadcast_object(finding):
        raise InputError(f"{finding} {REMEDY}")


def _split_twice(training: Any, evaluation: Any, both_drew: bool) -> str:
    """How many samples are in both, in words; empty if none are, or if that is plainly meant."""
    if shared := shared_indices(training, evaluation):
        whole = len(_innermost(training))
        is_taken_from_training = shared == len(evaluation) and (
            not both_drew or len(training) + len(evaluation) != whole
        )
        is_meant = is_taken_from_training or whole in (len(training), len(evaluation))
        return "" if is_meant else f"{shared:,} of the {len(evaluation):,}"
    if not both_drew:
        return ""
    try:
        seen, read = count_samples(training, SECONDS)
        counts = repeats_in(seen, evaluation, SECONDS)
    except Exception:  # The loop will skip or name a sample that cannot be read.
        return ""
    shared = sum(1 in found for found in counts)
    # Generated samples may be equal by chance, but not as many as a second split shares.
    many = max(3, len(counts) * read / len(training) / 2)
    return f"At least {shared:,} of the {len(evaluation):,}" if shared >= many else ""


def count_samples(data: Any, seconds: float) -> tuple[Counter[str], int]:
    """How often each sample was seen in so much time, and how many were read."""
    seen: Counter[str] = Counter()
    read = 0
    for readings in _samples(data, seconds, all_seeds=False):
        seen.update(_keys(readings[0]))
        read += 1
    return seen, read


def repeats_in(seen: Counter[str], data: Any, seconds: float) -> list[set[int]]:
    """For each sample that there is time for: how often it, or its input, has been `seen`.

    What the training set itself repeats, such as a blank picture, is no sign of a leak.
    """
    return [
        {seen[key] for sample in readings for key in _keys(sample)}
        for readings in _samples(data, seconds, all_seeds=True)
    ]


def _keys(sample: Any) -> set[str]:
    """Digests of the whole sample, and of its largest part, which is likely the model's input."""
    largest = max(map(as_bytes, parts_of(sample)), key=len, default=b"")
    return {digest(sample), digest(largest)} if len(largest) >= SMALLEST_INPUT else {digest(sample)}


def _samples(data: Any, seconds: float, all_seeds: bool) -> Iterator[list[Any]]:
    """As many samples as there is time for, each as read under one seed or under all of them."""
    deadline = time.monotonic() + seconds
    shards = as_shards(data)
    read = shards.decode if shards else data.__getitem__
    for number, key in enumerate(_records(shards) if shards else _spread(len(data))):
        if number >= FEWEST_SAMPLES and time.monotonic() > deadline:
            return
        readings = []
        for seed in range(SEEDS) if all_seeds else [number % SEEDS]:
            seed_all("overlap", seed)
            readings.append(read(key))
            if shards:  # Decoding may use its record up.
                break
        yield readings


def _records(shards: Any) -> Iterator[Any]:
    for shard in _spread(len(shards.shards)):
        for _, record in read_shard(shards, shard, "overlap"):
            yield record


def _spread(length: int) -> Iterator[int]:
    """Every index once, in an order whose beginning is spread over the whole range."""
    stride = int(length * 0.618) + 1
    while math.gcd(stride, length) > 1:
        stride += 1
    return (place * stride % length for place in range(length))


def shared_indices(training: Any, evaluation: Any) -> int:
    """How many samples two `Subset`s of one dataset share. It reads only a few, at any size."""
    if not (isinstance(_unwrap(training), Subset) or isinstance(_unwrap(evaluation), Subset)):
        return 0
    whole = _innermost(training)
    other = _innermost(evaluation)
    if type(whole) is not type(other) or len(whole) != len(other):
        return 0
    is_split = len(training) + len(evaluation) == len(whole)
    shared = int(np.isin(_indices(evaluation), _indices(training)).sum())
    return shared if shared and (whole is other or _same_dataset(whole, other, is_split)) else 0


def _unwrap(data: Any) -> Any:
    """The `Subset` inside a wrapper that only transforms its samples; otherwise `data`."""
    if isinstance(data, Subset) or as_shards(data):
        return data
    subsets = [inner for inner in inner_datasets(data) if isinstance(inner, Subset)]
    return subsets[0] if [len(subset) for subset in subsets] == [len(data)] else data


def _innermost(data: Any) -> Any:
    data = _unwrap(data)
    return _innermost(data.dataset) if isinstance(data, Subset) else data


def _indices(data: Any) -> np.ndarray:
    """Where its samples lie in the innermost dataset."""
    data = _unwrap(data)
    if not isinstance(data, Subset):
        return np.arange(len(data))
    return _indices(data.dataset)[np.asarray(data.indices, np.int64)]


def _same_dataset(one: Any, other: Any, is_split: bool) -> bool:
    """Two copies may differ in their augmentation. Then their labels must tell."""
    columns = []
    for data in (one, other):
        rows = []
        for index in islice(_spread(len(data)), PROBES):
            seed_all("overlap", index)
            rows.append([digest(part) for part in parts_of(data[index])])
        columns.append(list(zip(*rows, strict=False)))
    agree = [ours == theirs for ours, theirs in zip(*columns, strict=False) if len(set(ours)) > 1]
    return any(agree) and (all(agree) or is_split)
