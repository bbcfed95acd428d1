"""A thread in each rank that ends it when its work makes no progress, though no rank waits for it.

It times `watched` work, and the main thread of a rank that has no roll call. With a roll call the
hub times the main threads, since only it knows who waits for whom. supervisor.py times this thread.
"""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .. import signals
from ..identity import Identity
from . import marks, stacks, supervisor
from .hub import IF_NO_HANG, WARN_AFTER, name_member
from .network import Clock
from .rollcall import warn

BEAT_SECONDS = 0.25


@dataclass
class Stall:
    """How long some work has shown the same `state`."""

    state: object
    since: float
    warned: bool = False


class Watchdog(threading.Thread):
    """A context manager. `give_up(cause)` must end the process.

    `command` is the pid of the process that a user would suspend. `recorder` is a command that
    records a cause, given as its last word, for a rank that cannot.
    """

    def __init__(
        self,
        me: Identity,
        timeout: float,
        give_up: Callable[[str], object],
        command: int,
        recorder: Sequence[str] = (),
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.me = me
        self.timeout = timeout
        self.give_up = give_up
        self.command = command
        self.recorder = recorder
        self.main_thread = threading.get_ident()
        self.pid = os.getpid()
        self.host = socket.gethostname()
        self.stalls: dict[object, Stall] = {}
        self.modules = 0
        self.over = threading.Event()
        self.beating = threading.Lock()

    def __enter__(self) -> "Watchdog":
        shared: Any = multiprocessing.RawValue(ctypes.c_uint64)
        marks.progress = shared
        stacks.pipe, self.stacks_out = os.pipe()
        faulthandler.register(supervisor.DUMP_SIGNAL, self.stacks_out)
        self.start_supervisor(stacks.pipe)
        marks.on_long_work.append(self.send_heartbeat)
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        marks.on_long_work.remove(self.send_heartbeat)
        self.over.set()
        self.join()
        self.supervisor.kill()
        self.supervisor.wait()
        faulthandler.unregister(supervisor.DUMP_SIGNAL)
        for descriptor in (self.heartbeats, self.stacks_out, stacks.pipe):
            os.close(descriptor)  # type: ignore[arg-type]
        stacks.pipe = None

    def start_supervisor(self, pipe: int) -> None:
        """Starts the process that watches this thread. It never gets a stop signal."""
        orders = {
            "pid": self.pid,
            "who": self.who(),
            "command": self.command,
            "timeout": self.timeout,
            "warn_after": WARN_AFTER,
            "remind_after": 60 * marks.REMIND_MINUTES,
            "has_peers": self.me.world_size > 1,
            "pipe": pipe,
            "recorder": list(self.recorder),
        }
        its_stdin, self.heartbeats = os.pipe()
        os.set_blocking(self.heartbeats, False)
        with signals.held_back():
            self.supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, json.dumps(orders)],
                stdin=its_stdin,
                stdout=subprocess.DEVNULL,
                pass_fds=[pipe],
            )
        os.close(its_stdin)

    def who(self) -> str:
        """This rank, as messages name it."""
        return name_member(self.me.rank, self.host, self.pid, marks.status.step)

    def send_heartbeat(self) -> None:
        """Tells the supervisor that this rank's threads run, and of any long work."""
        with self.beating, suppress(OSError):
            line = json.dumps([self.who(), marks.status.long_work[:200]])
            os.write(self.heartbeats, f"{line}\n".encode())

    def run(self) -> None:
        """Looks at all the work a few times a second."""
        clock = Clock()
        while not self.over.wait(BEAT_SECONDS):
            now = clock.tick()
            self.send_heartbeat()
            self.notice_unmarked_progress()
            watches = dict(marks.watches)
            current = {None, *watches.values()}
            self.stalls = {work: stall for work, stall in self.stalls.items() if work in current}
            for thread, watch in watches.items():
                self.check(watch, watch.progress, thread, now)
            if self.me.launcher == "single":
                status = marks.current()
                self.check(None, now if status.long_work else status, self.main_thread, now)

    def notice_unmarked_progress(self) -> None:
        """Imports from a slow disk are progress, and so is a person's time in a debugger."""
        if len(sys.modules) != self.modules or stacks.is_in_debugger(self.main_thread):
            self.modules = len(sys.modules)
            marks.advance()

    def check(self, watch: marks.Watch | None, state: object, thread: int, now: float) -> None:
        """Warns of work whose state stays the same, and ends the rank after the timeout."""
        stall = self.stalls.get(watch)
        if stall is None or stall.state != state:
            self.stalls[watch] = Stall(state, now)
            return
        seconds = now - stall.since
        work = f" in {watch.what}" if watch else ""
        text = f"{self.who()} has made no progress{work} for {seconds:.0f} s"
        if seconds > self.timeout:
            hint = "The disk may not answer." if watch else IF_NO_HANG
            text += f"; dist.timeout is {self.timeout:g} s. {hint}"
            self.give_up(f"{text}\nIt is stuck here:\n{stacks.describe(thread)}")
        elif seconds > WARN_AFTER and not stall.warned:
            stall.warned = True
            warn(f"{text}.")
