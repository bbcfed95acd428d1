"""Which samples make a step, and which rank takes them.

A new way to make batches is one class. For a dataset that can be indexed, subclass `Indexed`, set
`max_steps` and write `draws`.
"""

import logging
import math
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from muster import dist
from muster.data.mixture import Mixture
from muster.errors import InputError

from .config import TrainConfig
from .reading.contents import listeners
from .reading.loading import load
from .reading.samples import Name, Unreadable, list_samples
from .reading.sources import Draw, Source, read, share_windows
from .reading.streams import Position, ShardReader, as_shards
from .task import Shards, Task

log = logging.getLogger(__name__)

# A longer dataset's order is computed. A table takes four bytes a sample, in every loader worker.
LONGEST_TABLE = 20_000_000
LONGEST_TABLE_IN_MIXTURE = 10_000
MOST_LISTED = 50  # parts of a mixture, in the log

# From a batch's size to the parts of it that are this rank's micro-batches. The strategy says.
Split = Callable[[int], list[range]]


class MicroBatch(NamedTuple):
    rows: range  # its places in the global batch
    data: Any  # what the task's `collate` made
    filler: bool = False  # run only to keep the ranks in step; it weighs nothing


class Batch(NamedTuple):
    """One rank's part of a step's global batch."""

    size: int  # of the global batch
    micro_batches: list[MicroBatch]
    position: Any = None  # of a stream, after this step
    names: Sequence[Name] = ()  # of this rank's records, if they come from a stream
    done: int = 0  # how many steps come before it
    unreadable: Mapping[int, Unreadable] = {}  # by row; skips.py decides what becomes of them


