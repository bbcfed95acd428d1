"""How a job's processes come to exist: in place, forked, or through SLURM."""

import os
from collections.abc import Sequence
from itertools import groupby

from muster.dist import signals
from muster.runs import limits

from . import allocation, joined, local, submit, worker
from .config import DistConfig
from .job import Job
from .logs import outlive_readers

__all__ = ["DistConfig", "Job", "launch_batch", "launch_one"]


def launch_one(job: Job) -> int:
    """Runs one job, in this process if it is one of the ranks. Returns the exit status."""
    way = job.dist.way(os.environ)
    # Once ranks exist they hear of a refusal together, so rank 0 looks only after they join.
    if way != "join" and not job.needs_running():
        job.report_completed()
        return 0
    if way == "join" and limits.automatic(job.config):
        return joined.run_one(job)
    if way == "join" or (way == "single" and not job.may_restart):
        return worker.run(job, job.dist.identity(os.environ))
    launch_batch([job])
    return job.exit_status()


def launch_batch(jobs: Sequence[Job]) -> None:
    """Runs each job in processes of its own. What became of it is in its folder."""
    outlive_readers()
    batches = [list(alike) for _, alike in groupby(jobs, key=lambda job: job.dist)]
    ways = {"step": allocation.run, "submit": submit.run, "single": local.run, "local": local.run}
    for batch in batches:
        if not signals.received:
            ways[batch[0].dist.way(os.environ)](batch)
