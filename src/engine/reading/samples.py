"""Reading single samples, and saying which one failed."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from muster.dist import advance
from muster.engine.parts.seeds import seed_all
from muster.errors import InputError

from .contents import all_datasets

MOST_NAMED = 64  # samples in a message


class SampleError(RuntimeError):
    """The user's code raised for one sample. Its traceback is the cause of this."""


class Name(NamedTuple):
    """Which sample is meant."""

    number: int  # its index
    source: str | None = None  # the part of a mixture, or the shard of a stream
    file: str = ""  # and the place in it, where that is known

    @property
    def label(self) -> str:
        return f"{self.number} of {self.source}" if self.source else str(self.number)

    def __str__(self) -> str:
        return f"{self.label} ({self.file})" if self.file else self.label


def list_samples(names: Sequence[Name]) -> str:
    """Samples as words: `3, 17 of web; 5 of books`."""
    parts = []
    shown = sorted(names[:MOST_NAMED], key=lambda name: (name.source or "", name.number))
    for source, alike in groupby(shown, lambda name: name.source):
        numbers = ", ".join(str(name._replace(source=None)) for name in alike)
        parts.append(f"{numbers} of {source}" if source else numbers)
    rest = len(names) - len(shown)
    return "; ".join(parts) + (f" and {rest} more" if rest else "")


class Unreadable(NamedTuple):
    """Stands for a sample that raised. It is only text, since an exception may not pickle."""

    name: Name
    cause: str
    trace: str  # empty for bad input, which is shown without one

    @classmethod
    def of(cls, name: Name, error: Exception) -> "Unreadable":
        if isinstance(error, InputError):
            return cls(name, str(error), "")
        cause = "".join(traceback.format_exception_only(error)).strip()
        return cls(name, cause, "".join(traceback.format_exception(error)))

    def error(self, remedy: str = "") -> Exception:
        """The exception that ends the run."""
        message = f"Cannot read sample {self.name}: {self.cause.rstrip('.')}. {remedy}".strip()
        if not self.trace:
            return InputError(message)
        error = SampleError(message)
        error.__cause__ = Exception(f"The dataset raised:\n{self.trace}")
        return error


def try_samples(
    data: Any,
    indices: Sequence[int],
    *key: object,
    source: str | None = None,
    tags: Sequence[int] = (),
) -> list[Any]:
    """Each sample, or an `Unreadable` in its place.

    A sample's augmentation depends on `key` and its tag, by default its index, and not on who
    reads it.
    """
    tags = tags or indices
    plain = type(data) in (TensorDataset, torch.Tensor, np.ndarray, list)
    draws = not plain and not (hasattr(type(data), "draws_nothing") and data.draws_nothing)
    samples = []
    for index, tag in zip(indices, tags, strict=True):
        if draws:
            seed_all(*key, tag)
            advance()
        try:
            samples.append(data[index])
        except MemoryError:  # That is the machine's fault, and not the sample's.
            raise
        except Exception as error:
            name = Name(int(index), source, locate(data, index, *key, tag))
            samples.append(Unreadable.of(name, error))
    if not draws:
        seed_all(*key, tags[-1])  # for collate, which may draw
    return samples


def read_samples(data: Any, indices: Sequence[int], *key: object) -> list[Any]:
    """Like `try_samples`, but raises for the first sample that cannot be read."""
    samples = try_samples(data, indices, *key)
    for sample in samples:
        if isinstance(sample, Unreadable):
            raise sample.error()
    return samples


def locate(data: Any, index: int, *key: object) -> str:
    """A sample's file and its place there; empty unless it comes from `Records`.

    A wrapper may map indices in any way, so the sample is read, to see which record that takes.
    """
    readers = [inner for inner in all_datasets(data) if hasattr(type(inner), "last_place")]
    if not readers:
        return ""
    for reader in readers:
        reader.last_index = None
    seed_all(*key)
    with suppress(Exception):
        data[index]
    return " and ".join(filter(None, (reader.last_place() for reader in readers)))
