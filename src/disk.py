"""What run folders and the cache need of a disk: files that appear whole, and signs of life."""

import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's entries, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def drafting(path: Path, drafts: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a path to write, in the folder `drafts`. It becomes `path` only once it is whole."""
    draft = drafts / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
        if durable:
            sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


class Heartbeat(threading.Thread):
    """Renews a file's time every few seconds, until it is closed or the process ends."""

    def __init__(self, file: Path, seconds: float) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self.file = file
        self.seconds = seconds
        self.closed = threading.Event()
        self.start()

    def run(self) -> None:
        while not self.closed.is_set():
            with suppress(OSError):
                os.utime(self.file)
            self.closed.wait(self.seconds)

    def close(self) -> None:
        self.closed.set()


class Listener:
    """Watches for heartbeats. Only a change counts, since the disk's clock may be far from ours."""

    def __init__(self) -> None:
        self.seen: dict[Path, tuple[int, float]] = {}  # each file's time, and when it first showed

    def silence(self, file: Path) -> float | None:
        """The seconds for which the file has been seen unchanged; None if it has just changed.

        Raises FileNotFoundError if it is gone.
        """
        with file.open() as opened:  # NFS answers a bare stat from its cache.
            beat = os.fstat(opened.fileno()).st_mtime_ns
        known, since = self.seen.setdefault(file, (beat, time.monotonic()))
        if beat == known:
            return time.monotonic() - since
        del self.seen[file]  # That its owner lives now says nothing of a later time.
        return None
