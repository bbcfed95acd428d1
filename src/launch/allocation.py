"""Inside an allocation: runs a job's ranks as an srun step, and starts them again after a fault.

That serves an sbatch script of the user's, an salloc shell, and a submitted job (batch.py).
"""

import functools
import os
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from muster.dist import DistError, signals
from muster.runs.files import RunError
from muster.runs.owner import dismiss

from . import script, srun
from .config import DistConfig
from .job import Job
from .local import announce
from .retries import Failure, Notes, Retries
from .snapshot import installed
from .submit import write_job

# srun's status when the warning of the time limit came before the ranks could catch it
WARNED_EARLY = 128 + signal.SIGUSR1


def shape(cfg: DistConfig, environ: Mapping[str, str], lost: int = 0) -> dict[str, Any]:
    """`dist` wins. Then come the allocation's tasks, and then one rank for each of its GPUs.

    The nodes that are left after so many are `lost` each keep their number of ranks.
    """
    allocated = int(environ.get("SLURM_JOB_NUM_NODES", 1))
    if cfg.nodes and cfg.nodes > allocated:
        raise DistError(f"dist.nodes is {cfg.nodes}, but the allocation has {allocated}. Lower it.")
    nodes = min(cfg.nodes or allocated, allocated - lost)
    nproc = cfg.ranks_a_node or 0
    tasks = int(environ.get("SLURM_NTASKS", 0))
    gpus = int(environ.get("SLURM_GPUS_ON_NODE", 0))
    if not nproc and "SLURM_NTASKS_PER_NODE" in environ:
        nproc = int(environ["SLURM_NTASKS_PER_NODE"].partition("(")[0])
    if not nproc and (not tasks or nodes < allocated):
        nproc = tasks // allocated or gpus or 1
    cpus = int(environ.get("SLURM_CPUS_PER_TASK", 0))
    affordable = cpus or 1  # CPUs a rank
    if nproc:
        affordable = int(environ.get("SLURM_CPUS_ON_NODE", 1)) // nproc
    return {
        "nodes": nodes,
        "ntasks": nodes * nproc or tasks,
        "ntasks_per_node": nproc or None,
        "cpus_per_task": cfg.cpus or min(cpus, affordable) or None,
        "overcommit": not affordable,  # more ranks than CPUs
    }


class Ending(NamedTuple):
    """How a job's last step ended."""

    status: int  # srun's
    silent: Sequence[str] = ()  # nodes that did not answer afterwards


