"""The device and the backend of a rank."""

import ctypes
import logging
import os
import platform
import socket

import torch
import torch.distributed as td

from .faults import is_hardware_fault
from .identity import DistError, Environ, Identity, gpu_index

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
GRANTS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")
USE_THE_CPU = "To run on the CPU, set dist.device=cpu."
GET_ANOTHER_TORCH = (
    "Install a torch that fits the GPU and its driver (see nvidia-smi). CUDA 13 needs driver 580 "
    "or later, so for an older one take a CUDA 12 index from pytorch.org/get-started/locally, and "
    "give it to `make train TORCH_INDEX=URL` or to pip's --index-url."
)


def pick_device(me: Identity, kind: str = "auto") -> torch.device:
    """This rank's device, which becomes the current one. `kind` is `auto` or a device type."""
    if kind == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator()
    visible = torch.accelerator.device_count()
    found = accelerator.type if accelerator and visible else None
    if kind not in ("auto", found):
        wish = f"dist.device, or the run that is continued, asks for {kind}"
        raise unusable(wish) if kind == "cuda" else _missing(wish, found)
    if not found:
        if grant := granted_gpus(os.environ):
            raise unusable(f"This job was given GPUs ({grant})")
        return CPU
    if found == "mps" and me.world_size > 1:  # torch has no collectives for its tensors.
        if kind == "auto":
            return CPU
        raise DistError(f"A Mac's GPU takes one rank only. Use dist=single. {USE_THE_CPU}")

    device = torch.device(found, _index(me, found, visible))
    try:
        torch.accelerator.set_device_index(device)
        torch.ones(1, device=device).add(1).item()  # Counting GPUs does not try the driver.
    except RuntimeError as error:
        if is_hardware_fault(str(error)):  # Another torch would not help, and another node may.
            error.add_note(f"That was on {device}.")
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = f"{GET_ANOTHER_TORCH} {USE_THE_CPU}" if found == "cuda" else USE_THE_CPU
        raise DistError(
            f"torch {torch.__version__} cannot use {device} on {socket.gethostname()}: {cause}. "
            f"{remedy}"
        ) from None
    return device


def _index(me: Identity, kind: str, visible: int) -> int:
    """Which of the `visible` devices is this rank's."""
    if kind != "cuda" and _own_backend(kind) == "gloo":  # Unlike NCCL, it lets ranks share one.
        return me.local_rank % visible
    index = gpu_index(me, visible, os.environ)
    if visible < me.local_world_size and me.rank == 0:
        log.warning(
            "Ranks do not see each other's GPUs, which can break NCCL: use --gpus-per-node."
        )
    return index


def granted_gpus(environ: Environ) -> str | None:
    """The variable, with its value, by which SLURM or the user gave this process GPUs."""
    if environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # They are hidden.
        return None
    for name in GRANTS:
        value = environ.get(name)
        # The first variable counts GPUs, and the others list them.
        if value and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"{name}={value}"
    return None


def unusable(wish: str) -> DistError:
    """The error for a GPU that is wanted, and that torch does not find."""
    if torch.backends.cuda.is_built():
        cause = f"finds none on {socket.gethostname()}"
    else:
        cause = f"on {socket.gethostname()} was built without CUDA"
    return DistError(
        f"{wish}, but torch {torch.__version__} {cause}. {GET_ANOTHER_TORCH} {USE_THE_CPU}"
    )


def _missing(wish: str, found: str | None) -> DistError:
    remedy = "Set dist.device=cpu."
    if found:
        remedy = f"Set dist.device={found} or dist.device=cpu."
    if found == "cuda":
        remedy += " To choose among the GPUs, set CUDA_VISIBLE_DEVICES."
    return DistError(
        f"{wish}, but torch finds no such type of device on {socket.gethostname()}. {remedy}"
    )


def _own_backend(kind: str) -> str:
    """The backend that torch has for a type of device, such as NCCL for CUDA; or else gloo."""
    backend = td.Backend.default_device_backend_map.get(kind, "gloo")
    return backend if td.is_backend_available(backend) else "gloo"


def pick_backend(backend: str, device: torch.device) -> str:
    """The backend that `auto` stands for on this device. Raises for one that cannot work."""
    own = _own_backend(device.type)
    if backend == "auto":
        return own
    if backend not in ("gloo", "nccl", "mpi"):
        raise DistError(f"The backend {backend} is unknown. Use auto, nccl, gloo or mpi.")
    if backend == "nccl" and own != "nccl":
        raise DistError("The backend nccl needs a CUDA GPU. Use auto or gloo.")
    if backend == "mpi" and not td.is_mpi_available():
        raise DistError("The backend mpi needs a torch that was built with MPI. Use auto or gloo.")
    return backend


def require_same_choice(store: td.Store, me: Identity, device: torch.device, backend: str) -> None:
    """Raises on a rank whose device type or backend is not rank 0's. Every rank must call it.

    It goes through the store, as ranks with different backends would wait for each other for ever.
    """
    own = f"{device.type} with {backend}"
    if me.rank == 0:
        store.set("device", own)
    elif (main := store.get("device").decode()) != own:
        raise DistError(
            f"Rank {me.rank} on {socket.gethostname()} would run on {own}, but rank 0 on {main}. "
            "Check each machine's GPUs with nvidia-smi, or give all ranks the same dist.device "
            "and dist.backend."
        )


def describe_device(device: torch.device) -> dict[str, str | None]:
    """The device's type, model and driver. What its backend does not tell is None."""
    model = driver = None
    module = torch.get_device_module(device)
    if device.type == "mps":
        model = torch.backends.mps.get_name()
        driver = f"macOS {platform.mac_ver()[0]}"
    elif hasattr(module, "get_device_name"):
        model = module.get_device_name(device.index)
    if device.type == "cuda":
        driver = nvidia_driver()
    return {"type": device.type, "model": model, "driver": driver}


def nvidia_driver() -> str | None:
    """The driver's version, such as 580.65.06, from the library behind nvidia-smi."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:  # AMD's GPUs go by the name of cuda too.
        return None
    version = ctypes.create_string_buffer(80)
    nvml.nvmlInit_v2()
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    return version.value.decode() or None
