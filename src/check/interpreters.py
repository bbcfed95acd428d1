"""Python processes with different hash seeds, which run the trials.

A fork keeps its parent's hash seed, so each seed needs an interpreter that is started afresh.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from muster.dist import Identity
from muster.dist.identity import LOOPBACK
from muster.dist.monitor import network

from .trial import Failure, Trace, Trial

HASH_SEEDS = (0, 1, 2)  # train.py takes the first, where it starts the ranks itself.
OUTPUT_SHOWN = 1000  # characters


class Interpreter:
    """One server.py. It leads a process group, so Ctrl-C reaches only the command itself."""

    def __init__(self, hash_seed: int, folder: Path) -> None:
        self.hash_seed = hash_seed
        self.folder = folder
        self.output = folder / f"output{hash_seed}"
        self.trace_file = folder / f"trace{hash_seed}"
        self.start()

    def start(self) -> None:
        env = os.environ | {
            "PYTHONHASHSEED": str(self.hash_seed),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "CUDA_VISIBLE_DEVICES": "",  # A GPU's kernels need not repeat to the bit.
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
        }
        env.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        self.replies, theirs = socket.socketpair()
        with network.listen(LOOPBACK) as listener, theirs, self.output.open("ab") as output:
            self.port = listener.getsockname()[1]
            handed = listener.fileno(), theirs.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "muster.check.server", *map(str, handed)],
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=handed,
                process_group=0,
            )

    def send(self, request: object) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `finish` will say that it has died.
            self.process.stdin.write(pickle.dumps(request))
            self.process.stdin.flush()

    def begin(self, trial: Trial, me: Identity) -> None:
        """Starts one rank of a trial."""
        self.rank = me.rank
        self.trace_file.unlink(missing_ok=True)
        os.truncate(self.output, 0)
        self.send((trial, me, self.trace_file))

    def finish(self, deadline: float | None) -> Trace:
        """Waits for that rank's trace."""
        seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
        has_ended = select.select([self.replies], [], [], seconds)[0]
        reply = self.replies.recv(1) if has_ended else b""
        if reply and self.trace_file.exists():
            return pickle.loads(self.trace_file.read_bytes())
        output = self.output.read_text(errors="replace")[-OUTPUT_SHOWN:]
        if not reply:
            self.close()
            self.start()
        cause = "died" if has_ended else "hung, and was ended"
        message = f"The process of rank {self.rank} {cause}.\n{output}".strip()
        return Trace(failure=Failure(message, is_death=bool(has_ended)))

    def close(self) -> None:
        """Ends it, and all that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError):
            self.process.communicate()
        # Its forks have this socket too, so it reads as ended once none is left to write a file.
        select.select([self.replies], [], [], 5)
        self.replies.close()


class Interpreters:
    """`first` is for trials that are compared bit for bit, and `others` have other hash seeds."""

    def __init__(self, folder: Path) -> None:
        self.first, *self.others = (Interpreter(seed, folder) for seed in HASH_SEEDS)

    def preload(self, modules: list[str]) -> None:
        """Has each import these, which every one of its forks would otherwise do."""
        for interpreter in (self.first, *self.others):
            interpreter.send(modules)

    def run(self, trial: Trial, seconds: float | None) -> Trace:
        """Runs a trial on one rank, for `seconds` at most."""
        return self._run([(self.first, trial, Identity())], seconds)[0]

    def run_with_other_hash_seeds(self, trials: list[Trial], seconds: float) -> list[Trace]:
        """Runs two trials at once, each on one rank."""
        pairs = zip(self.others, trials, strict=True)
        return self._run([(one, trial, Identity()) for one, trial in pairs], seconds)

    def run_on_two_ranks(self, trial: Trial, seconds: float) -> list[Trace]:
        """Each rank has a hash seed of its own, as under torchrun or srun."""
        port = self.others[0].port
        ranks = [Identity(rank, 2, rank, 2, LOOPBACK, port, "local") for rank in range(2)]
        return self._run([(self.others[me.rank], trial, me) for me in ranks], seconds)

    def _run(
        self, requests: list[tuple[Interpreter, Trial, Identity]], seconds: float | None
    ) -> list[Trace]:
        deadline = None if seconds is None else time.monotonic() + seconds
        for interpreter, trial, me in requests:
            interpreter.begin(trial, me)
        return [interpreter.finish(deadline) for interpreter, _, _ in requests]

    def close(self) -> None:
        for interpreter in (self.first, *self.others):
            interpreter.close()
