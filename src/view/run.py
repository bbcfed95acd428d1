"""Sums up one run folder, whatever state it is in."""

import json
import math
import os
import re
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from muster.runs.files import RunError, read_lines
from muster.runs.folder import RunFolder, flatten, limit_of

from .table import counted

# What reading a file of the wrong shape can raise.
DAMAGE = (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
NOT_LOSSES = {"train/lr", "train/grad_norm", "train/loss_scale"}
TAIL_BYTES = 16384
PROMISE = " The last checkpoint stands."  # Version 0.1 said so even where there was none.


@dataclass
class Run:
    """One object of `muster status --json`. docs/results.md explains the fields."""

    path: Path
    status: str = "waiting"
    sweep: Path | None = None
    values: dict[str, Any] = field(default_factory=dict)
    repeats: list[str] = field(default_factory=list)
    best: bool = False
    command: str = "train"
    step: int | None = None
    max_steps: int | None = None
    epoch: int | None = None
    eta: float | None = None
    updated: float | None = None
    loss: float | None = None
    losses: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    test_metrics: dict[str, float | None] = field(default_factory=dict)
    test_step: int | None = None
    objective: str | None = None
    mode: str = "max"
    restarts: list[int] = field(default_factory=list)
    restart_causes: list[str | None] = field(default_factory=list)
    skipped_steps: int = 0
    skipped_samples: int = 0
    slurm_job: str | None = None
    cause: str | None = None
    limit: str = ""  # what marks its scores, if eval.limit has cut them short
    hosts: list[str] = field(default_factory=list)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    slowest_rank: int | None = None
    slowdown: float | None = None

    def value(self, column: str) -> float | None:
        """The metric that a table calls `eval/NAME` or `test/NAME`."""
        split, _, name = column.partition("/")
        return (self.test_metrics if split == "test" else self.metrics).get(name)

    @property
    def straggler(self) -> str | None:
        """Names the slowest rank, if it holds the others up enough to matter."""
        rank = self.slowest_rank
        if rank is None or self.slowdown is None or self.slowdown < 1.5:
            return None
        host = f" on {self.hosts[rank]}" if rank < len(self.hosts) else ""
        return f"rank {rank}{host} is {self.slowdown:.1f}x slower"

    @property
    def note(self) -> str:
        """All that is worth saying of it, in one line."""
        parts = [
            "best" if self.best else None,
            (self.cause or "").strip().partition("\n")[0],
            self.straggler,
            self.limit and f"scored {self.limit}",
        ]
        if self.skipped_steps:
            parts.append(f"{counted(self.skipped_steps, 'step')} skipped")
        if self.skipped_samples:
            parts.append(f"{counted(self.skipped_samples, 'sample')} skipped")
        return "; ".join(filter(None, parts))


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def read_config(path: Path) -> dict[str, Any]:
    """The run's flat config; empty if it has none that can be read."""
    try:
        return flatten(RunFolder(path).config())
    except DAMAGE:
        return {}


def read_skips(path: Path) -> list[dict[str, Any]]:
    """The lines of the run's skipped.jsonl. One with a `sample` is of a sample, else of a step."""
    lines = read_lines(RunFolder(path).skipped)
    return [line for line in lines if isinstance(line, dict) and type(line.get("step")) is int]


def name_sample(skip: dict[str, Any]) -> str:
    """The index of a skipped sample, with its source if it has one."""
    return f"{skip['sample']} of {skip['source']}" if "source" in skip else str(skip["sample"])


def _last_rows(file: Path) -> list[dict[str, Any]]:
    """The end of metrics.jsonl, newest first, back to the last `train/loss` if that is near."""
    rows = []
    with suppress(FileNotFoundError), file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, size - TAIL_BYTES))
        for line in reversed(stream.read().splitlines()):
            with suppress(*DAMAGE):
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"])})
                if "train/loss" in row:
                    break
    return rows


