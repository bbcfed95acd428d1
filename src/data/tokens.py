"""A corpus as one long row of tokens: made once, by all ranks, and memory-mapped from the cache."""

import functools
import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from . import cache
from .documents import PIECE_LENGTH, Piece, read_pieces
from .files import DataError, some
from .formats.shard import File, Files, find_files

TOKEN = np.dtype("<i4")
BATCHES_IN_A_PART = 5  # at least
MOST_PARTS = 16  # of a file. Each is found by reading from the start, since gzip cannot seek.
MAPS_KEPT = 32


@dataclass(frozen=True)
class Tokens:
    """The tokens of a corpus from `start` to `stop`. A slice is a view, and reads nothing."""

    parts: list[Path]
    part_starts: np.ndarray  # and the end of the last
    checksums: list[tuple[str, str]]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, places: slice) -> "Tokens":
        span = range(self.start, self.stop)[places]
        return replace(self, start=span.start, stop=span.start + len(span))

    def read(self) -> np.ndarray:
        """These tokens, as int64."""
        tokens = np.empty(len(self), np.int64)
        done = 0
        while done < len(tokens):
            place = self.start + done
            part = int(np.searchsorted(self.part_starts, place, side="right")) - 1
            first, end = self.part_starts[part : part + 2]
            found = _mapped(self.parts[part], end - first)[place - first : self.stop - first]
            tokens[done : done + len(found)] = found
            done += len(found)
        return tokens

    def shard_checksums(self) -> list[tuple[str, str]]:
        """For checkpoints: each file, and a text that changes with its tokens."""
        return self.checksums


@functools.lru_cache(MAPS_KEPT)
def _mapped(path: Path, length: int) -> np.ndarray:
    with cache.reading(path) as file:
        return np.asarray(np.memmap(file, TOKEN, "r", shape=(length,)))


class Corpus:
    """The documents of `files`, a glob or a list. The first use reads and checks them all."""

    def __init__(self, files: Files, field: str = "text", encoding: str = "utf-8") -> None:
        self.files = [File(path) for path in find_files(files)]
        self.field = field
        self.encoding = encoding
        entries = []
        for file in self.files:
            path = cache.path_for("tokens", file.version, file.path.name, field, encoding, "digest")
            entries.append(cache.Entry(path, partial(self._count, file)))
        self.counts = list(cache.fill(entries, "Checking the text"))
        self.documents = sum(count["documents"] for count in self.counts)
        if not self.documents:
            raise DataError(
                f"{some(file.path for file in self.files)} holds no text. Name another file."
            )

    def tokenize(self, tokenizer: Any, begins: bool = True) -> Tokens:
        """By a Hugging Face tokenizer, with its end-of-text token between documents.

        Unless `begins` is false, each document begins as the tokenizer begins a text.
        """
        if tokenizer.eos_token_id is None and self.documents > 1:
            raise DataError(
                f"{tokenizer.name_or_path} has no end-of-text token to put between documents. "
                "Name a tokenizer that has an eos_token with task.tokenizer."
            )
        version = version_of(tokenizer)
        prefix = _prefix_of(tokenizer) if begins else []
        entries = []
        owners = []
        for number, (file, count) in enumerate(zip(self.files, self.counts, strict=True)):
            for batches in _parts_of(count["batches"]):
                write = partial(self._write_tokens, file, batches, tokenizer, prefix)
                # Tokens follow the text alone, so a file that is touched or moved keeps them.
                path = cache.path_for("tokens", count["digest"], version, prefix, batches)
                entries.append(cache.Entry(path, write))
                owners.append(number)
        summaries = list(cache.fill(entries, "Tokenizing the text"))
        checksums = [""] * len(self.files)
        for number, summary in zip(owners, summaries, strict=True):
            checksums[number] += f"{summary['tokens']}:{summary['checksum']:x} "
        starts = np.cumsum([0, *(summary["tokens"] for summary in summaries)])
        named = [(str(file.path), text) for file, text in zip(self.files, checksums, strict=True)]
        # The corpus's last end-of-text token is between no documents.
        return Tokens([entry.path for entry in entries], starts, named, 0, int(starts[-1]) - 1)

    def _batches(self, file: File) -> Iterator[list[Piece]]:
        """Pieces that go to the tokenizer in one call."""
        batch = []
        length = 0
        for piece in read_pieces(file, self.field, self.encoding):
            batch.append(piece)
            length += len(piece.text)
            if length >= PIECE_LENGTH:
                yield batch
                batch = []
                length = 0
        if batch:
            yield batch

    def _count(self, file: File, entry: BinaryIO) -> cache.Summary:
        digest = hashlib.sha1(usedforsecurity=False)
        ends = []
        for batch in self._batches(file):
            ends.append(sum(piece.ends_document for piece in batch))
            for text, ends_document in batch:
                digest.update(f"{len(text)} {ends_document} {text}".encode())
        return {"batches": len(ends), "documents": sum(ends), "digest": digest.hexdigest()}

    def _write_tokens(
        self, file: File, batches: range, tokenizer: Any, prefix: list[int], entry: BinaryIO
    ) -> cache.Summary:
        checksum = 0
        begins_document = True
        for number, batch in enumerate(islice(self._batches(file), batches.stop)):
            if number < batches.start:
                begins_document = batch[-1].ends_document
                continue
            texts = [piece.text for piece in batch]
            encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            tokens = []
            for piece, ids in zip(batch, encoded, strict=True):
                tokens += prefix + ids if begins_document else ids
                begins_document = piece.ends_document
                if piece.ends_document:
                    tokens.append(tokenizer.eos_token_id or 0)
            content = np.array(tokens, TOKEN).tobytes()
            checksum = zlib.crc32(content, checksum)
            entry.write(content)
        return {"tokens": entry.tell() // TOKEN.itemsize, "checksum": checksum}


def _parts_of(batches: int) -> list[range]:
    """The batches of one file, shared out so that several ranks can work on it."""
    step = max(-(-batches // MOST_PARTS), BATCHES_IN_A_PART)
    return [range(start, start + step) for start in range(0, batches, step)]


def _prefix_of(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text, such as BOS."""
    plain = tokenizer("a", add_special_tokens=False)["input_ids"]
    marked = tokenizer("a")["input_ids"]
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def version_of(tokenizer: Any) -> str:
    """Follows the tokenizer's rules and not its name, since a folder may be saved over."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        rules = repr((sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs))
    else:
        rules = backend.to_str()
    options = (type(tokenizer).__name__, tokenizer.eos_token_id, tokenizer.split_special_tokens)
    return hashlib.blake2b(f"{options}{rules}".encode()).hexdigest()
