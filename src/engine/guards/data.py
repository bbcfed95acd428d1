"""Ranks divide a dataset by index, and a stream by position. So they must all read the same one.

Each rank reads a few samples, and some of them twice. A field that differs between two readings
is random, and gets a warning. Any other field must be the same on every rank.
"""

import dataclasses
import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from muster import dist
from muster.engine.batches import Batches
from muster.engine.config import EvalConfig
from muster.engine.parts.nested import leaves
from muster.engine.parts.observer import Observer
from muster.engine.parts.seeds import seed_all
from muster.engine.reading.loading import load
from muster.engine.reading.sampled import Sampled
from muster.engine.reading.samples import Unreadable, try_samples
from muster.engine.reading.sources import Draw
from muster.engine.reading.sources import read as read_draws
from muster.engine.reading.streams import as_shards, read_shard
from muster.engine.task import Shards, Task
from muster.errors import InputError

log = logging.getLogger(__name__)

Reading = dict[str, dict[str, list[Any]]]  # by sample, and then by field, a summary of its values
Reader = tuple[str, Callable[[], Any]]

MOST_SAMPLES = 24
FEWEST_SAMPLES = 4  # if they are slow to read
DECODED_RECORDS = 8
SECONDS = 0.05
DIFFERENT_DATA = (
    "Look for an order that comes from a set or from os.listdir, and sort it; for a generator with "
    "no seed; or for files that differ between nodes."
)


def check_training_data(batches: Batches, done: int) -> None:
    """Looks at the samples after `done` steps. Every rank must call it."""
    workers = batches.cfg.workers
    if shards := batches.shards:
        _rewind_stream(batches, done)
        several_readers = len(shards.shards) < dist.get_world_size() or workers > 1
        _check_stream("training set", shards, batches.seed, workers, several_readers)
    else:
        _check_samples("training set", batches.task, _next_samples(batches, done), workers)


def check_evaluation_data(task: Task, name: str, data: Any, seed: int, cfg: EvalConfig) -> None:
    """Every rank must call it."""
    if dist.get_world_size() == 1:
        return
    if shards := as_shards(data):
        _check_stream(name, shards, seed, 0, several_readers=False)
    else:
        _check_samples(name, task, _spread_samples(data, seed, cfg.limit), cfg.workers)


def data_repeats(batches: Batches, done: int) -> bool:
    """Whether the samples after `done` steps are the same each time that they are read."""
    readings = _twice_reader(batches, done, MOST_SAMPLES, in_pairs=True)()
    return bool(readings[0]) and not _random_fields([readings])


class HookGuard(Observer):
    """Refuses a hook that changes the training set: workers never see that, and resumes lose it."""

    def __init__(self, batches: Batches, done: int) -> None:
        # Only in workers does `collate` see a stale task, or can a stream be read on the side.
        has_workers = batches.cfg.workers > 0
        self.enabled = has_workers or not batches.shards
        self.read = _twice_reader(batches, done, 2, in_pairs=has_workers)
        self.first = self.read() if self.enabled else ({}, {})

    def before_save(self, number: int, state: dict[str, Any]) -> None:
        """Reads the same samples again."""
        if not self.enabled:
            return
        now = self.read()
        random = _random_fields([self.first, now])
        changed = [pair for pair in _differences(self.first[0], now[0]) if pair[1] not in random]
        for label, key in chain.from_iterable(dist.all_gather(changed[:1])):
            raise InputError(
                f"By step {number}, sample {label} of the training set has changed (its {key}), "
                "probably in one of the task's hooks. Loader workers never see such a change, and "
                "a resume loses it. Give the dataset a method set_epoch(epoch) or set_step(number) "
                "that makes the change: it is called wherever the dataset is read."
            )


class SamplerGuard(Observer):
    """Before a new run's first save, which it tries in its second step, draws the order again."""

    def __init__(self, batches: Sampled) -> None:
        self.planner = batches.planner
        self.has_passed = False

    def before_save(self, number: int, state: dict[str, Any]) -> None:
        if not self.has_passed:
            self.planner.require_repeatable()
        self.has_passed = True


def _twice_reader(
    batches: Batches, done: int, samples: int, in_pairs: bool
) -> Callable[[], tuple[Reading, Reading]]:
    """A function that reads the samples after `done` steps twice, however far the run has got."""
    if batches.shards:
        return partial(_read_stream_twice, batches, batches.shards, done)
    readers = _next_samples(batches, done)
    read = partial(_read_samples, batches.task, readers, samples, math.inf, samples, in_pairs)
    return partial(_as_a_loader_would, read, batches.cfg.workers)


