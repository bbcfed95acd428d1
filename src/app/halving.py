"""Successive halving: a sweep's jobs pause at each rung, and only the best settings go on.

It keeps no state. Each job's result.json has its score at each rung, from which the choices follow.
"""

import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from statistics import fmean
from typing import Any

from muster.dist import signals
from muster.errors import InputError
from muster.launch import Job
from muster.launch.job import INTERRUPTED
from muster.launch.local import warm_up
from muster.runs.sweep import Sweep
from muster.view.settings import rank_settings, sweep_jobs

Setting = list[Job]  # its repeats


def check(jobs: list[Job], sweeper: Any) -> None:
    """Raises for what would make the sweep fail, or rank by nothing."""
    first = jobs[0]
    if not sweeper._target_.endswith(".BasicSweeper") or sweeper.get("max_batch_size"):
        raise InputError(
            "halving needs all jobs at once, and Optuna, or a sweeper with a max_batch_size, gives "
            "a few at a time. Sweep a plain grid, or set halving.first_steps=null."
        )
    if any(
        (job.halving, job.config["objective"]) != (first.halving, first.config["objective"])
        for job in jobs
    ):
        raise InputError("halving needs the same halving.* and objective.* keys in all jobs.")
    if not first.config["objective"]["metric"]:
        raise InputError("halving needs a metric to rank by. Set objective.metric.")
    if any(job.detached and not job.dist.dry_run for job in jobs):
        raise InputError("halving submits each rung when the last has ended. Leave dist.wait on.")
    if _lacks_evaluation(first):
        raise InputError(
            "halving needs an evaluation set to rank by. Give the task an eval_data()."
        )


def _lacks_evaluation(job: Job) -> bool:
    """Asked of a child, since it runs the user's code."""
    is_here = job.dist.way(os.environ) in ("single", "local")
    if is_here:
        warm_up(job.entry, [job])
    with suppress(Exception), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_has_no_sets, job, is_here).result()
    return False  # The job will meet the same error, and show it.


def _has_no_sets(job: Job, builds_them: bool) -> bool:
    """A login node is no place to build a dataset."""
    from muster.app.makers import build_task
    from muster.engine.evaluate import named_sets
    from muster.engine.task import defines
    from muster.runs.credentials import reveal

    signals.die_with_parent()
    sys.path[:0] = job.paths
    task = build_task(reveal(job.config))
    return not defines(task, "eval_data") or (builds_them and not named_sets(task.eval_data()))


def run(jobs: list[Job], sweep: Sweep, launch: Callable[[list[Job]], None]) -> None:
    """Takes the jobs up the rungs. `launch` runs some, each until its `pause_at`."""
    by_folder = {job.folder: job for job in jobs}
    # Unread runs have no scores, so the settings keep the sweep's order, which breaks ties.
    settings = [
        [by_folder[str(run.path)] for run in setting.runs]
        for setting in rank_settings(sweep_jobs(sweep.path, sweep.asked))
    ]
    rung = jobs[0].halving["first_steps"]
    factor = jobs[0].halving["factor"]
    failed: set[str] = set()
    while settings:
        members = [job for setting in settings for job in setting if job.folder not in failed]
        for job in members:
            job.pause_at = rung if len(settings) > 1 else None
        due = [job for job in members if not job.is_past_pause()]
        launch(due)
        ends = {job.folder: job.exit_status() for job in due}
        if len(settings) == 1 or INTERRUPTED in ends.values() or jobs[0].detached:
            return
        failed |= {folder for folder, status in ends.items() if status}
        settings = promoted(settings, rung, factor, failed)
        rung *= factor


def promoted(settings: list[Setting], rung: int, factor: int, failed: set[str]) -> list[Setting]:
    """The settings that go on from a rung."""
    means = {}
    ahead = []  # It has no score here, since an earlier command took it further without halving.
    for number, setting in enumerate(settings):
        scores = [score_at(job, rung) for job in setting if job.folder not in failed]
        known = [score for score in scores if score is not None]
        if len(scores) < len(setting):
            means[number] = -math.inf
        elif known:
            means[number] = fmean(known)
        elif any(job.run.result()["step"] > rung for job in setting):
            ahead.append(number)
    best = sorted(means, key=lambda number: -means[number])[: math.ceil(len(means) / factor)]
    print(f"Step {rung}: {len(best)} of {len(means)} settings go on.", flush=True)
    return [settings[number] for number in sorted(best + ahead)]


def score_at(job: Job, rung: int) -> float | None:
    """Its objective there, signed so that more is better. None if it did not pause there."""
    metrics = job.run.result().get("rungs", {}).get(str(rung))
    if metrics is None:
        return None
    objective = job.config["objective"]
    if (value := metrics.get(objective["metric"])) is None:
        return -math.inf
    return -value if objective["mode"] == "min" else value
