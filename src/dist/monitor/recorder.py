"""What is kept when a job fails: who was lost, and torch's record of the latest collectives."""

import os
from pathlib import Path

import torch.distributed as td

from ..group import get_rank, is_distributed, on_failure, session
from ..torch_private import flight_recorder


def lost_ranks() -> list[int]:
    """The ranks that died or hung, if that was the job's first fault."""
    verdict = session.roll.verdict if session.roll else None
    return (verdict or {}).get("lost", [])


def give_up(cause: str) -> None:
    """Ends every rank, because work on this one hangs. Any thread may call it."""
    if session.roll:
        session.roll.give_up(cause)


def keep_flight_record(folder: str | os.PathLike[str]) -> None:
    """After a failure, `folder` holds a `flight_rank_N` from each rank, for `torchfrtrace`."""
    if not is_distributed():
        return
    prefix = Path(folder, "flight_rank_").absolute()
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # NCCL's watchdog writes the same file if it ends the process first. It reads this only then.
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(prefix))
    file = Path(f"{prefix}{get_rank()}")
    dump = flight_recorder(td.get_backend())
    on_failure(lambda cause: file.write_bytes(dump()))
