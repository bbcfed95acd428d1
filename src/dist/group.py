"""Joining and leaving the process group. With no group, every function acts as rank 0 of 1."""

import functools
import logging
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as td

from . import network, printing
from .hub import Hub
from .identity import LOOPBACK, DistError, Identity, detect, gpu_index, is_loopback
from .rollcall import RollCall

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

FOREVER = timedelta(days=20)  # For waits that the roll call times; fits 32-bit milliseconds.
BACKSTOP_SECONDS = 30  # torch's own timeout comes after the roll call's, which names the rank.


@dataclass(frozen=True)
class Context:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    device: torch.device

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            report(error)
        shutdown()


@dataclass
class Session:
    """What `init` set up."""

    context: Context | None = None
    roll: RollCall | None = None
    store: td.Store | None = None
    side: Any = None  # A gloo group: objects stay off the GPU, and waits on it need no GPU sync.
    undo: list[Callable[[], object]] = field(default_factory=list)


session = Session()
# A store outlives shutdown, since a quick rank's next init may reach it before rank 0's does.
_stores: dict[tuple[str, int], tuple[td.Store, int]] = {}


def init(
    launcher: str = "auto", backend: str = "auto", timeout: float = 4800, print_all: bool = False
) -> Context:
    """Joins the launcher that started this process. Every rank must call it.

    `timeout` is how many seconds a rank waits for the others, here and in every later call.
    """
    return join(detect(os.environ, launcher), backend, timeout, print_all)


def join(
    me: Identity,
    backend: str = "auto",
    timeout: float = 4800,
    print_all: bool = False,
    listener: socket.socket | None = None,
    **group_options: Any,
) -> Context:
    """`init` for a known identity. A parent may hand rank 0 the `listener` for its store."""
    if session.context or is_distributed():
        raise DistError("This process has a process group already. Call shutdown() first.")
    if not timeout > 0:
        raise DistError(f"The timeout is {timeout}. Give a positive number of seconds.")
    device = _pick_device(me)
    backend = pick_backend(backend, device)
    context = Context(me.rank, me.world_size, me.local_rank, me.local_world_size, device)
    session.context = context
    printing.set_printing(print_all or me.rank == 0)
    if me.launcher != "single":
        printing.name_rank_in_warnings(me.rank)
        try:
            store = _take_roll(me, timeout, listener)
            _make_groups(context, store, backend, timeout, group_options)
        except BaseException as error:
            if session.roll and session.roll.link:
                report(error)
            shutdown()
            raise
    return context


def _pick_device(me: Identity) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    device = torch.device("cuda", gpu_index(me, visible, os.environ))
    if visible < me.local_world_size and me.rank == 0:
        log.warning(
            "Each rank sees one GPU, which can break NCCL's peer access. Use --gpus-per-node."
        )
    torch.cuda.set_device(device)
    return device


def pick_backend(backend: str, device: torch.device) -> str:
    if backend == "auto":
        return "nccl" if device.type == "cuda" and td.is_nccl_available() else "gloo"
    usable = {
        "gloo": True,
        "nccl": device.type == "cuda" and td.is_nccl_available(),
        "mpi": td.is_mpi_available(),
    }
    if not usable.get(backend):
        needs = {"nccl": "needs a CUDA GPU", "mpi": "needs a torch that was built with MPI"}
        raise DistError(
            f"The backend {backend} {needs.get(backend, 'is unknown')}. Use auto or gloo."
        )
    return backend


def open_store(me: Identity, listener: socket.socket | None = None) -> tuple[str, td.Store]:
    """Rank 0's address, and a store whose keys belong to this job, attempt and call alone."""
    one_machine = me.local_world_size == me.world_size and not is_loopback(me.master_addr)
    address = LOOPBACK if one_machine else me.master_addr
    # Under torchrun the agent serves the store, and its keys outlive a restart of the ranks.
    agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and (
        os.environ.get("MASTER_PORT") == str(me.master_port)
    )
    where = (me.master_addr if agent else address, me.master_port)
    store, uses = _stores.get(where, (None, 0))
    if store is None and me.rank == 0 and not agent:
        fd = (listener or network.listen(*where)).detach()
        store = td.TCPStore(
            *where, None, True, FOREVER, wait_for_workers=False, master_listen_fd=fd
        )
    elif store is None:
        network.connect(*where).close()
        store = td.TCPStore(*where, None, False, FOREVER)
    _stores[where] = store, uses + 1
    names = ["TORCHELASTIC_RESTART_COUNT"] if agent else []
    names += ["SLURM_JOB_ID", "SLURM_STEP_ID"] if me.launcher == "slurm" else []
    prefix = "/".join(["muster", *(os.environ.get(name, "") for name in names), str(uses)])
    return address, td.PrefixStore(prefix, store)


