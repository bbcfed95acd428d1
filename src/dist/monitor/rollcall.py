"""Each rank's side of the roll call: a thread that reports to the hub and aborts on its verdict."""

import faulthandler
import logging
import multiprocessing
import os
import re
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ..identity import DistError, Identity
from . import marks, stacks
from .hub import (
    CAUSE_GRACE,
    DIED,
    EXITED,
    SILENT,
    STACK_GRACE,
    TICK,
    WARN_AFTER,
    Raised,
    heartbeat_seconds,
    notice_lost_host,
)
from .network import Clock, Link, Message

log = logging.getLogger(__name__)

EXIT_SECONDS = 6.0  # for the failure callbacks, before the process ends regardless
STDERR = 2  # sys.stderr may be redirected, or locked by a stuck thread.
_TRANSPORT_ERROR = re.compile(r"gloo|NCCL|TCPStore|Dist(Backend|Network|Store)Error")


def exit_now(status: int) -> NoReturn:
    """Skips Python's own clean-up, where a broken process group or a loader can hang."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


def exit_soon() -> None:
    """Ends the process in a few seconds, even if what it does until then blocks with the GIL."""
    faulthandler.dump_traceback_later(EXIT_SECONDS, exit=True, file=STDERR)


def print_error(text: str) -> None:
    """Prints a failure, whatever has become of `sys.stderr`."""
    with suppress(OSError):
        os.write(STDERR, f"\nError: {text}\n".encode(errors="replace"))


def warn(text: str) -> None:
    """Logs from another thread, since the log's disk may be what blocks."""
    threading.Thread(target=log.warning, args=(text,), daemon=True).start()


