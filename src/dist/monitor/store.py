"""Where the ranks find each other: torch's key-value store, and through it the roll call's hub."""

import logging
import os
import resource
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as td

from ..identity import LOOPBACK, Identity, is_loopback
from . import network
from .hub import Hub
from .rollcall import RollCall

log = logging.getLogger(__name__)

HINT_SECONDS = 10
FILES_A_RANK = 8  # that rank 0 may hold open: for the store, the roll call and gloo's groups
LAZY_FROM = 8  # ranks
FOREVER = timedelta(days=20)  # For waits that the roll call times; fits 32-bit milliseconds.

# A store outlives shutdown, since a quick rank's next init may reach it before rank 0's does.
_stores: dict[tuple[str, int], tuple[td.Store, int]] = {}


def _meeting_address(me: Identity) -> str:
    """Ranks that are known to share one machine keep off the network."""
    guessed = me.launcher == "env" and "LOCAL_WORLD_SIZE" not in os.environ
    one_machine = me.local_world_size == me.world_size and not guessed
    return LOOPBACK if one_machine and not is_loopback(me.master_addr) else me.master_addr


def _allow_for(world_size: int) -> None:
    """Every connection is an open file, and the usual limit of 1,024 is only a soft one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4096 + FILES_A_RANK * world_size
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    if world_size >= LAZY_FROM:  # Or gloo connects all pairs, most of which never talk.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def hint_if_alone(me: Identity, has_peers: Callable[[], bool]) -> threading.Timer:
    """Has rank 0 of an srun step speak up if nobody joins it. Cancel the timer once all have.

    No variable tells the shell of `srun --pty` from a step inside it, which inherits them all.
    """

    def hint() -> None:
        if me.launcher == "slurm" and me.world_size > 1 and not has_peers():
            log.warning(
                f"This process is task 0 of {me.world_size} in an srun step, and no other task has "
                f"joined it in {HINT_SECONDS} s. If you typed this command in a shell of `srun "
                "--pty`, none will: use dist=single, or dist=local for several ranks."
            )

    timer = threading.Timer(HINT_SECONDS, hint)
    timer.daemon = True
    timer.start()
    return timer


def open_store(me: Identity, listener: socket.socket | None = None) -> tuple[str, td.Store]:
    """Rank 0's address, and a store whose keys belong to this job and this call alone.

    Under torchrun the agent serves the store, so it may hold the keys of an earlier attempt.
    """
    _allow_for(me.world_size)
    master = me.master_addr, me.master_port
    agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    agent = agent and os.environ.get("MASTER_PORT") == str(me.master_port)
    address = _meeting_address(me)
    where = master if agent else (address, me.master_port)
    store, uses = _stores.get(master, (None, 0))
    if store is None and me.rank == 0 and not agent:
        fd = (listener or network.listen(*where)).detach()  # Or torch listens on every address.
        store = td.TCPStore(*where, 1, True, FOREVER, wait_for_workers=False, master_listen_fd=fd)
    elif store is None:
        network.connect(*where).close()
        store = td.TCPStore(*where, None, False, FOREVER)
    _stores[master] = store, uses + 1
    step = ("SLURM_JOB_ID", "SLURM_STEP_ID") if me.launcher == "slurm" else ()
    prefix = "/".join(["muster", *(os.environ.get(name, "") for name in step), str(uses)])
    return address, td.PrefixStore(prefix, store)


def connect_to(address: str, store: td.Store, key: str) -> tuple[socket.socket, str]:
    """Connects to the port that rank 0 has put under `key`. Returns the secret beside it too."""
    sock = network.connect(address, lambda: int(store.get(key).split()[0]))
    return sock, store.get(key).split()[1].decode()


def take_roll(roll: RollCall, address: str, store: td.Store) -> td.Store:
    """Waits for all ranks, and returns a store of this attempt's own. Every rank must call it."""
    hint = None
    if roll.me.rank == 0:
        hub = Hub(network.listen(address), roll.me.world_size, roll.timeout)
        store.set("hub", f"{hub.listener.getsockname()[1]} {hub.secret}")
        hub.start()
        hint = hint_if_alone(roll.me, lambda: len(hub.members) > 1)
    # torchrun's restart count cannot tell attempts apart: each node keeps its own.
    roll.attend(*connect_to(address, store, "hub"))
    if hint:
        hint.cancel()
    return td.PrefixStore(roll.token, store)
