"""JSON Lines: a record is the value of a line that is not blank."""

import json
import math
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from muster.data.files import DataError, parse_line

from .shard import CHUNK_BYTES, CHUNK_RECORDS, Chunk, Index, Shard

PART_BYTES = 64 << 20
DECODER = json.JSONDecoder()


class JsonLines(Shard):
    """A chunk's `start` and `stop` are places in the file."""

    unit = "line"  # what a message calls one

    def count_parts(self) -> int:
        return math.ceil(self.size / PART_BYTES)

    def index(self, part: int, tables: BinaryIO) -> Index:
        chunks = []
        checksum = records = start = stop = 0
        for offset, line in self._lines_of(part):
            if not _bare(line):
                continue
            try:
                parse_line(line)
            except ValueError as error:
                raise DataError(f"{self.path}, line {self._line_at(offset)} {error}") from None
            checksum = zlib.crc32(line, checksum)
            if records == CHUNK_RECORDS or (records and offset - start >= CHUNK_BYTES):
                chunks.append(Chunk(records, stop - start, start, stop))
                records = 0
            if not records:
                start = offset
            records += 1
            stop = offset + len(line)
        if records:
            chunks.append(Chunk(records, stop - start, start, stop))
        return Index(chunks, checksum)

    def load(self, chunk: Chunk, tables: Path) -> list[bytes]:
        return list(filter(None, map(_bare, self._read(chunk))))

    def record(self, loaded: list[bytes], number: int) -> Any:
        return DECODER.raw_decode(loaded[number].decode())[0]  # `index` has checked the line.

    def place(self, chunk: Chunk, loaded: list[bytes], number: int) -> str:
        lines = enumerate(self._read(chunk), self._line_at(chunk.start))
        numbers = [line_number for line_number, line in lines if _bare(line)]
        return f"{self.unit} {numbers[number]}"

    def _read(self, chunk: Chunk) -> list[bytes]:
        with self.open() as file:
            file.seek(chunk.start)
            return file.read(chunk.size).splitlines()  # Unlike text, bytes do not split at U+2028.

    def _lines_of(self, part: int) -> Iterator[tuple[int, bytes]]:
        """The lines that start in this part, each with its place."""
        with self.open(CHUNK_BYTES) as file:
            offset = part * PART_BYTES
            if part:
                file.seek(offset - 1)
                offset += len(self._next_line(file, offset)) - 1
            while offset < (part + 1) * PART_BYTES and (text := self._next_line(file, offset)):
                for line in text.splitlines(keepends=True):  # A lone CR ends a line too.
                    yield offset, line
                    offset += len(line)

    def _next_line(self, file: BinaryIO, offset: int) -> bytes:
        line = file.readline(self.max_record_bytes + 1)
        if len(line) > self.max_record_bytes:
            raise self.too_large(f"{self.unit} {self._line_at(offset)}")
        return line

    def _line_at(self, offset: int) -> int:
        """Slow, so only for messages."""
        line = 1
        with self.open() as file:
            while piece := file.read(min(CHUNK_BYTES, offset - file.tell())):
                line += piece.count(b"\n") or piece.count(b"\r")
        return line


class JsonArray(JsonLines):
    """It is read from a copy that has an entry a line."""

    unit = "entry"


def _bare(line: bytes) -> bytes:
    return line.removeprefix(BOM_UTF8).strip()
