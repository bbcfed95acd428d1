"""Rank 0's side of the roll call: hears every rank, and decides who is at fault.

Slow is not dead. Only a connection that closes means death; silence counts once a rank has
waited for the timeout.
"""

import secrets
import selectors
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .identity import is_loopback
from .marks import Status
from .network import Clock, Link, Message, local_address, private

TICK = 0.1
WARN_AFTER = 60.0
ECHO_GRACE = 2.0  # A broken connection is the echo of a fault elsewhere; wait for the real one.
STACK_GRACE = 1.0
DIED = "died: it was killed or crashed, or its host went down."
EXITED = "exited while the other ranks still needed it."
SILENT = "does not answer: it is frozen, cut off or holds the GIL."


def beat_seconds(world_size: int) -> float:
    """The hub hears at most about 500 beats a second."""
    return max(0.25, world_size / 500)


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:32]) + more


@dataclass(eq=False)
class Member:
    link: Link
    rank: int
    host: str
    pid: int
    heard: float
    since: float  # when its status last changed
    status: Status = field(default_factory=Status)
    stack: str = ""
    left: bool = False

    def __str__(self) -> str:
        step = "" if self.status.step is None else f", last step {self.status.step}"
        return f"rank {self.rank} on {self.host} (pid {self.pid}{step})"

    @property
    def position(self) -> tuple[int, int]:
        return self.status.calls, self.status.issued


def first_few(members: list[Member]) -> list[Member]:
    return sorted(members, key=lambda member: member.rank)[:8]


@dataclass
class Charge:
    """A verdict in the making, for which the suspects may send their stacks until it is due."""

    due: float
    text: str
    suspects: list[Member]
    raiser: int | None = None

    def __post_init__(self) -> None:
        self.suspects = first_few(self.suspects)
        for member in self.suspects:
            member.stack = ""
            member.link.send(show_stack=True)

    def __str__(self) -> str:
        states = [
            f"{member} is stuck here:\n{member.stack}" if member.stack else f"{member} {SILENT}"
            for member in self.suspects
        ]
        return "\n".join([self.text, *states])


