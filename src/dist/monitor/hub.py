"""Rank 0's side of the roll call: hears every rank, and decides who is at fault.

Slow is not dead. Only a connection that closes means death; silence counts once a rank has
waited for the timeout.
"""

import secrets
import selectors
import socket
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..identity import is_loopback
from . import marks
from .marks import Status
from .network import Clock, Link, Message, local_address, private

TICK = 0.1
WARN_AFTER = 60.0
CAUSE_GRACE = 2.0  # A broken connection follows from a fault elsewhere; wait to hear of that.
STACK_GRACE = 1.0  # for stuck ranks to send their stacks
LOST_HOST_GRACE = 7.0  # for a verdict that says more than a broken connection does
DIED = "died: it was killed or crashed, or its host went down."
EXITED = "exited while the other ranks still needed it."
SILENT = "does not answer: it is frozen, cut off or holds the GIL."
IF_NO_HANG = "If the work is only slow, raise that, or put it in `with dist.long_work(name):`."
NO_BLAME = (
    "No rank waits for another that is behind, so none is to blame: all are stuck in their own "
    "work, or a device or the link between them does not answer."
)


def heartbeat_seconds(world_size: int) -> float:
    """The hub hears at most about 500 heartbeats a second."""
    return max(0.25, world_size / 500)


