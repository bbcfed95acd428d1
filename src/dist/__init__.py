"""torch.distributed with a roll call. This folder needs only torch: lift it into any project."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .identity import DistError, Identity, detect
from .monitor.marks import advance, long_work, set_step, waiting, watched

if TYPE_CHECKING:
    from .collectives import (
        all_gather,
        all_reduce_numbers,
        barrier,
        broadcast_object,
        collect_results,
        main_first,
        reduce_dict,
        require_same,
    )
    from .files import load_state_dict, save_on_all, save_on_main
    from .group import (
        Context,
        failed_on_bad_input,
        get_default_group,
        get_dist_info,
        get_rank,
        get_world_size,
        init,
        is_distributed,
        is_main_process,
        join,
        leave,
        master_only,
        on_failure,
        report,
        shutdown,
    )
    from .monitor.recorder import give_up, keep_flight_record, lost_ranks
    from .workqueue import WorkQueue, pick_up, post

__all__ = [
    "Context",
    "DistError",
    "Identity",
    "WorkQueue",
    "advance",
    "all_gather",
    "all_reduce_numbers",
    "barrier",
    "broadcast_object",
    "collect_results",
    "detect",
    "failed_on_bad_input",
    "get_default_group",
    "get_dist_info",
    "get_rank",
    "get_world_size",
    "give_up",
    "init",
    "is_distributed",
    "is_main_process",
    "join",
    "keep_flight_record",
    "leave",
    "load_state_dict",
    "long_work",
    "lost_ranks",
    "main_first",
    "master_only",
    "on_failure",
    "pick_up",
    "post",
    "reduce_dict",
    "report",
    "require_same",
    "save_on_all",
    "save_on_main",
    "set_step",
    "shutdown",
    "waiting",
    "watched",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports torch on first use, so that `detect` answers at once on a login node."""
        if name in __all__:
            for module in ("group", "collectives", "workqueue", "files", "monitor.recorder"):
                if value := getattr(import_module(f".{module}", __name__), name, None):
                    return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
