"""Imports, in the parent of the ranks, the libraries that earlier ranks have needed.

A restart or a sweep's next job then finds them imported. The user's own modules are left out, since
they may be edited, or ask for their rank. A throw-away child tries the rest first.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any

from muster.dist import signals
from muster.runs.edits import LIBRARY_FOLDERS

from .job import Job

MOST_TRIALS = 5
LONGEST_TRIAL = 300  # seconds
HARMLESS_THREADS = {"jemalloc_bg_thd"}  # pyarrow's, which survives a fork

Report = dict[str, Any]

_file: int | None = None  # in a rank that reports: where to
_inherited: set[str] = set()  # the modules that it has from its parent


def report(job: Job) -> None:
    """In a rank that a `Warmer` watches, says what it has imported by now."""
    if _file is None:
        return
    package = str(job.config["task"]["_target_"]).partition(".")[0]
    modules = []
    for name, module in [item for item in list(sys.modules.items()) if item[0] not in _inherited]:
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_installed = any(map(file.__contains__, LIBRARY_FOLDERS))
        is_users = not is_installed and file.startswith(tuple(f"{path}/" for path in job.paths))
        if (
            os.path.isabs(file)
            and not is_users
            and name.partition(".")[0] not in (package, "muster")
        ):
            modules.append(name)
    with suppress(OSError):
        if modules:
            os.write(
                _file,
                json.dumps({"modules": modules, "environ": dict(os.environ)}).encode() + b"\n",
            )


class Warmer:
    """The parent's side. It works on a thread, while the ranks train."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.read = 0  # bytes of it
        self.seen: set[str] = set()
        self.refused: set[str] = set()  # packages
        self.thread: threading.Thread | None = None

    def watch_this_rank(self) -> None:
        """Call it in a child."""
        global _file
        _file = self.file.fileno()
        _inherited.update(sys.modules)

    def look(self) -> None:
        """Starts on what a rank has reported, if there is news."""
        if self.thread and self.thread.is_alive():
            return
        descriptor = self.file.fileno()
        content = os.pread(descriptor, os.fstat(descriptor).st_size - self.read, self.read)
        if not content.endswith(b"\n"):
            return
        self.read += len(content)
        latest: Report = json.loads(content.splitlines()[-1])
        names = [name for name in latest["modules"] if name not in sys.modules]
        if new := [name for name in names if name not in self.seen]:
            self.seen.update(new)
            self.thread = threading.Thread(target=self.warm, args=(new, latest["environ"]))
            self.thread.start()

    def finish(self) -> None:
        """Call it before a fork, which must not come in the middle of an import."""
        if self.thread:
            self.thread.join()
        self.look()
        if self.thread:
            self.thread.join()

    def warm(self, names: list[str], environ: dict[str, str]) -> None:
        for _ in takewhile(_is_wanted, range(MOST_TRIALS)):
            names = [name for name in names if name.partition(".")[0] not in self.refused]
            safe = _in_a_child(names, environ)
            if safe == len(names):
                for name in takewhile(_is_wanted, names):
                    with suppress(Exception):  # The rank will meet the same error, and show it.
                        import_module(name)
                return
            self.refused.add(names[safe].partition(".")[0])


def _is_wanted(*_: object) -> bool:
    """The command's end waits for this thread."""
    return threading.main_thread().is_alive() and not signals.received


def _in_a_child(names: list[str], environ: dict[str, str]) -> int:
    """How many of these modules are imported, in order, with no harm to a later fork."""
    context = multiprocessing.get_context("fork")
    passed = context.RawValue("i")
    child = context.Process(target=_try_imports, args=(names, environ, passed), daemon=True)
    child.start()
    for _ in takewhile(lambda _: _is_wanted() and child.is_alive(), range(10 * LONGEST_TRIAL)):
        child.join(0.1)
    child.kill()
    return passed.value


def _try_imports(names: list[str], environ: dict[str, str], passed: Any) -> None:
    signals.die_with_parent()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    asked: set[str] = set()  # variables
    kind: Any = type(os.environ)
    get = kind.__getitem__
    kind.__getitem__ = lambda self, key: asked.add(key) or get(self, key)  # type: ignore[func-returns-value]
    kind.copy = lambda self: {key: get(self, key) for key in self}
    handlers = list(map(signal.getsignal, signal.Signals))
    modules = len(sys.modules)
    for name in names:
        with suppress(Exception):
            import_module(name)
        if len(sys.modules) > modules:
            modules = len(sys.modules)
            # It would remember a value that is not the rank's, such as RANK or the task's HF_HOME.
            is_misled = any(os.environ.get(key) != environ.get(key) for key in list(asked))
            has_handlers = handlers != list(map(signal.getsignal, signal.Signals))
            if is_misled or has_handlers or sys.modules["torch"].cuda.is_initialized():
                return
            if _has_threads():
                return
        passed.value += 1


def _has_threads() -> bool:
    """Whether there are any that a fork would miss. CUDA starts some, whoever starts it."""

    def count() -> int:
        names = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
        return sum(name not in HARMLESS_THREADS for name in names)

    if count() > 1:  # OpenBLAS ends its own before a fork.
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    return count() > 1
