"""Work that is done once and kept, such as an index, and shared by all who need it at that time.

The ranks of a job, and other jobs, need no process group for this: each takes the next entry that
nobody has claimed. A claim only saves work. An entry appears whole or not at all, so a kill, or a
disk that ignores locks, does no harm.
"""

import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from muster.disk import Heartbeat, Listener, drafting

from .files import DataError

log = logging.getLogger(__name__)

FORMAT = 2
LINE_SECONDS = 5.0  # between lines of progress, where there is no terminal
STALE_SECONDS = 30.0  # A claim that has not been renewed for so long belongs to a frozen process.

Summary = dict[str, Any]

_listener = Listener()

# The engine replaces these two, so that no rank times out and only one draws a bar.
long_work: Callable[[str], AbstractContextManager[Any]] = nullcontext
shows_progress: Callable[[], bool] = lambda: True  # noqa: E731


class Entry(NamedTuple):
    """A file in the cache: any bytes, then a summary as JSON, then the place of that summary."""

    path: Path
    write: Callable[[BinaryIO], Summary]  # writes the bytes, and returns the summary


def path_for(kind: str, *key: object) -> Path:
    """Where the entry lies that depends on `key`, and on nothing else."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("MUSTER_CACHE") or Path(caches, "muster")).expanduser()
    name = hashlib.blake2b(repr((FORMAT, *key)).encode(), digest_size=16).hexdigest()
    return folder.absolute() / kind / name


def fill(entries: Sequence[Entry], activity: str) -> Iterator[Summary]:
    """Writes the entries that are missing, and then yields the summaries of all, in order."""
    if missing := [entry for entry in entries if not entry.path.exists()]:
        _write_all(missing, activity)
    for entry in entries:
        if (summary := _read_summary(entry.path)) is None:
            _write_all([entry], activity)
            summary = _read_summary(entry.path)
        if summary is None:
            raise DataError(f"Cannot read {entry.path}. Set MUSTER_CACHE to another folder.")
        yield summary


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Opens an entry that `fill` has made."""
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise DataError(f"{path} has left the cache. Run the same command again.") from None


def _read_summary(path: Path) -> Summary | None:
    """None if the entry is missing or damaged."""
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(int.from_bytes(file.read(8)))
            return json.loads(file.read()[:-8])
    except (OSError, ValueError):
        return None


def _write_all(entries: Sequence[Entry], activity: str) -> None:
    total = len(entries)
    log.info(f"{activity}, once, into {entries[0].path.parent}")
    bar = tqdm(desc=activity, total=total, unit="part", disable=None if shows_progress() else True)
    done = 0
    last_line = time.monotonic()
    with long_work(activity), bar:
        while entries:
            claimed_by_others = []
            for entry in entries:
                if _try_to_write(entry):
                    done += 1
                    bar.update()
                else:
                    claimed_by_others.append(entry)
                if bar.disable and time.monotonic() - last_line > LINE_SECONDS:
                    log.info(f"{activity}: {done}/{total} parts")
                    last_line = time.monotonic()
            if entries := claimed_by_others:
                time.sleep(0.05)


def _try_to_write(entry: Entry) -> bool:
    """Returns whether the entry is now whole. If not, another process is at work on it."""
    if _read_summary(entry.path) is not None:
        return True
    drafts = entry.path.parent / "drafts"
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        with (drafts / f"{entry.path.name}.claim").open("ab") as claim:
            if not _take(claim):
                return False
            if _read_summary(entry.path) is None:
                with closing(Heartbeat(Path(claim.name), STALE_SECONDS / 10)):
                    _write(entry, drafts)
        for leftover in drafts.glob(f"*{entry.path.name}.*"):  # also those of killed processes
            leftover.unlink(missing_ok=True)
    except OSError as error:
        if _read_summary(entry.path) is None:  # Otherwise a quicker writer removed this draft.
            raise DataError(
                f"Cannot write to the cache, {entry.path.parent}: {error.strerror or error}. "
                "Set MUSTER_CACHE to a folder that you can write to, with enough space."
            ) from None
    return True


def _take(claim: BinaryIO) -> bool:
    """Whether this process should do the work. The lock ends with its holder, however that ends."""
    try:
        fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return (_listener.silence(Path(claim.name)) or 0) > STALE_SECONDS
    except OSError:
        pass  # Some network disks have no locks.
    return True


def _write(entry: Entry, drafts: Path) -> None:
    with drafting(entry.path, drafts) as draft, draft.open("wb") as file:
        summary = entry.write(file)
        file.write(json.dumps(summary).encode() + file.tell().to_bytes(8))
