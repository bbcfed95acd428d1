"""Datasets that are read as a stream: `Shards`, and plain iterables."""

import logging
import random
from collections.abc import Iterable, Iterator, Sized
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from muster import dist
from muster.engine.parts.seeds import seed_all, seed_of
from muster.engine.task import Shards
from muster.errors import InputError

from .listeners import Listeners
from .samples import Name, Unreadable

log = logging.getLogger(__name__)

Position = tuple[int, int, int]  # the epoch, the place among this rank's shards, the record


def as_shards(data: Any) -> Shards | None:
    """A plain iterable is a single shard. None for a dataset that can be indexed."""
    if isinstance(data, Shards):
        return data
    if isinstance(data, DataLoader) or not isinstance(data, Iterable | Sized):
        raise InputError(
            f"The task gave a {type(data).__name__} for a dataset. Give something with __len__ "
            "and __getitem__, an iterable of samples, or Shards; the engine makes the batches."
        )
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        return Shards([data], iter)
    return None


def length_of(data: Any) -> int:
    """In samples, or for a stream in shards."""
    shards = as_shards(data)
    return len(shards.shards if shards else data)


def read_shard(data: Shards, shard: int, *key: object) -> Iterator[tuple[int, Any]]:
    """Numbered records. `read` may shuffle: its draws do not depend on what happens in between."""
    seed_all(*key, shard, "read", 0)
    for number, record in enumerate(data.read(data.shards[shard])):
        dist.advance()
        yield number, record
        seed_all(*key, shard, "read", number + 1)


class ShardReader:
    """This rank's records, pass after pass."""

    def __init__(self, data: Shards, listeners: Listeners, seed: int) -> None:
        self.data = data
        self.listeners = listeners
        self.seed = seed
        self.rank, self.world_size = dist.get_dist_info()
        self.position: Position = (0, 0, 0)
        self.records: Iterator[tuple[tuple[int, ...], Any]] | None = None

    def seek(self, positions: list[Position]) -> None:
        """Before the first record: goes to where each rank of an earlier start had got."""
        if len(positions) == self.world_size:
            self.position = positions[self.rank]
            return
        self.position = (max(position[0] for position in positions) + 1, 0, 0)
        if self.rank == 0:
            log.warning("The number of ranks has changed, so the stream starts a new pass.")

    def next_record(self) -> tuple[tuple[int, ...], Any]:
        """Its pass, shard and number, and the record as it was read."""
        self.records = self.records or self._read()  # No generator could be sent to a worker.
        return next(self.records)

    def _read(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        first_epoch, first_place, first_record = self.position
        total = len(self.data.shards)
        empty_epochs = 0
        for epoch in count(first_epoch):
            self.listeners.set_epoch(epoch)
            order = random.Random(seed_of(self.seed, "shards", epoch)).sample(range(total), total)
            # With fewer shards than ranks, the ranks that share one take its records in turns.
            mine = order[self.rank % total :: self.world_size]
            sharers = range(self.rank % total, self.world_size, total)
            empty_epochs += 1
            for place in range(first_place, len(mine)):
                for number, record in read_shard(self.data, mine[place], self.seed, epoch):
                    if number >= first_record and sharers[number % len(sharers)] == self.rank:
                        self.position = (epoch, place, number + 1)
                        empty_epochs = 0
                        yield (epoch, mine[place], number), record
                first_record = 0
            first_place = 0
            if empty_epochs > 100:
                raise InputError(
                    f"The stream has no records for rank {self.rank}. Check the data.* keys, and "
                    "give an object that can be read again and again, not a generator."
                )

    def decode(self, key: tuple[int, ...], record: Any) -> tuple[Name, Any]:
        """A record's name, and its sample or an `Unreadable`."""
        _, shard, number = key
        path = self.data.shards[shard]
        name = Name(number, f"shard {shard}", str(path) if isinstance(path, str | Path) else "")
        seed_all(self.seed, "decode", *key)
        try:
            return name, self.data.decode(record)
        except MemoryError:
            raise
        except Exception as error:
            return name, Unreadable.of(name, error)
