"""Whether a job's ranks start again: after one died or hung, and for no other failure.

Exit statuses cannot tell these apart, since a launcher kills the ranks that are left. So the ranks
leave notes in a folder that their launcher names.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from muster.dist import signals
from muster.runs import limits
from muster.runs.files import RunError, writing
from muster.runs.owner import dismiss

from .job import Job

IN_ORDER = ("completed", "interrupted", "stopped")


@dataclass
class Failure:
    """An attempt's first fault."""

    cause: str
    lost: list[int]  # the ranks that died or hung; none after an exception or bad input


class Notes:
    """What the ranks of one attempt leave for their launcher. A note that fails is left out."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def clear(self) -> None:
        """Makes the folder, empty."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)

    def write_failure(self, failure: Failure) -> None:
        """Any rank may call it. The first note stands."""
        with suppress(OSError), open(self.folder / "failure.json", "x") as file:
            json.dump(asdict(failure), file)

    def failure(self) -> Failure | None:
        """None if no rank lived to tell."""
        try:
            return Failure(**json.loads((self.folder / "failure.json").read_bytes()))
        except (OSError, ValueError):
            return None

    def place_writer(self, rank: int) -> Callable[[str], None]:
        """A function that notes where the rank is, such as `step 7`, so that it outlives a kill."""
        with writing(self.folder):
            descriptor = os.open(self.folder / f"rank{rank}", os.O_WRONLY | os.O_CREAT, 0o666)

        def write(place: str) -> None:
            with suppress(OSError):
                os.pwrite(descriptor, place.ljust(80).encode(), 0)

        return write

    def place(self, rank: int) -> str:
        """Where the rank last was."""
        with suppress(OSError):
            if place := (self.folder / f"rank{rank}").read_text().strip():
                return place
        return "start-up"


class Retries:
    """One job's attempts, as its launcher sees them.

    Call `begin` before the ranks start, and `should_restart` if they fail, once all have ended.
    """

    def __init__(self, job: Job, notes: str | Path) -> None:
        """`notes` is a folder for this job alone, which all its ranks can reach."""
        self.job = job
        self.notes = Notes(notes)
        job.notes = str(notes)
        self.used = 0
        self.before: dict[str, Any] = {}  # result.json, before the present attempt
        self.began = time.time()
        self.last_place: str | None = None

    def begin(self) -> None:
        """Prepares for an attempt."""
        self.notes.clear()
        self.began = time.time()
        self.before = self.job.run.result()
        self.sizes = limits.remembered(self.job.run)

    def should_restart(self, seen: str, node_lost: bool = False) -> bool:
        """Records the failure in result.json, and says whether the ranks are to start again.

        `seen` is the launcher's own account, for when no rank gave one. `node_lost` says that the
        job can go on without a node that has failed, which uses up no retry.
        """
        failure = self.notes.failure() or Failure(seen, lost=[0])
        if not self.job.refused:  # The folder may be another's, which is then the refusal.
            dismiss(self.job.run.path)
        result = self.job.run.result()
        ended_in_order = result != self.before and result["status"] in IN_ORDER
        self.job.record_unseen_end(self.before, "failed", failure.cause)
        if limits.remembered(self.job.run) != self.sizes and not signals.received:
            self.record_restart("Starting again, with smaller passes.")
            return True
        if ended_in_order or signals.received or self.job.refused or not failure.lost:
            return False
        if node_lost:
            self.record_restart("Starting again without the lost node.")
            return True

        place = self.notes.place(failure.lost[0])
        allowed = self.job.dist.retries
        if self.used == allowed:
            if allowed:
                _say(f"Not starting again: dist.retries is {allowed}, and all are used.")
            return False
        if place == self.last_place:
            _say(f"Not starting again: the failure has come back at {place}.")
            return False
        self.last_place = place
        self.used += 1
        self.record_restart(f"Starting again after a failure at {place}: {self.used} of {allowed}.")
        return True

    def record_restart(self, text: str) -> None:
        """Ranks that failed in their start-up have not recorded their start, so it is done here."""
        _say(text)
        run = self.job.run
        result = run.result()
        starts = result.get("starts", [])
        if result.get("status") != "failed" or starts != self.before.get("starts", []):
            return
        start = {
            "time": self.began,
            "step": result["step"],
            "world_size": result["world_size"],
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        if starts:
            start["cause"] = self.before.get("cause") or self.before["status"]
        with suppress(RunError):
            run.update(starts=[*starts, start])


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
