"""Takes a Hydra sweeper's batches of overrides, and gives back each job's objective."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from muster import config
from muster.dist import signals
from muster.launch import Job, joined, launch_batch
from muster.launch.job import FAILED, INTERRUPTED
from muster.runs.sweep import Sweep


class Composer:
    """Hydra needs a fifth of a second for a config, so jobs that differ in values share one."""

    def __init__(self, command: str, master: DictConfig, load: Callable[..., DictConfig]) -> None:
        self.command, self.master, self.load = command, master, load
        self.shared = functools.cache(self.afresh)

    def afresh(self, *overrides: str) -> DictConfig:
        config.offer_stored_config(self.command, overrides)
        return self.load(self.master, list(overrides))

    def __call__(self, overrides: Sequence[str]) -> DictConfig:
        pairs = [(line, *config.read_overrides([line]).popitem()) for line in overrides]
        values = {
            key: value
            for line, key, value in pairs
            if line.startswith(f"{key}=") and is_value(self.master, key)
        }
        shared = self.shared(*(line for line, key, _ in pairs if key not in values))
        # A config that reads Hydra's own, such as its overrides, needs that to be true.
        reads_hydra = "${hydra:" in str([values, {**config.plain(shared, False), "hydra": 0}])
        if reads_hydra or not all(is_value(shared, key) for key in values):
            return self.afresh(*overrides)
        composed = copy.deepcopy(shared)
        for key, value in values.items():
            OmegaConf.update(composed, key, value)
        composed.hydra.overrides.task = list(overrides)
        return composed


def is_value(cfg: DictConfig, key: str) -> bool:
    """Whether `key=...` does nothing but replace a number or a string."""
    found = OmegaConf.select(cfg, key, throw_on_resolution_failure=False)
    return isinstance(found, int | float | str) and key not in config.INPUT_KEYS


class Multirun:
    def __init__(self, command: str, master: DictConfig, loader: Any) -> None:
        self.command, self.master = command, master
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
        dist = config.dist_config(config.plain(self.master.dist))
        if dist.way(os.environ) == "join":
            me = dist.identity(os.environ)
            if me.rank > 0:
                sys.exit(joined.follow(me, dist.timeout, f"muster.jobs:{self.command}"))
            self.leader = joined.Leader(me, dist.timeout)
        self.sweep = Sweep(Path(self.path))

    def run(self, batch: Sequence[Sequence[str]]) -> list[float | None]:
        assert self.sweep
        jobs = [self.make_job(*numbered) for numbered in enumerate(batch, len(self.jobs))]
        configs, values = [job.config for job in jobs], map(config.read_overrides, batch)
        folders = self.sweep.assign(list(zip(configs, values, strict=True)))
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

    def make_job(self, number: int, overrides: Sequence[str]) -> Job:
        composed = self.compose(overrides)
        composed.hydra.job.num, composed.hydra.job.id = number, str(number)
        HydraConfig.instance().set_config(composed)  # for ${hydra:...}
        own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        OmegaConf.copy_cache(composed, own)  # so that all jobs have one ${now:}
        return config.make_job(self.command, own, HydraConfig.get(), self.path)  # type: ignore[arg-type]

    def fruitless(self) -> bool:
        return bool(self.jobs) and all(job.objective() is None for job in self.jobs)

    def close(self, status: int) -> int:
        """Prints the table. Returns the sweep's exit status."""
        ends = {job.exit_status() for job in self.jobs}
        status = status or (FAILED if FAILED in ends else max(ends, default=0))
        if self.sweep:
            if self.jobs and not any(job.detached for job in self.jobs):
                print(f"\n{self.sweep.table()}", flush=True)
            self.sweep.release()
        if self.leader:
            self.leader.dismiss(status)
        return status
