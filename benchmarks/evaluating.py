"""Evaluation on 4 ranks, beside a DistributedSampler split whose results rank 0 gathers.

A forward pass sleeps, as a host does while its GPU works, so that four ranks need no four cores.
Both sides write predictions.jsonl, which must be identical. Muster also keeps its journal.
The case `arrays` measures large predictions, on one rank.
"""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import harness
import psutil
import torch
import torch.distributed as td
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from muster import dist
from muster.dist.monitor import network
from muster.engine import Metrics, Prediction, Task
from muster.engine.config import EvalConfig, Objective, Settings
from muster.engine.evaluate import Evaluator
from muster.runs.folder import RunFolder

RANKS = 4
BATCH = 16
SAMPLES = 2240
SECONDS = 0.05
EMBEDDINGS = 20_000
WIDTH = 768


@dataclass
class Sleepy(Task):
    samples: int
    seconds: float

    def eval_data(self) -> TensorDataset:
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(self.samples, 10, generator=generator)
        return TensorDataset(torch.arange(self.samples), inputs)

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        time.sleep(self.seconds)
        scores, labels = model(batch[1]).max(1)
        rows = zip(batch[0].tolist(), labels.tolist(), scores.tolist(), strict=True)
        return [{"id": index, "label": label, "score": score} for index, label, score in rows]


def muster(task: Task, folder: Path) -> Metrics:
    settings = Settings(0, 1, Objective(None, "max"), EvalConfig(BATCH, 0, "fp32", None))
    evaluator = Evaluator(task, settings, RunFolder(folder), torch.device("cpu"))
    return evaluator.evaluate(nn.Identity(), keep_as="as built")


def static(task: Sleepy, folder: Path) -> None:
    data, main = task.eval_data(), td.get_rank() == 0
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))
    mine = [one for batch in loader for one in task.predict(nn.Identity(), batch)]
    parts: Any = [None] * RANKS if main else None
    td.gather_object(mine, parts)
    if main:
        ordered = [one for group in zip(*parts, strict=True) for one in group][: len(data)]
        folder.mkdir(exist_ok=True)
        (folder / "predictions.jsonl").write_text("".join(json.dumps(p) + "\n" for p in ordered))


def race(rank: int, listener: Any, folder: Path, task: Sleepy, rounds: int) -> None:
    def timed(side: Any) -> tuple[float, float]:
        dist.barrier()
        began = time.perf_counter()
        side(task, folder / side.__name__)
        dist.barrier()
        return time.perf_counter() - began, psutil.Process().memory_info().rss / 1e6

    torch.set_num_threads(1)
    me = dist.Identity(rank, RANKS, rank, RANKS, "127.0.0.1", listener.getsockname()[1], "local")
    with dist.join(me, "gloo", listener=listener if rank == 0 else None):
        sides = {side.__name__: partial(timed, side) for side in (muster, static)}
        runs = harness.interleave(sides, rounds)
    if rank == 0:
        (folder / "runs.json").write_text(json.dumps(runs))


def measure(case: str, target: float | None, tasks: list[Sleepy], rounds: int) -> harness.Row:
    """`tasks` has one for each rank."""
    listener, forks = network.listen("127.0.0.1"), multiprocessing.get_context("fork")
    with listener, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            forks.Process(target=race, args=(rank, listener, folder, task, rounds))
            for rank, task in enumerate(tasks)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        runs = json.loads((folder / "runs.json").read_text())
        ours, theirs = ((folder / side / "predictions.jsonl").read_text() for side in runs)
    assert ours == theirs and ours.count("\n") == tasks[0].samples
    (a, our_mb), (b, their_mb) = (zip(*side, strict=True) for side in runs.values())
    memory = {"muster_mb": median(our_mb), "peer_mb": median(their_mb)}
    return harness.compare(case, "DistributedSampler", target, a, b, **memory)


def uneven(rounds: int) -> Iterator[harness.Row]:
    tasks = [Sleepy(SAMPLES, SECONDS)] * (RANKS - 1) + [Sleepy(SAMPLES, 2 * SECONDS)]
    yield measure("Evaluation, one of 4 ranks at half speed", 1.6, tasks, rounds)


def even(rounds: int) -> Iterator[harness.Row]:
    small = measure("Evaluation, 4 even ranks", 1, [Sleepy(SAMPLES, SECONDS)] * RANKS, rounds)
    tasks = [Sleepy(10 * SAMPLES, SECONDS)] * RANKS
    large = measure(f"Evaluation of {10 * SAMPLES:,} samples, 4 even ranks", None, tasks, 1)
    large.note = f"{large.muster_seconds / small.muster_seconds:.1f}x the time of a tenth as many"
    return iter([small, large])


class Embeddings(Task):
    def eval_data(self) -> range:
        return range(EMBEDDINGS)

    def predict(self, model: nn.Module, batch: Any) -> list[Prediction]:
        return [{"embedding": row} for row in torch.randn(len(batch), WIDTH)]

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        return {"numbers": sum(len(one["embedding"]) for one in predictions)}


def embed(keep_arrays: bool) -> tuple[float, float]:
    """In a fresh process: an evaluation's CPU time, and the MB that it adds to the peak memory."""
    torch.set_num_threads(1)
    task = Embeddings()
    task.keep_arrays = keep_arrays
    before = psutil.Process().memory_info().rss
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        assert muster(task, Path(folder)) == {"numbers": EMBEDDINGS * WIDTH}
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - began, (peak - before) / 1e6


def arrays(rounds: int) -> Iterator[harness.Row]:
    """JSON takes long, and memory does not vary, so this has one round."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (ours, our_mb), (theirs, their_mb) = pool.map(embed, [True, False], chunksize=1)
    size = EMBEDDINGS * WIDTH * 4 / 1e6
    verdict = "met" if our_mb <= 2 * size else "**missed**"
    yield harness.compare(
        f"Evaluation with {EMBEDDINGS:,} embeddings of {WIDTH}, keep_arrays",
        "the same as JSON",
        None,
        [ours],
        [theirs],
        muster_mb=our_mb,
        peer_mb=their_mb,
        note=f"{our_mb / size:.2f} times the arrays' {size:.0f} MB. Target 2, {verdict}",
    )


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    harness.main({"uneven": uneven, "even": even, "arrays": arrays}, __doc__)
