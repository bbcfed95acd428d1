"""Every private name of torch's that this folder uses. tests/dist/test_private.py tries each."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as td
from torch._C import _distributed_c10d as c10d

_refusal = threading.local()


def collective_counter(group: Any) -> Callable[[], int]:
    """A function that tells how many collectives this rank has issued on `group`."""
    return group._get_sequence_number_for_group


@contextmanager
def before_collectives(callback: Callable[[], None]) -> Iterator[None]:
    """Inside, each of torch's collectives in this thread first calls `callback`, once or more."""
    module: Any = td.distributed_c10d
    thread = threading.get_ident()

    def announced(function: Callable[..., Any], *arguments: object) -> Any:
        if threading.get_ident() == thread:
            callback()
        return function(*arguments)

    # Each of torch's collectives calls one of these before it sends.
    originals = {name: getattr(module, name) for name in ("_check_single_tensor", "BarrierOptions")}
    for name, original in originals.items():
        setattr(module, name, partial(announced, original))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(module, name, original)


@contextmanager
def refusing_collectives(error: Exception) -> Iterator[None]:
    """Makes this thread's collectives raise `error`, and send nothing."""
    _refusal.error = error
    try:
        with before_collectives(raise_if_refused):
            yield
    finally:
        _refusal.error = None


def raise_if_refused() -> None:
    """Raises inside `refusing_collectives`."""
    if error := getattr(_refusal, "error", None):
        raise error


def abort_process_groups() -> None:
    """Ends all groups without waiting for their peers."""
    td.distributed_c10d._abort_process_group()


def is_live_group(group: Any) -> bool:
    """Whether torch made `group`, and has not destroyed it since."""
    return group in td.distributed_c10d._world.pg_map


def source_rank(transfer: Any) -> int:
    """Who sent what a finished `recv_anysource` received."""
    return transfer._source_rank()


def flight_recorder(backend: str) -> Callable[[], bytes]:
    """A function that gives torch's record of this rank's latest collectives, as a pickle."""
    return getattr(c10d, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace")
