"""One rank's life: join the others, take the folder, do the job, and say how it ended."""

import logging
import os
import pkgutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from muster import dist
from muster.dist import DistError, Identity, faults, signals
from muster.dist.monitor import marks, stacks
from muster.dist.monitor.rollcall import exit_now, exit_soon, print_error
from muster.dist.monitor.watchdog import Watchdog
from muster.errors import InputError
from muster.runs import edits, inputs, limits, provenance, reuse
from muster.runs.credentials import reveal, scrub
from muster.runs.files import RunError, write_text
from muster.runs.folder import KILLED, Paused, RunFolder, flatten

from . import advice, gpus, hung, warming
from .debugging import explain_quit
from .frames import own_frames
from .imports import load
from .job import BAD_INPUT, FAILED, INTERRUPTED, Job
from .logs import logging_to, notes, outlive_readers
from .retries import Failure, Notes

log = logging.getLogger(__name__)


def run(job: Job, me: Identity, listener: socket.socket | None = None, forked: bool = False) -> int:
    """Does the job as one of its ranks. Every rank must call it.

    Returns the exit status. A rank whose group is broken exits instead.
    """
    if not forked:  # Until the ranks have joined, there is nothing to save.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    outlive_readers()
    worker = Worker(job, me)
    with ExitStack() as watching:
        with worker.logging:
            try:
                os.environ.update(reveal(job.env))
                work = load(job.entry)
                watching.enter_context(worker.watchdog(os.getppid() if forked else os.getpid()))
                device = worker.join(listener)
                if not forked:
                    signals.catch()
                status = worker.do(work, device) if worker.begin() else 0
                dist.barrier()  # Launchers kill every rank as soon as one exits non-zero.
            except (Exception, SystemExit) as error:
                status = worker.fail(explain_quit(error))
        if forked:
            dist.leave()
        else:
            dist.shutdown()
    return status


