"""Predictions, kept as they come in, so that a killed evaluation redoes next to nothing."""

import json
import logging
import os
import time
from pathlib import Path
from typing import TextIO

from .files import read_lines, writing

log = logging.getLogger(__name__)

NAME = "predictions.partial"
SYNC_SECONDS = 5.0


class Journal:
    """A header line, then `[batch number, its predictions]` in order of arrival.

    With no folder it lives in memory only.
    """

    def __init__(self, folder: Path | None, weights: str | None) -> None:
        self.path = folder and folder / NAME
        self.weights = weights
        self.file: TextIO | None = None
        self.done: dict[int, str] = {}
        self.synced = time.monotonic()

    def open(self, length: int) -> dict[int, str]:
        """Each finished batch's predictions as JSON. `add` keeps this dict up to date."""
        if not self.path:
            return self.done
        header = {"format": 1, "weights": self.weights, "length": length}
        lines = read_lines(self.path)
        if lines[:1] == [header]:
            self.done.update({number: json.dumps(batch) for number, batch in lines[1:]})
            log.info(f"Continuing after {len(self.done)} finished batches")
        elif lines:
            log.warning("The weights or the data have changed, so evaluation starts again.")
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self.path.open("a" if self.done else "w", buffering=1)
        self._append("" if self.done else json.dumps(header))  # A kill may have left half a line.
        return self.done

    def add(self, number: int, predictions: str) -> None:
        self._append(f"[{number}, {predictions}]")
        self.done[number] = predictions

    def _append(self, line: str) -> None:
        if self.path and self.file:
            with writing(self.path):
                self.file.write(line + "\n")
                if time.monotonic() - self.synced > SYNC_SECONDS:
                    os.fsync(self.file.fileno())
                    self.synced = time.monotonic()

    def discard(self) -> None:
        if self.path and self.file:
            self.file.close()
            self.path.unlink(missing_ok=True)
