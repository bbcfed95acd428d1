"""Which samples make a step. A function of the seed and the step, so a resume needs no state."""

import logging
from collections import Counter
from fractions import Fraction
from itertools import groupby
from typing import Any, NamedTuple

from muster.data.mixture import Mixture
from muster.engine.config import TrainConfig
from muster.errors import InputError

from .contents import all_datasets, blocks_of
from .orders import BlockOrder, KeyedOrder, Order, TableOrder
from .samples import Name, locate, try_samples

log = logging.getLogger(__name__)

# A longer dataset's order is computed. A table takes four bytes a sample, in every loader worker.
LONGEST_TABLE = 20_000_000
LONGEST_TABLE_IN_MIXTURE = 10_000
MOST_LISTED = 50  # parts of a mixture, in the log


class Source:
    """A dataset, read epoch after epoch, each in an order of its own."""

    def __init__(
        self, data: Any, batch_size: float, seed: int, keyed: bool, name: str | None = None
    ) -> None:
        """A step takes `batch_size` of its samples. A part of a mixture has a `name`."""
        if any(isinstance(inner, Mixture) for inner in all_datasets(data)):
            raise InputError(
                f"A Mixture inside a {type(data).__name__} would lose its weights. Wrap each of "
                "its parts instead, and return the Mixture itself from train_data()."
            )
        self.data = data
        self.length = len(data)
        self.batch_size = batch_size
        self.seed = seed
        self.name = name
        self.keyed = keyed
        self.blocks = blocks_of(data)
        self.orders: dict[int, Order] = {}  # of one epoch at a time

    def draw(self, epoch: int, start: int, stop: int) -> list["Draw"]:
        """The samples at these places of an epoch."""
        if epoch not in self.orders:
            self.orders.clear()
            self.orders[epoch] = self.shuffle(epoch)
        indices = self.orders[epoch].indices(start, min(stop, self.length))
        return [Draw(self, epoch, index) for index in indices]

    def shuffle(self, epoch: int) -> Order:
        key = self.key("order", epoch)
        if self.blocks:
            # In a mixture, an epoch may start in the middle of a batch.
            first = 0 if self.name is None else epoch * self.length
            return BlockOrder(self.blocks, self.batch_size, first, *key)
        return KeyedOrder(self.length, *key) if self.keyed else TableOrder(self.length, *key)

    def key(self, purpose: str, epoch: int) -> tuple[object, ...]:
        key = (self.seed, purpose, epoch)
        return key if self.name is None else (*key, self.name)


def share_windows(sources: list[Source]) -> None:
    """Sources that are parts of one dataset must together fit in what it keeps in memory."""
    insides = [
        {id(inner) for inner in all_datasets(source.data) if hasattr(type(inner), "block_layout")}
        for source in sources
    ]
    users = Counter(inner for inside in insides for inner in inside)
    for source, inside in zip(sources, insides, strict=True):
        if source.blocks:
            window = source.blocks.window // max(users[inner] for inner in inside)
            source.blocks = source.blocks._replace(window=max(window, 1))


class Draw(NamedTuple):
    """One sample of a batch, not yet read."""

    source: Source
    epoch: int
    number: int  # its index in the source

    @property
    def name(self) -> Name:
        return Name(self.number, self.source.name)

    def located(self) -> Name:
        """Its name with its file, for which it is read."""
        file = locate(self.source.data, self.number, *self.source.key("train", self.epoch))
        return self.name._replace(file=file)


def read(draws: list[Draw]) -> list[Any]:
    """Reads samples, each under its own seed. One that raises gives an `Unreadable`."""
    samples = []
    for (source, epoch), run in groupby(draws, lambda draw: (draw.source, draw.epoch)):
        indices = [draw.number for draw in run]
        key = source.key("train", epoch)
        samples += try_samples(source.data, indices, *key, source=source.name)
    return samples


class Epochs:
    """The batches of one dataset. None reaches from one epoch into the next."""

    def __init__(self, data: Any, cfg: TrainConfig, seed: int, keyed: bool) -> None:
        self.size = cfg.batch_size
        self.source = Source(data, self.size, seed, keyed and len(data) > LONGEST_TABLE)
        full, rest = divmod(len(data), self.size)
        self.steps_per_epoch = full + bool(rest and not cfg.drop_last)
        if not self.steps_per_epoch:
            raise InputError(
                f"The training set has {len(data)} samples, too few for one step. Check the "
                "data.* keys, train.batch_size and train.drop_last."
            )
        self.max_steps = cfg.max_steps or (cfg.epochs or 0) * self.steps_per_epoch

    def batch(self, done: int) -> list[Draw]:
        epoch, step = divmod(done, self.steps_per_epoch)
        return self.source.draw(epoch, step * self.size, (step + 1) * self.size)


class Mix:
    """The batches of a `Mixture`. Arithmetic, not chance, says how many samples each part gives."""

    def __init__(self, mixture: Mixture, cfg: TrainConfig, seed: int) -> None:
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

    def batch(self, done: int) -> list[Draw]:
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
