"""One rank's life: join the others, take the folder, do the job, and say how it ended."""

import logging
import os
import pkgutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from muster import dist
from muster.dist import Identity, signals
from muster.dist.rollcall import exit_now
from muster.runs import provenance
from muster.runs.files import RunError
from muster.runs.folder import RunFolder, flatten
from muster.runs.reuse import needs_running

from .job import BAD_INPUT, FAILED, INTERRUPTED, Job
from .logs import FILE_ONLY, logging_to

log = logging.getLogger(__name__)


def run(job: Job, me: Identity, listener: socket.socket | None = None, forked: bool = False) -> int:
    """Returns the exit status. A rank whose group is broken exits instead."""
    return Worker(job, me).live(listener, forked)


class Worker:
    def __init__(self, job: Job, me: Identity) -> None:
        self.job, self.me, self.main = job, me, me.rank == 0
        self.run = RunFolder(job.folder)
        self.joined = False

    def live(self, listener: socket.socket | None, forked: bool) -> int:
        if not forked:  # Until the ranks have joined, there is nothing to save.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        with ExitStack() as stack:
            try:
                work = pkgutil.resolve_name(self.job.entry)
                cfg = self.job.dist
                context = dist.join(self.me, cfg.backend, cfg.timeout, cfg.print_all, listener)
                self.joined = True
                if self.me.launcher != "single":
                    os.environ.update(self.me.environ())
                if not forked:
                    signals.catch()
                dist.on_failure(self.record_failure)
                self.agree_on_job()
                status = 0
                if dist.broadcast_object(self.main and self.take_folder()):
                    file = self.run.path / "logs" / f"rank{self.me.rank}.log"
                    stack.enter_context(logging_to(file, self.main or cfg.print_all))
                    self.record_start()
                    status = self.finish(lambda: work(self.job.config, self.run, context.device))
                dist.barrier()  # Launchers kill every rank as soon as one exits non-zero.
            except (Exception, SystemExit) as error:
                return self.fail(error)
        dist.shutdown()
        return status

    def agree_on_job(self) -> None:
        """Rank 0 names the folder, since names made from the clock differ between ranks."""
        folder, config = dist.broadcast_object((self.job.folder, self.job.config))
        config = config if self.job.borrows_config else self.job.config
        self.job, self.run = replace(self.job, folder=folder, config=config), RunFolder(folder)
        dist.require_same("config", flatten({k: v for k, v in config.items() if k != "dist"}))
        sys.path += [path for path in self.job.paths if path not in sys.path]

    def take_folder(self) -> bool:
        """Whether there is work to do."""
        if self.job.needs_running():
            self.run.claim()
            # Another run may have come and gone since the first look.
            if needs_running(self.run, self.job.command, self.job.config):
                return True
            self.run.release()
        print(self.job.summary("Already completed"))
        return False

    def record_start(self) -> None:
        hosts, size = dist.all_gather(socket.gethostname()), self.me.world_size
        log.info(
            f"Rank {self.me.rank} of {size}, pid {os.getpid()} on {hosts[self.me.rank]}",
            extra=FILE_ONLY,
        )
        if self.main:
            result = self.run.result()
            start = {"time": time.time(), "step": result.get("step", 0), "world_size": size}
            start["slurm_job"] = os.environ.get("SLURM_JOB_ID")
            self.run.update(
                status="running",
                cause=None,
                command=self.job.command,
                objective=self.job.config["objective"],
                world_size=size,
                hosts=hosts,
                starts=[*result.get("starts", []), start],
            )
            self.run.write_config(self.job.config)
            provenance.record_start(self.run.path, self.job.origin)
            log.info(f"Running on {size} rank{'s' * (size > 1)} in {self.job.folder}")

    def finish(self, work: Callable[[], dict[str, float | None]]) -> int:
        try:
            metrics = work()
        except signals.Interrupted as interrupted:
            if self.main:
                self.close(status="interrupted", cause=str(interrupted))
                script_folder = self.run.path / "slurm"
                if interrupted.signal == signal.SIGUSR1 and script_folder.is_dir():
                    (script_folder / "requeue").touch()  # job.sh looks for it
                again = (
                    "resume="
                    if self.job.command == "train"
                    else "the same command and hydra.run.dir="
                )
                log.info(f"Interrupted: {interrupted}. Continue with {again}{self.job.folder}")
            return INTERRUPTED
        dist.barrier()
        if self.main:
            self.close(status="completed", metrics=metrics)
            log.info(self.job.summary("Completed"))
        return 0

    def close(self, **fields: object) -> None:
        self.run.update(**fields)
        self.run.release()

    def record_failure(self, cause: str) -> None:
        log.error(cause, extra=FILE_ONLY) if logging.getLogger().handlers else None
        if self.run.claimed:
            with suppress(RunError):  # The disk may be full, which is the cause just given.
                self.run.update(status="failed", cause=cause)

    def fail(self, error: BaseException) -> int:
        """A plain error is one line. Any other keeps its traceback, from the rank that raised it."""
        plain = getattr(error, "plain", False)
        trace = "".join(traceback.format_exception(error))
        if not plain and logging.getLogger().handlers:
            log.error(trace, extra=FILE_ONLY)
        status = BAD_INPUT if plain else FAILED
        if self.joined and self.me.launcher != "single":
            if dist.report(error) and not plain:
                sys.stderr.write(trace)
            exit_now(status)
        sys.stderr.write(f"Error: {error}\n" if plain else trace)
        self.record_failure(
            str(error) if plain else traceback.format_exception_only(error)[-1].strip()
        )
        self.run.release()
        dist.shutdown()
        return status
