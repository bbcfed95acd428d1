"""Where a rank's log records go: its file, stdout from rank 0, and stderr from any rank."""

import errno
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from muster.runs.credentials import scrub
from muster.runs.files import writing

notes = logging.getLogger("muster.rank")  # for the file alone
notes.propagate = False
notes.addHandler(logging.NullHandler())


class Outlet:
    """A stream whose reader may go away, as `head` or a terminal does. Its text is then dropped."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, scrub(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Callable[..., object], *text: str) -> None:
        try:
            action(*text)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


def outlive_readers() -> None:
    """From now on no `print` fails because nobody reads it, which is no reason to lose a run."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            setattr(sys, name, stream and Outlet(stream))


class Scrubbing(logging.Formatter):
    """Keeps the config's secrets out of the log."""

    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record))


class Terminal(logging.Handler):
    """Writes around tqdm's bar: warnings to stderr, and the rest to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        prefix = "Warning: " if warning else ""
        # A terminal that has gone away is no reason to lose a run.
        with suppress(OSError), tqdm.external_write_mode(stream, nolock=True):
            stream.write(f"{prefix}{self.format(record)}\n")
            stream.flush()


@contextmanager
def logging_to(file: Path, verbose: bool) -> Iterator[None]:
    """Sends all records to `file`. The terminal gets only warnings, unless `verbose`."""
    terminal = Terminal(logging.INFO if verbose else logging.WARNING)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        kept = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    kept.setFormatter(Scrubbing("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.raiseExceptions = False  # A full disk is reported by the write that matters.
    for name in ("httpx", "httpx2"):  # They log every request to the Hub.
        logging.getLogger(name).setLevel(logging.WARNING)
    root = logging.getLogger()
    others = root.handlers
    root.handlers = [terminal, kept]
    root.setLevel(logging.INFO)
    notes.addHandler(kept)
    try:
        yield
    finally:
        root.handlers = others
        notes.removeHandler(kept)
        with suppress(OSError):
            kept.close()
