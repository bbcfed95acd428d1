"""Joining and leaving the process group. With no group, every function acts as rank 0 of 1."""

import functools
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as td

from . import printing, torch_private
from .devices import pick_backend, pick_device, require_same_choice
from .identity import DistError, Identity, detect, is_loopback
from .monitor import marks, network
from .monitor.rollcall import RollCall
from .monitor.store import FOREVER, open_store, take_roll

P = ParamSpec("P")
T = TypeVar("T")

BACKSTOP_SECONDS = 30  # torch's own timeout comes after the roll call's, which names the rank.


@dataclass(frozen=True)
class Context:
    """This rank's place and device. As a context manager, it reports an error and shuts down."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    device: torch.device

    @property
    def backend(self) -> str:
        """That of the process group. For a process with none, the one that its device takes."""
        return str(td.get_backend()) if is_distributed() else pick_backend("auto", self.device)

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
    undo: ExitStack = field(default_factory=ExitStack)


session = Session()


def init(
    launcher: str = "auto",
    backend: str = "auto",
    timeout: float = 4800,
    print_all: bool = False,
    device: str = "auto",
) -> Context:
    """Joins the launcher that started this process. Every rank must call it.

    `timeout` is how many seconds a rank waits for the others, here and in every later call.
    `device` is a device type, or `auto` for torch's accelerator, else the CPU.
    """
    return join(detect(os.environ, launcher), backend, timeout, print_all, device=device)


def join(
    me: Identity,
    backend: str = "auto",
    timeout: float = 4800,
    print_all: bool = False,
    listener: socket.socket | None = None,
    device: str = "auto",
    on_failure: Callable[[str], object] | None = None,
    **group_options: Any,
) -> Context:
    """`init` for a known identity. Every rank must call it.

    A parent may hand rank 0 the `listener` for its store. `on_failure` is as the function of that
    name, and also hears of a failure while the ranks join.
    """
    if session.roll and not is_distributed():  # The script has called destroy_process_group.
        shutdown()
    if session.context or is_distributed():
        raise DistError("This process has a process group already. Call shutdown() first.")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise DistError(f"The timeout is {timeout!r}. Give a positive number of seconds.")
    pick_backend(backend, torch.device("cuda"))  # What no device could fix is said at once.
    if me.launcher == "single":
        context = _take_device(me, device)
        printing.set_printing(True)
        return context

    printing.set_printing(print_all or me.rank == 0)
    printing.name_rank_in_warnings(me.rank)
    marks.status = marks.Status()
    roll = session.roll = RollCall(me, timeout)
    if on_failure:
        roll.on_verdict.append(on_failure)
    try:
        with marks.waiting("init"):
            roll.start()
            session.store = take_roll(roll, *open_store(me, listener))
            _bind_to_route(roll)
            _watch_for_the_end()
            # Only now can a rank whose GPU does not work tell the others, who would wait for it.
            context = _take_device(me, device)
            backend = pick_backend(backend, context.device)
            require_same_choice(session.store, me, context.device, backend)
            if backend == "nccl":  # Connects now: in the first step rank 0 may be busy.
                group_options.setdefault("device_id", context.device)
            _make_groups(roll, session.store, backend, group_options)
    except BaseException as error:
        if roll.link:
            report(error, plain=isinstance(error, DistError))
        shutdown()
        raise
    return context


def _take_device(me: Identity, kind: str) -> Context:
    device = pick_device(me, kind)
    session.context = Context(me.rank, me.world_size, me.local_rank, me.local_world_size, device)
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        marks.mark(gpu=visible.split(",")[device.index] if visible else str(device.index))
    return session.context


def _bind_to_route(roll: RollCall) -> None:
    """Left alone, gloo binds to whatever the host name resolves to, which peers may not reach."""
    assert roll.link
    here = network.local_address(roll.link.sock)
    address = roll.main_address if is_loopback(here) else here
    interface = network.interface_of(address)
    # Between machines, NCCL knows best. On one, it too has no need to listen to the network.
    for library in ("GLOO", "NCCL") if is_loopback(address) else ("GLOO",):
        if interface and (name := f"{library}_SOCKET_IFNAME") not in os.environ:
            os.environ[name] = interface
            session.undo.callback(os.environ.pop, name, None)


def _watch_for_the_end() -> None:
    """A script need not call `shutdown`, nor catch its exceptions."""
    excepthook = sys.excepthook

    def report_uncaught(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(error)
        excepthook(kind, error, traceback)

    sys.excepthook = report_uncaught
    session.undo.callback(setattr, sys, "excepthook", excepthook)
    # Unlike atexit, this also runs at the end of a multiprocessing child, and never in a fork.
    session.undo.callback(multiprocessing.util.Finalize(None, shutdown, exitpriority=0).cancel)


def _make_groups(roll: RollCall, store: td.Store, backend: str, options: dict[str, Any]) -> None:
    rank = roll.me.rank
    world_size = roll.me.world_size
    excepthook = sys.excepthook
    limit = timedelta(seconds=min(roll.timeout + BACKSTOP_SECONDS, FOREVER.total_seconds()))
    td.init_process_group(backend, None, limit, world_size, rank, store=store, **options)
    sys.excepthook = excepthook  # torch's holds stderr back, and ours names the rank.
    if backend != "mpi":  # which counts no collectives
        roll.issued = torch_private.collective_counter(get_default_group())
    # new_group would take the default group's store, and MPI's group has none.
    session.side = td.ProcessGroupGloo(td.PrefixStore("side", store), rank, world_size, FOREVER)
    session.side.barrier().wait()  # Rank 0 may exit next, and with it the store.


def report(error: BaseException, plain: bool = False, scrub: Callable[[str], str] = str) -> bool:
    """Ends the other ranks, naming this one. Returns whether `error` was the job's first fault.

    `plain` marks it as bad input: it is shown by its message alone, as a `DistError` always is,
    and the other ranks exit with status 2. `scrub` takes secrets out of its text.
    """
    if not session.roll:
        return True
    return session.roll.report(error, plain, scrub)


def failed_on_bad_input() -> bool:
    """Whether the job's first fault was one that some rank reported as bad input."""
    verdict = session.roll.verdict if session.roll else None
    return bool(verdict and verdict.get("bad_input"))


