"""Reads a file from its start: through its compression, as text, as a table or as a JSON array."""

import bz2
import csv
import gzip
import io
import lzma
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from muster.data.files import MAX_FILE_BYTES, DataError, parse_json

from .shard import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS: dict[str, Any] = {
    ".gz": gzip,
    ".tgz": gzip,
    ".zst": zstd,
    ".zstd": zstd,
    ".bz2": bz2,
    ".xz": lzma,
}
CHUNK_LENGTH = 200_000  # characters


def format_of(path: Path) -> str:
    """The ending that says what it holds: `.jsonl` for `a.jsonl.gz`."""
    suffix = path.suffix.lower()
    if suffix == ".tgz":
        return ".tar"
    return Path(path.stem).suffix.lower() if suffix in COMPRESSIONS else suffix


@contextmanager
def unpacked(file: File) -> Iterator[Any]:
    """The file's bytes, through the compression that its name ends in."""
    compression = COMPRESSIONS.get(file.path.suffix.lower())
    if not compression and file.is_compressed():
        raise wrongly_named(file.path)
    with file.open() as stream:
        try:
            yield compression.open(stream) if compression else stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if getattr(error, "errno", None):  # The disk's fault, which `open` explains.
                raise
            raise DataError(f"{file.path} is cut off or damaged: {error}. Copy it again.") from None


def wrongly_named(path: Path) -> DataError:
    return DataError(
        f"{path} is compressed. Unpack it, or add the ending of its compression: .gz, .zst, .bz2 "
        "or .xz."
    )


def text_chunks(file: File, encoding: str, longest: int = CHUNK_LENGTH) -> Iterator[str]:
    """Whole lines, but for those past `longest`. Line endings make no difference."""
    remedy = "Save it as plain text in UTF-8, or set data.encoding (utf-16, cp1252...)."
    with unpacked(file) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding)
            while chunk := text.read(CHUNK_LENGTH) + text.readline(longest):
                if "\0" in chunk:
                    raise UnicodeError("it holds zero bytes")
                yield chunk
        except UnicodeDecodeError as error:
            position = stream.tell() - len(error.object) + error.start
            cause = f"byte {error.object[error.start]:#x} in position {position} is not {encoding}"
            raise DataError(f"Cannot read {file.path}: {cause}. {remedy}") from None
        except (UnicodeError, LookupError) as error:
            raise DataError(f"Cannot read {file.path}: {error}. {remedy}") from None


def table_rows(
    file: File, encoding: str, field: str | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows of a CSV or TSV file, each with its first line. Line 1 names the columns.

    The delimiter is the one that sets `field` apart, or that gives the most columns. With a
    `field`, the other columns may be missing or have the same name.
    """
    csv.field_size_limit(2**31 - 1)
    lines = (line for chunk in text_chunks(file, encoding, -1) for line in io.StringIO(chunk))
    header = next(lines, "").removeprefix("\ufeff")
    readings = {
        delimiter: [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
        for delimiter in ("\t" if format_of(file.path) == ".tsv" else ",;\t")
    }
    delimiter = max(readings, key=lambda one: (field in readings[one], len(readings[one])))
    names = readings[delimiter]
    if field and field not in names:
        raise no_field(f"The first line of {file.path}", field, names)
    named = [name for name in names if name]
    if not field and len(set(named)) < len(named):
        raise DataError(f"Two columns of {file.path} have one name: {named!r:.200}. Rename one.")
    columns = {name: names.index(name) for name in ([field] if field else named)}
    needed = max(columns.values(), default=0) + 1
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    line = 2
    try:
        for row in rows:
            if "".join(row).strip():
                if len(row) < needed or any(row[len(names) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the first line has {len(names)}")
                yield line, {name: row[column] for name, column in columns.items()}
            line = rows.line_num + 2
    except csv.Error as error:
        raise DataError(
            f"{file.path}, line {line}: {error}. Put each cell that holds a "
            f"{delimiter!r} or a quote in double quotes, and double the quotes inside it."
        ) from None


def no_field(place: str, field: str, fields: list[str]) -> DataError:
    return DataError(
        f"{place} has no field {field!r}, only {fields!r:.200}. Name the one that holds the text "
        "with data.field."
    )


def is_json_array(file: File) -> bool:
    """Many a .json file holds JSON Lines instead."""
    if format_of(file.path) != ".json":
        return False
    with unpacked(file) as stream:
        return stream.read(4096).removeprefix(BOM_UTF8).lstrip()[:1] not in b'{"'


def json_array(file: File) -> list[Any]:
    """It is parsed whole, so there is a limit on its size."""
    content = bytearray()
    with unpacked(file) as stream:
        while max(file.size, len(content)) <= MAX_FILE_BYTES and (piece := stream.read(1 << 24)):
            content += piece
    if max(file.size, len(content)) > MAX_FILE_BYTES:
        raise DataError(
            f"{file.path} is a JSON array past the limit of {MAX_FILE_BYTES >> 30} GiB. Convert it "
            "to JSON Lines, which have none: "
            "jq -cn --stream 'fromstream(1|truncate_stream(inputs))' IN.json > OUT.jsonl"
        )
    values = parse_json(content, str(file.path))
    if not isinstance(values, list):
        raise DataError(f"{file.path} holds no array. Save it as one, or as JSON Lines in UTF-8.")
    return values
