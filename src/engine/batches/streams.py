"""Training on `Shards`: each rank reads its own, epoch after epoch, so none ever runs dry."""

import logging
import random
from collections.abc import Collection, Iterable, Iterator, Sized
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from muster import dist
from muster.engine.config import TrainConfig
from muster.engine.task import Shards, Task
from muster.errors import InputError

from .contents import listeners
from .sampler import MicroBatch, Share, Split, collate
from .samples import Name, Unreadable
from .seeds import seed_all, seed_of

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


class Stream:
    """Every loader worker reads all of its rank's records, and decodes those of its own steps.

    So the order does not depend on the number of workers.
    """

    def __init__(
        self,
        task: Task,
        data: Shards,
        cfg: TrainConfig,
        seed: int,
        split: Split,
        done: int,
        positions: list[Position] | None,
    ) -> None:
        if cfg.max_steps is None:
            raise InputError("A stream has no known length. Set train.max_steps.")
        if cfg.exact or (cfg.strategy == "fsdp" and cfg.batch_size % dist.get_world_size()):
            raise InputError(
                "A stream's batches depend on the number of ranks. Set train.exact=false, and "
                "under FSDP make train.batch_size a multiple of the number of ranks."
            )
        if not data.shards:
            raise InputError("The training set has no shards. Check the data.* keys.")
        self.task = task
        self.data = data
        self.cfg = cfg
        self.seed = seed
        self.listeners = listeners(data, "set_step")
        self.max_steps = cfg.max_steps
        self.rank, self.world_size = dist.get_dist_info()
        self.size = cfg.batch_size
        self.parts = split(cfg.batch_size)
        self.needs_fillers = cfg.strategy == "fsdp"
        self.spare: list[Any] = []  # for a filler, where a whole micro-batch is unreadable
        self.done = done
        self.position: Position = (0, 0, 0)
        if positions and len(positions) == self.world_size:
            self.position = positions[self.rank]
        elif positions:
            self.position = (max(position[0] for position in positions) + 1, 0, 0)
            if self.rank == 0:
                log.warning("The number of ranks has changed, so the stream starts a new pass.")
        self.records: Iterator[tuple[tuple[int, ...], Any]] | None = None

    def announce(self, number: int) -> None:
        """Tells the dataset, in this process, which step it is read for."""
        for set_step in self.listeners:
            set_step(number)

    def _read(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        first_epoch, first_place, first_record = self.position
        total = len(self.data.shards)
        empty_epochs = 0
        for epoch in count(first_epoch):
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

    def fetch(self, done: int) -> Share:
        """This rank's share of the step after `done` finished ones."""
        records = self.records = self.records or self._read()
        for number in range(self.done + 1, done + 1):  # These are other workers' steps.
            self.announce(number)
            for _ in range(sum(map(len, self.parts))):
                next(records)
        self.announce(done + 1)
        self.done = done + 1
        micro_batches = []
        names = []
        unreadable = {}
        for part in self.parts:
            samples = []
            for row in part:
                name, sample = self.decode(*next(records))
                if isinstance(sample, Unreadable):
                    unreadable[row] = sample
                else:
                    samples.append(sample)
                    names.append(name)
            rows = part[: len(samples)]
            if samples:
                self.spare = samples[:2]
                data = collate(self.task, samples, names[-len(samples) :])
                micro_batches.append(MicroBatch(rows, data))
            elif self.needs_fillers and self.spare:
                filler = self.task.collate(self.spare)
                micro_batches.append(MicroBatch(range(len(self.spare)), filler, filler=True))
            elif self.needs_fillers:
                raise unreadable[part[0]].error("Mend it: FSDP needs a sample on every rank.")
        return Share(self.size, micro_batches, self.position, names, done, unreadable)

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

    def without(self, batch: Share, rows: Collection[int]) -> Share:
        """Closes the gaps that these rows leave. No rank can take over another's records."""
        micro_batches = []
        for part in batch.micro_batches:
            start = part.rows.start - sum(row < part.rows.start for row in rows)
            micro_batches.append(part._replace(rows=range(start, start + len(part.rows))))
        return batch._replace(
            size=self.size - len(rows), micro_batches=micro_batches, unreadable={}
        )

    def names(self, batch: Share) -> list[Name]:
        """This rank's samples in the batch."""
        return [name._replace(file="") for name in batch.names]
