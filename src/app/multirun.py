"""Takes a Hydra sweeper's batches of overrides, and gives back each job's objective."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from muster.app import config, halving
from muster.app.composing import Composer
from muster.dist import signals
from muster.errors import InputError
from muster.launch import Job, joined, launch_batch
from muster.launch.job import FAILED, INTERRUPTED
from muster.launch.logs import outlive_readers
from muster.runs.sweep import Sweep
from muster.view.sweep import sweep_table


class Multirun:
    """One sweep, from `open` to `close`."""

    def __init__(self, command: str, master: DictConfig, loader: Any) -> None:
        self.command = command
        self.master = master
        self.jobs: list[Job] = []
        self.leader: joined.Leader | None = None
        self.sweep: Sweep | None = None
        self.path = config.absolute(master.hydra.sweep.dir)
        master.hydra.sweep.dir = config.as_text(self.path)
        self.compose = Composer(command, master, loader.load_sweep_config)
        # The sweeper would compose each job only to check it, which `run` does before any starts.
        loader.load_sweep_config = lambda master_config, sweep_overrides: master_config

    def open(self) -> None:
        """Takes the folder. Among ranks that a launcher has started, only rank 0 returns."""
        outlive_readers()
        config.require_one_direction(self.command, self.master)
        dist = config.dist_config(config.to_container(self.master.dist))
        if dist.way(os.environ) == "join":
            me = dist.identity(os.environ)
            if me.rank > 0:
                sys.exit(joined.follow(me, dist.timeout, f"muster.app.jobs:{self.command}"))
            self.leader = joined.Leader(me, dist.timeout)
        self.sweep = Sweep(Path(self.path))

    def run(self, batch: Sequence[Sequence[str]]) -> list[float | None]:
        """Runs the jobs that have not been completed. Returns each job's objective."""
        assert self.sweep
        if not batch:
            raise InputError("The sweep has no jobs: a glob() or a range() in it is empty.")
        numbered = enumerate(batch, len(self.jobs))
        jobs = [self.compose.make_job(number, lines, self.path) for number, lines in numbered]
        if any(job.halving for job in jobs):
            halving.check(jobs, self.master.hydra.sweeper)
        values = map(config.read_overrides, batch)
        asked = [(job.config, one, job.defaults) for job, one in zip(jobs, values, strict=True)]
        folders = self.sweep.assign(asked)
        # A config that is given twice is one job.
        placed = {
            folder: job.in_sweep_folder(folder) for job, folder in zip(jobs, folders, strict=True)
        }
        jobs = [placed[folder] for folder in folders]
        due = []
        for job in placed.values():
            if job.needs_running():
                due.append(job)
            else:
                job.warn_of_edits()
        if not jobs[0].dist.dry_run:
            self.sweep.save(jobs[0].config["objective"])
        self.jobs += jobs
        if jobs[0].halving:
            halving.run(
                jobs, self.sweep, lambda some: self.launch([j for j in some if j.needs_running()])
            )
        else:
            self.launch(due)
        return [job.objective() for job in jobs]

    def launch(self, jobs: list[Job]) -> None:
        """Runs the jobs. A signal ends the sweep."""
        if jobs and self.leader:
            self.leader.run(jobs)
        elif jobs:
            launch_batch(jobs)
        if signals.received:
            sys.exit(INTERRUPTED)

    def has_no_objective(self) -> bool:
        """Whether jobs were tried, and none gave the sweeper a value."""
        return bool(self.jobs) and all(job.objective() is None for job in self.jobs)

    def close(self, status: int) -> int:
        """Prints the table. Returns the sweep's exit status."""
        ends = {job.exit_status() for job in self.jobs}
        if not status:
            status = FAILED if FAILED in ends else max(ends, default=0)
        if self.sweep:
            if self.jobs and not any(job.detached for job in self.jobs):
                print(f"\n{sweep_table(self.sweep)}", flush=True)
            self.sweep.release()
        if self.leader:
            self.leader.dismiss(status)
        return status