def notice_lost_host(sock: socket.socket, timeout: float) -> None:
    """Has the connection break soon after the timeout, once the other end's kernel is silent."""
    if sys.platform == "linux":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        milliseconds = min(1000 * (timeout + LOST_HOST_GRACE), 2**31 - 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(milliseconds))


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1, rank 3`, cut short after 32."""
    ranks = sorted(ranks)
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:32]) + more


def name_member(rank: int, host: str, pid: int, step: int | None) -> str:
    """`rank 1 on node7 (pid 7234, last step 40)`."""
    last_step = "" if step is None else f", last step {step}"
    return f"rank {rank} on {host} (pid {pid}{last_step})"


class Raised(NamedTuple):
    """A rank's report of its own exception."""

    text: str
    message_only: bool  # The text is a whole message, with no exception's name before it.
    bad_input: bool
    transport: bool  # It comes from gloo, NCCL or the store.


class Wait(NamedTuple):
    since: float
    place: str  # empty if no rank is known to wait
    suspects: "list[Member]"  # the ranks that are waited for


@dataclass(eq=False)
class Member:
    """What the hub knows of one rank."""

    link: Link
    rank: int
    host: str
    pid: int
    heard: float  # when its last message came
    since: float  # when its status last changed
    status: Status = field(default_factory=Status)
    stack: str = ""
    left: bool = False

    def __str__(self) -> str:
        return name_member(self.rank, self.host, self.pid, self.status.step)

    @property
    def position(self) -> tuple[int, int]:
        """How far it has come: Muster's collectives, then torch's."""
        return self.status.calls, self.status.issued

    @property
    def in_collective(self) -> bool:
        """Whether it waits in a call that every rank must make."""
        return bool(self.status.waiting) and self.status.waiting == self.status.call


def first_few(members: list[Member]) -> list[Member]:
    """As many of the lowest ranks as a message has room for."""
    return sorted(members, key=lambda member: member.rank)[:8]


@dataclass
class PendingVerdict:
    """Asks the suspects for their stacks, which they may send until it is `due`."""

    due: float
    text: str
    suspects: list[Member]
    raiser: int | None = None

    def __post_init__(self) -> None:
        self.suspects = first_few(self.suspects)
        for member in self.suspects:
            member.stack = ""
            member.link.send(show_stack=True)

    @property
    def ranks(self) -> list[int]:
        """The suspects' numbers."""
        return [member.rank for member in self.suspects]

    def __str__(self) -> str:
        lines = [self.text]
        shown = set()
        for member in self.suspects:
            if not member.stack:
                lines.append(f"{member} {SILENT}")
            elif member.stack in shown:
                lines.append(f"{member} is stuck in the same place.")
            else:
                lines.append(f"{member} is stuck here:\n{member.stack}")
                shown.add(member.stack)
        return "\n".join(lines)


class Hub(threading.Thread):
    """A watchdog thread. Its verdict, the job's first fault, ends every rank."""

    def __init__(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        super().__init__(name="roll call hub", daemon=True)
        self.listener = private(listener)
        self.world_size = world_size
        self.timeout = timeout
        self.secret = secrets.token_hex(16)  # Only those who have found the store know it.
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.members: dict[int, Member] = {}
        self.clock = Clock()
        self.verdict: Message | None = None
        self.transport_error: PendingVerdict | None = None
        self.overdue: PendingVerdict | None = None
        self.long_work_seen = 0.0  # No wait counts from before this.
        self.warned_of = -1.0  # the start of a wait
        self.closing = False

    # Listening

    def run(self) -> None:
        """Serves until rank 0 is done, and then closes every connection."""
        marks.on_long_work.append(self.announce_long_work)
        try:
            self.serve()
        except Exception as error:  # such as too many open files
            self.decide(f"The roll call failed on rank 0: {error!r}")
        marks.on_long_work.remove(self.announce_long_work)
        for key in list(self.selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self.selector.close()

    def serve(self) -> None:
        """Accepts ranks, reads their messages, and looks for faults five times a second."""
        checked = 0.0
        while not self.closing:
            ready = self.selector.select(TICK)
            now = self.clock.tick()
            for key, _ in ready:
                if key.fileobj is self.listener:
                    link = Link(self.listener.accept()[0])
                    notice_lost_host(link.sock, self.timeout)
                    self.selector.register(link.sock, selectors.EVENT_READ, (link, None))
                else:
                    self.read(*key.data)
            if now - checked >= 2 * TICK and not self.verdict:
                checked = now
                self.check(now)

    def read(self, link: Link, member: Member | None) -> None:
        """Handles what has arrived on a link. One that closes with no goodbye is a death."""
        messages = link.receive()
        if not member and messages and messages[0].get("secret") != self.secret:
            messages = None
        if messages is None:
            self.selector.unregister(link.sock)
            link.sock.close()
            if member and not member.left:
                # NCCL's watchdog answers a failing GPU by aborting the process.
                gpu = member.status.gpu and f" It used GPU {member.status.gpu} on {member.host}."
                self.decide(f"{member} {DIED}{gpu}", lost=[member.rank])
        for message in messages or []:
            if member:
                self.handle(member, message)
            elif message.get("secret") == self.secret:
                member = self.admit(link, **message["hello"])

    def admit(self, link: Link, rank: int, world_size: int, host: str, pid: int) -> Member | None:
        """Takes a new rank in. After the last, tells all that they are present."""
        member = Member(link, rank, host, pid, self.clock.now, self.clock.now)
        if rank in self.members or len(self.members) == self.world_size:
            holder = self.members.get(rank, "another job")
            text = f"{member} found its place taken by {holder}."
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
            self.broadcast(present=[min(reached_at, key=is_loopback), secrets.token_hex(8)])
        return member

    def handle(self, member: Member, message: Message) -> None:
        """Notes a rank's heartbeat, stack, exception or goodbye."""
        now = member.heard = self.clock.now
        if "status" in message:
            if (status := Status(*message["status"])) != member.status:
                member.status = status
                member.since = now
            if status.long_work:
                self.long_work_seen = now
            member.link.send(main=str(self.members.get(0, "rank 0")))
        if "stack" in message:
            member.stack = message["stack"]
        if "raised" in message:
            self.handle_error(member, Raised(*message["raised"]))
        if "hung" in message:
            self.decide(message["hung"], lost=[member.rank])
        if "bye" in message:
            member.left = True
            if member.rank == 0:
                self.broadcast(main_left=member.status.calls)
                self.closing = True
        if "recorded" in message:
            self.closing = True

    def handle_error(self, member: Member, raised: Raised) -> None:
        """An exception is the verdict at once, unless it may only follow from another fault."""
        if raised.message_only:
            text = f"{raised.text} [{member}]"
        else:
            text = f"{member} raised {raised.text}"
        if not raised.transport:
            self.decide(text, member.rank, raised.bad_input)
        elif not self.transport_error:
            suspects = []
            if "timed out" in raised.text.lower():  # torch does not say whom it waited for.
                behind = [other for other in self.staying() if other.position < member.position]
                suspects = self.silent() or behind
            due = self.clock.now + CAUSE_GRACE
            self.transport_error = PendingVerdict(due, text, suspects, member.rank)

    # Looking for faults

    def check(self, now: float) -> None:
        """Looks for every kind of fault that no single message shows."""
        if len(self.members) < self.world_size:
            self.check_joining(now)
        else:
            self.check_collectives(now)
            self.check_timeout(now)
        if self.transport_error and now > self.transport_error.due:
            for member in self.members.values():
                if member.left:
                    self.decide(f"{member} {EXITED}")
            error = self.transport_error
            self.decide(str(error), error.raiser, lost=error.ranks or [error.raiser or 0])

    def check_joining(self, now: float) -> None:
        """Warns of ranks that have not joined, and gives them up after the timeout."""
        absent = sorted(set(range(self.world_size)) - set(self.members))
        missing = name_ranks(absent)
        if now > self.timeout:
            text = f"{missing} never joined within dist.timeout ({self.timeout:g} s)."
            self.decide(text, lost=absent)
        elif now > WARN_AFTER:
            self.warn(0.0, f"Waited {now:.0f} s for {missing} to join.")

    def check_collectives(self, now: float) -> None:
        """Finds a rank that left before a collective, and ranks that are in different ones."""
        calling = [member for member in self.staying() if member.in_collective]
        latest = max((member.status.calls for member in calling), default=0)
        for member in self.members.values():
            if member.left and member.status.calls < latest:
                self.decide(f"{member} {EXITED}")

        # Calls that travel in different groups would wait for each other instead of failing.
        calls = {member.status.call: member for member in calling if member.status.calls == latest}
        if len(calls) < 2:
            return
        last_change = max(member.since for member in calls.values())
        if now - last_change > 1:
            places = "; ".join(f"{member} is in {call}" for call, member in calls.items())
            self.decide(f"Ranks call different collectives: {places}.")

    def check_timeout(self, now: float) -> None:
        """Warns of a long wait. Past the timeout, asks for stacks and then ends the job."""
        wait = self.longest_wait()
        # A rank that is waited for may take as long as it makes progress.
        start = max(wait.since, self.long_work_seen, *(member.since for member in wait.suspects))
        if at_long_work := [member for member in self.staying() if member.status.may_fall_silent]:
            start = self.long_work_seen = now
            # The work may need a rank that is silent for no reason, as a sharded save does.
            if silent := [member for member in self.silent() if member not in at_long_work]:
                start = min(member.heard for member in silent)
                wait = Wait(start, at_long_work[0].status.long_work, silent)
        seconds = now - start
        all_stuck = len(wait.suspects) == len(self.staying()) and not self.silent()
        if all_stuck or not wait.place:
            place = f" in {wait.place}" if wait.place else ""
            warning = text = f"No rank has made progress{place} for {seconds:.0f} s"
        else:
            waited = f"Waited {seconds:.0f} s in {wait.place} for"
            named = ", ".join(map(str, first_few(wait.suspects)))
            warning = f"{waited} {named or 'any rank to finish it'}"
            text = f"{waited} {name_ranks(member.rank for member in wait.suspects)}"

        if seconds < self.timeout or not wait.suspects:
            self.overdue = None
            if seconds > WARN_AFTER:
                self.warn(start, f"{warning}.")
        elif not self.overdue:
            text += f"; dist.timeout is {self.timeout:g} s."
            if not wait.place:
                text += f" {IF_NO_HANG}"
            if all_stuck and self.world_size > 1:
                text += f"\n{NO_BLAME}"
            self.overdue = PendingVerdict(now + STACK_GRACE, text, wait.suspects)
        elif now > self.overdue.due:
            self.decide(str(self.overdue), lost=self.overdue.ranks)

    def longest_wait(self) -> Wait:
        """The wait that began first. A silent rank's status is too old to count as one."""
        silent = self.silent()
        awake = {*self.staying()} - {*silent}
        front = max((member.position for member in awake), default=(0, 0))
        behind = [member for member in awake if member.position < front]

        if waiting := [member for member in awake if member.status.waiting]:
            first = min(waiting, key=lambda member: member.since)
            working = [member for member in awake if not member.status.waiting]
            working_behind = [member for member in behind if not member.status.waiting]
            # The likeliest culprits that there are
            suspects = silent or working_behind or working or behind or waiting
            return Wait(first.since, first.status.waiting, suspects)

        # Within a step, a rank may be in one of torch's collectives without saying so.
        ahead = [member for member in awake if member.status.stepping and member.position == front]
        has_culprit = ahead and (silent or behind)
        if not has_culprit and awake and all(member.status.has_watchdog for member in awake):
            return Wait(0, "", self.staying())
        since = min((member.since for member in ahead), default=self.clock.now)
        fell_silent = min((member.heard for member in silent), default=0)
        return Wait(max(since, fell_silent), "a training step", silent or behind)

    def staying(self) -> list[Member]:
        """The ranks that have not left in good order."""
        return [member for member in self.members.values() if not member.left]

    def silent(self) -> list[Member]:
        """The ranks whose heartbeats are overdue."""
        long_ago = self.clock.now - 1 - 2 * heartbeat_seconds(self.world_size)
        return [member for member in self.staying() if member.heard < long_ago]

    # Telling

    def announce_long_work(self) -> None:
        """Rank 0's main thread calls it, as this one may not run again until the work is over."""
        self.broadcast(main_may_fall_silent=marks.status.may_fall_silent)

    def warn(self, wait: float, text: str) -> None:
        """Sends one warning for each wait, which is known by its start."""
        if wait != self.warned_of:
            self.warned_of = wait
            self.broadcast(warning=text)

    def decide(
        self,
        text: str,
        raiser: int | None = None,
        bad_input: bool = False,
        lost: Sequence[int] = (),
    ) -> None:
        """Sends the verdict to every rank. The first stands: what follows is its consequence.

        `lost` has the ranks that died or hung, if that is the fault.
        """
        if not self.verdict:
            self.verdict = {"text": text, "raiser": raiser, "bad_input": bad_input, "lost": [*lost]}
            self.broadcast(verdict=self.verdict)

    def broadcast(self, **message: Any) -> None:
        """Sends a message to every rank."""
        for member in list(self.members.values()):
            member.link.send(**message)
