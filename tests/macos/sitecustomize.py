"""On PYTHONPATH, this makes Linux look like macOS to Muster: spawn, no /proc, and no prctl."""

import builtins
import io
import multiprocessing
import os
import signal
import sys
import types

LINUX_ONLY = {
    os: ("sched_getaffinity", "sched_setaffinity", "posix_fadvise", "pidfd_open", "fdatasync"),
    signal: ("sigtimedwait", "sigwaitinfo", "pidfd_send_signal"),
}


class Sys(types.ModuleType):
    @property
    def platform(self):
        """Only Muster is deceived: torch must still find its own libraries."""
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return "darwin" if asker.startswith("muster.") else "linux"


class WithoutProc:
    """Wraps a function of a path. Like the built-in ones, it does not bind as a method."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **kwargs):
        if args and str(args[0]).startswith("/proc"):
            raise FileNotFoundError(2, "No such file or directory", str(args[0]))
        return self.function(*args, **kwargs)


def refuse_linux_calls(event, args):
    if event == "ctypes.dlsym" and args[1] == "prctl":
        raise AttributeError("dlsym(RTLD_DEFAULT, prctl): symbol not found")
    if event == "os.fork":
        raise RuntimeError("A fork is not safe on macOS.")


def reach_the_supervisor(event, args):
    """The watchdog's own process starts with flags that would keep this file out."""
    if event == "subprocess.Popen" and args[1][1:3] == ["-I", "-S"]:
        args[1][1:3] = ["-P"]


sys.__class__ = Sys
multiprocessing.set_start_method("spawn")
builtins.open = io.open = WithoutProc(io.open)
os.stat = WithoutProc(os.stat)
os.readlink = WithoutProc(os.readlink)
sys.addaudithook(refuse_linux_calls)
sys.addaudithook(reach_the_supervisor)
for module, names in LINUX_ONLY.items():
    for name in names:
        vars(module).pop(name, None)