class RollCall(threading.Thread):
    """One rank's connection to the hub. It also watches rank 0, which the hub cannot."""

    def __init__(self, me: Identity, timeout: float) -> None:
        super().__init__(name="roll call", daemon=True)
        self.me = me
        self.timeout = timeout
        self.clock = Clock()
        self.watched = threading.get_ident()
        self.issued: Callable[[], int] = lambda: 0
        self.on_verdict: list[Callable[[str], object]] = []

        self.link: Link | None = None
        self.main = f"rank 0 on {me.master_addr}"
        self.main_left_after: int | None = None  # so many calls
        self.main_may_fall_silent = False
        self.main_address = ""
        self.token = ""  # tells this attempt's keys in the store from an earlier one's
        self.verdict: Message | None = None
        self.leaving = False

        self.linked = threading.Event()  # This rank has reached the hub.
        self.present = threading.Event()  # So have all.
        self.raising = threading.Event()  # This rank ends by an exception of its own.
        self.concluded = threading.Event()  # The verdict has been printed and recorded.
        self.concluding = threading.Lock()

    # Called by the rank itself

    def attend(self, sock: socket.socket, secret: str) -> None:
        """Joins the hub, and waits until all have. Every rank must call it."""
        notice_lost_host(sock, self.timeout)
        self.link = Link(sock)
        hello = {"rank": self.me.rank, "world_size": self.me.world_size, "pid": os.getpid()}
        self.link.send(hello=hello | {"host": socket.gethostname()}, secret=secret)
        self.linked.set()
        self.present.wait()

    def report(self, error: BaseException, bad_input: bool, scrub: Callable[[str], str]) -> bool:
        """Tells every rank of an exception here. Returns whether it was the job's first fault."""
        message_only = bad_input or isinstance(error, DistError)
        if message_only:
            text = str(error)
        else:
            text = "".join(traceback.format_exception_only(error)).strip()
        text = scrub(text)
        # A broken connection is most likely the consequence of another rank's fault.
        transport = isinstance(error, RuntimeError) and bool(_TRANSPORT_ERROR.search(text))
        if not transport:
            self.raising.set()
        if self.link and self.main_left_after is None:
            raised = Raised(text[:4000], message_only, bad_input, transport)
            self.link.send(status=self.status(), raised=raised)
            if not self.concluded.wait(CAUSE_GRACE + 2) and self.main_left_after is None:
                text += f"\n{self.main} {SILENT}"
        self.raising.set()
        if transport and self.main_left_after is not None:
            self.conclude({"text": f"{self.main} {EXITED}"})
        lost = [0] if transport else []
        self.conclude({"text": text, "raiser": self.me.rank, "bad_input": bad_input, "lost": lost})
        self.concluded.wait(EXIT_SECONDS)
        first = self.verdict is not None and self.verdict.get("raiser") == self.me.rank
        if transport and not first:  # Its traceback would only distract from the cause.
            exit_now(self.exit_status)
        return first

    def announce_long_work(self) -> None:
        """Tells the hub at once, as the next heartbeat may not come until the work is over."""
        if self.link and marks.status.has_watchdog:
            self.link.send(status=self.status())

    def give_up(self, cause: str) -> None:
        """Ends every rank, because work on this one hangs. Any thread may call it."""
        if self.link:
            self.link.send(hung=cause)
            self.concluded.wait(CAUSE_GRACE)
        if not self.verdict:
            self.abort({"text": cause, "lost": [self.me.rank]})

    @property
    def exit_status(self) -> int:
        """Of a rank that another's fault ends: 2 for bad input, else 1."""
        return 2 if self.verdict and self.verdict.get("bad_input") else 1

    def leave(self) -> None:
        """Says goodbye, so that the closing connection is not taken for a death."""
        self.leaving = True
        if self.link:
            self.link.send(status=self.status(), bye=True)
        self.join(1)
        self.issued = lambda: 0  # lets go of the process group
        if self.link:
            self.link.close()

    # On the roll call's thread

    def run(self) -> None:
        """Watches until this rank leaves or the job fails."""
        self.wait_for_main()
        if self.link:
            marks.on_long_work.append(self.announce_long_work)
            self.send_heartbeats(self.link)
            marks.on_long_work.remove(self.announce_long_work)
        # Rank 0 has left in good order. That is a fault only if this rank still needs it.
        while self.main_left_after is not None and self.active and not self.raising.wait(TICK):
            if marks.status.calls > self.main_left_after:
                self.abort({"text": f"{self.main} {EXITED}"})

    @property
    def active(self) -> bool:
        """Whether the rank has neither left nor had a verdict."""
        return not (self.leaving or self.verdict)

    def status(self) -> marks.Status:
        """What a heartbeat carries."""
        return marks.current()._replace(issued=self.issued())

    def wait_for_main(self) -> None:
        """Keeps the time while this rank tries to reach rank 0."""
        where = f"{self.me.master_addr}:{self.me.master_port}"
        warned = False
        while not self.linked.wait(TICK) and self.active:
            if self.clock.tick() > self.timeout:
                limit = f"dist.timeout ({self.timeout:g} s)"
                self.abort({"text": f"rank 0 never joined at {where} within {limit}.", "lost": [0]})
            elif self.clock.now > WARN_AFTER and not warned:
                warned = True
                warn(f"Waited {self.clock.now:.0f} s for rank 0 to join at {where}.")

    def send_heartbeats(self, link: Link) -> None:
        """Sends this rank's status and handles the hub's messages, until either side ends."""
        status = self.status()
        interval = heartbeat_seconds(self.me.world_size)
        news = self.clock.tick()  # when the hub last spoke, or this rank's status changed
        sent = -interval
        answered = True
        warned = False
        while self.active and self.main_left_after is None:
            messages = link.receive() if link.readable(min(0.4 * interval, 1)) else []
            now = self.clock.tick()
            if messages is None and self.active:
                self.abort({"text": f"{self.main} {DIED}", "lost": [0]})
            for message in messages or []:
                news = now
                warned = False
                answered = answered or "main" in message
                self.handle(link, message)
            if (current := self.status()) != status:
                news = now
                status = current
            # One at a time, so that a frozen hub cannot fill the socket and block this thread.
            if answered and now - sent >= interval:
                link.send(status=status)
                sent = now
                answered = False

            if self.main_may_fall_silent:
                news = now
            # Calls to a frozen rank 0 ignore their timeouts, so this thread keeps its own clock.
            silence = now - news if status.waiting or status.stepping else 0
            if silence > self.timeout + STACK_GRACE + interval + 2:
                cause = f"it is frozen or holds the GIL, or rank {self.me.rank} is cut off from it"
                text = f"{self.main} has not answered for {silence:.0f} s: {cause}."
                self.abort({"text": text, "lost": [0]})
            elif silence > WARN_AFTER and not warned:
                warned = True
                warn(f"Waited {silence:.0f} s for {self.main}, which does not answer.")

    def handle(self, link: Link, message: Message) -> None:
        """Acts on one message from the hub."""
        self.main = message.get("main", self.main)
        self.main_left_after = message.get("main_left", self.main_left_after)
        self.main_may_fall_silent = message.get("main_may_fall_silent", self.main_may_fall_silent)
        if "present" in message:
            self.main_address, self.token = message["present"]
            self.present.set()
        if "warning" in message and not self.quiet:
            warn(message["warning"])
        if "show_stack" in message:
            link.send(stack=stacks.describe(self.watched))
        if "verdict" in message:
            self.abort(message["verdict"], link)

    @property
    def quiet(self) -> bool:
        """Ranks that Muster forked share one terminal, where rank 0 speaks for all."""
        return self.me.launcher == "local" and self.me.rank != 0

    def abort(self, verdict: Message, hub: Link | None = None) -> None:
        """Ends the process, unless its own exception is about to."""
        exit_soon()
        self.conclude(verdict, hub)
        if not self.raising.wait(0 if verdict.get("lost") else 0.3):
            exit_now(self.exit_status)
        faulthandler.cancel_dump_traceback_later()

    def conclude(self, verdict: Message, hub: Link | None = None) -> None:
        """Prints the verdict and has it recorded, once. `hub` is the link that it came by."""
        with self.concluding:
            if self.verdict:
                return
            self.verdict = verdict
        if not (hub and self.quiet):
            print_error(verdict["text"])
        for callback in self.on_verdict:
            try:
                callback(verdict["text"])
            except Exception as error:
                log.warning(f"Could not record the failure: {error}")
        # A launcher kills all ranks when one exits, so they stay until rank 0 has got this far.
        if hub and self.me.rank == 0:
            hub.send(recorded=True)
        while hub and hub.readable(3) and hub.receive() is not None:
            pass
        self.concluded.set()
