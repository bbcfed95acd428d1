"""Which kind of device a job runs on, and how a parent shares GPUs out among its ranks."""

import logging
import multiprocessing
import os
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from muster import dist
from muster.dist import DistError
from muster.dist.identity import Environ
from muster.dist.monitor import marks
from muster.runs.folder import RunFolder
from muster.runs.reuse import holds_work

from .config import DistConfig
from .job import Job

log = logging.getLogger(__name__)


def stored_kind(job: Job) -> str | None:
    """The type of device of the work that the job continues, if `dist.device` leaves it open."""
    if job.dist.device != "auto":
        return None
    for folder in filter(None, (job.folder, job.config.get("resume"))):
        run = RunFolder(folder)
        if not holds_work(run):
            continue
        if devices := run.result().get("devices"):
            return devices[0].partition(":")[0]
        # A run that names no device took CUDA where there was one, and else the CPU.
        return None if _accelerator() == "cuda" else "cpu"
    return None


def device_kind(job: Job) -> str:
    """`dist.device`. Under `auto` a stored run keeps its kind, since another rounds differently."""
    return stored_kind(job) or job.dist.device


def check_choice(job: Job, kind: str) -> None:
    """Speaks up where `auto` has left a job on the CPU. `kind` is the type of device it got."""
    from muster.dist.devices import granted_gpus, unusable

    if job.dist.device != "auto" or kind != "cpu":
        return
    if stored_kind(job):
        if job.dist.gpus_a_node or granted_gpus(os.environ) or _has_accelerator():
            log.warning(
                "This run began on the CPU, and stays there. To move it, set "
                f"dist.device={_accelerator() or 'cuda'}."
            )
    elif job.dist.gpus_a_node:
        asker = f"dist.gpus={job.dist.gpus}" if job.dist.gpus else "The dist config"
        raise unusable(f"{asker} asks for GPUs")


def describe_ranks(device: Any) -> tuple[list[str], list[dict[str, str | None]]]:
    """Each rank's device, and each kind of hardware among them. Every rank must call it."""
    from muster.dist.devices import describe_device

    devices = []
    kinds = []
    for name, hardware in dist.all_gather((str(device), describe_device(device))):
        devices.append(name)
        if hardware not in kinds:
            kinds.append(hardware)
    return devices, kinds


def _accelerator() -> str | None:
    """The type of device that torch was built for. Asking does not start it."""
    import torch

    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None


def _has_accelerator() -> bool:
    import torch

    return torch.accelerator.device_count() > 0


def count_gpus() -> int:
    """Asked of a child. Where NVML cannot tell, as with MIG, torch starts CUDA to count them."""
    import torch

    if not torch.backends.cuda.is_built() or torch.cuda.is_initialized():
        return torch.cuda.device_count()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(torch.cuda.device_count).result()


def share_out(
    cfg: DistConfig, at_once: int, gpus: int, environ: Environ
) -> tuple[int, list[str | None]]:
    """The ranks of each job, and CUDA_VISIBLE_DEVICES for each job that runs at one time."""
    default = max(gpus // at_once, 1) if gpus else 2
    nproc = (cfg.nproc or default) if cfg.launcher == "local" else 1
    if gpus and nproc * at_once > gpus:
        raise DistError(
            f"{nproc * at_once} ranks would run at once, and this machine shows {gpus} GPU(s). "
            "Lower dist.nproc or dist.parallel, or set dist.device=cpu."
        )
    if not gpus or at_once == 1:
        return nproc, [None] * at_once
    names = environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return nproc, [",".join(names[slot * nproc : (slot + 1) * nproc]) for slot in range(at_once)]


def plan_ranks(
    cfg: DistConfig, at_once: int, jobs: Sequence[Job] = ()
) -> tuple[int, list[str | None]]:
    """`share_out` for this machine. Jobs that all stay on the CPU need no GPU."""
    import torch

    from muster.dist.devices import pick_backend

    kinds = {device_kind(job) for job in jobs} or {cfg.device}
    gpus = 0 if kinds == {"cpu"} else count_gpus()
    pick_backend(cfg.backend, torch.device("cuda" if gpus else "cpu"))  # One message, not N.
    return share_out(cfg, at_once, gpus, os.environ)


def name_own() -> str:
    """This rank's GPU and host, as an administrator would ask for them. It needs no working GPU."""
    what = f"GPU {marks.status.gpu}" if marks.status.gpu else "a device or a link"
    return f"{what} on {socket.gethostname()}"


def show_only(gpus: str) -> None:
    """Hides all other GPUs from this process."""
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus


def start_method() -> str:
    """A fork of a process that has used CUDA, or macOS's frameworks, cannot use them."""
    can_fork = sys.platform == "linux" and not sys.modules["torch"].cuda.is_initialized()
    return "fork" if can_fork else "spawn"
