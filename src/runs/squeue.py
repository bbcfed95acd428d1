"""What SLURM's queue holds: the one thing about a run that its folder cannot tell."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .files import RunError


class Job(NamedTuple):
    id: str  # `7`, or `7_2` in an array
    number: str  # its SLURM_JOB_ID
    state: str
    reason: str
    script: str

    def submitted_for(self, folder: Path) -> bool:
        """Ids get reused, so a job is a run's only if its script lies in the run or its sweep."""
        script, folder = Path(self.script).resolve(), folder.resolve()
        return any(script.is_relative_to(home / "slurm") for home in (folder, folder.parent))

    def will_run_in(self, folder: Path) -> bool:
        """Whether it waits or runs, for this folder."""
        return self.state != "COMPLETING" and self.submitted_for(folder)


def call(*command: str, timeout: float) -> str:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, capture_output=True, env=environ, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Cannot reach SLURM: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)


def read_queue(folders: Iterable[Path], timeout: float) -> dict[str, Job]:
    """The waiting and running jobs of the folders' owners, by id."""
    users = ",".join({str(folder.stat().st_uid) for folder in folders})
    options = "--all", "--array", "--noheader", f"--user={users}", "--format=%i|%A|%T|%r|%o|"
    # A job ends at "|\n" and not at a line's end, because a script's path may hold newlines.
    jobs = [job.split("|", 4) for job in call("squeue", *options, timeout=timeout).split("|\n")]
    return {fields[0]: Job(*fields) for fields in jobs if len(fields) == 5}
