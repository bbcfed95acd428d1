"""Each rank's side of the roll call: a thread that reports to the hub and obeys its verdict."""

import logging
import multiprocessing
import os
import re
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from .hub import ECHO_GRACE, STACK_GRACE, TICK, WARN_AFTER, beat_seconds
from .identity import Identity
from .network import Clock, Link, Message

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 6.0
_BROKEN_CONNECTION = re.compile(
    r"gloo.*(peer|closed|onnection|pipe|ocket)|NCCL|TCPStore", re.I | re.S
)


def exit_now(status: int) -> NoReturn:
    """Skips Python's own clean-up, where a broken process group or a loader can hang."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


class RollCall(threading.Thread):
    def __init__(self, me: Identity, timeout: float) -> None:
        super().__init__(name="roll call", daemon=True)
        self.me, self.timeout = me, timeout
        self.watched = threading.get_ident()
        self.link: Link | None = None

        # Plain attributes, so that marking a wait costs the training loop next to nothing.
        self.step: int | None = None
        self.stepping = False
        self.blocked: str | None = "init"
        self.counted = False  # whether `blocked` is a call that all ranks make in one order
        self.calls = 0
        self.marks = 0
        self.excuse: str | None = None
        self.issued: Callable[[], int] = lambda: 0

        self.main = f"rank 0 on {me.master_addr}"
        self.main_left_after: int | None = None
        self.main_address = ""
        self.present = threading.Event()
        self.on_verdict: list[Callable[[str], object]] = []
        self.verdict: Message | None = None
        self.concluding = threading.Lock()
        self.concluded = threading.Event()
        self.raising = threading.Event()
        self.leaving = False

    def status(self) -> Message:
        names = ("step", "stepping", "blocked", "counted", "calls", "marks", "excuse")
        return {name: getattr(self, name) for name in names} | {"issued": self.issued()}

    def attend(self, sock: socket.socket) -> None:
        """Returns once every rank has done the same."""
        link = Link(sock)
        hello = {"rank": self.me.rank, "world_size": self.me.world_size, "pid": os.getpid()}
        link.send(hello=hello | {"host": socket.gethostname()})
        self.link = link
        self.present.wait()

    def run(self) -> None:
        clock = Clock()
        heard = since = sent = 0.0
        status, answered, warned = self.status(), True, False
        while not self.leaving:
            # The link is read without a pause until the roll is complete, for a quick start.
            link = self.link
            ready = select.poll()
            if link:
                ready.register(link.sock, select.POLLIN)
            messages = link.receive() if ready.poll(1000 * TICK if link else 2) and link else []
            now = clock.tick()
            if self.leaving:
                break
            if messages is None:
                self.link = None
                if self.main_left_after is None:
                    self.obey(
                        {
                            "text": f"{self.main} died: it was killed or crashed, or its host went down."
                        }
                    )
                return self.wait_to_be_missed()
            for message in messages:
                heard, warned = now, False
                answered = answered or "main" in message
                self.hear(message)

            if (current := self.status()) != status:
                status, since = current, now
            # One beat at a time, so that a frozen hub cannot fill the socket and block this thread.
            if link and answered and now - sent >= beat_seconds(self.me.world_size):
                link.send(status=status)
                sent, answered = now, False

            # Calls to a frozen rank 0 ignore their timeouts, so this thread keeps its own clock.
            silence = now - max(heard, since) if self.blocked or self.stepping else 0
            if not link and silence > self.timeout:
                where = f"{self.me.master_addr}:{self.me.master_port}"
                self.obey(
                    {
                        "text": f"rank 0 never joined at {where} within dist.timeout ({self.timeout:g} s)."
                    }
                )
            elif silence > self.timeout + STACK_GRACE + 2:
                cause = f"it is frozen or holds the GIL, or rank {self.me.rank} is cut off from it"
                self.obey({"text": f"{self.main} has not answered for {silence:.0f} s: {cause}."})
            elif silence > WARN_AFTER and not warned:
                warned = True
                log.warning(f"Waited {silence:.0f} s for {self.main}, which does not answer.")

    def hear(self, message: Message) -> None:
        self.main = message.get("main", self.main)
        self.main_left_after = message.get("main_left", self.main_left_after)
        if "present" in message:
            self.main_address = message["present"]
            self.present.set()
        if "warning" in message and not self.quiet:
            log.warning(message["warning"])
        if "show_stack" in message and self.link:
            frame = sys._current_frames().get(self.watched)
            self.link.send(stack="".join(traceback.format_stack(frame, limit=12)).rstrip())
        if "verdict" in message:
            self.obey(message["verdict"], told=True)

    def wait_to_be_missed(self) -> None:
        """Rank 0 has left in good order. That is a fault only if this rank still needs it."""
        while not self.leaving and not self.raising.wait(TICK):
            if self.calls > (self.main_left_after or 0):
                self.obey(self.main_exited())

    def main_exited(self) -> Message:
        return {"text": f"{self.main} exited while the other ranks still needed it."}

    @property
    def quiet(self) -> bool:
        """Ranks that Muster forked share one terminal, where rank 0 speaks for all."""
        return self.me.launcher == "local" and self.me.rank != 0

    def conclude(self, verdict: Message, told: bool = False) -> None:
        with self.concluding:
            if self.verdict:
                return
            self.verdict = verdict
        if not (told and self.quiet):
            with suppress(OSError):
                os.write(2, f"\nError: {verdict['text']}\n".encode(errors="replace"))
        for callback in self.on_verdict:
            try:
                callback(verdict["text"])
            except Exception as error:
                log.warning(f"Could not record the failure: {error}")
        self.concluded.set()

    def obey(self, verdict: Message, told: bool = False) -> None:
        """Ends the process, unless its own exception is about to."""
        deadline = threading.Timer(LAST_WORDS_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()
        self.conclude(verdict, told)
        if self.raising.wait(0.3):
            deadline.cancel()
            return
        if told and self.link and self.me.rank != 0:
            # A launcher kills all ranks when one exits, and rank 0 may still be saving.
            self.link.sock.settimeout(3)
            while self.link.receive() is not None:
                pass
        exit_now(1)

    def report(self, error: BaseException) -> bool:
        """Tells every rank of an exception here. Returns whether it was the job's first fault."""
        plain = getattr(error, "plain", False)
        text = str(error) if plain else "".join(traceback.format_exception_only(error)).strip()
        echo = isinstance(error, RuntimeError) and bool(_BROKEN_CONNECTION.search(text))
        if not echo:
            self.raising.set()
        if link := self.link:
            link.send(raised=text[:4000], plain=plain, echo=echo)
        if link or echo:
            self.concluded.wait(ECHO_GRACE + 1)
        self.raising.set()
        if echo and self.main_left_after is not None:
            self.conclude(self.main_exited())
        self.conclude({"text": text, "raiser": self.me.rank})
        self.concluded.wait(LAST_WORDS_SECONDS)
        first = self.verdict is not None and self.verdict.get("raiser") == self.me.rank
        if echo and not first:
            exit_now(1)
        return first

    def leave(self) -> None:
        self.leaving = True
        if link := self.link:
            link.send(status=self.status(), bye=True)
        self.join(1)
        if link:
            # Closing with an answer unread would reset the connection, and lose the goodbye.
            with suppress(OSError):
                link.sock.shutdown(socket.SHUT_WR)
            while link.receive() is not None:
                pass
            link.sock.close()
