"""The documents of a text, JSON Lines, CSV or Parquet file, in pieces that a tokenizer can take."""

import csv
import gzip
import io
import re
import unicodedata
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .files import DataError, parse_line
from .formats.parquet import open_parquet
from .formats.shard import File

# Whole lines, of about this many characters: a tokenizer takes a hundred times its text's memory.
PIECE_LENGTH = 200_000
# A line that is longer still is cut before a space.
PIECE = re.compile(
    rf".{{1,{PIECE_LENGTH}}}+(?:[^\n]{{0,{PIECE_LENGTH}}}+(?![^\n])|\S{{0,{PIECE_LENGTH}}})",
    re.DOTALL,
)
PARQUET_ROWS = 256  # read at a time


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_pieces(file: File, field: str, encoding: str) -> Iterator[Piece]:
    """A text file is one document. In the other formats, each record's `field` is one."""
    name = file.path.name.lower().removesuffix(".gz")
    if name.endswith((".parquet", ".pq")):
        values = _parquet_values(file, field)
    elif name.endswith((".jsonl", ".ndjson", ".json")):
        values = _json_values(file, field)
    elif name.endswith((".csv", ".tsv")):
        values = _table_values(file, field, encoding, "\t" if name.endswith(".tsv") else ",;\t")
    else:
        yield from _text_pieces(file, encoding)
        return
    for place, text in values:
        if not isinstance(text, str | None):
            raise DataError(
                f"{file.path}, {place}: its {field} is {text!r:.40}, not text. Name the field that "
                "holds the text with data.field."
            )
        if text and not text.isspace():
            # JSON can hold half of a surrogate pair, which no tokenizer takes.
            yield from _split(text.encode(errors="replace").decode())


def _split(document: str) -> list[Piece]:
    *first, last = PIECE.findall(document)
    return [*(Piece(text, False) for text in first), Piece(last, True)]


def _text_pieces(file: File, encoding: str) -> Iterator[Piece]:
    """Blank space at either end, and the way that accents are composed, make no difference."""
    rest = ""
    for chunk in _text_chunks(file, encoding):
        rest = rest + chunk if rest else chunk.removeprefix("\ufeff").lstrip()
        rest = unicodedata.normalize("NFC", rest)
        # The last piece may go on in the next chunk.
        for text in PIECE.findall(rest.rstrip())[:-1]:
            yield Piece(text, False)
            rest = rest[len(text) :]
    if rest:
        yield from _split(rest.rstrip())


def _text_chunks(file: File, encoding: str, longest: int = PIECE_LENGTH) -> Iterator[str]:
    """Whole lines, but for those past `longest`. Line endings make no difference."""
    remedy = "Save it as plain text in UTF-8, or set data.encoding (utf-16, cp1252...)."
    with _unpacked(file) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding)
            while chunk := text.read(PIECE_LENGTH) + text.readline(longest):
                if "\0" in chunk:
                    raise UnicodeError("it holds zero bytes")
                yield chunk
        except UnicodeDecodeError as error:
            position = stream.tell() - len(error.object) + error.start
            cause = f"byte {error.object[error.start]:#x} in position {position} is not {encoding}"
            raise DataError(f"Cannot read {file.path}: {cause}. {remedy}") from None
        except (UnicodeError, LookupError) as error:
            raise DataError(f"Cannot read {file.path}: {error}. {remedy}") from None


def _json_values(file: File, field: str) -> Iterator[tuple[str, Any]]:
    with _unpacked(file) as stream:
        lines = (line for text in stream for line in text.splitlines())  # A lone CR ends one too.
        for number, line in enumerate(lines, 1):
            if not line.removeprefix(BOM_UTF8).strip():
                continue
            try:
                record = parse_line(line)
            except ValueError as error:
                raise DataError(f"{file.path}, line {number} {error}") from None
            if isinstance(record, dict) and field not in record:
                raise _no_field(f"{file.path}, line {number}", field, list(record))
            yield f"line {number}", record[field] if isinstance(record, dict) else record


def _table_values(
    file: File, field: str, encoding: str, delimiters: str
) -> Iterator[tuple[str, Any]]:
    """The first line names the columns. Of the `delimiters`, the one that sets `field` apart."""
    csv.field_size_limit(2**31 - 1)
    lines = (line for chunk in _text_chunks(file, encoding, -1) for line in io.StringIO(chunk))
    header = next(lines, "").removeprefix("\ufeff")
    readings = {
        delimiter: [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
        for delimiter in delimiters
    }
    delimiter = max(readings, key=lambda one: (field in readings[one], len(readings[one])))
    names = readings[delimiter]
    if field not in names:
        raise _no_field(f"The first line of {file.path}", field, names)
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        for row in rows:
            if not "".join(row).strip():
                continue
            if len(row) <= names.index(field) or any(row[len(names) :]):
                raise csv.Error(f"it has {len(row)} cells, and the first line has {len(names)}")
            yield f"line {rows.line_num + 1}", row[names.index(field)]
    except csv.Error as error:
        raise DataError(
            f"{file.path}, line {rows.line_num + 1}: {error}. Put each cell that holds a "
            f"{delimiter!r} or a quote in double quotes, and double the quotes inside it."
        ) from None


def _parquet_values(file: File, field: str) -> Iterator[tuple[str, Any]]:
    if not file.size:
        return
    with open_parquet(file, f"in its column {field}") as parquet:
        if field not in parquet.schema_arrow.names:
            raise _no_field(str(file.path), field, parquet.schema_arrow.names)
        batches = parquet.iter_batches(PARQUET_ROWS, columns=[field], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for row, value in enumerate(values):
            yield f"row {row}", value


def _no_field(place: str, field: str, fields: list[str]) -> DataError:
    return DataError(
        f"{place} has no field {field!r}, only {fields!r:.200}. Name the one that holds the text "
        "with data.field."
    )


@contextmanager
def _unpacked(file: File) -> Iterator[Any]:
    """The file's bytes, through gzip if its name ends in .gz."""
    zipped = file.path.suffix.lower() == ".gz"
    if not zipped and file.is_compressed():
        raise DataError(f"{file.path} is compressed. Unpack it; or if it is gzip, name it *.gz.")
    with file.open() as stream:
        try:
            yield gzip.GzipFile(fileobj=stream) if zipped else stream
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{file.path} is cut off or damaged: {error}. Copy it again.") from None
