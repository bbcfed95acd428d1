"""Rank 0's side of the roll call: hears every rank, and decides who is at fault.

Slow is not dead. Only a connection that closes means death; silence counts once a rank has
waited for the timeout.
"""

import selectors
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .identity import is_loopback
from .network import Clock, Link, Message, local_address, private

TICK = 0.1
WARN_AFTER = 60.0
ECHO_GRACE = 2.0  # A broken connection is the echo of a fault elsewhere; wait for the real one.
STACK_GRACE = 1.0
MOST_NAMED = 8


def beat_seconds(world_size: int) -> float:
    """The hub hears at most about 500 beats a second."""
    return max(0.25, world_size / 500)


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:32]) + more


@dataclass
class Member:
    link: Link
    rank: int
    host: str
    pid: int
    heard: float = 0.0
    since: float = 0.0  # when its status last changed
    status: Message = field(default_factory=dict)  # see RollCall.status
    stack: str = ""
    left: bool = False

    def __str__(self) -> str:
        step = self.status.get("step")
        last = "" if step is None else f", last step {step}"
        return f"rank {self.rank} on {self.host} (pid {self.pid}{last})"

    @property
    def blocked(self) -> bool:
        """In a call that returns only when the others make it too."""
        return bool(self.status.get("blocked"))

    @property
    def position(self) -> tuple[int, int]:
        return self.status.get("calls", 0), self.status.get("issued", 0)


class Hub(threading.Thread):
    def __init__(self, listener: socket.socket, world_size: int, timeout: float) -> None:
        super().__init__(name="roll call hub", daemon=True)
        self.listener, self.world_size, self.timeout = private(listener), world_size, timeout
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.members: dict[int, Member] = {}
        self.clock = Clock()
        self.verdict: Message | None = None
        self.echo: tuple[float, Message] | None = None
        self.excused_until = 0.0
        self.stacks_due: float | None = None
        self.warned = -1.0
        self.closing = False

    def run(self) -> None:
        judged = 0.0
        while not self.closing:
            ready = self.selector.select(TICK)
            now = self.clock.tick()
            for key, _ in ready:
                if key.data is None:
                    link = Link(self.listener.accept()[0])
                    self.selector.register(link.sock, selectors.EVENT_READ, (link, None))
                else:
                    self.read(*key.data)
            if now - judged >= TICK and not self.verdict:
                judged = now
                self.judge(now)
        for key in list(self.selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self.selector.close()

    def read(self, link: Link, member: Member | None) -> None:
        messages = link.receive()
        if messages is None:
            self.selector.unregister(link.sock)
            link.sock.close()
            if member and not member.left:
                self.decide(f"{member} died: it was killed or crashed, or its host went down.")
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
            self.tell_all(present=min(reached_at, key=is_loopback))
        return member

    def hear(self, member: Member, message: Message) -> None:
        now = member.heard = self.clock.now
        if "status" in message:
            if message["status"] != member.status:
                member.status, member.since = message["status"], now
            if member.status["excuse"]:
                self.excused_until = now
            main = self.members.get(0)
            member.link.send(main=str(main) if main else "rank 0")
        if "stack" in message:
            member.stack = message["stack"]
        if "raised" in message:
            form = "{text} [{who}]" if message["plain"] else "{who} raised {text}"
            verdict = {
                "text": form.format(who=member, text=message["raised"]),
                "raiser": member.rank,
            }
            if message["echo"]:
                self.echo = self.echo or (now + ECHO_GRACE, verdict)
            else:
                self.decide(**verdict)
        if "bye" in message:
            member.left = True
            if member.rank == 0:
                self.tell_all(main_left=member.position[0])
                self.closing = True

    def judge(self, now: float) -> None:
        if len(self.members) < self.world_size:
            missing = name_ranks(set(range(self.world_size)) - set(self.members))
            if now > self.timeout:
                self.decide(f"{missing} never joined within dist.timeout ({self.timeout:g} s).")
            elif now > WARN_AFTER:
                self.warn(0.0, f"Waited {now:.0f} s for {missing} to join.")
            return

        here = [m for m in self.members.values() if not m.left]
        blocked = [m for m in here if m.blocked]
        echoed = self.echo is not None and now > self.echo[0]
        calls = max((m.position[0] for m in blocked), default=0)
        for member in self.members.values():
            if member.left and (echoed or member.position[0] < calls):
                self.decide(f"{member} exited while the other ranks still needed it.")
        if self.echo and echoed:
            self.decide(**self.echo[1])

        # One step of the engine and one call of a user's travel in different groups, so they
        # would wait for each other instead of failing.
        places = {
            m.status["blocked"]: m
            for m in blocked
            if m.status["counted"] and m.position[0] == calls
        }
        if len(places) > 1 and now - max(m.since for m in places.values()) > 1:
            calls_made = "; ".join(f"{m} is in {place}" for place, m in places.items())
            self.decide(f"Ranks call different collectives: {calls_made}.")

        if waiting := [m for m in here if m.blocked or m.status.get("stepping")]:
            first = min(waiting, key=lambda m: m.since)
            self.judge_wait(now, max(first.since, self.excused_until), here)

    def judge_wait(self, now: float, start: float, here: list[Member]) -> None:
        if now - start < min(self.timeout, WARN_AFTER):
            self.stacks_due = None
            return
        silent = [m for m in here if now - m.heard > 1 + 2 * beat_seconds(self.world_size)]
        blocked = [m for m in here if m.blocked]
        front = max(m.position for m in here)
        behind = [m for m in here if m.position < front]
        absent = [m for m in behind if not m.blocked] or [m for m in here if not m.blocked]
        suspects = silent or (absent or behind or here if blocked else behind)
        if not suspects:  # All are in the same step, and none waits for another.
            if now - start > max(self.timeout, WARN_AFTER):
                self.warn(start, f"No rank has finished a step for {now - start:.0f} s.")
            return

        others = [m for m in blocked if m not in suspects] or blocked
        place = others[0].status["blocked"] if others else "a training step"
        waited = f"Waited {now - start:.0f} s in {place} for"
        named = suspects[:MOST_NAMED]
        if now - start < self.timeout:
            self.warn(start, f"{waited} {', '.join(map(str, named))}.")
        elif self.stacks_due is None:
            self.stacks_due = now + STACK_GRACE
            for member in named:
                member.stack = ""
                member.link.send(show_stack=True)
        elif now > self.stacks_due:
            lines = [
                f"{waited} {name_ranks(m.rank for m in suspects)}; dist.timeout is {self.timeout:g} s."
            ]
            for member in named:
                if member.stack:
                    lines.append(f"{member} is stuck here:\n{member.stack}")
                else:
                    lines.append(
                        f"{member} does not answer: it is frozen, cut off or holds the GIL."
                    )
            self.decide("\n".join(lines))

    def warn(self, wait: float, text: str) -> None:
        if wait != self.warned:
            self.warned = wait
            self.tell_all(warning=text)

    def decide(self, text: str, raiser: int | None = None) -> None:
        """The first verdict stands: what follows it is its consequence."""
        if not self.verdict:
            self.verdict = {"text": text, "raiser": raiser}
            self.tell_all(verdict=self.verdict)

    def tell_all(self, **message: Any) -> None:
        for rank in sorted(self.members, reverse=True):  # Rank 0 last, as it may exit on hearing.
            self.members[rank].link.send(**message)
