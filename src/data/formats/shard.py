"""What the formats share: finding a corpus's files, opening one, and the idea of a chunk."""

import glob
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from braceexpand import braceexpand

from muster.data.files import DataError

# A chunk of a tar or JSON Lines file ends at whichever comes first.
CHUNK_BYTES = 512 << 10
CHUNK_RECORDS = 256
MOST_FILES = 1_000_000  # in one range of numbers

# How gzip, zstd, xz, bzip2, lz4 and zip files start.
COMPRESSED = re.compile(rb'\x1f\x8b|\(\xb5/\xfd|\xfd7zXZ|BZh\d1AY|\x04"M\x18|PK\x03\x04')

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_files(files: Files) -> list[Path]:
    """The files that a glob matches, sorted; or those of several globs or paths, in their order."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    elif not isinstance(files, Sequence):
        files = sorted(files, key=str)  # A set, or Path.glob, has no order that every rank shares.
    found = []
    for pattern in (one for text in map(str, files) for one in _expanded(text)):
        matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise DataError(f"{pattern}: No such file. Give a path, or a glob with *, ? or [].")
        plain = [match for match in matches if not os.path.isdir(match)]
        if not plain:
            raise DataError(f"{matches[0]} is a folder. Name its files: {Path(matches[0], '*')}")
        found += [Path(match).absolute() for match in sorted(plain)]
    if not found:
        raise DataError("The list of files is empty. Check the data.* keys.")
    return found


def _expanded(pattern: str) -> Iterator[str]:
    """As a shell would expand `~/shard-{000..099}.tar`, unless a file has that very name."""
    pattern = os.path.expanduser(pattern)
    has_braces = pattern.count("{") == pattern.count("}") > 0
    if not has_braces or os.path.lexists(pattern) or glob.glob(pattern, recursive=True):
        return iter([pattern])
    ranges = re.findall(r"\{(\d+)\.\.(\d+)", pattern)
    if any(abs(int(last) - int(first)) > MOST_FILES for first, last in ranges):
        raise DataError(f"{pattern} names over {MOST_FILES:,} files. Check its numbers.")
    return braceexpand(pattern, escape=False)


class File:
    """A file as it was when first seen. `version` is the key to what is cached about it."""

    def __init__(self, path: Path, copy: Path | None = None) -> None:
        """With a `copy`, that is what is read, and `path` is only for messages."""
        self.path = path
        self.content = copy or path
        with self._naming_errors():
            stat = self.content.stat()
        if not self.content.is_file():
            raise DataError(f"{path} is a pipe or a device. Save its content as a file.")
        self.size = stat.st_size
        self.modified = stat.st_mtime_ns
        # Tools that copy or unpack can set the first of these times, but not the second.
        self.version = (str(self.content.resolve()), self.size, self.modified, stat.st_ctime_ns)

    @contextmanager
    def open(self, buffering: int = -1) -> Iterator[BinaryIO]:
        with self._naming_errors(), self.content.open("rb", buffering) as file:
            stat = os.fstat(file.fileno())
            if (stat.st_size, stat.st_mtime_ns) != (self.size, self.modified):
                raise DataError(
                    f"{self.path} has changed while in use. Run the same command again, once "
                    "nothing writes to it."
                )
            yield file

    def is_compressed(self) -> bool:
        with self.open(buffering=0) as file:
            return bool(COMPRESSED.match(file.read(8)))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(f"Cannot read {self.content}: {error.strerror or error}.") from None


class Chunk(NamedTuple):
    """Neighbouring records, which are read together."""

    records: int
    size: int  # in memory, in bytes
    start: int  # These two say where it lies, in the format's own terms.
    stop: int


class Index(NamedTuple):
    """Of one part of a shard."""

    chunks: list[Chunk]
    checksum: int  # of the records
    warning: str = ""


class Shard(File, ABC):
    """A file of records. Each of its parts is indexed by one process, into one cache entry."""

    def __init__(self, path: Path, max_record_bytes: int, copy: Path | None = None) -> None:
        super().__init__(path, copy)
        self.max_record_bytes = max_record_bytes

    def count_parts(self) -> int:
        return 1

    @abstractmethod
    def index(self, part: int, tables: BinaryIO) -> Index:
        """Reads and checks a part. What it writes to `tables` is kept for `load`."""

    @abstractmethod
    def load(self, chunk: Chunk, tables: Path) -> Any:
        """Reads a chunk into memory."""

    @abstractmethod
    def record(self, loaded: Any, number: int) -> Any:
        """A record of a loaded chunk, as a new object that the caller may change."""

    @abstractmethod
    def place(self, chunk: Chunk, loaded: Any, number: int) -> str:
        """Where a person finds that record in the file, such as "line 7"."""

    def too_large(self, place: str) -> DataError:
        return DataError(
            f"{self.path}, {place} is larger than the limit of {self.max_record_bytes:,} bytes a "
            "record. If that is no mistake, give Records a larger max_record_bytes."
        )
