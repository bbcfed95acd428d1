"""Times `muster status` and `muster report` on made-up runs, each beside the plain way to do it.

Every figure is the wall time of a new process, with the files in the page cache.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import yaml
from harness import Row

from muster.runs.folder import RunFolder

PLAIN_STATUS = """
import json, pathlib, sys
for file in sorted(pathlib.Path(sys.argv[1]).rglob("result.json")):
    last = file.with_name("metrics.jsonl").read_text().splitlines()[-1]
    print(file.parent, json.loads(file.read_text())["status"], json.loads(last)["train/loss"])
"""

PLAIN_REPORT = """
import json, pathlib, sys
import plotly.graph_objects as go, numpy as np
figures = {name: go.Figure() for name in ("train/loss", "train/lr", "eval/accuracy")}
for file in sorted(pathlib.Path(sys.argv[1]).glob("*/metrics.jsonl")):
    rows = [json.loads(line) for line in file.open()]
    for name, figure in figures.items():
        having = [row for row in rows if name in row]
        x, y = (np.array([row[key] for row in having]) for key in ("step", name))
        figure.add_scatter(x=x, y=y)
with open(sys.argv[1] + "/plain.html", "w") as page:
    for n, figure in enumerate(figures.values()):
        page.write(figure.to_html(full_html=False, include_plotlyjs=n == 0))
"""

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --window-size=1400,1400"
)


def write_runs(root: Path, runs: int, steps: int, log_every: int) -> None:
    """Runs of one sweep. Each metrics.jsonl is one of five, to spare the time of writing them."""
    random = np.random.default_rng(0)
    logged = np.arange(log_every, steps + 1, log_every)
    texts = []
    for n in range(5):
        losses = (2 + n) * logged**-0.3 * random.lognormal(0, 0.1, len(logged))
        rows = [
            {"step": step, "train/loss": loss, "train/lr": 0.003 * (1 - step / steps)}
            | ({"eval/accuracy": 1 - loss / 2} if step % 1000 == 0 else {})
            for step, loss in zip(logged.tolist(), losses.tolist(), strict=True)
        ]
        texts.append("".join(json.dumps(row) + "\n" for row in rows))
    jobs = []
    for n in range(runs):
        folder, rate = RunFolder(root / str(n)), 1e-4 * 2 ** (n % 10)
        folder.checkpoints.mkdir(parents=True)
        folder.metrics.write_text(texts[n % 5])
        config = {"seed": n // 10, "optim": {"lr": rate}, "rest": {f"k{i}": i for i in range(60)}}
        (folder.path / "config.yaml").write_text(yaml.safe_dump(config))
        parts = "data", "compute", "wait", "save", "eval"
        folder.update(
            status="running" if n % 10 == 9 else "completed",  # With no owner, as after a kill.
            step=steps,
            max_steps=steps,
            metrics={"accuracy": random.random(), "loss": random.random()},
            objective={"metric": "accuracy", "mode": "max"},
            seconds={part: random.uniform(90, 110, 8).tolist() for part in parts},
        )
        jobs.append({"folder": str(n), "values": {"seed": n // 10, "optim.lr": rate}})
    (root / "sweep.json").write_text(json.dumps({"format": 1, "jobs": jobs}))


def seconds_to_open(page: Path) -> float | None:
    if not (chromium := shutil.which("chromium")):
        return None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        flags = [f"--user-data-dir={scratch}/profile", f"--screenshot={scratch}/page.png"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        command = chromium, *CHROMIUM_FLAGS.split(), *flags, page.as_uri()
        return harness.run_watched(command, stderr=subprocess.DEVNULL)[0]


def race(case: str, command: str, plain: str, root: Path, rounds: int) -> Row:
    sides = {
        "ours": lambda: harness.run_watched([sys.executable, "-m", "muster", command, root]),
        "plain": lambda: harness.run_watched([sys.executable, "-c", plain, root]),
    }
    ends = harness.interleave(sides, min(rounds, 3)).values()
    times = [[seconds for seconds, _ in side] for side in ends]
    return harness.compare(case, "a plain script", None, *times)


def status(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(root := Path(scratch), 1000, 10_000, 10)
        yield race("Status of 1,000 runs", "status", PLAIN_STATUS, root, rounds)


def report(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(root := Path(scratch), 100, 100_000, 10)
        row = race("Report of 100 runs of 100,000 steps", "report", PLAIN_REPORT, root, rounds)
        ours, plain = ((root / name).stat().st_size / 1e6 for name in ("report.html", "plain.html"))
        row.note = f"a page of {ours:.0f} MB against {plain:.0f} MB"
        if opening := seconds_to_open(root / "report.html"):
            row.note += f", which Chromium draws {opening:.1f} s after its start"
        yield row


if __name__ == "__main__":
    harness.main({"status": status, "report": report}, __doc__)
