"""A dataset that can be indexed, in each epoch's order, and its samples before they are read."""

from collections import Counter
from itertools import groupby
from typing import Any, NamedTuple

from muster.data.mixture import Mixture
from muster.errors import InputError

from .contents import all_datasets, chunks_of
from .orders import ChunkOrder, KeyedOrder, Order, TableOrder
from .samples import Name, locate, try_samples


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
        self.chunks = chunks_of(data)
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
        if self.chunks:
            # In a mixture, an epoch may start in the middle of a batch.
            first = 0 if self.name is None else epoch * self.length
            return ChunkOrder(self.chunks, self.batch_size, first, *key)
        return KeyedOrder(self.length, *key) if self.keyed else TableOrder(self.length, *key)

    def key(self, purpose: str, epoch: int) -> tuple[object, ...]:
        key = (self.seed, purpose, epoch)
        return key if self.name is None else (*key, self.name)


def share_windows(sources: list[Source]) -> None:
    """Sources that are parts of one dataset must together fit in what it keeps in memory."""
    insides = [
        {id(inner) for inner in all_datasets(source.data) if hasattr(type(inner), "chunk_layout")}
        for source in sources
    ]
    users = Counter(inner for inside in insides for inner in inside)
    for source, inside in zip(sources, insides, strict=True):
        if source.chunks:
            window = source.chunks.window // max(users[inner] for inner in inside)
            source.chunks = source.chunks._replace(window=max(window, 1))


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
