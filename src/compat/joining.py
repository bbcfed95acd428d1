"""Setting up the process group, as research scripts ask for it."""

import logging
import os
import socket
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import torch

from muster import dist
from muster.dist import printing
from muster.dist.identity import LOOPBACK
from muster.dist.monitor import network

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 4800
QUIET_SECONDS = 30  # A longer wait for rank 0's file gets a warning.


def init_distributed_mode(args: Any, group_of_one: bool = False) -> None:
    """Joins the launcher, if there is one, and describes the job in `args` and the environment.

    Every rank must call it. With `group_of_one`, a process that no launcher started gets a group
    too, for scripts such as DINO's that call torch.distributed without asking.
    """
    url = getattr(args, "dist_url", None) or "env://"
    print_all = getattr(args, "print_all", False)
    me, context = _join(url, os.environ, group_of_one, print_all=print_all)

    args.rank = me.rank
    args.world_size = me.world_size
    args.dist_url = url
    args.gpu = me.local_rank if context.device.index is None else context.device.index
    args.distributed = dist.is_distributed()
    args.dist_backend = str(torch.distributed.get_backend()) if args.distributed else "gloo"
    if args.distributed:
        os.environ.update(me.environ())


def _init_dist_pytorch(backend: str, **kwargs: Any) -> None:
    """Joins through RANK and its kin. `kwargs` are those of `init_process_group`."""
    url = kwargs.pop("init_method", None) or "env://"
    environ = dict(os.environ)
    for name in ("rank", "world_size"):
        if name in kwargs:
            environ[name.upper()] = str(kwargs.pop(name))
    timeout = kwargs.pop("timeout", TIMEOUT_SECONDS)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if backend == "nccl" and not torch.cuda.is_available():
        backend = "gloo"
    _join(url, environ, backend=backend, timeout=seconds, print_all=True, **kwargs)


def setup_for_distributed(is_master: bool = False, *, is_main: bool = False) -> None:
    """Silences `print` to stdout on a rank that gives False. `is_main` is 4M's name for it."""
    printing.set_printing(is_master or is_main)


def _join(
    url: str,
    environ: Mapping[str, str],
    group_of_one: bool = False,
    timeout: float = TIMEOUT_SECONDS,
    **options: Any,
) -> tuple[dist.Identity, dist.Context]:
    """`dist.join` at a URL of torch's."""
    environ = dict(environ)
    parts = urlsplit(url)
    file = None
    listener = None
    if parts.scheme == "tcp" and parts.hostname and parts.port:
        environ |= _master(parts.hostname, parts.port)
    elif parts.scheme == "file" and parts.path and not parts.netloc:
        # torchrun, srun and mpirun tell where rank 0 is. Only ranks started by hand need the file.
        has_master = environ.get("MASTER_ADDR") and environ.get("MASTER_PORT")
        if environ.get("RANK") and not has_master:
            file = Path(unquote(parts.path))
            listener, master = _meet_through(file, environ, timeout)
            environ |= master
    elif parts.scheme != "env":
        raise dist.DistError(
            f"Cannot meet at {url!r}. Use env://, tcp://HOST:PORT or file:///PATH."
        )

    me = dist.detect(environ)
    if group_of_one and me.launcher == "single":
        listener = network.listen(LOOPBACK)
        me = dist.Identity(master_port=listener.getsockname()[1], launcher="env")
    try:
        return me, dist.join(me, timeout=timeout, listener=listener, **options)
    finally:
        if file and me.rank == 0:
            file.unlink(missing_ok=True)


def _master(host: str, port: int | str) -> dict[str, str]:
    return {"MASTER_ADDR": host, "MASTER_PORT": str(port)}


def _meet_through(
    file: Path, environ: Mapping[str, str], timeout: float
) -> tuple[socket.socket | None, dict[str, str]]:
    """Rank 0 listens on a free port and writes its address into `file`, for the others to read."""
    me = dist.detect({**environ, **_master(LOOPBACK, 1)})  # Only the ranks are known so far.
    if me.rank > 0:
        return None, _wait_for_address(file, timeout)

    one_machine = me.world_size == 1 or environ.get("LOCAL_WORLD_SIZE") == str(me.world_size)
    host = LOOPBACK if one_machine else socket.gethostname()
    listener = network.listen(host)
    port = listener.getsockname()[1]
    try:
        file.write_text(f"{host} {port}\n")
    except OSError as error:
        listener.close()
        raise dist.DistError(
            f"Rank 0 cannot write {file}: {error.strerror}. "
            "Name a file in a folder that all ranks share."
        ) from None
    return listener, _master(host, port)


def _wait_for_address(file: Path, timeout: float) -> dict[str, str]:
    """The address in `file`, once something answers there: a killed job may have left its own."""
    start = time.monotonic()
    warned = False
    while (waited := time.monotonic() - start) < timeout:
        try:
            host, port = file.read_text().split()
            socket.create_connection((host, int(port)), timeout=5).close()
        except (OSError, ValueError):
            if waited > QUIET_SECONDS and not warned:
                log.warning(f"Still waiting for rank 0 to write its address into {file}.")
                warned = True
            time.sleep(0.1)
        else:
            return _master(host, port)
    raise dist.DistError(
        f"After {timeout:g} s, {file} holds no address at which rank 0 answers. "
        "Start rank 0, and name a file in a folder that all ranks share."
    )
