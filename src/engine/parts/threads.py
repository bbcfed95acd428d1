"""How many threads torch computes with."""

import functools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from muster import dist

CGROUPS = Path("/sys/fs/cgroup")


def available(jobs_at_once: int = 1) -> int:
    """The cores that this job may use, over its ranks on a host. Every rank must call it.

    All get the same number, since sums depend on it.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    cpus = cpus or set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    neighbours = [theirs for where, theirs in dist.all_gather((host, cpus)) if where == host]
    rivals = sum(not cpus.isdisjoint(theirs) for theirs in neighbours)  # srun may bind each apart.
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "inf")
    is_set = os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}  # That is a rank's limit.
    cores = len(cpus) if is_set else min(len(cpus), _torchs_choice())
    share = min(cores / rivals, min(cgroup_quota(), float(granted)) / len(neighbours))
    return max(min(dist.all_gather(min(int(share / jobs_at_once), _torchs_choice()))), 1)


@functools.cache
def _torchs_choice() -> int:
    """OMP_NUM_THREADS, or else the physical cores. It is asked before any number is set."""
    return torch.get_num_threads()


def cgroup_quota(root: Path = CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> float:
    """How many CPUs' time this process may take, as a container's limit says."""
    quotas = [float("inf")]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        own = root / controllers / path.lstrip("/")
        for folder in [own, *own.parents[: len(Path(path).parts) - 1]]:
            for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # v2, and v1
                with suppress(OSError, ValueError):
                    quota, period = " ".join((folder / name).read_text() for name in names).split()
                    quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)


def use(threads: int) -> None:
    """Sets the number for this process."""
    _torchs_choice()
    torch.set_num_threads(threads)


@contextmanager
def one_thread() -> Iterator[None]:
    """Inside, torch sums as it does in a loader worker."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class Threads:
    """Under `threads=auto`, a run that goes on with as many ranks keeps its number."""

    def __init__(self, is_auto: bool) -> None:
        self.is_auto = is_auto

    def state_dict(self) -> dict[str, list[int]]:
        return {"threads": [dist.get_world_size(), torch.get_num_threads()]}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        ranks, threads = state["threads"]
        if self.is_auto and ranks in (None, dist.get_world_size()):
            torch.set_num_threads(min(threads, torch.get_num_threads()))
