"""Register OmegaConf resolvers here, or in a resolvers.py in mine/ or in --config-dir's folder.

These run before the config is read, which is long before a task's module is imported. For example:

    OmegaConf.register_new_resolver("times", lambda a, b: a * b)    # ${times:${seed},2}
"""

import hashlib
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

from omegaconf import OmegaConf

from muster.dist.identity import find_launcher


def run_name() -> str:
    """In a batch job the name does not follow the clock, so that a requeued job finds it again."""
    if os.environ.get("ENVIRONMENT") == "BATCH" and (job := os.environ.get("SLURM_JOB_ID")):
        step = os.environ.get("SLURM_STEP_ID")
        command = _digest(*sys.argv)[:6]
        name = f"job{job}_{step}_{command}" if step else f"job{job}_{command}"
        repeats = _earlier_uses(name)
        return f"{name}_{repeats + 1}" if repeats else name
    return time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(2)


def _earlier_uses(name: str) -> int:
    """How often this command has run since the job last started. Jupyter is a batch job too."""
    start = [os.environ.get(key, "") for key in ("SLURM_RESTART_COUNT", "SLURM_TASK_PID")]
    file = Path(tempfile.gettempdir(), f"muster-{_digest(name, *start, os.getcwd())[:16]}")
    # All ranks of a torchrun or an mpirun, and their restarts, are one use.
    user = str(os.getppid() if find_launcher(os.environ) in ("env", "mpi") else os.getpid())
    with file.open("a") as uses:
        uses.write(f"{user}\n")
    return list(dict.fromkeys(file.read_text().split())).index(user)


def _digest(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()


OmegaConf.register_new_resolver("run_name", run_name, use_cache=True, replace=True)