def on_failure(callback: Callable[[str], object]) -> None:
    """`callback(cause)` gets a few seconds, on another thread, when any rank fails."""
    if session.roll:
        session.roll.on_verdict.append(callback)


def leave() -> None:
    """`shutdown` for a process that ends next with `os._exit`, which frees a gloo group sooner."""
    if session.roll and is_distributed() and td.get_backend() == "gloo":
        session.roll.leave()
    else:
        shutdown()


def shutdown() -> None:
    """Leaves the group and restores `print`. Not a collective, and may be called twice."""
    roll = session.roll
    if roll:
        roll.leave()
    session.context = session.roll = session.store = session.side = None
    # Destroying an NCCL group hangs if a peer has failed.
    if is_distributed() and roll and roll.verdict and td.get_backend() == "nccl":
        torch_private.abort_process_groups()
    elif is_distributed():
        td.destroy_process_group()
    session.undo.close()
    printing.restore()


def is_distributed() -> bool:
    """Whether this process has a process group, even one of a single rank."""
    return td.is_available() and td.is_initialized()


def get_default_group() -> Any:
    """torch's default process group, or None."""
    return td.group.WORLD if is_distributed() else None


def get_rank(group: Any = None) -> int:
    """This process's number in `group`, from 0."""
    return td.get_rank(group) if is_distributed() else 0


def get_world_size(group: Any = None) -> int:
    """The number of ranks in `group`."""
    return td.get_world_size(group) if is_distributed() else 1


def get_dist_info(group: Any = None) -> tuple[int, int]:
    """The rank and the world size."""
    return get_rank(group), get_world_size(group)


def is_main_process(group: Any = None) -> bool:
    """Whether this is rank 0 of `group`."""
    return get_rank(group) == 0


def master_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Makes `function` do nothing off rank 0."""

    @functools.wraps(function)
    def on_main(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_main_process() else None

    return on_main


def side_group() -> Any:
    """The gloo group for objects.

    If someone else set up torch.distributed, there is no roll call, and the group is made here.
    Every rank must then make the first call.
    """
    if not session.roll and not torch_private.is_live_group(session.side):
        session.side = td.new_group(backend="gloo")
    return session.side
