"""Shows submitted jobs until they have left the queue."""

import codecs
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.runs import squeue
from muster.runs.files import RunError
from muster.view.table import harmless

from .job import INTERRUPTED, Job
from .srun import MEMORY_ADVICE, OUT_OF_MEMORY

# The controller is shared by a whole site, so the pause between questions grows while all is calm.
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 30.0
# Since SLURM 25.05 slurmstepd's lines begin with the time, and not with its name.
SLURMS_OWN = re.compile(r"srun:|slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.]+\] ?error: ")


class Followed:
    """One submitted job, and how much of its log and state has been shown."""

    def __init__(self, job: Job, before: dict[str, Any]) -> None:
        self.job = job
        self.id = str(job.run.slurm_job())
        self.before = before
        self.log = job.run.path / "logs" / "slurm.log"
        self.first = self.log.stat().st_size if self.log.exists() and before else 0
        self.offset = self.first  # how much of the log has been shown
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.state = ""  # in the queue
        self.status = before.get("status")  # in result.json

    def read_log(self) -> bool:
        """Prints a single job's new lines. Returns whether its status has changed."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            if not self.job.in_sweep:
                file.seek(self.offset)
                print(self.decoder.decode(file.read()), end="", flush=True)
                self.offset = file.tell()
        was = self.status
        self.status = self.job.run.result().get("status")
        return was != self.status

    def show(self, state: str) -> None:
        """Prints the job's state in the queue, if it is new."""
        if state != self.state:
            self.state = state
            print(harmless(f"Job {self.id} {state}"), flush=True)

    def has_successor(self) -> bool:
        """Whether the job has been submitted again under a new id, which is then followed."""
        was = self.id
        self.id = self.job.run.slurm_job() or was
        return self.id != was

    def conclude(self) -> None:
        """Records and prints the outcome of a job that has left the queue."""
        self.read_log()
        self.job.refused = self.job.refusal_file.exists()
        status, cause = self.end_by_log()
        self.job.record_unseen_end(self.before, status, cause)
        result = self.job.run.state()
        if result != self.before:
            status = result["status"]
            cause = result.get("cause") or ""
        summary = cause.partition("\n")[0]
        outcome = f"{status}: {summary}" if summary else status
        stream = sys.stdout if status in ("completed", "stopped") else sys.stderr
        print(harmless(f"Job {self.id} {outcome}"), file=stream, flush=True)

    def end_by_log(self) -> tuple[str, str]:
        """The status and its cause, for a job that has not written its own to result.json."""
        if self.job.refused:
            return "failed", self.job.refusal()
        said = self.log.read_bytes()[self.first :][-4000:] if self.log.exists() else b""
        return read_end(said.decode(errors="replace"), self.id)


def read_end(log: str, job_id: str) -> tuple[str, str]:
    """A job's status and its cause, by the end of its log."""
    lines = log.strip().splitlines()
    last = "\n".join(lines[-8:])
    if OUT_OF_MEMORY.search(last):
        return "failed", f"SLURM job {job_id} {MEMORY_ADVICE}"
    if not lines or re.search(r"\*\*\* JOB .* CANCELLED", last):
        return "interrupted", f"SLURM job {job_id} was ended before it could save"
    own = [line for line in lines if not SLURMS_OWN.match(line)]
    return "failed", f"SLURM job {job_id} ended: {(own or lines)[-1]}"


def follow(submitted: list[tuple[Job, dict[str, Any]]], home: Path) -> None:
    """Prints the jobs' progress until all have ended, or Ctrl-C detaches.

    Each job comes with its result from before the submission.
    """
    jobs = [Followed(*one) for one in submitted]
    try:
        _follow(jobs)
    except KeyboardInterrupt:
        where = shlex.quote(str(home))
        numbers = " ".join(dict.fromkeys(job.id.partition("_")[0] for job in jobs))
        print(f"\nDetached; the job goes on.\n  To see it:    muster status {where}")
        print(f"  To cancel it: muster cancel {where}  (or scancel {numbers})")
        raise SystemExit(INTERRUPTED) from None


def _follow(jobs: list[Followed]) -> None:
    pause = FIRST_PAUSE
    asked = time.monotonic()
    reachable = True
    while jobs:
        time.sleep(0.25 if len(jobs) < 20 else 2)
        if any([job.read_log() for job in jobs]):  # noqa: C419  Every log must be read.
            pause = FIRST_PAUSE
        if time.monotonic() < asked + pause:
            continue
        try:
            queue = squeue.read_queue([job.job.run.path for job in jobs], timeout=30)
        except RunError as error:
            if reachable:
                print(f"Warning: {error}. The job goes on; asking again.", file=sys.stderr)
            reachable = False
        else:
            reachable = True
            for job in list(jobs):
                if (entry := queue.get(job.id)) is None:
                    if not job.has_successor():
                        jobs.remove(job)
                        job.conclude()
                elif entry.state == "PENDING":
                    reason = "" if entry.reason == "None" else f": {entry.reason}"
                    job.show(f"is waiting{reason}")
                elif entry.state != "COMPLETING":
                    job.show(f"is {entry.state.lower()}")
        pause = min(pause * 1.5, LONGEST_PAUSE)
        asked = time.monotonic()
