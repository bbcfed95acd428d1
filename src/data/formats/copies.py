"""Plain copies, in the cache, of the files in which no record can be found by seeking."""

import json
import logging
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from muster.data import cache
from muster.disk import drafting

from .reading import COMPRESSIONS, format_of, is_json_array, json_array, table_rows, unpacked
from .shard import CHUNK_BYTES, File

log = logging.getLogger(__name__)

TABLES = (".csv", ".tsv")


def plain_copies(files: list[File], encoding: str) -> dict[File, Path]:
    """Makes those that are needed. A table or an array becomes JSON Lines."""
    entries = {}
    for file in files:
        is_compressed = file.path.suffix.lower() in COMPRESSIONS
        if file.size and (is_compressed or format_of(file.path) in TABLES or is_json_array(file)):
            path = cache.path_for("unpacked", file.version, file.path.name, encoding)
            entries[file] = cache.Entry(path, partial(_write, file, encoding, path))
            if not _copy_for(path).exists() and path.exists():  # Someone has made room.
                path.unlink(missing_ok=True)
    list(cache.fill(list(entries.values()), "Unpacking the files"))
    return {file: _copy_for(entry.path) for file, entry in entries.items()}


def _copy_for(entry: Path) -> Path:
    """It lies beside its entry, since a reader must find nothing after the content."""
    return entry.with_suffix(".plain")


def _write(file: File, encoding: str, entry: Path, _: BinaryIO) -> cache.Summary:
    if _copy_for(entry).exists():  # Others may be reading it.
        return {}
    last_line = time.monotonic()
    with drafting(_copy_for(entry), entry.parent / "drafts") as draft, draft.open("wb") as copy:
        for piece in _pieces(file, encoding):
            copy.write(piece)
            if time.monotonic() - last_line > cache.LINE_SECONDS:
                log.info(f"Unpacking {file.path.name}: {copy.tell() / 1e6:,.0f} MB so far")
                last_line = time.monotonic()
    return {}


def _pieces(file: File, encoding: str) -> Iterator[bytes]:
    if format_of(file.path) in TABLES:
        written = 1
        for line, row in table_rows(file, encoding):  # Blank lines keep each at its number.
            yield b"\n" * (line - written) + json.dumps(row).encode()
            written = line
    elif is_json_array(file):
        yield from (json.dumps(value).encode() + b"\n" for value in json_array(file))
    else:
        with unpacked(file) as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")
