"""Ranks forked from one warm parent, which imports torch once and never touches CUDA."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from signal import SIGKILL, Signals
from typing import Any

from muster.dist import Identity, signals
from muster.dist.identity import LOOPBACK
from muster.dist.monitor import network
from muster.dist.monitor.rollcall import exit_now
from muster.runs import provenance
from muster.runs.credentials import reveal
from muster.view.table import harmless

from . import debugging, worker
from .gpus import plan_ranks, show_only, start_method
from .imports import load
from .job import BAD_INPUT, FAILED, INTERRUPTED, Job
from .retries import Retries
from .warming import Warmer

GRACE_SECONDS = 8.0  # for the other ranks to end by themselves, once one has failed
FROZEN_SECONDS = 1.0  # the same, once one has given up on a rank that died or hung


_warmer: Warmer | None = None  # in a process that forks ranks


def warm_up(entry: str, jobs: Sequence[Job] = ()) -> None:
    """Imports what every rank needs, under the variables that all the jobs share."""
    global _warmer
    for name, value in jobs[0].env.items() if jobs else ():
        if all(job.env.get(name) == value for job in jobs):
            os.environ[name] = reveal(value)
    # Should an import ask whether there is a GPU, this has it answered without starting CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    load(entry, "torch._dynamo")  # Every optimizer imports that on first use.
    provenance.versions()
    if not _warmer and start_method() == "fork":
        _warmer = Warmer()


def _become_rank(job: Job, me: Identity, listener: socket.socket | None, gpus: str | None) -> None:
    signals.die_with_parent()
    # Ctrl-C comes twice, from the terminal and from the parent, so only the parent counts.
    signals.catch(second_ctrl_c=lambda: None)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Each job has a store of its own.
    if gpus:
        show_only(gpus)
    if (job.in_sweep or job.may_restart) and me.local_rank == 0 and _warmer:
        _warmer.watch_this_rank()
    debugging.share_terminal(me.rank)
    exit_now(worker.run(job, me, listener, forked=True))


class Ranks:
    """The ranks of one job that are this process's children."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.before = job.run.result()
        self.children: dict[int, Any] = {}
        self.forwarded = 0  # signals
        self.deadline = float("inf")
        self.cause = ""

    def start(self, me: Identity, listener: socket.socket | None, gpus: str | None = None) -> None:
        """Starts one rank. `gpus` becomes its CUDA_VISIBLE_DEVICES."""
        if _warmer and not self.children:
            _warmer.finish()
        context: Any = multiprocessing.get_context(start_method())
        child = context.Process(target=_become_rank, args=(self.job, me, listener, gpus))
        with signals.held_back():
            child.start()
        self.children[me.rank] = child
        if listener:
            listener.close()

    @property
    def sentinels(self) -> list[int]:
        """What to wait on for the live ranks to end."""
        return [child.sentinel for child in self.children.values() if child.exitcode is None]

    def kill_after_grace(self, cause: str, seconds: float = GRACE_SECONDS) -> None:
        """Has `poll` kill whatever is left after a while. A frozen rank cannot end itself."""
        self.cause = self.cause or cause
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def poll(self) -> bool:
        """Passes signals on. Returns whether all ranks have ended."""
        if _warmer:
            _warmer.look()
        news = signals.received[self.forwarded :]
        self.forwarded += len(news)
        ended = True
        for rank, child in self.children.items():
            code = child.exitcode
            if code is None:
                ended = False
                for number in [SIGKILL] if time.monotonic() > self.deadline else news:
                    os.kill(child.pid, number)
            elif code not in (0, INTERRUPTED):
                self.note_failure(rank, code)
        return ended

    def note_failure(self, rank: int, code: int) -> None:
        """Takes the exit code of a rank that failed, and names one that could not speak itself."""
        how = f"was killed by {Signals(-code).name}" if code < 0 else f"exited with {code}"
        cause = f"rank {rank} on {socket.gethostname()} {how}"
        if not self.cause and code not in (FAILED, BAD_INPUT):
            print(f"Error: {cause}.", file=sys.stderr)
        if code == BAD_INPUT:
            self.job.refused = True
        self.kill_after_grace(cause)

    def conclude(self) -> None:
        """Records a failure, if the ranks have ended without recording anything."""
        self.job.record_unseen_end(self.before, "failed", self.cause or "its ranks ended early")


def catch_signals() -> None:
    """Notes stop signals, to be passed on. A second Ctrl-C kills the ranks."""
    signals.catch(second_ctrl_c=lambda: exit_now(130))


def announce(job: Job) -> None:
    """Says that a sweep's job starts."""
    if job.in_sweep:
        print(harmless(f"Starting {job.folder}"), flush=True)


class LocalJob:
    """A job whose ranks all run here, and start again as `dist.retries` allows."""

    def __init__(self, job: Job, nproc: int, gpus: str | None) -> None:
        self.job = job
        self.nproc = nproc
        self.gpus = gpus
        self.retries: Retries | None = None
        if job.may_restart:
            self.scratch = tempfile.TemporaryDirectory(prefix="muster-", ignore_cleanup_errors=True)
            self.retries = Retries(job, self.scratch.name)
        announce(job)
        self.ranks = self.start()

    def start(self) -> Ranks:
        """Starts all the ranks."""
        if self.retries:
            self.retries.begin()
        ranks = Ranks(self.job)
        if self.job.dist.launcher != "local":
            ranks.start(Identity(), None, self.gpus)
            return ranks
        listener = network.listen(LOOPBACK)  # Handed over open, so that nobody can take the port.
        port = listener.getsockname()[1]
        for rank in range(self.nproc):
            me = Identity(rank, self.nproc, rank, self.nproc, LOOPBACK, port, "local")
            ranks.start(me, listener if rank == 0 else None, self.gpus)
        return ranks

    def poll(self) -> bool:
        """Looks after the ranks. Returns whether the job has ended."""
        ranks = self.ranks
        if not ranks.poll():
            given_up = any(child.exitcode == FAILED for child in ranks.children.values())
            failure = self.retries.notes.failure() if self.retries and given_up else None
            if failure and failure.lost:
                ranks.kill_after_grace(failure.cause, FROZEN_SECONDS)
            return False
        if self.retries and ranks.cause and self.retries.should_restart(ranks.cause):
            self.ranks = self.start()
            return False
        ranks.conclude()
        if self.retries:
            self.scratch.cleanup()
        return True


def run(jobs: Sequence[Job]) -> None:
    """Runs the jobs on this machine, `dist.parallel` at a time, until a signal comes."""
    warm_up(jobs[0].entry, jobs)
    cfg = jobs[0].dist
    at_once = (cfg.parallel or 1) if jobs[0].in_sweep else 1
    nproc, slots = plan_ranks(cfg, at_once, jobs)
    catch_signals()
    for job in jobs:
        job.jobs_at_once = at_once
    waiting = list(jobs)
    running: dict[int, LocalJob] = {}
    while running or (waiting and not signals.received):
        for slot, visible in enumerate(slots):
            if slot not in running and waiting and not signals.received:
                running[slot] = LocalJob(waiting.pop(0), nproc, visible)
        wait([sentinel for one in running.values() for sentinel in one.ranks.sentinels], 0.05)
        running = {slot: one for slot, one in running.items() if not one.poll()}
