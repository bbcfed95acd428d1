"""Which samples make a step, and which rank takes them.

A new way to make batches is one class. For a dataset that can be indexed, subclass `Indexed` and
write `draws`. A task that only wants its own order needs none: it defines `sampler`.
"""

import logging
import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from muster import dist
from muster.data.mixture import Mixture
from muster.errors import InputError

from .config import TrainConfig
from .reading.listeners import Listeners
from .reading.loading import load
from .reading.planner import Plan, Planner
from .reading.samples import Name, Unreadable, list_samples
from .reading.sources import Draw, Quota, Source, read, share_windows
from .reading.streams import Position, ShardReader, as_shards
from .task import HOOKS, Shards, Task, defines

log = logging.getLogger(__name__)

# A longer dataset's order is computed. A table takes four bytes a sample, in every loader worker.
LONGEST_TABLE = 20_000_000
LONGEST_TABLE_IN_MIXTURE = 10_000
MOST_LISTED = 50  # parts of a mixture, in the log

OTHER_ORDER = (
    "The task {then} sampler() when the run stopped, and {now} now, so a resume would repeat some "
    "samples and skip others. Restore the task, or go on in a new run with fork=RUN."
)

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
        first = self.fetch(0)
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


def make_batches(
    task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split, keyed: bool = True
) -> Batches:
    """The kind of batches that suits `data`."""
    if defines(task, "sampler"):
        return Sampled(task, data, cfg, seed, split)
    if shards := as_shards(data):
        return Streamed(task, shards, cfg, seed, split)
    if isinstance(data, Mixture):
        return Mixed(task, data, cfg, seed, split)
    return Shuffled(task, data, cfg, seed, split, keyed)


class Indexed(Batches):
    """Every rank knows each global batch from `draws`, and reads only its own part."""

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


