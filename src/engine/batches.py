"""Which samples make a step, and which rank takes them.

`Shuffled` is the usual kind, and reading/ has those of samplers, mixtures and streams. A new
kind is one class, which train.py's `make_batches` picks. For a dataset that can be indexed,
subclass `Indexed` and write `draws`. A task that only wants its own order defines `sampler`.
"""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from muster.errors import InputError

from .config import TrainConfig
from .parts.seeds import seed_all
from .reading.lengths import Lengths, lengths_of
from .reading.listeners import Listeners
from .reading.loading import load
from .reading.samples import Name, Unreadable, list_samples
from .reading.sources import Draw, Source, read
from .task import Shards, Task

# A longer dataset's order is computed. A table takes four bytes a sample, in every loader worker.
LONGEST_TABLE = 20_000_000

OTHER_ORDER = (
    "The task {then} sampler() when the run stopped, and {now} now, so a resume would repeat some "
    "samples and skip others. Restore the task, or go on in a new run with fork=RUN."
)

Rows = Sequence[int]  # places in a global batch

# From a batch's size and lengths to this rank's micro-batches. The strategy says.
Split = Callable[[int, Lengths], list[Rows]]


class MicroBatch(NamedTuple):
    rows: Rows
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
    lengths: Lengths = ()  # of the global batch, if the task has any


