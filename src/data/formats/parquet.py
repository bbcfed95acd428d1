"""Parquet: a record is a row, as a dict, and a chunk is a row group."""

import functools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from muster.data.files import DataError
from muster.errors import require

from .shard import CHUNK_BYTES, Chunk, File, Index, Shard

FOOTERS_KEPT = 64


@contextmanager
def open_parquet(file: File, place: str = "in its footer") -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. `place` says in a message what was being read."""
    parquet = require("pyarrow.parquet", "parquet")
    with file.open(buffering=0) as stream, _naming_damage(file, place):
        # Buffering ahead would start threads, and loader workers are forks.
        yield parquet.ParquetFile(
            stream, metadata=_footer(file), pre_buffer=False, page_checksum_verification=True
        )


@functools.lru_cache(FOOTERS_KEPT)
def _footer(file: File) -> Any:
    """It describes every row group, so it can take longer to read than one of them."""
    with file.open(buffering=0) as stream, _naming_damage(file, "in its footer"):
        return require("pyarrow.parquet", "parquet").read_metadata(stream)


@contextmanager
def _naming_damage(file: File, place: str) -> Iterator[None]:
    try:
        yield
    except (require("pyarrow", "parquet").ArrowException, OSError, UnicodeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"{file.path} is cut off or damaged {place}: {cause}. Copy or write it again."
        ) from None


class RowGroup(NamedTuple):
    columns: dict[str, Any]  # Python lists, or Arrow's arrays
    first_row: int
    too_large: set[int]  # rows


class Parquet(Shard):
    """A chunk's `start` is the number of its row group, and `stop` counts rows to its end."""

    def index(self, part: int, tables: BinaryIO) -> Index:
        with open_parquet(self) as parquet:
            footer = parquet.metadata
        chunks = []
        rows = 0
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if not group.num_rows:
                continue
            if group.total_byte_size > group.num_rows * self.max_record_bytes:
                raise self.too_large(f"a row of row group {number}")
            rows += group.num_rows
            chunks.append(Chunk(group.num_rows, group.total_byte_size, number, rows))
        checksum = 0
        with self.open() as file:
            while piece := file.read(CHUNK_BYTES):
                checksum = zlib.crc32(piece, checksum)
        return Index(chunks, checksum)

    def load(self, chunk: Chunk, tables: Path) -> RowGroup:
        with open_parquet(self, f"in row group {chunk.start}") as parquet:
            table = parquet.read_row_group(chunk.start, use_threads=False)
            columns = dict(zip(table.column_names, map(_unpack, table.columns), strict=True))
        too_large = set()
        if table.get_total_buffer_size() > self.max_record_bytes:
            sizes = (table.slice(row, 1).nbytes for row in range(chunk.records))
            too_large = {row for row, size in enumerate(sizes) if size > self.max_record_bytes}
        return RowGroup(columns, chunk.stop - chunk.records, too_large)

    def record(self, loaded: RowGroup, number: int) -> dict[str, Any]:
        if number in loaded.too_large:
            raise self.too_large(f"row {loaded.first_row + number}")
        return {
            name: column[number] if type(column) is list else _value(column[number])
            for name, column in loaded.columns.items()
        }

    def place(self, chunk: Chunk, loaded: RowGroup, number: int) -> str:
        return f"row {loaded.first_row + number}"


def _unpack(column: Any) -> Any:
    """Numbers and text become a list, which is many times quicker than one value at a time.

    The rest stays as it is: a nested value must be new each time, since `decode` may change it.
    """
    types = require("pyarrow.types", "parquet")
    plain = (types.is_integer, types.is_floating, types.is_string, types.is_large_string)
    return column.to_pylist() if any(is_plain(column.type) for is_plain in plain) else column


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except ValueError:  # Python's times have no nanoseconds, and pandas is not installed.
        return scalar.cast(_in_microseconds(scalar.type), safe=False).as_py()


def _in_microseconds(kind: Any) -> Any:
    """An Arrow type, with that unit for each time in it."""
    arrow = require("pyarrow", "parquet")
    if arrow.types.is_struct(kind):
        return arrow.struct([(field.name, _in_microseconds(field.type)) for field in kind])
    if arrow.types.is_map(kind):
        return arrow.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    if arrow.types.is_nested(kind):
        return arrow.large_list(_in_microseconds(kind.value_type))
    if getattr(kind, "unit", None) != "ns":
        return kind
    if arrow.types.is_timestamp(kind):
        return arrow.timestamp("us", kind.tz)
    return arrow.duration("us") if arrow.types.is_duration(kind) else arrow.time64("us")