class Worker:
    """Rank 0's also keeps result.json, config.yaml and provenance.json."""

    def __init__(self, job: Job, me: Identity) -> None:
        self.job = job
        self.me = me
        self.main = me.rank == 0
        self.run = RunFolder(job.folder)
        self.logging = ExitStack()
        self.has_peers = False
        self.verdict_status: int | None = None  # once the roll call has shown a fault
        self.context: dist.Context  # from `join` on
        self.hosts: list[str] = []
        self.devices: list[str] = []
        self.hardware: list[dict[str, str | None]] = []
        self.inputs: dict[str, Any] = {}  # what an evaluation reads, as it was before reading
        self.start_is_recorded = False

    def watchdog(self, command: int) -> Watchdog:
        """What ends this rank if it hangs. `command` is the process that the user started."""
        recorder = hung.command(self.job, self.me.rank, os.getpid())
        return Watchdog(self.me, self.job.dist.timeout, self.give_up, command, recorder)

    def give_up(self, cause: str) -> None:
        """Ends the job, from the watchdog's thread."""
        if self.has_peers:
            dist.give_up(cause)
            return
        exit_soon()
        print_error(cause)
        self.record_failure(cause, bad_input=False, lost=[self.me.rank])
        exit_now(FAILED)

    def join(self, listener: socket.socket | None) -> object:
        """Joins the process group, and returns this rank's device. Every rank must call it."""
        cfg = self.job.dist
        if self.job.notes and cfg.retries:
            marks.on_place = Notes(self.job.notes).place_writer(self.me.rank)
        self.context = dist.join(
            self.me,
            cfg.backend,
            cfg.timeout,
            cfg.print_all,
            listener,
            device=gpus.device_kind(self.job),
            on_failure=self.record_verdict,
        )
        marks.mark(has_watchdog=True)
        stacks.device = self.context.device
        if self.me.launcher != "single":
            self.has_peers = True
            os.environ.update(self.me.environ())
        return self.context.device

    def begin(self) -> bool:
        """Takes the folder, and returns whether there is work to do. Every rank must call it."""
        self.agree_on_job()
        if not dist.broadcast_object(self.main and self.take_folder()):
            return False
        file = self.run.path / "logs" / f"rank{self.me.rank}.log"
        self.logging.enter_context(logging_to(file, self.main or self.job.dist.print_all))
        dist.keep_flight_record(file.parent)
        self.hosts = dist.all_gather(socket.gethostname())
        device = self.context.device
        self.devices, self.hardware = gpus.describe_ranks(device)
        size = self.me.world_size
        notes.info(f"Rank {self.me.rank} of {size}, pid {os.getpid()} on {socket.gethostname()}")
        if self.main:
            ranks = "1 rank" if size == 1 else f"{size} ranks"
            log.info(f"Running on {ranks} in {self.job.folder} ({device}, {self.context.backend})")
            gpus.check_choice(self.job, device.type)
            for warning in advice.on_step(self.job, self.me, os.environ):
                log.warning(warning)
            self.prepare_folder()
        return True

    def agree_on_job(self) -> None:
        """Rank 0 names the folder, since names made from the clock differ between ranks."""
        folder, config = dist.broadcast_object((self.job.folder, self.job.config))
        if not self.job.borrows_config:
            config = self.job.config
        self.job = replace(self.job, folder=folder, config=config)
        self.run = RunFolder(folder)
        self.run.pause_at = self.job.pause_at
        self.run.jobs_at_once = self.job.jobs_at_once
        dist.require_same("config", flatten({k: v for k, v in config.items() if k != "dist"}))
        sys.path[:0] = self.job.paths
        if self.job.setup:
            pkgutil.resolve_name(self.job.setup)(self.job)

    def take_folder(self) -> bool:
        """Claims the folder, unless it has this job's result already."""
        if self.job.needs_running():
            self.run.claim()
            # Another run may have come and gone since the first look.
            self.run.is_up_for_review = not self.job.has_work_left()
            if not self.run.is_up_for_review or self.job.command == "evaluate":
                return True
            self.run.release()
        self.job.report_completed()
        return False

    def prepare_folder(self) -> None:
        """Work that is there stays as it is until the engine has passed its start-up checks."""
        self.inputs = inputs.describe(self.run, self.job.config)
        self.run.on_progress = self.record_start_of_work
        if not reuse.holds_work(self.run):
            self.record_start()
            return
        stored = self.run.config()
        fixed = reuse.fixed_keys(self.job.config)
        added = sorted({*self.job.defaults.of_options} & {*fixed} - {*flatten(stored)})
        if added:
            log.info(f"New since the last start, and taken at their defaults: {', '.join(added)}")
        edited = edits.edited_files(self.run.path, self.job.paths)
        other_weights = stored.get("weights_entry") != self.job.config.get("weights_entry")
        discarded = bool(edited or other_weights) and reuse.discard_predictions(self.run)
        if edited:
            outcome = "Evaluation starts again" if discarded else "It goes on with the new code"
            files = ", ".join(map(str, edited))
            log.warning(f"The code has changed since this run's last start: {files}. {outcome}.")

    def record_start(self) -> None:
        """Adds this start to the folder's files, once."""
        if self.start_is_recorded:
            return
        self.start_is_recorded = True
        result = self.run.result()
        earlier = result.get("starts", [])
        start = {
            "time": time.time(),
            "step": result.get("step", 0),
            "world_size": self.me.world_size,
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        if earlier:
            killed = result["status"] == "running"
            start["cause"] = KILLED if killed else result.get("cause") or result["status"]
        self.run.update(
            status="running",
            cause=None,
            command=self.job.command,
            objective=self.job.config["objective"],
            world_size=self.me.world_size,
            hosts=self.hosts,
            devices=self.devices,
            backend=self.context.backend,
            starts=[*earlier, start],
        )
        self.run.write_config(self.job.config)
        read = {"inputs": self.inputs} if self.inputs else {}
        provenance.record_start(self.run.path, self.job.origin | read | {"hardware": self.hardware})

    def record_start_of_work(self) -> None:
        """By now the task and the model have been imported, and nothing has been refused."""
        self.record_start()
        warming.report(self.job)
        provenance.record_code(self.run.path, edits.imported_code(self.job.paths))

    def do(self, work: Callable[..., dict[str, float | None]], device: object) -> int:
        """Runs the job's function, and returns the exit status. Every rank must call it."""
        try:
            metrics = work(self.job.config, self.run, device)
        except Paused:
            if self.main:
                self.close(status="stopped")
                log.info(self.job.summary(f"Paused at step {self.job.pause_at}"))
            return 0
        except signals.Interrupted as stop:
            if self.run.is_up_for_review and not self.start_is_recorded:
                self.run.release()
            elif self.main:
                self.close(status="interrupted", cause=str(stop))
                if stop.signal == signal.SIGUSR1 and (self.run.path / "slurm").is_dir():
                    (self.run.path / "slurm" / "requeue").touch()  # job.sh looks for it
                key = "resume" if self.job.command == "train" else "the same command, hydra.run.dir"
                log.info(f"Interrupted: {stop}. Continue with {key}={self.job.folder}")
            return INTERRUPTED
        dist.barrier()
        if self.run.is_up_for_review and not self.start_is_recorded:
            self.run.release()
            self.job.report_completed()
        elif self.main:
            self.close(status="completed", metrics=metrics)
            log.info(self.job.summary("Completed"))
        return 0

    def close(self, **fields: object) -> None:
        """Writes the outcome to result.json, and gives the folder up."""
        self.record_start_of_work()  # The work may have imported more.
        self.run.update(**fields)
        self.run.release()

    def record_verdict(self, cause: str) -> None:
        """Records the fault that the roll call has found."""
        self.verdict_status = BAD_INPUT if dist.failed_on_bad_input() else FAILED
        self.record_failure(cause, dist.failed_on_bad_input(), dist.lost_ranks())

    def record_failure(self, cause: str, bad_input: bool, lost: Sequence[int] = ()) -> None:
        """Writes the cause to result.json, unless that would spoil earlier work.

        During start-up a refusal changes nothing, and no failure changes a completed run.
        """
        cause = scrub(cause)
        if faults.is_kernel_bug(cause):
            lost = []
        elif faults.is_hardware_fault(cause) and not lost:
            lost = [self.me.rank]
        if self.job.notes:  # A job that was asked to stop is not to start again.
            Notes(self.job.notes).write_failure(Failure(cause, [] if signals.received else [*lost]))
        notes.error(cause)
        with suppress(RunError):  # The disk may be full, which is the cause just given.
            if self.main and bad_input and self.job.refusal_file.parent.is_dir():
                write_text(self.job.refusal_file, cause)
            if not self.run.claimed:
                return
            limits.remember(self.run, cause)
            untouchable = bad_input or self.run.result().get("status") == "completed"
            if self.start_is_recorded or not untouchable:
                self.run.update(status="failed", cause=cause)
            else:
                self.run.release()

    def fail(self, error: BaseException) -> int:
        """Shows and records an error: bad input as one line, and any other with its traceback."""
        bad_input = isinstance(error, InputError | DistError)
        trace = "" if bad_input else "".join(traceback.format_exception(error))
        if trace:
            notes.error(trace)
        if limits.PATTERN.search(trace):  # It is expected, and the run goes on.
            trace = "" if self.has_peers else "".join(traceback.format_exception_only(error))
        elif trace and faults.is_hardware_fault(str(error)):
            note = f"That is a fault of the hardware: {gpus.name_own()}. See dist.retries."
            error.add_note(note)
            trace += f"{note}\n"
        elif frames := own_frames(trace):
            error.add_note(f"In your code:\n{frames}")
        if self.has_peers:
            if dist.report(
                error, bad_input, scrub
            ):  # which prints the message, and records it on rank 0
                sys.stderr.write(trace)
            exit_now(BAD_INPUT if dist.failed_on_bad_input() else FAILED)
        if self.verdict_status:  # It came while the ranks joined.
            sys.stderr.write(trace)
            exit_now(self.verdict_status)

        if bad_input:
            sys.stderr.write(f"Error: {error}\n")
            cause = str(error)
        else:
            sys.stderr.write(trace)
            raised = "".join(traceback.format_exception_only(error)).strip()
            cause = f"rank 0 on {socket.gethostname()} raised {raised}"
        self.record_failure(cause, bad_input)
        self.run.release()
        return BAD_INPUT if bad_input else FAILED