def _losses(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    """The latest `train/loss`. A run with phases has none, and gets each phase's loss."""
    latest: dict[str, Any] = {}
    for row in reversed(rows):
        latest |= row
    if "train/loss" in latest:
        return {"train/loss": finite(latest["train/loss"])}
    names = [name for name in latest if name.startswith("train/") and name not in NOT_LOSSES]
    return {name: finite(latest[name]) for name in names}


def _correct_failure(run: Run, rows: list[dict[str, Any]]) -> None:
    """Finds the step of a failure, which result.json may lag seconds behind."""
    steps = [run.step or 0, *(row["step"] for row in rows)]
    if named := re.match(r".* is not finite.*? step (\d+)\.", run.cause or ""):
        steps = [int(named[1])]
    run.step = max(steps)
    if run.cause and not any(run.path.glob("checkpoints/step_*")):
        run.cause = run.cause.replace(PROMISE, "")


def _fill_times(run: Run, result: dict[str, Any]) -> None:
    if run.status == "running" and run.max_steps and finite(result.get("seconds_per_step")):
        run.eta = max(0, run.max_steps - result["step"]) * result["seconds_per_step"]
    run.hosts = [str(host) for host in result.get("hosts") or []]
    seconds = result.get("seconds") or {}
    run.seconds = {part: [finite(s) or 0.0 for s in ranks] for part, ranks in seconds.items()}
    # Not the total: the other ranks wait for a slow one, so all totals are equal.
    parts = zip(run.seconds.get("data", []), run.seconds.get("compute", []), strict=False)
    busy = [data + compute for data, compute in parts]
    if len(busy) > 1:
        run.slowest_rank = busy.index(max(busy))
        *others, slowest = sorted(busy)
        if slowest > 1 and statistics.median(others) > 0:  # Less than a second is warm-up.
            run.slowdown = slowest / statistics.median(others)


def _text(value: Any) -> str | None:
    return str(value) if value else None


def _restart_cause(start: dict[str, Any]) -> str | None:
    cause = _text(start.get("cause"))
    return cause.replace(PROMISE, "") if cause and start["step"] == 0 else cause


def _fill(run: Run) -> None:
    folder = RunFolder(run.path)
    with suppress(RunError):
        run.slurm_job = folder.slurm_job()
    if not (run.path / "result.json").exists():
        return
    result = folder.state()
    if result["status"] not in ("running", "completed", "stopped", "interrupted", "failed"):
        raise ValueError(f"unknown status {result['status']}")
    run.status = result["status"]
    run.command = str(result.get("command", "train"))
    run.step = int(result["step"])
    run.max_steps = int(result.get("max_steps") or 0) or None
    run.updated = finite(result.get("updated"))
    run.cause = _text(result.get("cause"))
    run.limit = limit_of(result)

    rows = _last_rows(folder.metrics)
    run.losses = _losses(rows)
    run.epoch = next(
        (int(row["epoch"]) for row in rows if finite(row.get("epoch")) is not None), None
    )
    run.loss = run.losses.get("train/loss")
    if run.status == "failed":
        _correct_failure(run, rows)

    run.metrics = {name: finite(value) for name, value in result["metrics"].items()}
    objective = result.get("objective") or {}
    run.objective = _text(objective.get("metric"))
    run.mode = str(objective.get("mode", "max"))
    tested = result.get("test_metrics") or {}
    run.test_metrics = {name: finite(value) for name, value in tested.items()}
    run.test_step = int(result.get("test_step") or 0) or None
    if tested and run.command == "evaluate":  # Its scores are the test set's, which rank nothing.
        run.metrics = {}
        run.objective = None

    starts = result.get("starts") or [{}]
    # To go on from a rung of halving is no restart.
    restarts = [start for start in starts[1:] if start.get("cause") != "stopped"]
    run.restarts = [int(start["step"]) for start in restarts]
    run.restart_causes = [_restart_cause(start) for start in restarts]
    run.slurm_job = _text(run.slurm_job or starts[-1].get("slurm_job"))

    skips = read_skips(run.path)
    run.skipped_steps = len({skip["step"] for skip in skips if "sample" not in skip})
    run.skipped_samples = len({name_sample(skip) for skip in skips if "sample" in skip})
    _fill_times(run, result)


def read(found: Run) -> Run:
    """Never raises: a folder that makes no sense is `damaged`, and hides no other."""
    run = Run(found.path, sweep=found.sweep, values=found.values, repeats=found.repeats)
    try:
        _fill(run)
    except DAMAGE as error:
        explains_itself = isinstance(error, RunError | OSError)
        run.status = "damaged"
        run.cause = str(error)
        if not explains_itself:
            run.cause = f"result.json is not a run's result: {error!r}"
    return run


def metric_names(runs: list[Run]) -> list[str]:
    """The objectives first."""
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    objectives = {run.objective for run in runs}
    return sorted(names, key=lambda name: name not in objectives)


def metric_columns(runs: list[Run], most: int | None = None) -> list[str]:
    """`eval/NAME` for the first `most` metrics, and then `test/NAME` for as many."""
    names = metric_names(runs)
    tested = dict.fromkeys(name for run in runs for name in run.test_metrics)
    in_order = dict.fromkeys([*(name for name in names if name in tested), *tested])
    columns = [f"eval/{name}" for name in names[:most]]
    return columns + [f"test/{name}" for name in list(in_order)[:most]]
