"""A sweep under torchrun, srun or mpirun. Rank 0 runs the sweeper, and the other ranks follow.

Each of these processes forks a child for each job, with a new store, so jobs cannot mix.
"""

import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import wait

from muster.dist import DistError, Identity, signals
from muster.dist.monitor import network
from muster.dist.monitor.hub import name_ranks
from muster.dist.monitor.network import Link, Message
from muster.dist.monitor.rollcall import exit_now
from muster.runs import limits

from .job import BAD_INPUT, FAILED, Job
from .local import Ranks, announce, catch_signals, warm_up


def _give_up_after(seconds: float, missing: Callable[[], str]) -> threading.Timer:
    """Calls to a store that is not there, or is frozen, have no timeout that can be trusted."""

    def give_up() -> None:
        print(f"Error: {missing()} within dist.timeout ({seconds:g} s).", file=sys.stderr)
        exit_now(FAILED)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    return timer


def _read(link: Link, seconds: float | None) -> list[Message] | None:
    return link.receive() if wait([link.sock], seconds) else []


class Leader:
    """Rank 0 of the sweep. Making one waits for every other rank to `follow`."""

    def __init__(self, me: Identity, timeout: float) -> None:
        from muster.dist.monitor.store import hint_if_alone, open_store

        self.me = me
        self.timeout = timeout
        self.links: dict[int, Link] = {}
        self.names: dict[int, str] = {}
        others = set(range(1, me.world_size))
        timer = _give_up_after(
            timeout, lambda: f"{name_ranks(others - {*self.links})} never joined"
        )
        hint = hint_if_alone(me, lambda: bool(self.links))
        self.address, store = open_store(me)
        with network.listen(self.address) as listener:
            secret = secrets.token_hex(16)
            store.set("sweep", f"{listener.getsockname()[1]} {secret}")
            while others - {*self.links}:
                link = Link(listener.accept()[0])
                for hello in _read(link, 5) or []:
                    if hello.get("secret") != secret:
                        continue
                    self.links[hello["rank"]] = link
                    self.names[hello["rank"]] = f"rank {hello['rank']} on {hello['host']}"
        timer.cancel()
        hint.cancel()

    def broadcast(self, **message: object) -> None:
        """Sends a message to every follower."""
        for link in self.links.values():
            link.send(**message)

    def run(self, jobs: Sequence[Job]) -> None:
        """Runs the jobs one after another, until a signal comes."""
        warm_up(jobs[0].entry, jobs)
        catch_signals()
        for job in jobs:
            sizes = None
            # After a lack of memory, it starts again with a smaller size.
            while not signals.received and sizes != (sizes := limits.remembered(job.run)):
                self.run_one(job)

    def run_one(self, job: Job) -> None:
        """Runs a job on all ranks. Raises if a follower is lost."""
        announce(job)
        listener = network.listen(self.address)
        ranks = Ranks(job)
        port = listener.getsockname()[1]
        self.broadcast(job=job.to_json(), address=self.address, port=port)
        ranks.start(replace(self.me, master_addr=self.address, master_port=port), listener)
        busy = dict(self.links)
        lost: list[int] = []
        while not ranks.poll():
            wait([*ranks.sentinels, *(link.sock for link in busy.values())], 0.05)
            self.collect_reports(busy, lost, ranks)
        ranks.conclude()
        self.broadcast(over=True)
        deadline = time.monotonic() + self.timeout + 10
        while busy and time.monotonic() < deadline:
            wait([link.sock for link in busy.values()], 0.05)
            self.collect_reports(busy, lost, ranks)
        if gone := [self.names[rank] for rank in (*lost, *busy)]:
            raise DistError(
                f"{', '.join(gone)} has left the sweep: it was killed, frozen or cut off. The same "
                "command on the same hydra.sweep.dir continues."
            )

    def collect_reports(self, busy: dict[int, Link], lost: list[int], ranks: Ranks) -> None:
        """Takes from `busy` each follower whose part of the job has ended, or that has died."""
        for rank, link in list(busy.items()):
            messages = _read(link, 0)
            if messages is None:
                lost.append(rank)
                messages = [{"cause": f"{self.names[rank]} died", "signals": []}]
            for message in messages:
                del busy[rank]
                signals.received += map(signal.Signals, message["signals"])
                if message["cause"]:
                    ranks.kill_after_grace(message["cause"])

    def dismiss(self, status: int) -> None:
        """Ends the followers, with the sweep's exit status."""
        self.broadcast(status=status)


def run_one(job: Job) -> int:
    """Runs a lone job as a sweep's, so that its ranks can start again. Returns the exit status."""
    me = job.dist.identity(os.environ)
    if me.rank > 0:
        return follow(me, job.dist.timeout, job.entry)
    leader = Leader(me, job.dist.timeout)
    status = BAD_INPUT
    try:
        if job.needs_running():
            leader.run([job])
        else:
            job.report_completed()
        status = job.exit_status()
    finally:
        leader.dismiss(status)
    return status


def follow(me: Identity, timeout: float, entry: str) -> int:
    """Does what rank 0 says until the sweep ends. Returns its exit status."""
    from muster.dist.monitor.store import connect_to, open_store

    warm_up(entry)
    timer = _give_up_after(timeout, lambda: "rank 0 never joined")
    address, store = open_store(me)
    sock, secret = connect_to(address, store, "sweep")
    link = Link(sock)
    link.send(secret=secret, rank=me.rank, host=socket.gethostname())
    timer.cancel()
    catch_signals()

    ranks = None
    while True:
        wait([link.sock, *(ranks.sentinels if ranks else [])], 0.05)
        if (messages := _read(link, 0)) is None:
            print(f"Error: rank 0 on {me.master_addr} died during the sweep.", file=sys.stderr)
            exit_now(FAILED)
        for message in messages:
            if "status" in message:
                return message["status"]
            if "job" in message:
                ranks = Ranks(Job.from_json(message["job"]))
                place = {"master_addr": message["address"], "master_port": message["port"]}
                ranks.start(replace(me, **place), None)
            elif ranks:
                ranks.kill_after_grace("")
        if ranks and ranks.poll():
            link.send(cause=ranks.cause, signals=signals.received)
            ranks = None
