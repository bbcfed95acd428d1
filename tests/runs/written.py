"""Run folders written by hand, in states that real runs reach only with effort."""

import json
from pathlib import Path

from muster.runs.folder import RunFolder


def write_run(path: Path, config=None, rows=(), **result) -> RunFolder:
    folder = RunFolder(path)
    folder.write_config(config or {"seed": 0})
    folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = {
        "status": "completed",
        "step": 100,
        "max_steps": 100,
        "objective": {"metric": "accuracy", "mode": "max"},
    }
    folder.update(**usual | result)
    return folder


def write_sweep(path: Path, values: list[dict]) -> None:
    jobs = [{"folder": str(n), "key": str(n), "values": job} for n, job in enumerate(values)]
    path.mkdir(parents=True, exist_ok=True)
    (path / "sweep.json").write_text(json.dumps({"format": 1, "jobs": jobs}))


def starts(*steps: int, slurm_job: str | None = None) -> list[dict]:
    return [{"time": 0, "step": step, "world_size": 1, "slurm_job": slurm_job} for step in steps]


# Rank 1 of 3 needs four times as long for its batches, and the others wait for it.
ONE_SLOW_RANK = {
    "world_size": 3,
    "hosts": ["n1", "n2", "n2"],
    "seconds": {
        "data": [1, 31, 1],
        "compute": [9, 9, 9],
        "wait": [30, 0, 30],
        "save": [5, 0, 0],
        "eval": [2, 2, 2],
    },
}
