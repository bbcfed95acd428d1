"""One epoch of a task's sampler: drawn in pieces, checked, and kept in few bytes."""

import operator
import traceback
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data

from muster import dist
from muster.engine.parts.seeds import restore_generators, save_generators, seed_all
from muster.engine.task import Task
from muster.errors import InputError

INDICES_IN_A_PIECE = 1 << 16
BATCHES_IN_A_PIECE = 1 << 8
PASSES_AHEAD = 4  # An order with no end is drawn so many times the dataset's length at once.
LONGEST_HINT = 1 << 31  # A sampler with no end may claim the largest length that there is.
LONGEST_PAIR = 3  # A tuple of so few numbers is likely an index with a size, and no batch.

# Other samplers' lengths are often estimates.
TRUE_TO_THEIR_LENGTH = (
    torch_data.RandomSampler,
    torch_data.SequentialSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
DISTRIBUTED = (
    "The task's sampler() uses a DistributedSampler, which gives each rank a part of the order. "
    "Muster does that itself. Return the whole order, as for one process: RandomSampler(data)."
)


class Mark(NamedTuple):
    """How much of an order has been drawn, and what that was."""

    items: int = 0  # indices, or batches
    checksum: int = 0
    ended: bool = False


class SamplerOrder:
    """A queue between the sampler and the steps. An item is an index, or a whole batch."""

    def __init__(self, task: Task, data: Any, seed: int, epoch: int) -> None:
        self.epoch = epoch
        self.length = len(data)
        seed_all(seed, "sampler", epoch)
        order = _call(task, data, epoch)
        inner = order.sampler if type(order) is torch_data.BatchSampler else order
        is_true = type(inner) in TRUE_TO_THEIR_LENGTH
        self.known_items: int | None = len(order) if is_true else None
        self.has_batches = inner is not order
        hint = operator.length_hint(inner) if is_true else _length_hint(order)
        self.likely_samples = max(self.length, hint)
        self.iterator: Iterator[Any] = iter(order)
        self.generators = save_generators()  # Steps come between two pieces, and draw too.

        self.word = np.dtype(np.uint32 if self.length < 1 << 32 else np.int64)
        self.queue = bytearray()  # of indices; a batch's size stands before its own
        self.room = (max(PASSES_AHEAD * self.length, 2 * hint) + 1) * self.word.itemsize
        self.mark = Mark()
        self.taken = 0  # items
        self.samples = 0  # in those

    @property
    def left(self) -> int:
        """How many items are in the queue."""
        return self.mark.items - self.taken

    def draw(self, fewest: int, most: float = 0) -> None:
        """If fewer than `fewest` items are drawn: draws those, and up to `most` that have room."""
        if self.mark.ended or self.mark.items >= fewest:
            return
        restore_generators(self.generators)
        while not self.mark.ended and self.mark.items < fewest:
            self.draw_piece(fewest)
        while not self.mark.ended and self.mark.items < most and len(self.queue) < self.room:
            self.draw_piece(most)
        self.generators = save_generators()

    def draw_piece(self, most: float) -> None:
        size = BATCHES_IN_A_PIECE if self.has_batches else INDICES_IN_A_PIECE
        size = int(min(size if self.mark.items else 1, most - self.mark.items))
        # A sampler may fill the list that it has yielded anew, so each is copied at once.
        items = islice(self.iterator, size)
        piece = list(map(_as_list, items) if self.has_batches else items)
        if piece and not self.mark.items:
            self.has_batches = _is_batch(piece[0])
            piece[0] = _as_list(piece[0])
        words = self.pack_batches(piece) if self.has_batches else self.pack(piece)
        self.queue += words
        checksum = zlib.crc32(words, self.mark.checksum)
        self.mark = Mark(self.mark.items + len(piece), checksum, len(piece) < size)
        if self.mark.ended:
            self.iterator = iter(())  # torch's samplers hold a list of 40 bytes an index.
        dist.advance()

    def pack(self, items: Any) -> bytes:
        """The indices as the queue holds them. Raises for anything else."""
        try:
            indices = np.frombuffer(array("q", items), np.int64)
        except (TypeError, OverflowError):
            odd = next((item for item in items if not isinstance(item, int | np.integer)), items)
            raise self.refuse(f"{odd!r:.60} for an index. Give whole numbers.") from None
        if (outside := indices[(indices < 0) | (indices >= self.length)]).size:
            raise self.refuse(
                f"the index {outside[0]}, which is out of range: the training set has "
                f"{self.length:,} samples. Give indices into `data`, from 0 to {self.length - 1}."
            )
        return indices.astype(self.word).tobytes()

    def pack_batches(self, batches: list[Any]) -> bytes:
        parts = []
        for batch in batches:
            if not isinstance(batch, list):
                raise self.refuse(f"{batch!r:.60} among batches. Give only lists, or only indices.")
            if not batch:
                raise self.refuse("an empty batch. Leave it out.")
            parts += [np.array(len(batch), self.word).tobytes(), self.pack(batch)]
        return b"".join(parts)

    def refuse(self, what: str) -> InputError:
        return InputError(f"In epoch {self.epoch}, the task's sampler() gives {what}")

    def take(self, items: int) -> np.ndarray:
        """The next batch: so many indices at most, or the sampler's own next one."""
        if self.has_batches:
            (size,) = self.pop(1).tolist()
            self.taken += 1
        else:
            size = min(items, self.left)
            self.taken += size
        self.samples += size
        return self.pop(size)

    def pop(self, words: int) -> np.ndarray:
        size = words * self.word.itemsize
        found = np.frombuffer(self.queue[:size], self.word)
        del self.queue[:size]
        return found

    def skip(self, taken: float) -> None:
        """Drops what the queue holds of the first so many items."""
        while self.left and self.taken < taken:
            self.take(int(min(taken - self.taken, INDICES_IN_A_PIECE)))

    def go_to(self, taken: int, mark: Mark) -> bool:
        """Passes over so many items. Returns whether the order is the one that made `mark`."""
        while self.taken < taken and not self.mark.ended:
            self.draw(self.mark.items + 1, min(mark.items, self.mark.items + INDICES_IN_A_PIECE))
            self.skip(taken)
        self.draw(mark.items + mark.ended)
        return self.mark == mark


def _call(task: Task, data: Any, epoch: int) -> Any:
    """The task's order for this epoch, ready to be iterated."""
    try:
        order: Any = task.sampler(data, epoch)
    except Exception as error:  # With no process group, a DistributedSampler cannot be built.
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.filename == torch_data.distributed.__file__ for frame in frames):
            raise InputError(DISTRIBUTED) from None
        raise
    if isinstance(order, Tensor):  # Iterating it would make a tensor of each index.
        order = order.cpu().numpy()
    if not isinstance(order, Iterable) or isinstance(order, torch_data.DataLoader | str):
        raise InputError(
            f"The task's sampler() gives a {type(order).__name__}. Return a torch Sampler, or any "
            "iterable of indices or of lists of indices."
        )
    for sampler in getattr(order, "sampler", None), order:
        if isinstance(sampler, torch_data.DistributedSampler):
            raise InputError(DISTRIBUTED)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
    return order


def _length_hint(order: Any) -> int:
    """What the sampler says of its length, if that is believable, or else 0."""
    try:
        hint = operator.length_hint(order)
    except (NotImplementedError, OverflowError):
        return 0
    return hint if hint < LONGEST_HINT else 0


def _is_batch(item: Any) -> bool:
    if isinstance(item, tuple) and len(item) <= LONGEST_PAIR:
        raise InputError(
            f"The task's sampler() gives the tuple {item!r:.60}. If that is a batch, make it a "
            "list. To tell the dataset more than an index, give it set_epoch() or set_step()."
        )
    return isinstance(_as_list(item), list)


def _as_list(item: Any) -> Any:
    """A copy of a batch of any kind. Anything else stays as it is."""
    if isinstance(item, Tensor | np.ndarray):
        return item.tolist()
    return list(item) if isinstance(item, list | tuple | range) else item
