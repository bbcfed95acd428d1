"""Predictions, kept as they come in, so that a killed evaluation redoes next to nothing."""

import json
import logging
import os
import time
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .files import read_lines, writing

log = logging.getLogger(__name__)

NAME = "predictions.partial"
ARRAYS_NAME = "predictions.partial.bin"
SYNC_SECONDS = 5.0


class Encoded(NamedTuple):
    """The predictions of a batch or a shard."""

    text: str  # a JSON list
    arrays: bytearray  # the bytes that it refers to, if any
    digest: str = ""  # of the samples; an older journal has none


class Journal:
    """A header line, then a line for each batch in order of arrival.

    That is `[number, predictions, offset, size, checksum, digest of the samples]`. The three in the
    middle describe the batch's arrays, which go to a second file.
    With no folder it lives in memory only.
    """

    def __init__(self, folder: Path | None, weights: str | None, keep_arrays: bool = False) -> None:
        self.folder = folder
        self.weights = weights
        self.keep_arrays = keep_arrays
        self.files: dict[str, BinaryIO] = {}
        self.done: dict[int, Encoded] = {}
        self.synced = time.monotonic()

    def open(self, length: int) -> dict[int, Encoded]:
        """Each finished batch's predictions. `add` keeps this dict up to date."""
        if not self.folder:
            return self.done
        subject = {"weights": self.weights, "length": length}
        header = {"format": 3, **subject, "arrays": self.keep_arrays}
        older = {"format": 2 if self.keep_arrays else 1, **subject}
        lines = read_lines(self.folder / NAME)
        continuing = lines[:1] in ([header], [older])
        if lines and not continuing:
            log.warning("The weights or the data have changed, so evaluation starts again.")
        for name in (NAME, ARRAYS_NAME) if self.keep_arrays else (NAME,):
            with writing(self.folder / name):
                self.folder.mkdir(parents=True, exist_ok=True)
                self.files[name] = (self.folder / name).open("a+b" if continuing else "w+b")
        if continuing:
            for line in lines[1:]:
                self._recover(*line)
        first_line = "" if continuing else json.dumps(header)  # A kill may have left half a line.
        self._append(NAME, f"{first_line}\n".encode())
        return self.done

    def add(self, number: int, predictions: Encoded) -> None:
        self.done[number] = predictions
        if not self.files:
            return
        text, arrays, digest = predictions
        offset = self._append(ARRAYS_NAME, arrays) if arrays else 0
        line = f'[{number}, {text}, {offset}, {len(arrays)}, {zlib.crc32(arrays)}, "{digest}"]\n'
        self._append(NAME, line.encode())
        if time.monotonic() - self.synced > SYNC_SECONDS:
            for file in self.files.values():
                with writing(Path(file.name)):
                    os.fsync(file.fileno())
            self.synced = time.monotonic()

    def discard(self) -> None:
        for file in self.files.values():
            file.close()
            Path(file.name).unlink(missing_ok=True)

    def _recover(
        self,
        number: int,
        predictions: Any,
        offset: int = 0,
        size: int = 0,
        checksum: int = 0,
        digest: str = "",
    ) -> None:
        """Takes up a line, unless a power cut kept the line and lost its arrays."""
        arrays = bytearray()
        if size:
            self.files[ARRAYS_NAME].seek(offset)
            arrays = bytearray(self.files[ARRAYS_NAME].read(size))
        if (len(arrays), zlib.crc32(arrays)) == (size, checksum):
            self.done[number] = Encoded(json.dumps(predictions), arrays, digest)

    def _append(self, name: str, content: bytes | bytearray) -> int:
        """Returns where `content` starts."""
        file = self.files[name]
        with writing(Path(file.name)):
            offset = file.seek(0, os.SEEK_END)
            file.write(content)
            file.flush()
        return offset
