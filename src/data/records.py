"""`Records`: tar, JSON, CSV and Parquet files as one dataset that can be indexed."""

import logging
import operator
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from . import cache
from .files import DataError
from .formats.copies import plain_copies
from .formats.jsonl import JsonArray, JsonLines
from .formats.parquet import Parquet
from .formats.reading import format_of, is_json_array, wrongly_named
from .formats.shard import Chunk, File, Files, Index, Shard, find_files
from .formats.tar import Tar

log = logging.getLogger(__name__)

FORMATS: dict[str, type[Shard]] = {
    ".tar": Tar,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": JsonLines,
    ".csv": JsonLines,
    ".tsv": JsonLines,
    ".parquet": Parquet,
    ".pq": Parquet,
}
MAX_RECORD_BYTES = 256 << 20

# The chunks that are in memory at one time, and shuffled together, are the window.
WINDOW_BYTES = 128 << 20
WINDOW_RECORDS = 1 << 16
FEWEST_CHUNKS = 8
MOST_CHUNKS = 128


class Records:
    """The records of `files`, a glob or a list, in file order. `decode` makes a sample of each.

    The first use reads every file once, to index it. docs/data.md describes the formats.
    """

    def __init__(
        self,
        files: Files,
        decode: Callable[[Any], Any] | None = None,
        *,
        max_record_bytes: int = MAX_RECORD_BYTES,
        encoding: str = "utf-8",  # of CSV and TSV files
    ) -> None:
        self.decode = decode
        self.files = find_files(files)
        kinds = {file: _kind_of(file) for file in map(File, self.files)}
        copies = plain_copies(list(kinds), encoding)
        self._shards = [
            kind(file.path, max_record_bytes, copies.get(file)) for file, kind in kinds.items()
        ]
        self._checksums = [f"{shard.size}" for shard in self._shards]
        self._parts: list[tuple[int, Path]] = []  # the shard's number, and the cache entry
        self._chunks = self._read_index()  # a row each: the fields of a Chunk, and then its part
        self._starts = array("q", [0, *np.cumsum(self._chunks[:, 0])])
        self._window = self._fit_window()
        self._loaded: OrderedDict[int, tuple[Shard, Any]] = OrderedDict()
        self._loads = self._reads = 0
        self.last_index: int | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        chunk, number = self._locate(index)
        self.last_index = index
        shard, loaded = self._load(chunk)
        record = shard.record(loaded, number)
        return record if self.decode is None else self.decode(record)

    @property
    def draws_nothing(self) -> bool:
        """For the engine: whether reading a sample is sure to draw no random number."""
        return self.decode is None and type(self).__getitem__ is Records.__getitem__

    def where(self, index: int) -> str:
        """The file of a sample and its place there, for a message. It may read the whole file."""
        chunk, number = self._locate(index)
        shard, loaded = self._load(chunk)
        return f"{shard.path}, {shard.place(Chunk(*self._chunks[chunk, :-1]), loaded, number)}"

    def last_place(self) -> str:
        """For the engine: `where` the record at `last_index` is, if that can be told."""
        if self.last_index is None:
            return ""
        try:
            return self.where(self.last_index)
        except (DataError, OSError):
            part = self._chunks[self._locate(self.last_index)[0], -1]
            return str(self.files[self._parts[part][0]])

    def chunk_layout(self) -> tuple[np.ndarray, np.ndarray, int]:
        """For the sampler: each chunk's length, its shard, and how many chunks stay in memory."""
        shards = np.array([shard for shard, _ in self._parts], np.int64)
        return self._chunks[:, 0], shards[self._chunks[:, -1]], self._window

    def shard_checksums(self) -> list[tuple[str, str]]:
        """For checkpoints: each file, and a text that changes with its size or its records."""
        return list(zip(map(str, self.files), self._checksums, strict=True))

    def _read_index(self) -> np.ndarray:
        entries = []
        for number, shard in enumerate(self._shards):
            for part in range(shard.count_parts() if shard.size else 0):
                key = (type(shard).__name__, shard.version, shard.max_record_bytes, part)
                entries.append(
                    cache.Entry(cache.path_for("index", *key), partial(_index, shard, part))
                )
                self._parts.append((number, entries[-1].path))
        rows = array("q")
        warnings = []
        for part, summary in enumerate(cache.fill(entries, "Indexing the shards")):
            index = Index(**summary)
            self._checksums[self._parts[part][0]] += f" {index.checksum:x}"
            rows.extend(value for chunk in index.chunks for value in (*chunk, part))
            if index.warning:
                warnings.append(index.warning)
        if warnings and cache.shows_progress():
            log.warning(f"{warnings[0]} That holds for {len(warnings)} of the files.")
        return np.array(rows, np.int64).reshape(-1, len(Chunk._fields) + 1)

    def _fit_window(self) -> int:
        """How many chunks of the mean size make a window."""
        count = len(self._chunks)
        by_records = WINDOW_RECORDS * count // max(len(self), 1)
        by_bytes = WINDOW_BYTES * count // max(int(self._chunks[:, 1].sum()), 1)
        return max(min(by_records, by_bytes, MOST_CHUNKS), FEWEST_CHUNKS)

    def _locate(self, index: int) -> tuple[int, int]:
        """The sample's chunk, and its number in that."""
        index = operator.index(index)
        length = self._starts[-1]
        if not -length <= index < length:
            raise IndexError(f"There is no record {index} among {length}")
        index %= length
        chunk = bisect_right(self._starts, index) - 1
        return chunk, index - self._starts[chunk]

    def _load(self, chunk: int) -> tuple[Shard, Any]:
        """The chunk's shard and content, which stay in memory until a window of others has come."""
        self._reads += 1
        if held := self._loaded.get(chunk):
            self._loaded.move_to_end(chunk)
            return held
        if len(self._loaded) >= self._window:
            self._loaded.popitem(last=False)
        *fields, part = self._chunks[chunk].tolist()
        number, tables = self._parts[part]
        shard = self._shards[number]
        held = self._loaded[chunk] = (shard, shard.load(Chunk(*fields), tables))
        self._count_load(shard)
        return held

    def _count_load(self, shard: Shard) -> None:
        """Warns, once, if row groups are decoded again and again for one row each."""
        self._loads += 1
        scattered = self._loads == 3 * len(self._chunks) and self._reads < 2 * self._loads
        if scattered and isinstance(shard, Parquet) and len(self) > 100 * len(self._chunks):
            log.warning(
                f"Rows of {shard.path} are read in a scattered order, which decodes a whole row "
                "group for each. Give the engine the Records, or a Subset or ConcatDataset of "
                "them, and do the work on a sample in `decode`."
            )


def _kind_of(file: File) -> type[Shard]:
    if kind := FORMATS.get(format_of(file.path)):
        return JsonArray if is_json_array(file) else kind
    advice = "Unpack it" if file.is_compressed() else "Leave it out"
    raise DataError(
        f"{file.path} is no .tar, .jsonl, .json, .csv, .tsv or .parquet file. {advice}, or if it "
        "holds one of these formats, give it that ending."
    )


def _index(shard: Shard, part: int, tables: BinaryIO) -> cache.Summary:
    if shard.is_compressed():
        raise wrongly_named(shard.path)
    return shard.index(part, tables)._asdict()
