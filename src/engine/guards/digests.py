"""Digests of samples and batches of any shape, which can be compared between processes."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

DEEPEST = 6  # Objects may refer to each other.
SIMPLE = (bool, int, float, str, bytes, type(None))


def parts_of(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, arrays, texts and numbers in a sample or a batch."""
    is_array = isinstance(value, Tensor) or hasattr(value, "__array_interface__")
    if is_array or isinstance(value, (*SIMPLE, memoryview)) or depth > DEEPEST:
        yield value
        return
    inner: Any
    if isinstance(value, Mapping):  # The order of its keys means nothing.
        inner = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, set | frozenset):
        inner = sorted(value, key=str)
    elif isinstance(value, list | tuple):
        if all(type(item) in (int, float) for item in value):  # such as a text's tokens
            yield np.asarray(value)
            return
        inner = value
    elif dataclasses.is_dataclass(value):
        inner = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, os.PathLike):
        inner = [os.fspath(value)]
    else:
        inner = getattr(value, "__dict__", {}).values()
    for item in inner:
        yield from parts_of(item, depth + 1)


def as_bytes(part: Any) -> bytes | memoryview:
    """The content of one of those parts."""
    if isinstance(part, Tensor) and part.is_nested:
        return b"".join(map(as_bytes, part.unbind()))
    if isinstance(part, Tensor):
        dense = part.detach().to_dense().cpu().resolve_conj().resolve_neg().flatten()
        if dense.stride() != (1,):
            dense = dense.clone(memory_format=torch.contiguous_format)
        return dense.view(torch.uint8).numpy().data
    if hasattr(part, "__array_interface__"):  # arrays, and Pillow's pictures
        array = np.asarray(part)
        return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    if isinstance(part, bytes | memoryview):
        return part
    return (repr(part) if isinstance(part, SIMPLE) else type(part).__name__).encode()


def digest(value: Any) -> str:
    """Equal for values with the same content."""
    hasher = hashlib.sha1(usedforsecurity=False)
    for part in parts_of(value):
        hasher.update(as_bytes(part))
        hasher.update(b"|")
    return hasher.hexdigest()
