"""Who is writing to a folder. A file with a heartbeat, because some Lustre mounts lack flock."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.disk import Heartbeat, Listener

from .files import RunError, read_json, writing

BEAT_SECONDS = 2.0
GLANCE_SECONDS = 5.0  # A claim that stays the same for so long is shown as dead...
STALE_SECONDS = 20.0  # ...and after so long its folder may be taken.

_listener = Listener()


def _machine() -> str:
    """Equal for two processes only if they can see each other's pids."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    if boot.exists():
        return boot.read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def _birth(pid: int) -> str | None:
    """Tells a live process from a later one with its pid. None if it is dead."""
    try:
        if not Path("/proc/self").exists():
            os.kill(pid, 0)
            return "unknown"
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


def _claims(folder: Path) -> list[Path]:
    return sorted(folder.glob(".owner-*"))


def look_at(folder: Path) -> None:
    """Begins to watch a folder's claim, so that `live_owner` waits once for many folders."""
    for claim in _claims(folder)[-1:]:
        if claim not in _listener.seen:
            with suppress(FileNotFoundError):
                _listener.silence(claim)


def _beats(claim: Path, patience: float) -> bool:
    """Watches a claim until its heartbeat changes, or has not for `patience` seconds."""
    with suppress(FileNotFoundError):
        while (silence := _listener.silence(claim)) is not None:
            if silence > patience:
                return False
            time.sleep(0.1)
        return True
    return False


def live_owner(folder: Path, patience: float = GLANCE_SECONDS) -> dict[str, Any] | None:
    """The `host`, `pid` and `slurm_job` of the folder's owner, if it lives.

    An owner on another machine is watched for a heartbeat, for up to `patience` seconds.
    """
    for claim in _claims(folder)[-1:]:
        owner: dict[str, Any] = {}
        with suppress(RunError):  # A claim is empty for an instant after it is made.
            owner = read_json(claim)
        if owner.get("machine") == _machine():
            alive = _birth(owner["pid"]) == owner["birth"]
        else:
            alive = _beats(claim, patience)
        return {"pid": None, "host": None} | owner if alive else None
    return None


def refuse_if_owned(folder: Path) -> None:
    """Raises if a live run has the folder."""
    if owner := live_owner(folder, STALE_SECONDS):
        job = f", SLURM job {owner['slurm_job']}" if owner.get("slurm_job") else ""
        raise RunError(
            f"{folder} is in use by a live run (pid {owner.get('pid')} on {owner.get('host')}"
            f"{job}). Wait for it, stop it, or name another folder."
        )


def dismiss(folder: Path) -> None:
    """Drops a claim made on another node of this SLURM job, whose ranks are known to have ended."""
    slurm_job = os.environ.get("SLURM_JOB_ID")
    for claim in _claims(folder) if slurm_job else ():
        with suppress(RunError, OSError):
            owner = read_json(claim)
            if owner.get("slurm_job") == slurm_job and owner["machine"] != _machine():
                claim.unlink()


class Claim:
    """Owns a folder until `release`, or until this process dies."""

    def __init__(self, folder: Path) -> None:
        earlier = _claims(folder)
        refuse_if_owned(folder)
        # Two runs that take over from one dead owner pick the same name, and only one gets it.
        number = int(earlier[-1].name.rpartition("-")[2]) + 1 if earlier else 0
        self.file = folder / f".owner-{number:06d}"
        self.me = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "birth": _birth(os.getpid()),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self.file.touch(exist_ok=False)
            except FileExistsError:
                raise RunError(f"{folder} is in use by a run that has just started.") from None
            try:
                self.file.write_text(json.dumps(self.me))
            except OSError:
                self.file.unlink()
                raise
        for claim in earlier:
            claim.unlink(missing_ok=True)
        self.heartbeat = Heartbeat(self.file, BEAT_SECONDS)

    def held(self) -> bool:
        """False after a run on another machine took this one for dead."""
        return read_json(self.file) == self.me

    def release(self) -> None:
        self.heartbeat.close()
        if self.held():
            self.file.unlink()
