"""Real processes for tests. Most are forked from a server that has imported torch, to save time."""

import functools
import gc
import json
import multiprocessing
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
TASKS = ROOT / "tests" / "tasks"  # a user's folder of tasks, models and their configs
LAUNCHER_VARIABLES = ("SLURM_", "OMPI_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE")

# What a server has imported, for any script, for train.py and evaluate.py, and for their HF tasks.
TORCH = (
    "support",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "safetensors.torch",
)
MUSTER = (*TORCH, "muster.app.experiment", "muster.app.jobs")
HUGGING_FACE = (*MUSTER, "peft", "transformers.image_processing_utils")
HF_TASK = re.compile(
    r"task=(language_model|chat|preference|detection|\w+_caption|retrieval)|experiment=lora"
)

started = []


def need(condition, reason):
    """Skips where something is not installed. CI installs everything, so there it fails."""
    import pytest  # tests/gpu/run.py needs neither this nor psutil.

    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s"
        time.sleep(0.02)
    return value


def _become(argv, env, cwd, stdout, stderr):
    gc.freeze()  # Or every collection would search, and copy, all that was preloaded.
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(stdout, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_APPEND), 2)
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)
    sys.argv = argv
    sys.path[:] = [entry for entry in sys.path if entry not in ("", str(ROOT))]
    sys.path[:0] = filter(None, env["PYTHONPATH"].split(os.pathsep))
    try:
        if argv[0] == "muster":
            runpy.run_module("muster", run_name="__main__")
        else:
            sys.path.insert(0, str(Path(argv[0]).resolve().parent))
            runpy.run_path(argv[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


@functools.cache
def _server(modules):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(list(modules))
    return server


def _fork(argv, *more):
    """Starts a script, from the server that has imported what it will need."""
    modules = TORCH
    if {"muster", str(ROOT / "train.py"), str(ROOT / "evaluate.py")} & {*argv[:2]}:
        modules = HUGGING_FACE if "export" in argv or any(map(HF_TASK.fullmatch, argv)) else MUSTER
    child = multiprocessing.get_context("forkserver").Process(target=_become, args=(argv, *more))
    # multiprocessing itself knows only one server.
    connect = _server(modules).connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        child.start()
    return child


class Process:
    """Runs `argv` as an installed user would: in an empty folder, with nothing on PYTHONPATH.

    `x.py` is a Python script, and `muster` the command; `cold` starts either afresh.
    """

    def __init__(self, *argv, env=None, cwd=None, cold=False):
        argv = [str(word) for word in argv]
        clean = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_VARIABLES)}
        clean["SLURM_CONF"] = os.environ.get("SLURM_CONF", os.devnull)
        env = clean | {"PYTHONPATH": ""} | {k: str(v) for k, v in (env or {}).items()}
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        if cwd is None:
            cwd = Path(self._folder.name, "work")
            cwd.mkdir()
        is_python = argv[0] == "muster" or argv[0].endswith(".py")
        if is_python and not cold:
            self._child = _fork(argv, env, cwd, *self._files)
        else:
            python = [sys.executable, "-P", "-m"] if argv[0] == "muster" else [sys.executable]
            with self._files[0].open("a") as stdout, self._files[1].open("a") as stderr:
                self._child = subprocess.Popen(
                    [*python, *argv] if is_python else argv,
                    env=env,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
        self.pid = self._child.pid
        started.append(self)

    @property
    def code(self):
        """The exit status; None while it runs."""
        child = self._child
        return child.poll() if isinstance(child, subprocess.Popen) else child.exitcode

    @property
    def stdout(self):
        return self._files[0].read_text(errors="replace")

    @property
    def stderr(self):
        return self._files[1].read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def wait(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self.code is None:
            assert time.monotonic() < deadline, f"still running after {seconds} s:\n{self.output}"
            time.sleep(0.02)
        return self

    def ok(self, seconds=600):
        assert self.wait(seconds).code == 0, self.output
        return self

    def fails(self, *words):
        """Checks for a failure with one plain message, which holds these words."""
        assert self.wait().code != 0, self.output
        assert all(word in self.stderr for word in words), self.output
        assert "Traceback" not in self.output, self.output
        return self

    def family(self):
        """The live processes of its session, itself included."""
        import psutil

        members = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != "zombie":
                    members.append(process)
        return members

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """Ends it and all that it started, with no chance to save."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        if self.code is None:
            self.signal(signal.SIGKILL)
        self.wait()


def free_port():
    """Left in TIME_WAIT: the kernel hands it to nobody else, but a server may bind it."""
    server = socket.create_server(("127.0.0.1", 0))
    with server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def torchrun(*words):
    """The command that starts two ranks on loopback. `words` are more options, and the script."""
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *words]


def ranks(world_size, *argv, env=None, place=lambda rank, world_size: {}, **options):
    """Starts each rank by hand, with no launcher there to clean up. `place` adds its variables."""
    shared = {"WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    own = [{"RANK": n, "LOCAL_RANK": n} | place(n, world_size) for n in range(world_size)]
    return [Process(*argv, env=shared | one | (env or {}), **options) for one in own]


def _arguments(folder, overrides):
    key = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
    flags = [word for word in overrides if word == "-m"]
    where = [f"{key}={folder}"] if folder else []
    rest = [word for word in overrides if word != "-m"]
    return ["--config-dir", TASKS, *flags, *where, *rest]


def train_command(folder, *overrides):
    return [ROOT / "train.py", *_arguments(folder, overrides)]


def evaluate_command(folder, *overrides):
    return [ROOT / "evaluate.py", *_arguments(folder, overrides)]


def train(folder, *overrides, **options):
    """Starts `muster train` on `folder`. Follow it with `.ok()`, `.fails(...)` or `.wait()`."""
    return Process("muster", "train", *_arguments(folder, overrides), **options)


def evaluate(folder, *overrides, **options):
    return Process("muster", "evaluate", *_arguments(folder, overrides), **options)


def muster(*arguments, **options):
    return Process("muster", *arguments, cold=True, **options)


def local(world_size):
    return ("dist=local", f"dist.nproc={world_size}") if world_size > 1 else ("dist=single",)


def result(folder):
    file = Path(folder, "result.json")
    return json.loads(file.read_text()) if file.exists() else {}


def lines(file):
    """The whole lines of a JSON Lines file."""
    text = Path(file).read_text() if Path(file).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def weights(folder):
    """The final weights, in a form that compares bit for bit."""
    from safetensors import deserialize

    return dict(deserialize(Path(folder, "model.safetensors").read_bytes()))
