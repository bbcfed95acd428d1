"""Safetensors files, read by rows and written a tensor at a time.

The library writes only from a dict of whole tensors, and reads through a memory map, whose pages
count as the process's own. The format: the header's length, the header as JSON, and the bytes.
"""

import json
import math
import os
import shutil
import weakref
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from muster import dist
from muster.engine.lazy.deferred import defer, read
from muster.errors import InputError

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PIECE = 16 << 20  # bytes in one read or write


def version_of(status: os.stat_result) -> str:
    """Changes when the file does."""
    return f"{status.st_size} bytes, written at {status.st_mtime_ns}"


class OpenFile:
    """Stays readable when a running job deletes it. Another rank opens it anew, by its path."""

    def __init__(self, path: Path, expected: str | None = None) -> None:
        self.path = path.absolute()
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.version = version_of(os.fstat(self.descriptor))
        if expected not in (None, self.version):
            raise OSError(f"{path} is another file here")

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self.path, self.version)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` with the file's bytes from `offset` on."""
        while len(buffer):
            with dist.watched(f"reading {self.path}"):
                count = os.preadv(self.descriptor, [buffer[:PIECE]], offset)
                dist.advance()
            if not count:
                raise InputError(f"{self.path} became shorter while it was read. Start again.")
            buffer = buffer[count:]
            offset += count


@dataclass
class Stored:
    """The source of a tensor whose rows lie in one file, or in one file after another."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[tuple[OpenFile, int, int]]  # each with its offset and its size, in bytes

    def __call__(self, rows: range | None) -> Tensor:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        unread = _bytes_of(tensor)
        skip = rows.start * math.prod(self.shape[1:]) * self.dtype.itemsize if rows else 0
        for file, offset, size in self.pieces:
            count = min(max(size - skip, 0), len(unread))
            file.read_into(unread[:count], offset + skip)
            unread = unread[count:]
            skip = max(skip - size, 0)
        return tensor

    def tensor(self) -> Tensor:
        return defer(self, self.shape, self.dtype)


def joined(parts: list[Stored]) -> Stored:
    """The tensor that has the rows of all."""
    first = parts[0]
    shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
    return Stored(shape, first.dtype, [piece for part in parts for piece in part.pieces])


def index_of(path: Path) -> dict[str, Stored]:
    """Where each tensor of a safetensors file lies."""
    safe_open(path, "numpy")  # It raises if the header does not fit the file.
    file = OpenFile(path)
    length = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    text = bytearray(length)
    file.read_into(memoryview(text), 8)
    header = json.loads(text)
    header.pop("__metadata__", None)
    index = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise InputError(f"{name} in {path} is of type {entry['dtype']}. Convert it to bf16.")
        start, stop = entry["data_offsets"]
        piece = file, 8 + length + start, stop - start
        index[name] = Stored(tuple(entry["shape"]), DTYPES[entry["dtype"]], [piece])
    return index


def open_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, deferred."""
    return {name: stored.tensor() for name, stored in index_of(path).items()}


def size_of(tensor: Tensor) -> int:
    """In bytes, and for a sharded tensor of all ranks' rows."""
    return tensor.numel() * tensor.dtype.itemsize


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest types first, so that every tensor is aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None = None,
    values: Iterable[Tensor] | None = None,
) -> int:
    """Writes a safetensors file, and returns its CRC-32.

    With `values`, `tensors` gives only names and shapes, and those come in `in_file_order`.
    """
    tensors = in_file_order(tensors)
    checksum = 0
    with path.open("wb") as file:

        def write(content: memoryview) -> None:
            nonlocal checksum
            for start in range(0, len(content), PIECE):
                piece = content[start : start + PIECE]
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
                dist.advance()

        write(memoryview(_header(tensors, metadata)))
        for value in map(read, tensors.values()) if values is None else values:
            write(_bytes_of(value.detach().cpu().resolve_conj().resolve_neg().contiguous()))
            del value  # before the next is read
    return checksum


def copy_file(original: str | Path, copy: str | Path) -> None:
    """Like `shutil.copy2`, but a long copy does not pass for a hang."""
    with open(original, "rb") as source, open(copy, "wb") as target:
        while piece := source.read(PIECE):
            target.write(piece)
            dist.advance()
    shutil.copystat(original, copy)


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> bytes:
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPE_NAMES:
            raise InputError(f"Cannot save {name}: safetensors has no {tensor.dtype}. Convert it.")
        offsets = [offset, offset + size_of(tensor)]
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        offset = offsets[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. Every backend can send that, whatever its type was."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _bytes_of(tensor: Tensor) -> memoryview:
    # Through DLPack, since `numpy()` would forbid the tensor's storage ever to be resized.
    return torch.from_dlpack(as_bytes(tensor)).numpy().data
