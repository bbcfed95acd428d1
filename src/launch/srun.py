"""SLURM's commands inside an allocation: a step of ranks, a probe of nodes, the job's state."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from muster.dist import signals
from muster.runs.files import RunError
from muster.runs.squeue import call

from .job import BAD_INPUT, FAILED, INTERRUPTED
from .retries import Failure

ANSWER_SECONDS = 60  # for the controller, or a node
GRACE_SECONDS = 8.0  # for the ranks to end by themselves once one is lost, and then for srun
PROBES_AT_ONCE = 32

OUT_OF_MEMORY = re.compile(r"task.*: Out Of Memory|error: Detected \d+ oom.kill event")
MEMORY_ADVICE = "ran out of memory. Raise dist.mem, or lower train.workers."
_TASK_END = re.compile(r"^srun: error: (\S+): tasks? (\d+)\S*: (.+)$", re.MULTILINE)


class JobState(NamedTuple):
    """What the controller says of the job that this process runs in."""

    running: bool = True
    timed_out: bool = False
    preempted: bool = False
    lost_a_node: bool = False  # and was ended for that
    killed: bool = False  # Its batch script has ended by SIGKILL.
    restarts: int = 0
    nodes: str = ""  # as a list such as `n[1-2]`, without those that SLURM has taken away


def job_id() -> str:
    """`7`, or `7_2` in an array, where one task's own number stands for the whole array."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def job_state() -> JobState:
    """If the controller does not answer, the job is taken to run as it began."""
    fields = "State", "Reason", "PreemptTime", "exit_code", "RestartCnt", "NodeList"
    options = "--noheader", "--states=all", f"--jobs={job_id()}"
    columns = ",".join(f"{field}:0|" for field in fields)
    try:
        line = call("squeue", *options, f"--Format={columns}", timeout=ANSWER_SECONDS)
        state, reason, preempted, code, restarts, nodes = line.split("|")[: len(fields)]
        return JobState(
            running=state == "RUNNING",
            timed_out=reason == "TimeLimit",
            preempted=preempted not in ("N/A", "None"),
            lost_a_node=reason == "NodeDown",
            # SLURM 23.02 and later write the status and the signal, as in 0:9.
            killed=code.rpartition(":")[2] == str(signal.SIGKILL.value),
            restarts=int(restarts),
            nodes=nodes,
        )
    except (RunError, ValueError):
        return JobState()


def host_names(nodes: str) -> list[str]:
    """`n[1-2]` gives `n1` and `n2`."""
    return call("scontrol", "show", "hostnames", nodes, timeout=ANSWER_SECONDS).split()


def for_some_nodes(environ: Mapping[str, str]) -> dict[str, str]:
    """Without the job's totals, which srun would ask of a step that has only part of its nodes."""
    totals = "SLURM_GPUS", "SLURM_NTASKS_PER_GPU"
    return {name: value for name, value in environ.items() if name not in totals}


def on_node(node: str, *command: str) -> list[str]:
    """The srun command for one small task on a node, beside whatever else runs there."""
    shape = "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={node}"
    return ["srun", "--overlap", "--export=ALL", "--input=none", *shape, *command]


def _answers(probe: Sequence[str], seconds: float, node: str) -> bool:
    with suppress(subprocess.TimeoutExpired):
        env = for_some_nodes(os.environ)
        command = on_node(node, *probe)
        return not subprocess.run(command, env=env, capture_output=True, timeout=seconds).returncode
    return False


def silent_nodes(
    nodes: Sequence[str], probe: Sequence[str] = ("true",), seconds: float = ANSWER_SECONDS
) -> list[str]:
    """Those on which the command `probe` fails. SLURM itself takes minutes to give a node up."""
    with ThreadPoolExecutor(PROBES_AT_ONCE) as pool:
        answers = list(pool.map(partial(_answers, probe, seconds), nodes))
    return [node for node, answered in zip(nodes, answers, strict=True) if not answered]


class Step:
    """A running srun. Its stderr is passed on, and read for what became of the ranks."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # The terminal's Ctrl-C would come on top of the one from here.
        )
        self.tail = b""  # of stderr
        self.forwarded = 0  # signals
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        """Copies srun's stderr to this process's, until srun has ended."""
        assert self.process.stderr
        while data := os.read(self.process.stderr.fileno(), 1 << 16):
            self.tail = (self.tail + data)[-(1 << 18) :]
            with suppress(OSError):  # A terminal that has gone away is no reason to lose a run.
                sys.stderr.buffer.write(data)
                sys.stderr.flush()

    def forward_signals(self) -> None:
        """TERM and HUP make srun kill the ranks, so they travel as a first Ctrl-C."""
        for number in signals.received[self.forwarded :]:
            if number in (signal.SIGINT, signal.SIGUSR1):
                self.process.send_signal(number)
            elif not self.forwarded:
                self.process.send_signal(signal.SIGINT)
            self.forwarded += 1

    def wait(self, has_failed: Callable[[], bool]) -> int:
        """Returns srun's exit status. Ends a step that `has_failed` and lingers.

        srun would wait for a frozen rank, and for the ranks of a node that is gone.
        """
        ways_to_end = [self.process.terminate, self.process.kill]
        due = time.monotonic()
        failed = False
        while self.process.poll() is None:
            time.sleep(0.05)
            self.forward_signals()
            if time.monotonic() > due:
                if failed and ways_to_end:
                    ways_to_end.pop(0)()
                failed = failed or has_failed()
                due = time.monotonic() + (GRACE_SECONDS if failed else 1)
        self.reader.join(1)
        status = self.process.returncode
        return status if status >= 0 else 128 - status

    @property
    def said(self) -> str:
        """The end of srun's stderr."""
        return self.tail.decode(errors="replace")


def first_death(said: str) -> Failure | None:
    """The first rank whose end srun has reported, unless it ended in one of Muster's own ways."""
    orderly = [f"Exited with exit code {status}" for status in (FAILED, BAD_INPUT, INTERRUPTED)]
    first = _TASK_END.search(said)
    if not first or first[3] in orderly:
        return None
    host, rank, how = first.groups()
    return Failure(f"rank {rank} on {host} died ({how})", lost=[int(rank)])


def memory_kill(said: str) -> str | None:
    """Says which rank was killed for its memory, if one was. Only srun's words tell."""
    for host, rank, how in _TASK_END.findall(said):
        if how == "Out Of Memory":
            return f"rank {rank} on {host} {MEMORY_ADVICE}"
    return f"The job {MEMORY_ADVICE}" if OUT_OF_MEMORY.search(said) else None