def _read_stream_twice(batches: Batches, data: Shards, done: int) -> tuple[Reading, Reading]:
    """Both are empty for a stream that can be read only once."""
    if _is_one_shot(data):
        return {}, {}
    _rewind_stream(batches, done)
    records = partial(_read_records, data, batches.seed, True)
    workers = batches.cfg.workers
    return _as_a_loader_would(records, workers), _as_a_loader_would(records, workers)


def _rewind_stream(batches: Batches, done: int) -> None:
    batches.listeners.set_epoch(0)
    batches.listeners.set_step(done + 1)


def _is_one_shot(data: Shards) -> bool:
    return any(isinstance(shard, Iterator) for shard in data.shards[:1])


def _next_samples(batches: Batches, done: int) -> list[Reader]:
    steps = range(done, batches.max_steps)
    draws = islice(((draw, step) for step in steps for draw in batches.draws(step)), MOST_SAMPLES)
    return [(draw.name.label, partial(_read_draw, draw, step + 1)) for draw, step in draws]


def _read_draw(draw: Draw, number: int) -> Any:
    draw.source.set_epoch(draw.epoch)
    draw.source.listeners.set_step(number)
    return read_draws([draw])[0]


def _spread_samples(data: Any, seed: int, limit: int | None) -> list[Reader]:
    indices = range(len(data))[:limit]
    spread = indices[:: math.ceil(len(indices) / MOST_SAMPLES)]
    return [(str(index), partial(_read_index, data, index, seed)) for index in spread]


def _read_index(data: Any, index: int, seed: int) -> Any:
    return try_samples(data, [index], seed, "eval")[0]


def _check_samples(name: str, task: Task, readers: list[Reader], workers: int) -> None:
    def look(samples: int, seconds: float, repeated: int) -> list[Any]:
        in_pairs = dist.get_world_size() > 1
        read = partial(_read_samples, task, readers, samples, seconds, repeated, in_pairs)
        return dist.all_gather(_as_a_loader_would(read, workers))

    by_rank = look(MOST_SAMPLES if dist.get_world_size() > 1 else 2, SECONDS, repeated=2)
    if _difference_between_ranks(by_rank, {}):  # Only now is it worth telling chance from a fault.
        by_rank = look(MOST_SAMPLES, math.inf, repeated=MOST_SAMPLES)
    random = _random_fields(by_rank)
    if random:
        _warn_of_random(name, *next(iter(random.items())))
    if difference := _difference_between_ranks(by_rank, random):
        raise InputError(f"In the {name}, sample {difference}. {DIFFERENT_DATA}")


def _check_stream(name: str, data: Shards, seed: int, workers: int, several_readers: bool) -> None:
    if _is_one_shot(data):
        if dist.get_world_size() > 1 and dist.is_main_process():
            log.warning(
                f"The {name} can be read only once, so it cannot be compared between ranks."
            )
        return
    read = partial(_read_records, data, seed, dist.get_world_size() > 1)
    by_rank = dist.all_gather([_as_a_loader_would(read, workers) for _ in range(2)])
    random = _random_fields(by_rank)
    own_order = (
        "Give the records in one order, shuffled only with random, numpy.random or torch, and do "
        "not split them by rank or worker: Muster does that. For WebDataset, give its files to "
        "muster.data.Records."
    )
    if random and _has_random_order(by_rank[0][0], random):
        if several_readers:
            raise InputError(
                f"The {name} gives other records each time that it is read, so its readers would "
                f"skip some and repeat others. {own_order}"
            )
        if dist.is_main_process():
            log.warning(f"The {name} has another order each time, so it will not resume exactly.")
        return
    if random:
        _warn_of_random(name, *next(iter(random.items())))
    if difference := _difference_between_ranks(by_rank, random):
        raise InputError(
            f"In the {name}, record {difference}, so some would never be read. {own_order}"
        )


def _as_a_loader_would(read: Callable[[int], Any], workers: int) -> Any:
    """In a worker if there will be some. A file that was opened here would be shared by them."""
    with closing(load(read, [0], min(workers, 1), torch.device("cpu"))) as results:
        return next(results)


def _read_samples(
    task: Task,
    readers: list[Reader],
    most: int,
    seconds: float,
    repeated: int,
    in_pairs: bool,
    _: object,
) -> tuple[Reading, Reading]:
    """A reading of as many samples as `seconds` allow, and a second of the first `repeated`."""
    deadline = time.monotonic() + seconds
    first = {}
    second = {}
    for number, (label, read) in enumerate(readers[:most]):
        if number >= FEWEST_SAMPLES and time.monotonic() > deadline:
            break
        if label in first:  # In another epoch it has another augmentation.
            continue
        first[label] = read()
        if number < repeated:
            second[label] = read()
    return _reading_of(task, first, in_pairs), _reading_of(task, second, in_pairs)


