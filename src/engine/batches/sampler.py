"""Each rank's share of a step, from a dataset that can be indexed."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from muster.data.mixture import Mixture
from muster.engine.config import TrainConfig
from muster.engine.task import Task

from .contents import listeners
from .plans import Draw, Epochs, Mix, read
from .samples import Name, Unreadable, list_samples

# From a batch's size to the parts of it that are this rank's micro-batches.
Split = Callable[[int], list[range]]


class MicroBatch(NamedTuple):
    rows: range  # its places in the global batch
    data: Any
    filler: bool = False  # run only to keep the ranks in step; it weighs nothing


class Share(NamedTuple):
    """One rank's part of a step."""

    size: int  # of the global batch
    micro_batches: list[MicroBatch]
    position: Any = None  # of a stream, after this step
    names: Sequence[Name] = ()  # of this rank's records, if they come from a stream
    done: int = 0  # how many steps come before it
    unreadable: Mapping[int, Unreadable] = {}  # by row; skips.py decides what becomes of them


def split_evenly(items: range, parts: int) -> list[range]:
    """The first parts are the longer ones, by one item."""
    size, longer = divmod(len(items), max(parts, 1))
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(parts)]


def split_to_fit(items: range, most: int | None) -> list[range]:
    return split_evenly(items, math.ceil(len(items) / (most or len(items) or 1)))


class Sampler:
    """Reads this rank's share of each step, from any dataset that can be indexed."""

    def __init__(
        self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split, keyed: bool = True
    ) -> None:
        """Without `keyed`, a dataset of any size is shuffled in a table, as older runs were."""
        self.task = task
        self.cfg = cfg
        self.split = split
        self.listeners = listeners(data, "set_step")
        self.plan: Mix | Epochs
        if isinstance(data, Mixture):
            self.plan = Mix(data, cfg, seed)
        else:
            self.plan = Epochs(data, cfg, seed, keyed)
        self.max_steps = self.plan.max_steps

    def announce(self, number: int) -> None:
        """Tells the dataset, in this process, which step it is read for."""
        for set_step in self.listeners:
            set_step(number)

    def draws(self, done: int) -> list[Draw]:
        """The global batch of the step after `done` finished ones."""
        return self.plan.batch(0 if self.cfg.overfit else done)

    def samples_of(self, done: int) -> list[tuple[str, Callable[[], Any]]]:
        """For each sample of that global batch: what follows "sample" in messages, and a reader."""

        def read_one(draw: Draw) -> Any:
            self.announce(done + 1)
            return read([draw])[0]

        return [(draw.name.label, partial(read_one, draw)) for draw in self.plan.batch(done)]

    def fetch(self, done: int, left_out: Collection[int] = ()) -> Share:
        """This rank's share of the step after `done` finished ones, less the rows `left_out`."""
        self.announce(done + 1)
        draws = self.plan.batch(done)
        places: Sequence[int] = range(len(draws))
        if left_out:
            places = [row for row in places if row not in left_out]
            draws = [draws[row] for row in places]
        micro_batches = []
        unreadable: dict[int, Unreadable] = {}
        filler = range(min(len(draws), self.cfg.micro_batch_size or 2, 2))
        for part in self.split(len(draws)) if draws else []:
            rows = part or filler
            samples = read(draws[rows.start : rows.stop])
            for row, sample in zip(rows, samples, strict=True):
                if isinstance(sample, Unreadable):
                    unreadable[places[row]] = sample
            if not unreadable:
                names = (draw.name for draw in draws[rows.start : rows.stop])
                micro_batches.append(MicroBatch(rows, collate(self.task, samples, names), not part))
        return Share(len(draws), micro_batches, done=done, unreadable=unreadable)

    def without(self, batch: Share, rows: Collection[int]) -> Share:
        """This rank's share of the batch that is left without these rows.

        That is split like any short batch, so that exact mode holds and no rank has a lone sample.
        """
        return self.fetch(batch.done, rows)

    def names(self, batch: Share) -> list[Name]:
        """This rank's samples in the batch; all of the batch's if some were left out."""
        draws = self.plan.batch(batch.done)
        if len(draws) == batch.size:
            draws = [draws[row] for part in self.split(batch.size) for row in part]
        return [draw.name for draw in draws]


def collate(task: Task, samples: list[Any], names: Iterable[Name]) -> Any:
    """The task's batch of these samples. An exception says which they were."""
    try:
        return task.collate(samples)
    except Exception as error:
        error.add_note(f"That was in collate(), with the samples {list_samples(list(names))}.")
        raise