class Hub(threading.Thread):
    def __init__(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        super().__init__(name="roll call hub", daemon=True)
        self.listener, self.world_size, self.timeout = private(listener), world_size, timeout
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.members: dict[int, Member] = {}
        self.clock = Clock()
        self.verdict: Message | None = None
        self.echo: Charge | None = None
        self.overdue: Charge | None = None
        self.excused_until = 0.0
        self.warned_of = -1.0  # the start of a wait
        self.closing = False

    # Listening

    def run(self) -> None:
        try:
            self.serve()
        except Exception as error:  # such as too many open files
            self.decide(f"The roll call failed on rank 0: {error!r}")
        for key in list(self.selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self.selector.close()

    def serve(self) -> None:
        judged = 0.0
        while not self.closing:
            ready = self.selector.select(TICK)
            now = self.clock.tick()
            for key, _ in ready:
                if key.fileobj is self.listener:
                    link = Link(self.listener.accept()[0])
                    self.selector.register(link.sock, selectors.EVENT_READ, (link, None))
                else:
                    self.read(*key.data)
            if now - judged >= 2 * TICK and not self.verdict:
                judged = now
                self.judge(now)

    def read(self, link: Link, member: Member | None) -> None:
        messages = link.receive()
        if messages is None:
            self.selector.unregister(link.sock)
            link.sock.close()
            if member and not member.left:
                self.decide(f"{member} {DIED}")
        for message in messages or []:
            if member:
                self.hear(member, message)
            elif "hello" in message:
                member = self.admit(link, **message["hello"])

    def admit(self, link: Link, rank: int, world_size: int, host: str, pid: int) -> Member | None:
        member = Member(link, rank, host, pid, self.clock.now, self.clock.now)
        if rank in self.members:
            text = f"{member} found its place taken by {self.members[rank]}."
            link.send(verdict={"text": f"{text} Give each job its own MASTER_PORT."})
            return None
        self.members[rank] = member
        self.selector.modify(link.sock, selectors.EVENT_READ, (link, member))
        if self.verdict:
            link.send(verdict=self.verdict)
        elif world_size != self.world_size:
            self.decide(f"{member} has world size {world_size}, but rank 0 has {self.world_size}.")
        elif len(self.members) == self.world_size:
            reached_at = [local_address(m.link.sock) for m in self.members.values()]
            self.tell_all(present=[min(reached_at, key=is_loopback), secrets.token_hex(8)])
        return member

    def hear(self, member: Member, message: Message) -> None:
        now = member.heard = self.clock.now
        if "status" in message:
            if (status := Status(*message["status"])) != member.status:
                member.status, member.since = status, now
            if status.excuse:
                self.excused_until = now
            member.link.send(main=str(self.members.get(0, "rank 0")))
        if "stack" in message:
            member.stack = message["stack"]
        if "raised" in message:
            self.hear_error(member, message["raised"], message["plain"], message["echo"])
        if "bye" in message:
            member.left = True
            if member.rank == 0:
                self.tell_all(main_left=member.status.calls)
                self.closing = True
        if "recorded" in message:
            self.closing = True

    def hear_error(self, member: Member, error: str, plain: bool, echo: bool) -> None:
        text = f"{error} [{member}]" if plain else f"{member} raised {error}"
        if not echo:
            self.decide(text, member.rank)
        elif not self.echo:
            # torch's own timeout does not say whom it waited for.
            behind = [m for m in self.staying() if m.position < member.position]
            suspects = (self.silent() or behind) if "timed out" in error.lower() else []
            self.echo = Charge(self.clock.now + ECHO_GRACE, text, suspects, member.rank)

    # Judging

    def judge(self, now: float) -> None:
        if len(self.members) < self.world_size:
            self.judge_joining(now)
        else:
            self.judge_calls(now)
            self.judge_waits(now)
        if self.echo and now > self.echo.due:
            for member in self.members.values():
                if member.left:
                    self.decide(f"{member} {EXITED}")
            self.decide(str(self.echo), self.echo.raiser)

    def judge_joining(self, now: float) -> None:
        missing = name_ranks(set(range(self.world_size)) - set(self.members))
        if now > self.timeout:
            self.decide(f"{missing} never joined within dist.timeout ({self.timeout:g} s).")
        elif now > WARN_AFTER:
            self.warn(0.0, f"Waited {now:.0f} s for {missing} to join.")

    def judge_calls(self, now: float) -> None:
        calling = [m for m in self.staying() if m.status.call == m.status.waiting != ""]
        latest = max((m.status.calls for m in calling), default=0)
        for member in self.members.values():
            if member.left and member.status.calls < latest:
                self.decide(f"{member} {EXITED}")
        # Calls that travel in different groups would wait for each other instead of failing.
        calls = {m.status.call: m for m in calling if m.status.calls == latest}
        if len(calls) > 1 and now - max(m.since for m in calls.values()) > 1:
            places = "; ".join(f"{member} is in {call}" for call, member in calls.items())
            self.decide(f"Ranks call different collectives: {places}.")

    def judge_waits(self, now: float) -> None:
        start, place, suspects = self.longest_wait()
        start = max(start, self.excused_until)
        waited = f"Waited {now - start:.0f} s in {place} for"
        if now - start < self.timeout or not suspects:
            self.overdue = None
            if now - start > WARN_AFTER:
                named = ", ".join(map(str, first_few(suspects)))
                self.warn(start, f"{waited} {named or 'any rank to finish it'}.")
        elif not self.overdue:
            named = name_ranks(member.rank for member in suspects)
            text = f"{waited} {named}; dist.timeout is {self.timeout:g} s."
            self.overdue = Charge(now + STACK_GRACE, text, suspects)
        elif now > self.overdue.due:
            self.decide(str(self.overdue))

    def longest_wait(self) -> tuple[float, str, list[Member]]:
        """Since when, where, and for whom. A silent rank's status is too old to count as a wait."""
        silent = self.silent()
        awake = {*self.staying()} - {*silent}
        front = max((m.position for m in awake), default=(0, 0))
        behind = [m for m in awake if m.position < front]
        if waiters := [m for m in awake if m.status.waiting]:
            first = min(waiters, key=lambda m: m.since)
            busy = [m for m in awake if not m.status.waiting]
            late = [m for m in behind if not m.status.waiting]
            return first.since, first.status.waiting, silent or late or busy or behind or waiters
        # Within a step, a rank may be in one of torch's collectives without saying so.
        ahead = [m.since for m in awake if m.status.stepping and m.position == front]
        start = min(ahead, default=self.clock.now)
        start = max(start, min((m.heard for m in silent), default=0))
        return start, "a training step", silent or behind

    def staying(self) -> list[Member]:
        return [member for member in self.members.values() if not member.left]

    def silent(self) -> list[Member]:
        long_ago = self.clock.now - 1 - 2 * beat_seconds(self.world_size)
        return [member for member in self.staying() if member.heard < long_ago]

    # Telling

    def warn(self, wait: float, text: str) -> None:
        if wait != self.warned_of:
            self.warned_of = wait
            self.tell_all(warning=text)

    def decide(self, text: str, raiser: int | None = None) -> None:
        """The first verdict stands: what follows it is its consequence."""
        if not self.verdict:
            self.verdict = {"text": text, "raiser": raiser}
            self.tell_all(verdict=self.verdict)

    def tell_all(self, **message: Any) -> None:
        for member in self.members.values():
            member.link.send(**message)
