"""The documents of a text, JSON, CSV or Parquet file, in pieces that a tokenizer can take."""

import re
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, NamedTuple

from .files import DataError, parse_line
from .formats.parquet import open_parquet
from .formats.reading import (
    format_of,
    is_json_array,
    json_array,
    no_field,
    table_rows,
    text_chunks,
    unpacked,
)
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
    kind = format_of(file.path)
    if kind in (".parquet", ".pq"):
        values = _parquet_values(file, field)
    elif kind in (".jsonl", ".ndjson", ".json"):
        values = _json_values(file, field)
    elif kind in (".csv", ".tsv"):
        values = ((f"line {line}", row[field]) for line, row in table_rows(file, encoding, field))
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
    for chunk in text_chunks(file, encoding):
        rest = rest + chunk if rest else chunk.removeprefix("\ufeff").lstrip()
        rest = unicodedata.normalize("NFC", rest)
        # The last piece may go on in the next chunk.
        for text in PIECE.findall(rest.rstrip())[:-1]:
            yield Piece(text, False)
            rest = rest[len(text) :]
    if rest:
        yield from _split(rest.rstrip())


def _json_values(file: File, field: str) -> Iterator[tuple[str, Any]]:
    for place, record in _json_records(file):
        if isinstance(record, dict) and field not in record:
            raise no_field(f"{file.path}, {place}", field, list(record))
        yield place, record[field] if isinstance(record, dict) else record


def _json_records(file: File) -> Iterator[tuple[str, Any]]:
    if is_json_array(file):
        yield from ((f"entry {number}", one) for number, one in enumerate(json_array(file), 1))
        return
    with unpacked(file) as stream:
        lines = (line for text in stream for line in text.splitlines())  # A lone CR ends one too.
        for number, line in enumerate(lines, 1):
            try:
                if line.removeprefix(BOM_UTF8).strip():
                    yield f"line {number}", parse_line(line)
            except ValueError as error:
                raise DataError(f"{file.path}, line {number} {error}") from None


def _parquet_values(file: File, field: str) -> Iterator[tuple[str, Any]]:
    if not file.size:
        return
    with open_parquet(file, f"in its column {field}") as parquet:
        if field not in parquet.schema_arrow.names:
            raise no_field(str(file.path), field, parquet.schema_arrow.names)
        batches = parquet.iter_batches(PARQUET_ROWS, columns=[field], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for row, value in enumerate(values):
            yield f"row {row}", value
