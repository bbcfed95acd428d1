"""The helpers that research repos pass around, under their usual names.

Delete your dist.py and import from here. docs/dist.md lists what behaves differently.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from importlib import import_module
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import torch

from muster import dist
from muster.dist import (
    barrier,
    broadcast_object,
    collect_results,
    get_default_group,
    get_dist_info,
    get_rank,
    get_world_size,
    is_distributed,
    is_main_process,
    main_first,
    master_only,
    printing,
    save_on_all,
    save_on_main,
    shutdown,
)
from muster.engine import LossMeter, cosine_lr_schedule, count_parameters, warmup_lr_schedule

__all__ = [
    "GCGEvalDDP",  # noqa: F822
    "LossMeter",
    "RegionCapDDP",  # noqa: F822
    "_init_dist_pytorch",
    "barrier",
    "broadcast_object",
    "collect_results",
    "collect_results_cpu",
    "cosine_lr_schedule",
    "count_parameters",
    "detect",
    "get_default_group",
    "get_dist_info",
    "get_rank",
    "get_world_size",
    "init",
    "init_distributed_mode",
    "is_dist_avail_and_initialized",
    "is_distributed",
    "is_main_process",
    "load_state_dict",
    "main_first",
    "master_only",
    "reduce_dict",
    "save_on_all",
    "save_on_main",
    "save_on_master",
    "set_global_logging_level",
    "setup_for_distributed",
    "shutdown",
    "warmup_lr_schedule",
]

init, detect = dist.init, dist.detect
is_dist_avail_and_initialized = is_distributed
save_on_master = save_on_main


def __getattr__(name: str) -> Any:
    """The datasets are looked up late, so that the COCO files can be deleted."""
    datasets = {"RegionCapDDP": "RegionCaptions", "GCGEvalDDP": "ImageFolder"}
    if name not in datasets:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("muster.data"), datasets[name])


def _master_of(url: str) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.scheme == "tcp" and parts.hostname and parts.port:
        return {"MASTER_ADDR": parts.hostname, "MASTER_PORT": str(parts.port)}
    if parts.scheme != "env":
        raise dist.DistError(f"Cannot meet at {url!r}. Use env:// or tcp://HOST:PORT.")
    return {}


def init_distributed_mode(args: Any) -> None:
    """Joins the launcher, if there is one, and describes the job in `args` and the environment."""
    url = getattr(args, "dist_url", None) or "env://"
    me = dist.detect(os.environ | _master_of(url))
    context = dist.join(me, print_all=getattr(args, "print_all", False))

    args.rank, args.world_size, args.dist_url = me.rank, me.world_size, url
    args.gpu = me.local_rank if context.device.index is None else context.device.index
    args.distributed = is_distributed()
    args.dist_backend = str(torch.distributed.get_backend()) if args.distributed else "gloo"
    if args.distributed:
        os.environ.update(me.environ())


def _init_dist_pytorch(backend: str, **kwargs: Any) -> None:
    """Joins through RANK and its kin. `kwargs` are those of `init_process_group`."""
    environ = os.environ | _master_of(kwargs.pop("init_method", None) or "env://")
    for name in ("rank", "world_size"):
        if name in kwargs:
            environ[name.upper()] = str(kwargs.pop(name))
    timeout = kwargs.pop("timeout", 4800)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if backend == "nccl" and not torch.cuda.is_available():
        backend = "gloo"
    dist.join(dist.detect(environ), backend, seconds, print_all=True, **kwargs)


def setup_for_distributed(is_master: bool) -> None:
    printing.set_printing(is_master)


def collect_results_cpu(result_part: Iterable[Any], size: int, tmpdir: Any = None) -> Any:
    """No disk is used, so `tmpdir` is left as it is."""
    return collect_results(result_part, size)


def reduce_dict(input_dict: Mapping[Any, Any], average: bool = True) -> dict[Any, torch.Tensor]:
    """Tensors keep their shape, device and floating type; other values become float64."""
    if not isinstance(input_dict, Mapping):
        dist.reduce_dict(input_dict, average)  # raises on every rank
    numbers: dict[Any, Any] = {}
    for key, value in input_dict.items():
        if torch.is_tensor(value) and value.numel() != 1:
            numbers |= {(key, index): item for index, item in enumerate(value.flatten().tolist())}
        else:
            numbers[key] = value
    in_order, reduced = iter(dist.reduce_dict(numbers, average).values()), {}
    for key, value in input_dict.items():
        like = value if torch.is_tensor(value) else torch.tensor(0)
        dtype = like.dtype if like.is_floating_point() else torch.float64
        flat = torch.tensor(list(islice(in_order, like.numel())), dtype=dtype, device=like.device)
        reduced[key] = flat.view(like.shape)
    return reduced


def load_state_dict(state_dict_path: str | os.PathLike[str], loc: Any = "cpu") -> dict[str, Any]:
    return dist.load_state_dict(state_dict_path, loc)


def set_global_logging_level(level: int = logging.ERROR, prefices: Iterable[str] = ("",)) -> None:
    """Sets the level of every logger whose name starts with one of `prefices`."""
    starts = (prefices,) if isinstance(prefices, str) else tuple(prefices)
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(starts):
            logging.getLogger(name).setLevel(level)