class Sampled(Indexed):
    """The order of the task's `sampler`. Each rank draws it, and hands workers a step at a time."""

    sizes_vary = True

    def __init__(self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split) -> None:
        if as_shards(data):
            raise InputError(
                "The task has a sampler(), but its training set is a stream, which has no indices. "
                "Remove sampler(), or give a dataset with __len__ and __getitem__, such as Records."
            )
        if isinstance(data, Mixture):
            raise InputError(
                "The task's sampler() would overrule the weights of its Mixture. Remove sampler(), "
                "or give a ConcatDataset, and weigh its parts in the sampler."
            )
        super().__init__(task, data, cfg, seed, split)
        self.source = Source(data, self.listeners, cfg.batch_size, seed)
        self.planner = Planner(task, self.source, cfg)

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned could not unpickle a generator."""
        return vars(self) | {"planner": None}

    def draws(self, done: int) -> list[Draw]:
        is_forgotten = done < self.planner.planned and done not in self.planner.plans
        return [] if is_forgotten else self.draws_of(self.planner.plan(done))

    def draws_of(self, plan: Plan) -> list[Draw]:
        placed = enumerate(plan.indices.tolist(), plan.place)
        return [Draw(self.source, plan.epoch, index, place) for place, index in placed]

    def fetch_planned(self, plan: Plan) -> Batch:
        return self.assemble(plan.done, self.draws_of(plan))

    def read_ahead(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        errors = []  # One that comes while planning ahead waits for its step.

        def plans() -> Iterator[Plan]:
            try:
                yield from map(self.planner.plan, range(done, self.max_steps))
            except Exception as error:
                errors.append(error)

        with closing(load(self.fetch_planned, plans(), self.cfg.workers, device)) as batches:
            for batch in batches:
                self.planner.require_same_on_ranks(self.planner.plan(batch.done))
                yield batch
        if errors:
            raise errors[0]

    def epoch_of(self, done: int) -> int:
        return self.planner.plans.get(done, self.planner.last).epoch

    def ends_epoch(self, done: int) -> bool:
        return self.planner.plan(done).ends_epoch

    def steps_until(self, epochs: int) -> int:
        return self.planner.steps_until(epochs)

    def advance(self, batch: Batch) -> None:
        self.planner.advance(batch.done)

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self.planner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state["sampler"]:
            raise InputError(OTHER_ORDER.format(then="had no", now="has one"))
        if not self.cfg.overfit:
            self.planner.go_on(state["step"], state["sampler"], is_fork=False)

    def branch_off(self, state: dict[str, Any], old: TrainConfig | None) -> None:
        if self.cfg.overfit:
            return
        if old and state["sampler"]:
            self.planner.go_on(state["step"], state["sampler"], is_fork=True)
        else:
            self.planner.start_at(state["step"], 0, [])


class Mixed(Indexed):
    """The batches of a `Mixture`. Each part goes through epochs of its own."""

    endless = "A mixture"

    def __init__(
        self, task: Task, mixture: Mixture, cfg: TrainConfig, seed: int, split: Split
    ) -> None:
        super().__init__(task, mixture, cfg, seed, split)
        self.mixture = mixture
        self.quota = Quota(mixture.shares, cfg.batch_size)
        self.sources = {}
        for name, per_step in self.quota.per_step.items():
            data = mixture.parts[name]
            keyed = len(data) > LONGEST_TABLE_IN_MIXTURE
            self.sources[name] = Source(data, self.listeners, per_step, seed, keyed, name)
        share_windows(list(self.sources.values()))
        # After this step, each part had given so many samples. Only a fork moves it.
        self.origin = 0, dict.fromkeys(self.sources, 0)

    def find_length(self) -> int:
        counts = self.counts(super().find_length(), self.quota)
        for name, source in list(self.sources.items())[:MOST_LISTED]:
            log.info(
                f"{name}: {source.batch_size / self.quota.size:.1%} of the mixture, "
                f"{counts[name] / source.length:,.2f} epochs of its {source.length:,} samples"
            )
        return self.max_steps

    def counts(self, steps: int, quota: Quota) -> dict[str, int]:
        """How many samples each part gives to the first `steps` batches."""
        step, before = self.origin
        since = quota.counts(max(steps - step, 0))
        return {name: before[name] + count for name, count in since.items()}

    def draws(self, done: int) -> list[Draw]:
        placed = []
        starts = self.counts(done, self.quota)
        stops = self.counts(done + 1, self.quota)
        for name, source in self.sources.items():
            draws: list[Draw] = []
            while missing := stops[name] - starts[name] - len(draws):
                epoch, place = divmod(starts[name] + len(draws), source.length)
                draws += source.draw(epoch, place, place + missing)
            # Spread evenly over the rows, so that every rank's part is a mixture too.
            placed += [((row + 0.5) / len(draws), draw) for row, draw in enumerate(draws)]
        return [draw for _, draw in sorted(placed, key=lambda pair: pair[0])]

    def epoch_of(self, done: int) -> int:
        """How often the run has read as many samples as the parts have together."""
        step, before = self.origin
        return max(sum(before.values()) + (done - step) * self.quota.size, 0) // len(self.mixture)

    def catch_up(self, number: int) -> None:
        for name, count in self.counts(1 if self.cfg.overfit else number, self.quota).items():
            self.sources[name].set_epoch(max(count - 1, 0) // self.sources[name].length)
        self.listeners.set_step(number)

    def state_dict(self) -> dict[str, Any]:
        inherited = {name: source.inherited for name, source in self.sources.items()}
        return {"origin": [*self.origin, inherited]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["origin"] and not self.cfg.overfit:
            step, before, inherited = state["origin"]
            self.origin = step, before
            for name, source in self.sources.items():
                source.inherited = inherited[name]

    def branch_off(self, state: dict[str, Any], old: TrainConfig | None) -> None:
        super().branch_off(state, old)
        if old and old.batch_size != self.cfg.batch_size and not self.cfg.overfit:
            quota = Quota(self.mixture.shares, old.batch_size)
            counts = self.counts(state["step"], quota)
            self.origin = state["step"], counts
            for name, source in self.sources.items():
                source.inherit(counts[name] // source.length, quota.per_step[name])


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
        if not data.shards:
            raise InputError("The training set has no shards. Check the data.* keys.")
        self.shards = data
        self.reader = ShardReader(data, self.listeners, seed)
        self.epoch = 0  # rank 0's pass, in the step that was loaded last
        self.position: Position = self.reader.position  # after the last step that was taken
        self.steps_read = 0
        self.parts = split(cfg.batch_size)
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
            self.epoch = state["positions"][0][0]


def split_evenly(items: range, parts: int) -> list[range]:
    """The first parts are the longer ones, by one item."""
    size, longer = divmod(len(items), max(parts, 1))
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(parts)]


def split_to_fit(items: range, most: int | None) -> list[range]:
    """The fewest even parts of at most `most` items."""
    return split_evenly(items, math.ceil(len(items) / (most or len(items) or 1)))
