"""Finds the runs below some folders, for status, report and cancel."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.runs.files import RunError, read_json
from muster.runs.owner import look_at
from muster.runs.squeue import read_queue

from .run import DAMAGE, Run, read
from .settings import mark_best, rank_settings, sweep_jobs

OWN_FOLDERS = {"checkpoints", "logs", "samples", "slurm", "tensorboard", "wandb"}


def natural(name: str) -> list[Any]:
    """Sorts job 10 after job 9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _listed_jobs(sweep: Path) -> dict[str, Run]:
    """The jobs in sweep.json, by their folder's name."""
    try:
        jobs = sweep_jobs(sweep, read_json(sweep / "sweep.json")["jobs"])
    except DAMAGE:
        return {}  # The jobs that have started are found without it.
    return {job.path.name: job for job in jobs}


def find(*roots: Path) -> list[Run]:
    """The runs at and below these folders, each once, not yet read."""
    for root in roots:
        if not root.is_dir():
            raise RunError(
                f"{root} is not a folder. Name a run, a sweep, or a folder that holds some."
            )
    seen: set[tuple[int, int]] = set()

    def walk(run: Run, listed: bool) -> Iterator[Run]:
        try:
            stat = run.path.stat()
            entries = {entry.name: entry for entry in os.scandir(run.path)}
        except OSError:  # `read` tells a job that has no folder yet from an unreadable one.
            if listed:
                yield run
            return
        if (stat.st_dev, stat.st_ino) in seen:  # Links are followed, but not in circles.
            return
        seen.add((stat.st_dev, stat.st_ino))

        sweep = run.path if "sweep.json" in entries else None
        begun = "config.yaml" in entries and entries.keys() & {"slurm", "metrics.jsonl", "logs"}
        is_run = listed or "result.json" in entries or (begun and not sweep)
        if is_run:
            yield run

        jobs = _listed_jobs(sweep) if sweep else {}
        names = {n for n, entry in entries.items() if n[0] != "." and os.path.isdir(entry)}
        if is_run or sweep:
            names -= OWN_FOLDERS
        for name in sorted(names | jobs.keys(), key=natural):
            below = jobs.get(name) or Run(run.path / name, sweep=sweep)
            yield from walk(below, listed=name in jobs)

    # A folder inside another is left to that one, so that a job stays in its sweep.
    resolved = {root.resolve() for root in roots}
    outer_first = sorted(roots, key=lambda root: not resolved.isdisjoint(root.resolve().parents))
    return [run for root in outer_first for run in walk(Run(root), listed=False)]


def _may_be_queued(run: Run) -> bool:
    with suppress(OSError):
        submitted = (run.path / "slurm" / "submitted.json").stat().st_mtime
        if run.status in ("completed", "stopped"):  # Unless it was submitted again, for more steps.
            return submitted > (run.path / "result.json").stat().st_mtime
        return run.status in ("waiting", "interrupted", "failed")
    return False


def _ask_slurm(runs: list[Run]) -> None:
    """A folder does not show that its job was requeued, or was cancelled while it waited."""
    unsure = {index: run for index, run in enumerate(runs) if _may_be_queued(run)}
    try:
        queue = read_queue([run.path for run in unsure.values()], timeout=5) if unsure else {}
    except RunError:
        return  # Away from the cluster, the files are all that there is.
    for index, stale in unsure.items():
        run = runs[index] = read(stale)  # It may have started and ended in between.
        job = queue.get(str(run.slurm_job))
        if job and job.submitted_for(run.path):
            if job.state == "PENDING":
                run.status = "waiting"
                run.cause = f"in the queue ({job.reason})"
        elif run.status == "waiting":
            run.status = "interrupted"
            run.cause = "its SLURM job ended before the run began"


def by_sweep(runs: list[Run]) -> dict[Path | None, list[Run]]:
    """Each sweep's jobs, and under None the single runs."""
    groups: dict[Path | None, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.sweep, []).append(run)
    return groups


def survey(*roots: Path) -> list[Run]:
    """The runs at and below these folders, read, with each sweep's best marked."""
    found = find(*roots)
    for run in found:
        with suppress(OSError):
            look_at(run.path)
    runs = [read(run) for run in found]
    _ask_slurm(runs)
    for sweep, jobs in by_sweep(runs).items():
        if sweep:
            mark_best(rank_settings(jobs))
    return runs
