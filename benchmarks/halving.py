"""A sweep of 27 jobs of a minute each, with successive halving and without.

The jobs train on the digits. Each step also sleeps, as a host does while its GPU works.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
from harness import ROOT, Row

from muster.tasks.digits import Digits

STEPS = 270
SECONDS_A_JOB = 60
GRID = f"""-m optim.lr=0.0001,0.001,0.01 model.width=8,16,32 model.dropout=0,0.2,0.5
    task._target_=halving.Sleepy train.max_steps={STEPS} train.eval_every=null"""


class Sleepy(Digits):
    def loss(self, model: Any, batch: Any) -> Any:
        time.sleep(SECONDS_A_JOB / STEPS)
        return super().loss(model, batch)


def run(*overrides: str) -> tuple[float, dict[int, float]]:
    """The sweep's seconds, and the accuracy of each job that went to the end."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, ROOT / "train.py", *GRID.split(), *overrides]
        began = time.perf_counter()
        subprocess.run(
            [*command, f"hydra.sweep.dir={folder}"],
            cwd=ROOT / "benchmarks",
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds = time.perf_counter() - began
        results = [json.loads(Path(folder, f"{job}/result.json").read_text()) for job in range(27)]
    ended = {job: one for job, one in enumerate(results) if one["status"] == "completed"}
    print(f"{len(ended)} jobs went to the end in {seconds:.0f} s", flush=True)
    return seconds, {job: one["metrics"]["accuracy"] for job, one in ended.items()}


def grid(rounds: int) -> Iterator[Row]:
    """One round, whatever is asked: it takes half an hour, and nearly all of that is sleep."""
    ours, kept = run("halving.first_steps=10")
    theirs, scores = run()
    ((job, score),) = kept.items()
    assert score == scores[job], "The winner is not the run that it is in the grid."
    place = 1 + sum(other > score for other in scores.values())
    note = f"Its winner is number {place} of the grid: {score:.4f}, best {max(scores.values()):.4f}"
    case = "A sweep of 27 jobs of a minute, with halving"
    yield harness.compare(case, "the whole grid", 5, [ours], [theirs], note=note)


if __name__ == "__main__":
    harness.main({"grid": grid}, __doc__)
