"""Records the cause for a rank that is frozen or holds the GIL. Its supervisor runs this."""

import sys
from contextlib import suppress
from pathlib import Path

from muster.runs.files import RunError
from muster.runs.folder import RunFolder
from muster.runs.owner import live_owner

from .job import Job
from .retries import Failure, Notes


def command(job: Job, rank: int, pid: int) -> list[str]:
    """The command that calls `record`, once the cause is added to it."""
    checkout = str(Path(__file__).parents[2])  # It may not be installed.
    code = f"import sys; sys.path.insert(0, {checkout!r}); from {__name__} import record; "
    code += "record(*sys.argv[1:])"
    return [sys.executable, "-c", code, job.folder, job.notes or "", str(rank), str(pid)]


def record(folder: str, notes: str, rank: str, pid: str, cause: str) -> None:
    """Tells the launcher, and writes result.json if that is this rank's to write."""
    if notes:
        Notes(notes).write_failure(Failure(cause, lost=[int(rank)]))
    run = RunFolder(folder)
    with suppress(RunError):
        owner = live_owner(run.path) if rank == "0" else None
        if owner and owner.get("pid") == int(pid) and run.result().get("status") == "running":
            run.update(status="failed", cause=cause)
