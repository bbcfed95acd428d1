"""What job.sh runs: `python -m muster.launch.batch RUN/slurm/job.json SCRIPT`.

It runs the job in its allocation, and requeues it if SLURM or a lost node has cut it short.
"""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from muster.dist import DistError, signals
from muster.runs.files import RunError, read_json, replacing

from . import srun, standby
from .allocation import WARNED_EARLY, Allocation, Ending
from .job import FAILED, Job
from .requeue import requeue, restarts_so_far, script_copy


def requeue_if_due(job: Job, ending: Ending | None) -> None:
    """`ending` is None if SLURM is ending the job while the ranks are still at work."""
    state = srun.job_state()
    if state.restarts > restarts_so_far():  # SLURM has requeued it by itself.
        return
    if state.preempted:  # In a GraceTime, a job that ends by itself is not requeued.
        requeue(job, "the job was preempted")
    elif state.timed_out:
        requeue(job, "the time limit came before the ranks could stop", may_come_back=True)
    elif state.lost_a_node and not state.running:  # and the site forbids requeueing
        requeue(job, "a node was lost", may_come_back=True)
    elif not ending or not state.running:  # It was cancelled.
        return
    elif ending.status == WARNED_EARLY or (job.run.path / "slurm" / "requeue").exists():
        requeue(job, "USR1 came, as it does before the time limit")
    elif ending.silent:
        requeue(job, f"a node does not answer ({', '.join(ending.silent)})", may_come_back=True)


def run(job_file: Path, script: Path) -> int:
    """Returns the batch job's exit status."""
    job = Job.from_json(read_json(job_file))
    with replacing(script_copy(job)) as draft:
        draft.write_bytes(script.read_bytes())
    signals.catch(second_ctrl_c=lambda: None)
    allocation = Allocation(os.environ)

    # SIGKILL follows SLURM's TERM within seconds, so the decision cannot wait for the ranks.
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(allocation.run, job, lambda: standby.running(job, allocation))
        while not work.done() and signal.SIGTERM not in signals.received:
            time.sleep(0.05)
        ending = work.result() if work.done() else None
        if not ending or (ending.status and not job.refused):
            requeue_if_due(job, ending)
    return work.result().status


if __name__ == "__main__":
    try:
        sys.exit(run(Path(sys.argv[1]), Path(sys.argv[2])))
    except (DistError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(FAILED)
