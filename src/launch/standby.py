"""Requeues a job with `dist.min_nodes` that has lost the node of its batch script.

Such a job is submitted with --no-kill, and SLURM then no longer requeues it for any node. So a
standby runs on a second node: `python -m muster.launch.standby RUN/slurm/job.json BATCH_NODE`.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from muster.dist import signals
from muster.runs.files import read_json
from muster.runs.owner import dismiss
from muster.runs.squeue import call

from . import srun
from .allocation import Allocation
from .job import Job
from .requeue import requeue, restarts_so_far

PAUSE_SECONDS = 30  # between questions to the controller, which a whole site shares


@contextmanager
def running(job: Job, allocation: Allocation) -> Iterator[None]:
    """Keeps a standby on another node, if the job needs one."""
    here = os.environ["SLURMD_NODENAME"]
    outlives_a_node = (job.dist.min_nodes or allocation.size) < allocation.size
    others = [node for node in allocation.nodes() if node != here] if outlives_a_node else []
    if not others:  # SLURM requeues a job that loses its only node.
        yield
        return
    standby = sys.executable, "-P", "-m", __name__, str(job.run.path / "slurm" / "job.json"), here
    step = subprocess.Popen(
        srun.on_node(others[-1], *standby),
        env=srun.for_some_nodes(os.environ),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield
    finally:
        step.terminate()


def wait_for_loss(batch_node: str) -> bool:
    """Returns True once the node is lost, and False if the job ends for another reason.

    A node that is gone just leaves the job's list. On one that is marked down but lives, SLURM
    kills the batch script, which ends the job with a TERM to this process.
    """
    while True:
        signals_seen = len(signals.received)
        state = srun.job_state()
        if not state.running:
            return state.killed and state.restarts == restarts_so_far()
        if state.nodes and batch_node not in srun.host_names(state.nodes):
            return True
        due = time.monotonic() + PAUSE_SECONDS
        while len(signals.received) == signals_seen and time.monotonic() < due:
            time.sleep(0.1)


def watch(job: Job, batch_node: str) -> None:
    """Replaces the job with a new one if the node is lost."""
    signals.catch()
    before = job.run.result()
    if not wait_for_loss(batch_node):
        return
    reason = f"node {batch_node}, which ran the batch script, was lost"
    # The srun that carried this process's output was on that node.
    with open(job.run.path / "logs" / "slurm.log", "a", buffering=1) as log, redirect_stdout(log):
        # A node that returns without a reboot still knows this id, and is drained if it gets it.
        requeue(job, reason, may_come_back=True, new_id=True)
    try:
        dismiss(job.run.path)
        job.record_unseen_end(before, "failed", reason)
    finally:  # With no script to end it, the job would keep its other nodes until the time limit.
        call("scancel", "--quiet", srun.job_id(), timeout=srun.ANSWER_SECONDS)


if __name__ == "__main__":
    watch(Job.from_json(read_json(Path(sys.argv[1]))), sys.argv[2])
