"""Takes a Hydra sweeper's batches of overrides, and gives back each job's objective."""

import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from muster import config
from muster.dist import detect, signals
from muster.launch import Job, joined, launch_batch
from muster.launch.job import FAILED, INTERRUPTED
from muster.runs.sweep import Sweep


class Multirun:
    def __init__(self, command: str, master: DictConfig, loader: Any) -> None:
        self.command, self.jobs = command, list[Job]()
        self.leader = None
        dist = (
            config.dist_config(OmegaConf.to_container(master.dist, resolve=True))
            if "dist" in master
            else None
        )  # type: ignore[arg-type]
        if dist and dist.way(os.environ) == "join":
            me = detect(os.environ, dist.joins(os.environ))
            if me.rank > 0:
                sys.exit(joined.follow(me, dist.timeout, f"muster.jobs:{command}"))
            self.leader = joined.Leader(me, dist.timeout)
        self.path = Path(os.path.abspath(os.path.expanduser(master.hydra.sweep.dir)))
        master.hydra.sweep.dir = config.as_text(str(self.path))
        self.sweep: Sweep | None = None
        load = loader.load_sweep_config

        @functools.cache
        def compose(overrides: tuple[str, ...]) -> DictConfig:
            config.offer_stored_config(command, overrides)
            return load(master, list(overrides))

        # The sweeper composes each job too, to check it. Once is enough, as it is slow.
        loader.load_sweep_config = lambda master_config, sweep_overrides: compose(tuple(sweep_overrides))
        self.compose = compose

    def open(self) -> None:
        self.sweep = Sweep(self.path)

    def run(self, batch: Sequence[Sequence[str]]) -> list[float]:
        assert self.sweep
        jobs = [self.make_job(overrides) for overrides in batch]
        values = [config.read_overrides(overrides) for overrides in batch]
        folders = self.sweep.assign(
            [(job.config, own) for job, own in zip(jobs, values, strict=True)]
        )
        jobs = [
            replace(job, folder=str(folder), in_sweep=True)
            for job, folder in zip(jobs, folders, strict=True)
        ]
        due = [job for job in {job.folder: job for job in jobs}.values() if job.needs_running()]
        if not jobs[0].dist.dry_run:
            self.sweep.save(jobs[0].config["objective"])
        self.jobs += jobs
        if due:
            (self.leader.run if self.leader else launch_batch)(due)
        if signals.received:
            sys.exit(INTERRUPTED)
        return [job.objective() for job in jobs]

    def make_job(self, overrides: Sequence[str]) -> Job:
        composed = self.compose(tuple(overrides))
        HydraConfig.instance().set_config(composed)  # for ${hydra:...}
        own = OmegaConf.masked_copy(composed, [key for key in composed if key != "hydra"])
        OmegaConf.copy_cache(composed, own)
        return config.make_job(self.command, own, HydraConfig.get(), str(self.path))

    def close(self, status: int) -> int:
        """Prints the table. Returns the sweep's exit status."""
        statuses = {job.exit_status() for job in self.jobs} - {0}
        status = status or (
            0 if not statuses else INTERRUPTED if statuses == {INTERRUPTED} else FAILED
        )
        if self.sweep:
            if self.jobs and not any(job.detached for job in self.jobs):
                print(f"\n{self.sweep.table()}", flush=True)
            self.sweep.release()
        if self.leader:
            self.leader.dismiss(status)
        return status