class Batches:
    """This rank's micro-batches for each step, the run's length, and the state to go on from."""

    max_steps: int  # from `find_length` on
    shards: Shards | None = None  # of a stream
    sizes_vary = False  # whether `train.batch_size` may say nothing of a batch's size
    endless = ""  # what the training set is called, if it has no epochs that end

    def __init__(self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split) -> None:
        self.task = task
        self.cfg = cfg
        self.seed = seed
        self.split = split
        self.listeners = Listeners(data)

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

    def epoch_of(self, done: int) -> int:
        """The epoch of that step, which has been loaded or taken. The first is 0."""
        return 0

    def ends_epoch(self, done: int) -> bool:
        """Whether that step is its epoch's last."""
        return self.epoch_of(done + 1) != self.epoch_of(done)

    def steps_until(self, epochs: int) -> int:
        """The step that ends so many epochs. Every rank must call it."""
        raise InputError(
            f"{self.endless} has no end, and so no epochs to count. Set train.max_steps, and give "
            "the warm-up in steps or as a ratio."
        )

    def advance(self, batch: Batch) -> None:
        """The run has taken its step on this batch. Workers have read further."""

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An order that is a function of the seed and the step needs no state."""

    def branch_off(self, state: dict[str, Any], old: TrainConfig | None) -> None:
        """For a fork: goes on at the next sample. `old` is None if the data is other data."""
        if old:
            self.load_state_dict(state)

    # What they share

    def find_length(self) -> int:
        """Sets the run's length, once the state is restored. Every rank must call it."""
        cfg = self.cfg
        if self.endless and "epoch" in (cfg.eval_every, cfg.checkpoint_every):
            raise InputError(
                f"{self.endless} has no epochs that end. Give train.eval_every and "
                "train.checkpoint_every in steps."
            )
        self.max_steps = cfg.max_steps or self.steps_until(cfg.epochs or 0)
        return self.max_steps

    def steps_in(self, epochs: float) -> int:
        """Like `steps_until`, for a part of an epoch too."""
        if self.endless:
            return self.steps_until(1)
        before = self.steps_until(math.floor(epochs))
        after = self.steps_until(math.ceil(epochs))
        return before + round((after - before) * (epochs % 1))

    def load(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        """The batches that follow `done` finished steps."""
        if not self.cfg.overfit:
            yield from self.read_ahead(done, device)
            return
        first = next(load(self.fetch, [0], 0, device))
        while True:
            yield first

    def read_ahead(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        return load(self.fetch, range(done, self.max_steps), self.cfg.workers, device)

    def catch_up(self, number: int) -> None:
        """Leaves the dataset in this process as if it had read that step, and no worker had."""
        self.listeners.set_epoch(self.epoch_of(0 if self.cfg.overfit else number - 1))
        self.listeners.set_step(number)

    def collate(self, samples: list[Any], names: Iterable[Name]) -> Any:
        """The task's batch of these samples. An exception says which they were."""
        try:
            return self.task.collate(samples)
        except Exception as error:
            error.add_note(f"That was in collate(), with the samples {list_samples(list(names))}.")
            raise


class Indexed(Batches):
    """Every rank knows each global batch from `draws`, and reads only its own part."""

    def __init__(self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split) -> None:
        super().__init__(task, data, cfg, seed, split)
        seed_all(seed, "lengths")
        self.lengths = lengths_of(task, data)
        if cfg.micro_batch_tokens and self.lengths is None:
            raise InputError(
                "train.micro_batch_tokens needs each sample's length. Give the task a "
                "lengths(data), or use train.micro_batch_size."
            )

    def fetch(self, done: int, left_out: Collection[int] = ()) -> Batch:
        return self.assemble(done, self.draws(done), left_out)

    def assemble(self, done: int, draws: list[Draw], left_out: Collection[int] = ()) -> Batch:
        """Reads and collates this rank's part of these draws."""
        for draw in draws[:1]:  # The step is told last, so that it may refine the epoch.
            draw.source.set_epoch(draw.epoch)
        self.listeners.set_step(done + 1)
        places: Sequence[int] = range(len(draws))
        if left_out:
            places = [row for row in places if row not in left_out]
            draws = [draws[row] for row in places]
        lengths: Lengths = ()
        if self.lengths is not None:
            indices = [draw.source.first + draw.number for draw in draws]
            lengths = tuple(self.lengths[indices].tolist())
        micro_batches = []
        unreadable: dict[int, Unreadable] = {}
        for part in self.split(len(draws), lengths) if draws else []:
            rows = part or self.filler(len(draws), lengths)
            samples = read([draws[row] for row in rows])
            for row, sample in zip(rows, samples, strict=True):
                if isinstance(sample, Unreadable):
                    unreadable[places[row]] = sample
            if not unreadable:
                names = (draws[row].name for row in rows)
                micro_batches.append(MicroBatch(rows, self.collate(samples, names), not part))
        return Batch(len(draws), micro_batches, done=done, unreadable=unreadable, lengths=lengths)

    def filler(self, size: int, lengths: Lengths) -> Rows:
        """Two short samples, as BatchNorm needs, unless a pass takes only one."""
        count = min(size, self.cfg.micro_batch_size or 2, 2)
        if not lengths:
            return range(count)
        rows = sorted(range(size), key=lengths.__getitem__)[:count]
        fits = count * lengths[rows[-1]] <= (self.cfg.micro_batch_tokens or math.inf)
        return rows if fits else rows[:1]

    def without(self, batch: Batch, rows: Collection[int]) -> Batch:
        """It is split like any short batch: exact mode holds, and no rank has a lone sample."""
        return self.fetch(batch.done, rows)

    def names(self, batch: Batch) -> list[Name]:
        """All of the global batch's, if some were left out."""
        draws = self.draws(batch.done)
        if len(draws) == batch.size:
            draws = [draws[row] for part in self.split(batch.size, batch.lengths) for row in part]
        return [draw.name for draw in draws]


class Shuffled(Indexed):
    """One dataset, in a new order each epoch. No batch reaches from one epoch into the next."""

    def __init__(
        self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split, keyed: bool
    ) -> None:
        """Without `keyed`, a dataset of any size is shuffled in a table."""
        super().__init__(task, data, cfg, seed, split)
        self.length = len(data)
        keyed = keyed and self.length > LONGEST_TABLE
        self.source = Source(data, self.listeners, cfg.batch_size, seed, keyed)
        # After this step, so many samples of this epoch were read. Only a fork moves it.
        self.origin = 0, 0, 0
        self.steps_per_epoch = cfg.steps_for(self.length)
        if not self.steps_per_epoch:
            raise InputError(
                f"The training set has {len(data)} samples, too few for one step. Check the "
                "data.* keys, train.batch_size and train.drop_last."
            )

    def locate(self, done: int, cfg: TrainConfig) -> tuple[int, int]:
        """The epoch of the step after `done` finished ones, and its first place in that."""
        step, epoch, place = self.origin
        beyond = done - step - cfg.steps_for(self.length - place)
        if beyond < 0:
            return epoch, place + (done - step) * cfg.batch_size
        epochs, steps = divmod(beyond, cfg.steps_for(self.length))
        return epoch + 1 + epochs, steps * cfg.batch_size

    def draws(self, done: int) -> list[Draw]:
        epoch, place = self.locate(done, self.cfg)
        return self.source.draw(epoch, max(place, 0), place + self.cfg.batch_size)

    def epoch_of(self, done: int) -> int:
        return self.locate(done, self.cfg)[0]

    def steps_until(self, epochs: int) -> int:
        step, epoch, place = self.origin
        if epochs <= epoch:  # That was before the fork.
            return epochs and round(step * epochs / (epoch + place / self.length))
        rest = self.cfg.steps_for(self.length - place)
        return step + rest + (epochs - epoch - 1) * self.steps_per_epoch

    def state_dict(self) -> dict[str, Any]:
        return {"origin": [*self.origin, self.source.inherited]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sampler"]:
            raise InputError(OTHER_ORDER.format(then="had a", now="has none"))
        if state["origin"] and not self.cfg.overfit:
            step, epoch, place, self.source.inherited = state["origin"]
            self.origin = step, epoch, place

    def branch_off(self, state: dict[str, Any], old: TrainConfig | None) -> None:
        if not old or state["sampler"] or self.cfg.overfit:
            return
        self.load_state_dict(state)
        if (old.batch_size, old.drop_last) != (self.cfg.batch_size, self.cfg.drop_last):
            epoch, place = self.locate(state["step"] - 1, old)
            self.origin = state["step"], epoch, min(place + old.batch_size, self.length)
            self.source.inherit(epoch, old.batch_size)


def split_evenly(items: range, parts: int) -> list[range]:
    """The first parts are the longer ones, by one item."""
    size, longer = divmod(len(items), max(parts, 1))
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(parts)]


def split_to_fit(items: range, most: int | None) -> list[range]:
    """The fewest even parts of at most `most` items."""
    return split_evenly(items, math.ceil(len(items) / (most or len(items) or 1)))
