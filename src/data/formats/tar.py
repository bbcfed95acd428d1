"""Tar files by WebDataset's convention: `a/7.jpg` and `a/7.seg.png` make the record `a/7`."""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from muster.data import cache
from muster.data.files import DataError, some

from .shard import CHUNK_BYTES, CHUNK_RECORDS, Chunk, Index, Shard

NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)  # the key, and the extension
# Hidden files, such as macOS adds, and WebDataset's own notes.
IGNORED = re.compile(r"(.*/)?\.[^/]*$|__[^/]*__($|/)")
HEADER_BYTES = 3 * tarfile.BLOCKSIZE  # about what lies between two members

Members = dict[str, tuple[int, int]]  # by extension: the place in the file, and the size
Record = tuple[str, Members]  # with its key


class Tar(Shard):
    """A chunk's `start` and `stop` are the place of its records' table in the cache entry.

    So the headers are parsed only once: `tarfile` takes longer over one than a small record is
    worth.
    """

    def index(self, part: int, tables: BinaryIO) -> Index:
        with self.open(CHUNK_BYTES) as file:
            records, checksum, left_out = self._scan(file)
        chunks = []
        for group in _in_chunks(records):
            start = tables.tell()
            tables.write(json.dumps(group).encode())
            size = sum(_size(members) for _, members in group)
            chunks.append(Chunk(len(group), size, start, tables.tell()))
        if not left_out:
            return Index(chunks, checksum)
        warning = (
            f"{self.path}: links, and files with no extension, are left out: "
            f"{some(left_out, most=3)}. To pack what links point to, give tar the options "
            "--dereference --hard-dereference."
        )
        return Index(chunks, checksum, warning)

    def load(self, chunk: Chunk, tables: Path) -> list[dict[str, Any]]:
        with cache.reading(tables) as file:
            file.seek(chunk.start)
            records: list[Record] = json.loads(file.read(chunk.stop - chunk.start))
        places = [place for _, members in records for place in members.values()]
        span = sum(max(places)) - min(places)[0]
        # One read fills the buffer with the whole chunk, unless its members are scattered.
        compact = span <= 2 * (chunk.size + len(places) * HEADER_BYTES)
        loaded = []
        with self.open(max(span, 2) if compact else -1) as file:
            if compact:
                file.seek(min(places)[0])
                file.peek()  # type: ignore[attr-defined]
            for key, members in records:
                record: dict[str, Any] = {"__key__": key}
                for extension, (offset, size) in members.items():
                    file.seek(offset)
                    record[extension] = file.read(size)
                loaded.append(record)
        return loaded

    def record(self, loaded: list[dict[str, Any]], number: int) -> dict[str, Any]:
        return loaded[number].copy()

    def place(self, chunk: Chunk, loaded: list[dict[str, Any]], number: int) -> str:
        return f"record {loaded[number]['__key__']}"

    def _scan(self, file: BinaryIO) -> tuple[list[Record], int, list[str]]:
        """The records, their checksum, and the names of the members that belong to none."""
        records: list[Record] = []
        checksum = 0
        left_out = []
        for member in self._members(file):
            if member.isdir() or IGNORED.match(member.name):
                continue
            name = NAME.fullmatch(member.name)
            if not name or not member.isreg():
                left_out.append(member.name)
                continue
            key = name[1]
            extension = name[2].lower()
            if not records or records[-1][0] != key:
                records.append((key, {}))
            members = records[-1][1]
            if extension in members:
                raise DataError(f"{self.path} holds {member.name} twice. Pack it with one of them.")
            members[extension] = (member.offset_data, member.size)
            if _size(members) > self.max_record_bytes:
                raise self.too_large(member.name)
            if member.issparse():
                raise DataError(f"{self.path}, {member.name} is sparse. Pack it without --sparse.")
            file.seek(member.offset_data)
            checksum = zlib.crc32(member.name.encode(errors="replace"), checksum)
            checksum = zlib.crc32(file.read(member.size), checksum)
        return _united(records), checksum, left_out

    def _members(self, file: BinaryIO) -> Iterator[tarfile.TarInfo]:
        """Every member, and an error unless the file then ends as a tar file must."""
        place = "at its start"
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
                for member in tar:
                    place = f"in or after {member.name}, at byte {member.offset:,}"
                    yield member
                file.seek(tar.offset)
            # tarfile takes a header that is missing or damaged for the end of the archive.
            if self.size - file.tell() < tarfile.BLOCKSIZE:
                raise tarfile.ReadError("its end is missing")
            while padding := file.read(CHUNK_BYTES):
                if padding.strip(b"\0"):
                    raise tarfile.ReadError("what follows is no header")
        except (tarfile.TarError, ValueError) as error:
            raise DataError(
                f"{self.path} is cut off or damaged {place}: {error}. Copy or pack it again."
            ) from None


def _united(records: list[Record]) -> list[Record]:
    """Joins the members of one key, which plain `tar -c` does not keep together.

    If any name comes twice, keys do not tell records apart. Then only neighbours belong together,
    as in WebDataset.
    """
    by_key: dict[str, Members] = {}
    for key, members in records:
        if by_key.setdefault(key, {}).keys() & members.keys():
            return records
        by_key[key] |= members
    return list(by_key.items())


def _size(members: Members) -> int:
    return sum(size for _, size in members.values())


def _in_chunks(records: list[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    size = 0
    for record in records:
        group.append(record)
        size += _size(record[1])
        if len(group) == CHUNK_RECORDS or size >= CHUNK_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group
