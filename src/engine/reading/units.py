"""An evaluation set in units of work, which any rank can take."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from muster.engine.config import EvalConfig
from muster.engine.guards.digests import digest
from muster.engine.parts.seeds import generator_states, seed_all
from muster.engine.task import Shards, Task

from .samples import read_samples
from .streams import as_shards, length_of, read_shard

SORTED_BATCHES = 64


class EvalBatch(NamedTuple):
    size: int
    data: Any
    digest: str  # of its content, if that was asked for
    is_random: bool  # whether `collate` drew random numbers


class Units:
    """The units are batches, or a stream's shards."""

    def __init__(
        self,
        task: Task,
        data: Any,
        cfg: EvalConfig,
        seed: int,
        digests: bool,
        lengths: np.ndarray | None,
    ) -> None:
        self.task = task
        self.data = data
        self.cfg = cfg
        self.seed = seed
        self.digests = digests
        self.shards = as_shards(data)
        self.length = length_of(data)  # in samples, or for a stream in shards
        self.order: np.ndarray | None = None  # in which the samples are batched, if by length
        self.workers = 0 if self.shards else cfg.workers
        if self.shards:
            self.name = "shard"
            self.count = self.length
        else:
            self.name = "batch"
            self.length = min(self.length, cfg.limit or self.length)
            self.count = math.ceil(self.length / cfg.batch_size)
            if lengths is not None:
                # Only neighbours are sorted together, since files are slow to read at random.
                groups = np.arange(self.length) // (SORTED_BATCHES * cfg.batch_size)
                self.order = np.lexsort((-lengths[: self.length].astype(float), groups))

    def in_order(self, predictions: list[Any]) -> list[Any]:
        """From the order of the units to that of the dataset."""
        if self.order is None:
            return predictions
        return [predictions[place] for place in np.argsort(self.order)]

    def fetch(self, unit: int) -> Iterable[EvalBatch]:
        """A shard is read only as its batches are asked for."""
        if self.shards:
            return self.batches_of(self.shards, unit)
        start = unit * self.cfg.batch_size
        indices: Any = range(start, min(start + self.cfg.batch_size, self.length))
        if self.order is not None:
            indices = self.order[indices].tolist()
        return [self.collate(read_samples(self.data, indices, self.seed, "eval"))]

    def digest_of(self, unit: int) -> str:
        """Reads the unit, only to say what is in it."""
        return digest([batch.digest for batch in self.fetch(unit)])

    def batches_of(self, data: Shards, shard: int) -> Iterator[EvalBatch]:
        def decoded(number: int, record: Any) -> Any:
            seed_all(self.seed, "decode", shard, number)
            return data.decode(record)

        records = islice(read_shard(data, shard, self.seed, "eval"), self.cfg.limit)
        samples = (decoded(number, record) for number, record in records)
        while batch := list(islice(samples, self.cfg.batch_size)):
            yield self.collate(batch)

    def collate(self, samples: list[Any]) -> EvalBatch:
        before = generator_states()
        data = self.task.collate(samples)
        is_random = generator_states() != before
        return EvalBatch(len(samples), data, digest(data) if self.digests else "", is_random)


def count_samples(data: Any, seed: int, limit: int | None) -> int:
    """Of an evaluation set. A stream is read for that."""
    if not (stream := as_shards(data)):
        return len(range(len(data))[:limit])
    shards = (read_shard(stream, shard, seed, "eval") for shard in range(len(stream.shards)))
    return sum(1 for _ in islice(chain.from_iterable(shards), limit))
