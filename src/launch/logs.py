"""Where a rank's log records go: its file, stdout from rank 0, and stderr from any rank."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from muster.runs.files import writing

FILE_ONLY = {"file_only": True}  # as a record's `extra`


class Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        # A terminal that has gone away is no reason to lose a run.
        with suppress(OSError), tqdm.external_write_mode(stream, nolock=True):
            stream.write(f"{'Warning: ' * warning}{self.format(record)}\n")
            stream.flush()


@contextmanager
def logging_to(file: Path, talkative: bool) -> Iterator[None]:
    terminal = Terminal(logging.INFO if talkative else logging.WARNING)
    terminal.addFilter(lambda record: not hasattr(record, "file_only"))
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        kept = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    kept.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.raiseExceptions = False  # A full disk is reported by the write that matters.
    logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs every request to the Hub.
    root = logging.getLogger()
    others, root.handlers = root.handlers, [terminal, kept]
    root.setLevel(logging.INFO)
    try:
        yield
    finally:
        root.handlers = others
        with suppress(OSError):
            kept.close()
