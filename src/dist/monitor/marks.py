"""What this rank is doing, for the roll call and the watchdog. A mark costs a few microseconds."""

import ctypes
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

REMIND_MINUTES = 2.0  # of long work


class Status(NamedTuple):
    """Replaced whole, so that the roll call's thread never sees half a change."""

    gpu: str = ""  # as CUDA_VISIBLE_DEVICES names it
    step: int | None = None
    stepping: bool = False
    long_work: str = ""  # work at hand that may outlast the timeout
    waiting: str = ""  # where it waits for other ranks
    waits: int = 0  # tells one wait from the next
    call: str = ""  # the latest of the calls that all ranks make in one order
    calls: int = 0
    issued: int = 0  # collectives on torch's default group
    progress: int = 0  # calls of `advance`
    has_watchdog: bool = False  # Its work shows progress, so a status that stays is a hang.

    @property
    def may_fall_silent(self) -> bool:
        """Long work may hold the GIL. Should the rank freeze instead, its supervisor ends it."""
        return bool(self.long_work) and self.has_watchdog


@dataclass(eq=False)
class Watch:
    """A piece of `watched` work."""

    what: str
    progress: int = 0


status = Status()
progress = ctypes.c_uint64()  # The watchdog puts one here that child processes share.
watches: dict[int, Watch] = {}  # by thread
on_place: Callable[[str], object] | None = None  # hears where the rank is, such as `step 7`
on_long_work: list[Callable[[], object]] = []  # hear at once that it begins or ends


def mark(**changes: Any) -> None:
    """Changes fields of this rank's status."""
    global status
    status = status._replace(**changes)


def current() -> Status:
    """The status with its count of progress."""
    return status._replace(progress=progress.value)


def advance(place: str = "") -> None:
    """Says that the work at hand has made progress, which starts `dist.timeout` afresh.

    `place`, such as `batch 7`, tells `dist.retries` whether a failure has come back.
    """
    if place and on_place:
        on_place(place if status.step is None else f"{place} after step {status.step}")
    if watch := watches.get(threading.get_ident()):
        watch.progress += 1
        if threading.current_thread() is not threading.main_thread():
            return  # The rank itself may be stuck meanwhile.
    progress.value += 1


@contextmanager
def watched(what: str) -> Iterator[None]:
    """Gives this thread's work a clock of its own, which only its own `advance` starts afresh."""
    thread = threading.get_ident()
    outer = watches.get(thread)
    watches[thread] = Watch(what)
    try:
        yield
    finally:
        if outer:
            watches[thread] = outer
        else:
            del watches[thread]


@contextmanager
def waiting(place: str, counted: bool = False) -> Iterator[None]:
    """Marks a wait for other ranks, which `dist.timeout` limits.

    `counted` says that every rank makes this call, in the same order among such calls.
    """
    outer = status.waiting
    call = place if counted else status.call
    mark(waiting=place, waits=status.waits + 1, call=call, calls=status.calls + counted)
    try:
        yield
    finally:
        mark(waiting=outer)


def wait_from_now(place: str) -> None:
    """Like a counted `waiting` that lasts until the next such call, or until it is unmarked."""
    mark(waiting=place, waits=status.waits + 1, call=place, calls=status.calls + 1)


@contextmanager
def long_work(what: str) -> Iterator[None]:
    """Declares work that no timeout cuts short. It says every few minutes that it still goes on."""
    outer = status.long_work
    over = threading.Event()
    if not outer:
        threading.Thread(target=_remind, args=(over,), name="long work", daemon=True).start()
    _mark_long_work(what)
    try:
        yield
    finally:
        over.set()
        _mark_long_work(outer)
        advance()


def _mark_long_work(what: str) -> None:
    mark(long_work=what)
    for listener in list(on_long_work):  # What comes next may hold the GIL.
        listener()


os.register_at_fork(after_in_child=on_long_work.clear)  # They speak for the parent.


def _remind(over: threading.Event) -> None:
    for count in itertools.count(1):
        if over.wait(60 * REMIND_MINUTES):
            return
        log.warning(f"Still going after {count * REMIND_MINUTES:g} minutes: {status.long_work}.")


def set_step(step: int, stepping: bool = False) -> None:
    """Gives the step to name in a failure.

    `stepping` says that the rank may wait for others at any point, as under FSDP or on a GPU.
    """
    mark(step=step, stepping=stepping)
    if on_place:
        on_place(f"step {step + 1}" if stepping else f"the end of step {step}")