class Allocation:
    """The nodes that this process may start steps on."""

    def __init__(self, env: Mapping[str, str]) -> None:
        """`env` is for the ranks."""
        self.env = env
        self.size = int(env.get("SLURM_JOB_NUM_NODES", 1))
        self.lost: list[str] = []
        self.has_failed = False  # whether any step has

    def nodes(self) -> list[str]:
        """Those that are left."""
        names = srun.host_names(self.env["SLURM_JOB_NODELIST"])
        return [name for name in names if name not in self.lost]

    def has_room_for(self, cfg: DistConfig) -> bool:
        """Whether enough nodes are left."""
        needed = cfg.min_nodes or cfg.nodes or self.size
        return not self.lost or self.size - len(self.lost) >= needed

    def run(self, job: Job, beside: Callable[[], AbstractContextManager] = nullcontext) -> Ending:
        """Runs the job until it ends, or may not start again. Each step runs within `beside()`."""
        retries = Retries(job, job.run.path / "slurm" / "attempt")

        def has_lost_a_rank() -> bool:
            failure = retries.notes.failure()
            return bool(failure and failure.lost)

        while True:
            retries.begin()
            with beside():
                step = self.start(job)
                status = step.wait(has_lost_a_rank)
            job.refused = job.refusal_file.exists()
            if status == 0 or job.refused:
                cause = job.refusal() if job.refused else "srun exited with status 0"
                job.record_unseen_end(retries.before, "failed", cause)
                return Ending(status)
            if _was_stopped(job, retries.before, status):
                cause = f"SLURM job {srun.job_id()} was ended before it could save"
                job.record_unseen_end(retries.before, "interrupted", cause)
                return Ending(status)
            self.has_failed = True
            death = srun.first_death(step.said)
            silent = self.find_silent_nodes(job, has_lost_a_rank() or bool(death))
            if death:
                _note_death(retries.notes, death)
            seen = f"srun exited with status {status}"
            again = self.recover(job, retries, seen, silent)
            _add_to_cause(job, srun.memory_kill(step.said))
            if not again:
                return Ending(status, silent)

    def start(self, job: Job) -> srun.Step:
        """Starts the job's ranks on the nodes that are left."""
        # Without --disable-status, srun answers a Ctrl-C with a list of tasks, and nothing more.
        options: dict[str, Any] = {"kill_on_bad_exit": 1, "disable_status": True, "export": "ALL"}
        options |= shape(job.dist, self.env, len(self.lost))
        env = self.env if options["nodes"] == self.size else srun.for_some_nodes(self.env)
        if self.has_failed:  # A step that has lost a node holds its share of the others for long.
            options["overlap"] = True
        if self.lost:
            options["nodelist"] = self.nodes()[: options["nodes"]]
        words = [*script.as_options(options | job.dist.srun), *script.rank_command(job.dist)]
        return srun.Step(["srun", *words, str(write_job(job))], env)

    def find_silent_nodes(self, job: Job, has_lost_a_rank: bool) -> list[str]:
        """Those that SLURM has taken from the job, and those that or whose GPUs do not answer."""
        nodes = self.nodes()
        listed = srun.job_state().nodes
        kept = srun.host_names(listed) if listed else nodes
        silent = srun.silent_nodes([node for node in nodes if node in kept])
        devices = job.run.result().get("devices") or ["cuda" if job.dist.gpus_a_node else "cpu"]
        if has_lost_a_rank and devices[0].startswith("cuda") and job.dist.device != "cpu":
            *python, module = script.rank_command(job.dist)
            answering = [node for node in nodes if node in kept and node not in silent]
            seconds = 3 * srun.ANSWER_SECONDS  # to import torch
            silent += srun.silent_nodes(answering, [*python, f"{module}.probe"], seconds)
        return [node for node in nodes if node in silent or node not in kept]

    def recover(self, job: Job, retries: Retries, seen: str, silent: list[str]) -> bool:
        """Records a failure, and returns whether the ranks are to start again."""
        # If no node answers, the fault is more likely the probe's.
        lost = silent if len(silent) < self.size - len(self.lost) else []
        self.lost += lost
        state = srun.job_state()
        if state.running and not state.preempted and self.has_room_for(job.dist):
            again = retries.should_restart(seen, node_lost=bool(lost))
        else:
            again = False
            failure = retries.notes.failure()
            if state.running:  # Or the folder may be a later job's by now.
                dismiss(job.run.path)
            job.record_unseen_end(retries.before, "failed", failure.cause if failure else seen)
        if lost:
            _add_to_cause(job, f"Lost node {', '.join(lost)}.")
        return again


def _was_stopped(job: Job, before: dict[str, Any], status: int) -> bool:
    """Whether the ranks ended because they were asked to."""
    result = job.run.result()
    saved = result != before and result["status"] == "interrupted"
    return saved or bool(signals.received) or status == WARNED_EARLY


def _note_death(notes: Notes, death: Failure) -> None:
    """srun ends the other ranks with a TERM, so they may leave no note, or that of a stop."""
    failure = notes.failure()
    if failure and not failure.lost:
        (notes.folder / "failure.json").unlink()
    notes.write_failure(Failure(failure.cause if failure else death.cause, death.lost))


def _add_to_cause(job: Job, text: str | None) -> None:
    """Puts what only SLURM knows of a failure before the ranks' own account."""
    if not text:
        return
    print(f"Error: {text}", file=sys.stderr, flush=True)
    with suppress(RunError):
        result = job.run.result()
        if result.get("status") == "failed":
            job.run.update(cause=f"{text} {result['cause']}")


def _environment() -> dict[str, str]:
    """For the ranks of a command that the user has typed in an allocation."""
    # A checkout that is not installed is found by the folder that holds `muster`.
    checkout = Path(__file__).parents[2]
    paths = [None if installed(checkout.resolve()) else str(checkout), os.environ.get("PYTHONPATH")]
    # Only the step knows where its rank 0 is.
    leftovers = "MASTER_ADDR", "MASTER_PORT"
    return {name: value for name, value in os.environ.items() if name not in leftovers} | {
        "PYTHONPATH": ":".join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0",
    }


@functools.cache  # A sweeper's later batches must keep off the nodes that were lost.
def _allocation() -> Allocation:
    return Allocation(_environment())


def run(jobs: Sequence[Job]) -> None:
    """Runs the jobs one after another, each as an srun step."""
    if not shutil.which("srun"):
        raise DistError("SLURM_JOB_ID is set, but srun is not on the PATH. Use dist=local here.")
    signals.catch(second_ctrl_c=lambda: None)  # The ranks count.
    allocation = _allocation()
    for job in jobs:
        if signals.received:
            return
        if not allocation.has_room_for(job.dist):
            raise DistError(
                f"The allocation has lost node {', '.join(allocation.lost)}. The same command on "
                "the same folder continues in another; with dist.min_nodes it goes on with fewer."
            )
        announce(job)
        allocation.run(job)
