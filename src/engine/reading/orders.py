"""The order of one epoch. Each is a function of a seed alone, so a resume needs no state.

Only RandomState draws here: unlike numpy's newer generators, it never changes its draws.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from muster.engine.parts.seeds import seed_of

FEISTEL_ROUNDS = 8
CHUNKS_IN_A_BATCH = 8  # at least, if the window has so many
MOST_TURNS = 4


class Order(Protocol):
    def indices(self, start: int, stop: int) -> list[int]:
        """The samples at these places of the epoch."""


def _generator(*key: object) -> np.random.RandomState:
    return np.random.RandomState(seed_of(*key) >> 32)


class TableOrder:
    """A shuffled list of every index."""

    def __init__(self, length: int, *key: object) -> None:
        self.table = np.arange(length, dtype=np.min_scalar_type(length))
        _generator(*key).shuffle(self.table)

    def indices(self, start: int, stop: int) -> list[int]:
        return self.table[start:stop].tolist()


class KeyedOrder:
    """A permutation that is computed and never stored, for a dataset of any size.

    It is a Feistel network. A place is two digits in the base `side`. Each round adds a hash of one
    to the other and swaps them, which can be undone, so no two places give the same index.
    """

    def __init__(self, length: int, *key: object) -> None:
        self.length = length
        self.side = np.uint64(math.isqrt(length) + 1)
        self.round_keys = [np.uint64(seed_of(*key, number)) for number in range(FEISTEL_ROUNDS)]

    def indices(self, start: int, stop: int) -> list[int]:
        values = self._permute(np.arange(start, stop, dtype=np.uint64))
        # The square is a little larger than the dataset. A value outside it goes round again.
        while (outside := values >= self.length).any():
            values[outside] = self._permute(values[outside])
        return values.tolist()

    def _permute(self, values: np.ndarray) -> np.ndarray:
        left, right = np.divmod(values, self.side)
        for round_key in self.round_keys:
            left, right = right, (left + _hash(right + round_key) % self.side) % self.side
        return left * self.side + right


def _hash(values: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing function."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class Chunks(NamedTuple):
    """How a dataset lies on disk: in chunks of samples that are read together."""

    lengths: np.ndarray
    shards: np.ndarray  # the number of each chunk's file
    window: int  # how many chunks the dataset keeps in memory
    members: np.ndarray | None = None  # the indices, chunk after chunk, if not 0, 1, 2...


class ChunkOrder:
    """Shuffles the chunks, and then the samples of one window of chunks at a time.

    A chunk's samples go to the same rows of the batch, step after step. So it is needed by about
    one rank, whatever their number, and is not read by all.
    """

    def __init__(self, chunks: Chunks, batch_size: float, first: int, *key: object) -> None:
        """A step takes `batch_size` samples, and the steps before this epoch took `first`."""
        self.chunks = chunks
        self.batch_size = batch_size
        self.first = first
        self.key = key
        self.chunk_starts = np.cumsum(chunks.lengths) - chunks.lengths
        count = math.ceil(len(chunks.lengths) / chunks.window)
        self.windows = np.array_split(_spread(chunks.shards, _generator(*key)), count)
        self.starts = np.cumsum([0, *(chunks.lengths[window].sum() for window in self.windows)])
        self.current = -1
        self.table = np.arange(0)  # the current window's indices

    def indices(self, start: int, stop: int) -> list[int]:
        found: list[int] = []
        while (place := start + len(found)) < stop:
            number = int(np.searchsorted(self.starts, place, side="right")) - 1
            if number != self.current:
                self.table = self._deal(number)
                self.current = number
            found += self.table[place - self.starts[number] : stop - self.starts[number]].tolist()
        return found

    def _deal(self, number: int) -> np.ndarray:
        """The indices of one window, in the order of reading."""
        window = self.windows[number]
        generator = _generator(*self.key, number)
        lengths = self.chunks.lengths
        shuffled = [self.chunk_starts[one] + generator.permutation(lengths[one]) for one in window]
        indices = np.concatenate(shuffled)
        places = self.first + self.starts[number] + np.arange(len(indices))
        rows = places % (self.batch_size * self._turns(len(window)))
        table = np.empty_like(indices)
        table[np.argsort(rows, kind="stable")] = indices
        return table if self.chunks.members is None else self.chunks.members[table]

    def _turns(self, chunks: int) -> int:
        """A chunk serves one step in so many.

        Loader workers take the steps in turn, so this spares most of them from reading it too.
        """
        turns = 1
        while turns < MOST_TURNS and chunks >= 2 * turns * CHUNKS_IN_A_BATCH:
            turns *= 2
        while turns * self.batch_size < chunks:  # Small batches still draw on the whole window.
            turns *= 2
        return turns


def _spread(shards: np.ndarray, generator: np.random.RandomState) -> np.ndarray:
    """A random order of the chunks, in which those of each shard are spread over the epoch."""
    by_shard = np.lexsort((generator.random_sample(len(shards)), shards))
    counts = np.bincount(shards)
    sorted_shards = shards[by_shard]
    place_in_shard = np.arange(len(shards)) - (np.cumsum(counts) - counts)[sorted_shards]
    times = (place_in_shard + generator.random_sample(len(shards))) / counts[sorted_shards]
    return by_shard[np.argsort(times, kind="stable")]
