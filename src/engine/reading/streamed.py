"""The batches of a stream."""

from collections.abc import Collection, Generator
from contextlib import closing
from typing import Any

import torch

from muster import dist
from muster.engine.batches import Batch, Batches, MicroBatch, Split
from muster.engine.config import TrainConfig
from muster.engine.task import HOOKS, Shards, Task, defines
from muster.errors import InputError

from .samples import Name, Unreadable
from .streams import Position, ShardReader


class Streamed(Batches):
    """Each rank reads its own shards, pass after pass, so none ever runs dry.

    Every loader worker reads all of its rank's records, and decodes those of its own steps. So the
    order does not depend on the number of workers.
    """

    endless = "A stream"

    def __init__(self, task: Task, data: Shards, cfg: TrainConfig, seed: int, split: Split) -> None:
        super().__init__(task, data, cfg, seed, split)
        if cfg.exact or (cfg.strategy == "fsdp" and cfg.batch_size % dist.get_world_size()):
            raise InputError(
                "A stream's batches depend on the number of ranks. Set train.exact=false, and "
                "under FSDP make train.batch_size a multiple of the number of ranks."
            )
        if cfg.micro_batch_tokens:
            raise InputError(
                "A stream has no lengths before it is read. Set train.micro_batch_tokens=null, or "
                "give a dataset with __len__ and __getitem__, such as Records."
            )
        if not data.shards:
            raise InputError("The training set has no shards. Check the data.* keys.")
        self.shards = data
        self.reader = ShardReader(data, self.listeners, seed)
        self.epoch = 0  # rank 0's pass, in the step that was loaded last
        self.position: Position = self.reader.position  # after the last step that was taken
        self.steps_read = 0
        self.parts = split(cfg.batch_size, ())
        self.needs_fillers = cfg.strategy == "fsdp"
        self.spare: list[Any] = []  # for a filler, where a whole micro-batch is unreadable

    def load(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        self.steps_read = done
        has_hooks = any(defines(self.task, hook) for hook in HOOKS)
        with closing(super().load(done, device)) as batches:
            for batch in batches:
                self.epoch = batch.position[0]
                if has_hooks:  # Ranks end their passes at different steps, and hooks must agree.
                    own = self.epoch if dist.is_main_process() else 0
                    self.epoch = int(dist.all_reduce_numbers("the epoch", numbers=[own])[0])
                yield batch

    def epoch_of(self, done: int) -> int:
        return self.epoch

    def fetch(self, done: int) -> Batch:
        self.listeners.set_epoch(self.reader.position[0])  # A guard may have set another since.
        for number in range(self.steps_read + 1, done + 1):  # These are other workers' steps.
            self.listeners.set_step(number)
            for _ in range(sum(map(len, self.parts))):
                self.reader.next_record()
        self.listeners.set_step(done + 1)
        self.steps_read = done + 1
        micro_batches = []
        names = []
        unreadable = {}
        for part in self.parts:
            samples = []
            for row in part:
                name, sample = self.reader.decode(*self.reader.next_record())
                if isinstance(sample, Unreadable):
                    unreadable[row] = sample
                else:
                    samples.append(sample)
                    names.append(name)
            rows = part[: len(samples)]
            if samples:
                self.spare = samples[:2]
                data = self.collate(samples, names[-len(samples) :])
                micro_batches.append(MicroBatch(rows, data))
            elif self.needs_fillers and self.spare:
                filler = self.task.collate(self.spare)
                micro_batches.append(MicroBatch(range(len(self.spare)), filler, filler=True))
            elif self.needs_fillers:
                raise unreadable[part[0]].error("Fix it: FSDP needs a sample on every rank.")
        return Batch(
            self.cfg.batch_size, micro_batches, self.reader.position, names, done, unreadable
        )

    def without(self, batch: Batch, rows: Collection[int]) -> Batch:
        """Closes the gaps that these rows leave. No rank can take over another's records."""
        micro_batches = []
        for part in batch.micro_batches:
            start = part.rows[0] - sum(row < part.rows[0] for row in rows)
            micro_batches.append(part._replace(rows=range(start, start + len(part.rows))))
        return batch._replace(
            size=self.cfg.batch_size - len(rows), micro_batches=micro_batches, unreadable={}
        )

    def names(self, batch: Batch) -> list[Name]:
        return [name._replace(file="") for name in batch.names]

    def advance(self, batch: Batch) -> None:
        self.position = batch.position

    def state_dict(self) -> dict[str, Any]:
        return {"positions": dist.all_gather(self.position)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["positions"]:
            self.reader.seek(state["positions"])
            self.position = self.reader.position
            self.epoch = state["positions"][0][0]
