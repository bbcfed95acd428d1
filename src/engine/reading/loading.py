"""From indices to batches, in this process or in loader workers."""

import fcntl
import gc
import os
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from muster.dist import DistError, signals
from muster.dist.garbage import gc_paused
from muster.dist.monitor import marks
from muster.engine.parts import private
from muster.engine.parts.threads import one_thread
from muster.errors import InputError

from .transfer import Parcel, pins_memory

START_METHOD = "fork" if sys.platform == "linux" else None  # None is the platform's own.


class _Fetcher(Dataset[Any]):
    def __init__(self, fetch: Callable[[Any], Any]) -> None:
        self.fetch = fetch

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.fetch(key)
        except (InputError, DistError) as error:
            return error  # DataLoader would put a traceback in its text.


def load(
    fetch: Callable[[Any], Any], keys: Iterable[Any], workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """`fetch(key)` for each key in order, worked out ahead if there are workers."""
    if not workers:
        for key in keys:
            marks.advance()
            with one_thread():
                item = fetch(key)
            yield item
        return
    loader = DataLoader(
        _Fetcher(fetch),
        batch_size=None,
        sampler=iter(keys),
        num_workers=workers,
        collate_fn=Parcel,
        pin_memory=pins_memory(device),
        worker_init_fn=partial(_start_worker, marks.progress),
        multiprocessing_context=START_METHOD,
    )
    with signals.held_back(), gc_paused():  # until `_start_worker`
        items: Any = iter(loader)
    try:
        for parcel in items:
            if isinstance(parcel.item, Exception):
                raise parcel.item
            marks.advance()
            yield parcel.item
    finally:
        # Python's exit would send them SIGTERM, and then wait for ever.
        private.kill_workers(items)


def _start_worker(progress: Any, worker: int) -> None:
    signals.die_with_parent()
    # SLURM and Ctrl-C signal the workers too, whose death would end the run before it saves.
    signals.disregard()
    marks.progress = progress  # What a worker reads is its rank's progress.
    # The parent's garbage may hold pinned memory, and a fork that frees any of that aborts.
    gc.freeze()
    gc.enable()
    # The engine divides the work. A dataset that took only "its worker's" part would lose the rest.
    private.hide_worker_info()
    _reopen_files()


def _reopen_files() -> None:
    """Gives a forked worker its own offset in each file that was open for reading."""
    for path in Path("/proc/self/fd").glob("*"):
        descriptor = int(path.name)
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor <= 2 or flags & (os.O_WRONLY | os.O_APPEND) or not path.is_file():
                continue
            own = os.open(path, flags & ~os.O_NOFOLLOW & ~os.O_TMPFILE)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)