class Batches:
    """This rank's micro-batches for each step, the run's length, and the state to go on from."""

    max_steps: int
    shards: Shards | None = None  # of a stream

    def __init__(self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split) -> None:
        self.task = task
        self.cfg = cfg
        self.seed = seed
        self.split = split
        self.listeners = listeners(data, "set_step")

    # What a kind of batches defines

    def fetch(self, done: int) -> Batch:
        """Reads the batch of the step after `done` finished ones. A loader worker may call it."""
        raise NotImplementedError

    def draws(self, done: int) -> list[Draw]:
        """That step's global batch, not yet read. Empty if samples cannot be read again."""
        return []

    def without(self, batch: Batch, rows: Collection[int]) -> Batch:
        """What is left of the batch without these rows."""
        raise NotImplementedError

    def names(self, batch: Batch) -> list[Name]:
        """This rank's samples in the batch, for a message."""
        raise NotImplementedError

    def advance(self, batch: Batch) -> None:
        """The run has taken its step on this batch. Workers have read further."""

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        return {"positions": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An order that is a function of the seed and the step needs no state."""

    # What they share

    def load(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        """The batches that follow `done` finished steps, read ahead if there are workers."""
        if not self.cfg.overfit:
            yield from load(self.fetch, range(done, self.max_steps), self.cfg.workers, device)
            return
        first = self.fetch(0)
        while True:
            yield first

    def announce(self, number: int) -> None:
        """Tells the dataset, in this process, which step it is read for."""
        for set_step in self.listeners:
            set_step(number)

    def collate(self, samples: list[Any], names: Iterable[Name]) -> Any:
        """The task's batch of these samples. An exception says which they were."""
        try:
            return self.task.collate(samples)
        except Exception as error:
            error.add_note(f"That was in collate(), with the samples {list_samples(list(names))}.")
            raise


def make_batches(
    task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split, keyed: bool = True
) -> Batches:
    """The kind of batches that suits `data`."""
    if shards := as_shards(data):
        return Streamed(task, shards, cfg, seed, split)
    if isinstance(data, Mixture):
        return Mixed(task, data, cfg, seed, split)
    return Shuffled(task, data, cfg, seed, split, keyed)


class Indexed(Batches):
    """Every rank knows each global batch from `draws`, and reads only its own part."""

    def fetch(self, done: int, left_out: Collection[int] = ()) -> Batch:
        self.announce(done + 1)
        draws = self.draws(done)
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
                micro_batches.append(MicroBatch(rows, self.collate(samples, names), not part))
        return Batch(len(draws), micro_batches, done=done, unreadable=unreadable)

    def without(self, batch: Batch, rows: Collection[int]) -> Batch:
        """It is split like any short batch: exact mode holds, and no rank has a lone sample."""
        return self.fetch(batch.done, rows)

    def names(self, batch: Batch) -> list[Name]:
        """All of the global batch's, if some were left out."""
        draws = self.draws(batch.done)
        if len(draws) == batch.size:
            draws = [draws[row] for part in self.split(batch.size) for row in part]
        return [draw.name for draw in draws]


class Shuffled(Indexed):
    """One dataset, in a new order each epoch. No batch reaches from one epoch into the next."""

    def __init__(
        self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split, keyed: bool
    ) -> None:
        """Without `keyed`, a dataset of any size is shuffled in a table."""
        super().__init__(task, data, cfg, seed, split)
        self.source = Source(data, cfg.batch_size, seed, keyed and len(data) > LONGEST_TABLE)
        full, rest = divmod(len(data), cfg.batch_size)
        self.steps_per_epoch = full + bool(rest and not cfg.drop_last)
        if not self.steps_per_epoch:
            raise InputError(
                f"The training set has {len(data)} samples, too few for one step. Check the "
                "data.* keys, train.batch_size and train.drop_last."
            )
        self.max_steps = cfg.max_steps or (cfg.epochs or 0) * self.steps_per_epoch

    def draws(self, done: int) -> list[Draw]:
        epoch, step = divmod(done, self.steps_per_epoch)
        size = self.cfg.batch_size
        return self.source.draw(epoch, step * size, (step + 1) * size)


class Mixed(Indexed):
    """The batches of a `Mixture`. Arithmetic, not chance, says how many samples each part gives."""

    def __init__(
        self, task: Task, mixture: Mixture, cfg: TrainConfig, seed: int, split: Split
    ) -> None:
        super().__init__(task, mixture, cfg, seed, split)
        if cfg.max_steps is None:
            raise InputError("A mixture has no end, and so no epochs. Set train.max_steps.")
        self.size = cfg.batch_size
        self.max_steps = cfg.max_steps
        per_step = {name: share * self.size for name, share in mixture.shares.items() if share}
        # Rounding passes from each source to those after it, so whole shares go first.
        names = sorted(per_step, key=lambda name: (per_step[name].denominator, name))
        self.sources = []
        self.shares_of_rest = []  # each source's share of what those before it leave
        rest = Fraction(self.size)
        for name in names:
            data = mixture.parts[name]
            keyed = len(data) > LONGEST_TABLE_IN_MIXTURE
            self.sources.append(Source(data, float(per_step[name]), seed, keyed, name))
            self.shares_of_rest.append((per_step[name] / rest).as_integer_ratio())
            rest -= per_step[name]
        share_windows(self.sources)
        for source, count in zip(
            self.sources[:MOST_LISTED], self.counts(self.max_steps), strict=False
        ):
            log.info(
                f"{source.name}: {source.batch_size / self.size:.1%} of the mixture, "
                f"{count / source.length:,.2f} epochs of its {source.length:,} samples"
            )

    def counts(self, steps: int) -> list[int]:
        """How many samples each source gives to the first `steps` batches."""
        counts = []
        rest = steps * self.size
        for numerator, denominator in self.shares_of_rest:  # It rounds to the nearest.
            counts.append((2 * rest * numerator + denominator) // (2 * denominator))
            rest -= counts[-1]
        return counts

    def draws(self, done: int) -> list[Draw]:
        placed = []
        spans = zip(self.sources, self.counts(done), self.counts(done + 1), strict=True)
        for source, start, stop in spans:
            draws: list[Draw] = []
            while missing := stop - start - len(draws):
                epoch, place = divmod(start + len(draws), source.length)
                draws += source.draw(epoch, place, place + missing)
            # Spread evenly over the rows, so that every rank's part is a mixture too.
            placed += [((row + 0.5) / len(draws), draw) for row, draw in enumerate(draws)]
        return [draw for _, draw in sorted(placed, key=lambda pair: pair[0])]


class Streamed(Batches):
    """Each rank reads its own shards, pass after pass, so none ever runs dry.

    Every loader worker reads all of its rank's records, and decodes those of its own steps. So the
    order does not depend on the number of workers.
    """

    def __init__(self, task: Task, data: Shards, cfg: TrainConfig, seed: int, split: Split) -> None:
        super().__init__(task, data, cfg, seed, split)
        if cfg.max_steps is None:
            raise InputError("A stream has no known length. Set train.max_steps.")
        if cfg.exact or (cfg.strategy == "fsdp" and cfg.batch_size % dist.get_world_size()):
            raise InputError(
                "A stream's batches depend on the number of ranks. Set train.exact=false, and "
                "under FSDP make train.batch_size a multiple of the number of ranks."
            )
        if not data.shards:
            raise InputError("The training set has no shards. Check the data.* keys.")
        self.shards = data
        self.max_steps = cfg.max_steps
        self.reader = ShardReader(data, seed)
        self.position: Position = self.reader.position  # after the last step that was taken
        self.steps_read = 0
        self.parts = split(cfg.batch_size)
        self.needs_fillers = cfg.strategy == "fsdp"
        self.spare: list[Any] = []  # for a filler, where a whole micro-batch is unreadable

    def load(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        self.steps_read = done
        return super().load(done, device)

    def fetch(self, done: int) -> Batch:
        for number in range(self.steps_read + 1, done + 1):  # These are other workers' steps.
            self.announce(number)
            for _ in range(sum(map(len, self.parts))):
                self.reader.next_record()
        self.announce(done + 1)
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
            start = part.rows.start - sum(row < part.rows.start for row in rows)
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


def split_evenly(items: range, parts: int) -> list[range]:
    """The first parts are the longer ones, by one item."""
    size, longer = divmod(len(items), max(parts, 1))
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(parts)]


def split_to_fit(items: range, most: int | None) -> list[range]:
    """The fewest even parts of at most `most` items."""
    return split_evenly(items, math.ceil(len(items) / (most or len(items) or 1)))
