"""From the command to the first step, and a sweep of short jobs, beside torchrun. On the CPU."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import torch
from harness import ROOT, Row
from safetensors.torch import load_file

STEPS = 10
RATES = [0.001 * n for n in range(1, 9)]
OPTIONS = {"cwd": ROOT / "benchmarks", "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
JOB = f"""task._target_=short_job.Regression ~task.augment objective.metric=null
    model._target_=short_job.network ~model.width ~model.dropout
    train.max_steps={STEPS} train.log_every=1 schedule=constant schedule.warmup_steps=0"""


def muster(ranks: int, *overrides: str) -> list[str]:
    local = "dist=local", f"dist.nproc={ranks}"
    return [sys.executable, str(ROOT / "train.py"), *overrides, *local, *JOB.split()]


def torchrun(ranks: int, rate: float, file: Path) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"
    return [sys.executable, *launcher, "short_job.py", str(STEPS), str(rate), str(file)]


def check_same(run: Path, file: Path) -> None:
    ours, theirs = load_file(run / "model.safetensors"), dict(torch.load(file))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def seconds_to_first_step(command: list[str]) -> float:
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **pipes, **OPTIONS) as child:
        times = [time.perf_counter() for line in child.stdout if line.startswith("train step 1/")]
    assert child.returncode == 0, command
    return times[0] - began


def first_step(ranks: int, rounds: int, target: float | None) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        runs = (Path(scratch, str(number)) for number in range(rounds + 1))
        file = Path(scratch, "bare.pt")

        def ours() -> list[str]:
            return muster(ranks, "optim.lr=0.01", f"hydra.run.dir={next(runs)}")

        # The first round warms the disk's cache, and gives the memory.
        quiet = OPTIONS | {"stderr": subprocess.DEVNULL}
        memory = [harness.run_watched(c, **quiet)[1] for c in (ours(), torchrun(ranks, 0.01, file))]
        check_same(Path(scratch, "0"), file)
        sides = {
            "ours": lambda: seconds_to_first_step(ours()),
            "theirs": lambda: seconds_to_first_step(torchrun(ranks, 0.01, file)),
        }
        times = harness.interleave(sides, rounds).values()
    case, peer = f"Command to first step, {ranks} ranks", "torchrun, a bare script"
    return harness.compare(case, peer, target, *times, muster_mb=memory[0], peer_mb=memory[1])


def start(rounds: int) -> Iterator[Row]:
    yield first_step(2, rounds, 1.7)


def growth(rounds: int) -> Iterator[Row]:
    yield first_step(16, min(rounds, 2), None)


def sweep(rounds: int) -> Iterator[Row]:
    quiet = OPTIONS | {"stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as scratch:
        sweeps = (Path(scratch, str(number)) for number in range(rounds))
        files = [Path(scratch, f"bare{number}.pt") for number in range(len(RATES))]

        def ours() -> tuple[float, float]:
            rates = "optim.lr=" + ",".join(map(str, RATES))
            command = muster(2, "-m", rates, f"hydra.sweep.dir={next(sweeps)}")
            return harness.run_watched(command, **quiet)

        def theirs() -> tuple[float, float]:
            jobs = zip(RATES, files, strict=True)
            ends = [harness.run_watched(torchrun(2, *job), **quiet) for job in jobs]
            return sum(seconds for seconds, _ in ends), max(memory for _, memory in ends)

        sides = harness.interleave({"ours": ours, "theirs": theirs}, min(rounds, 3)).values()
        for number, file in enumerate(files):
            check_same(Path(scratch, "0", str(number)), file)
    times = [[seconds for seconds, _ in side] for side in sides]
    memory = [max(memory for _, memory in side) for side in sides]
    case, peer = "A sweep of 8 short two-rank jobs", "a loop of torchrun"
    yield harness.compare(case, peer, 10, *times, muster_mb=memory[0], peer_mb=memory[1])


if __name__ == "__main__":
    harness.main({"start": start, "sweep": sweep, "growth": growth}, __doc__)