def _take_roll(me: Identity, timeout: float, listener: socket.socket | None) -> td.Store:
    roll = session.roll = RollCall(me, timeout)
    roll.start()
    address, store = open_store(me, listener)
    if me.rank == 0:
        hub = Hub(network.listen(address), me.world_size, timeout)
        store.set("hub", str(hub.listener.getsockname()[1]))
        hub.start()
    sock = network.connect(address, int(store.get("hub")))
    here = network.local_address(sock)
    roll.attend(sock)

    # Left alone, gloo binds to whatever the host name resolves to, which peers may not reach.
    interface = network.interface_of(roll.main_address if is_loopback(here) else here)
    if interface and "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        session.undo.append(lambda: os.environ.pop("GLOO_SOCKET_IFNAME", None))
    return store


def _make_groups(
    context: Context, store: td.Store, backend: str, timeout: float, options: dict[str, Any]
) -> None:
    roll, excepthook = session.roll, sys.excepthook
    assert roll
    if backend == "nccl":
        options = {"device_id": context.device} | options
    limit = min(timedelta(seconds=min(timeout, 1e9) + BACKSTOP_SECONDS), FOREVER)
    td.init_process_group(
        backend, None, limit, context.world_size, context.rank, store=store, **options
    )
    session.store = store
    session.side = td.new_group(backend="gloo", timeout=FOREVER)
    roll.issued = get_default_group()._get_sequence_number_for_group
    roll.blocked = None

    def report_uncaught(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(error)
        excepthook(kind, error, traceback)

    sys.excepthook = report_uncaught
    session.undo.append(lambda: setattr(sys, "excepthook", excepthook))
    # Unlike atexit, this also runs at the end of a multiprocessing child, and never in a fork.
    session.undo.append(multiprocessing.util.Finalize(None, shutdown, exitpriority=0).cancel)


def report(error: BaseException) -> bool:
    """Ends the other ranks, naming this one. Returns whether `error` was the job's first fault."""
    return session.roll.report(error) if session.roll else True


def shutdown() -> None:
    """Leaves the group and restores `print`. Waits for nobody, and may be called twice."""
    roll, undo = session.roll, session.undo
    session.context = session.roll = session.store = session.side = None
    session.undo = []
    if roll:
        roll.issued = lambda: 0
        roll.leave()
    # Destroying an NCCL group hangs if a peer has failed.
    if is_distributed() and roll and roll.verdict and td.get_backend() == "nccl":
        td.distributed_c10d._abort_process_group()
    elif is_distributed():
        td.destroy_process_group()
    for step in undo:
        step()
    printing.restore()


def is_distributed() -> bool:
    return td.is_available() and td.is_initialized()


def get_default_group() -> Any:
    """torch's default process group, or None."""
    return td.group.WORLD if is_distributed() else None


def get_rank(group: Any = None) -> int:
    return td.get_rank(group) if is_distributed() else 0


def get_world_size(group: Any = None) -> int:
    return td.get_world_size(group) if is_distributed() else 1


def get_dist_info(group: Any = None) -> tuple[int, int]:
    return get_rank(group), get_world_size(group)


def is_main_process(group: Any = None) -> bool:
    return get_rank(group) == 0


def master_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Makes `function` do nothing off rank 0."""

    @functools.wraps(function)
    def on_main(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_main_process() else None

    return on_main


def side_group() -> Any:
    """Made here if someone else set up torch.distributed, in which case there is no roll call."""
    if session.side is None or session.side not in td.distributed_c10d._world.pg_map:
        session.side = td.new_group(backend="gloo")
    return session.side
