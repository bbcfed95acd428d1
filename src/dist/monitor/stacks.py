"""Where a rank is stuck: in which call, in which child process, or on its device."""

import multiprocessing
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any

from ..garbage import gc_paused
from .supervisor import dump_stacks

PATIENCE_SECONDS = 0.5  # for the device and the children to answer

# The watchdog sets these.
device: Any = None
pipe: int | None = None  # to which this process and its forks write their stacks when asked


def _calls(thread: int) -> list[tuple[FrameType, int]]:
    """A thread's frames with their line numbers, the latest first."""
    # In Python 3.11 a collection can start while a frame is fetched. If that lets the thread
    # run on, the frame is gone by then, and the process dies of SIGSEGV.
    with gc_paused():
        frame = sys._current_frames().get(thread)
        return list(traceback.walk_stack(frame)) if frame else []


def describe(thread: int) -> str:
    """The stack of a thread that makes no progress, and what it may be waiting for."""
    stack = traceback.StackSummary.extract(reversed(_calls(thread)[:12]))
    lines = ["".join(stack.format()).rstrip()]
    if thread != threading.main_thread().ident:
        return lines[0]
    deadline = time.monotonic() + PATIENCE_SECONDS
    probe = threading.Thread(target=_use_device, daemon=True)
    probe.start()
    lines += _busy_child(deadline)
    probe.join(max(deadline - time.monotonic(), 0.1))
    if probe.is_alive():
        lines.append(f"Its device, {device}, does not answer.")
    return "\n".join(lines)


def _use_device() -> None:
    """Returns once the device has worked off all that is queued on it."""
    if device is not None and device.type != "cpu":
        with suppress(RuntimeError):  # That too is an answer.
            sys.modules["torch"].ones((), device=device).item()


def _busy_child(deadline: float) -> list[str]:
    """The stack of the first child process, such as a loader worker, that is not idle."""
    for child in multiprocessing.active_children():
        seconds = deadline - time.monotonic()
        if pipe is None or child.pid is None or seconds <= 0:
            break
        with suppress(ProcessLookupError):
            stacks = dump_stacks(child.pid, pipe, seconds)
            if stacks and "multiprocessing/queues.py" not in stacks[-1]:
                return [f"Its child process {child.pid} is here:", stacks[-1]]
    return []


def is_in_debugger(thread: int) -> bool:
    """Whether the thread waits for a person."""
    modules = [call.f_globals.get("__name__") or "" for call, _ in _calls(thread)]
    return any(module in ("bdb", "pdb") or "pydevd_frame" in module for module in modules)