def _reading_of(task: Task, samples: dict[str, Any], in_pairs: bool) -> Reading:
    """`in_pairs` adds batches of two, since a task may look up its ids in `collate`."""
    # An unreadable sample is left for the loop to skip or name.
    samples = {label: one for label, one in samples.items() if not isinstance(one, Unreadable)}
    reading = {label: _summarize(sample) for label, sample in samples.items()}
    labels = list(samples) if in_pairs else []
    for left, right in zip(labels[::2], labels[1::2], strict=False):
        seed_all("guard")
        # It may need a whole batch. A true fault in it shows in the first step.
        with suppress(Exception):
            fields = _summarize(task.collate([samples[left], samples[right]]))
            reading[f"{left}, in a batch with {right},"] = {
                f"collated {key}": values for key, values in fields.items()
            }
    return reading


def _read_records(data: Shards, seed: int, decode: bool, _: object) -> Reading:
    reading: Reading = {}
    for shard in range(len(data.shards))[:MOST_SAMPLES]:  # Some may be empty.
        records = read_shard(data, shard, seed, 0)
        for number, record in islice(records, MOST_SAMPLES - len(reading)):
            fields = _summarize(record)
            if decode and len(reading) < DECODED_RECORDS:
                seed_all(seed, "decode", 0, shard, number)
                with suppress(Exception):  # The loop will skip or name it.
                    decoded = _summarize(data.decode(record))
                    fields |= {f"decoded {key}": values for key, values in decoded.items()}
            reading[f"{number} of shard {shard}"] = fields
        if len(reading) == MOST_SAMPLES:
            break
    return reading


def _fields(sample: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, Mapping):
        return {f"field {key!r}": value for key, value in sample.items()}
    if isinstance(sample, tuple | list) and len(sample) <= 16:
        return {f"item {index}": value for index, value in enumerate(sample)}
    return {"value": sample}


def _summarize(sample: Any) -> dict[str, list[Any]]:
    return {
        key: [_summary(leaf) for _, leaf in sorted(leaves(value), key=lambda pair: pair[0])]
        for key, value in _fields(sample).items()
    }


def _summary(value: Any) -> Any:
    """Something small that is equal, or for floats close, whenever two values are."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if hasattr(value, "__array_interface__"):  # arrays, and Pillow's pictures
        array = np.asarray(value)
        if array.dtype.kind == "f":
            flat = np.nan_to_num(array.ravel(), posinf=0, neginf=0).astype(np.float64)
            return float(flat @ np.resize(np.cos(np.arange(997)), len(flat)))
        return zlib.crc32(array.tobytes()) if array.dtype.kind != "O" else array.shape
    if isinstance(value, str) and os.path.isabs(value):
        return os.path.basename(value)  # Each node may have its own scratch folder.
    if isinstance(value, bytes):
        return zlib.crc32(value)
    return value if isinstance(value, int | float | str) else type(value).__name__


def _agree(first: list[Any] | None, second: list[Any] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return first == second
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6) or (math.isnan(a) and math.isnan(b))
        if isinstance(a, float) and isinstance(b, float)
        else a == b
        for a, b in zip(first, second, strict=True)
    )


def _differences(first: Reading, second: Reading) -> Iterator[tuple[str, str]]:
    """Each sample that both have, with each field in which they differ."""
    for label in first:
        for key in first[label] | second[label] if label in second else ():
            if not _agree(first[label].get(key), second[label].get(key)):
                yield label, key


def _random_fields(by_rank: list[Any]) -> dict[str, str]:
    """The fields that some rank read differently the second time, each with such a sample."""
    return {key: label for first, second in by_rank for label, key in _differences(first, second)}


def _has_random_order(reading: Reading, random: dict[str, str]) -> bool:
    """Not if a field that tells records apart, such as a label, came in the same order twice."""
    keys = {key for fields in reading.values() for key in fields if not key.startswith("decoded")}
    if not keys & random.keys():
        return False
    stable = keys - random.keys()
    return all(len({repr(fields.get(key)) for fields in reading.values()}) == 1 for key in stable)


def _difference_between_ranks(by_rank: list[Any], random: dict[str, str]) -> str:
    for rank, (reading, _) in enumerate(by_rank):
        for label, key in _differences(by_rank[0][0], reading):
            if key not in random:
                return f"{label} is not the same on rank 0 and rank {rank} (its {key})"
    return ""


def _warn_of_random(name: str, key: str, label: str) -> None:
    if dist.is_main_process():
        log.warning(
            f"In the {name}, sample {label} is not the same when it is read again (its {key}), so "
            "the run cannot be repeated or resumed exactly. Draw from random, numpy.random or "
            "torch, which Muster seeds for each sample."
        )
