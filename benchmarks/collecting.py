"""collect_results and reduce_dict beside torch, mmengine and Accelerate, on gloo.

Memory is what rank 0 takes at the peak of a call, beyond what it held before.
"""

import ctypes
import gc
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import accelerate
import harness
import mmengine.dist
import numpy as np
import torch
import torch.distributed as td
from harness import Row

from muster import dist
from muster.dist import network

Make = Callable[[int], Any]  # from an index to its result
Runs = dict[str, list[tuple[float, float]]]  # each side's seconds and MB, round by round

FLOATS = 32 << 10  # 128 KB
OVER_2_GB = 2**31 + 2**20


def small_dict(index: int) -> dict[str, Any]:
    box = [index / 2, index / 3, index / 4, index / 5]
    return {"id": index, "label": index % 80, "score": index / 7, "box": box}


def flat_dict(index: int) -> dict[str, Any]:
    """Holds no container, so the garbage collector ignores it, on every side."""
    return {"id": index, "label": index % 80, "score": index / 7, "text": f"a photo of {index}"}


def array(index: int) -> np.ndarray:
    return np.full(FLOATS, index, np.float32)


def tensor(index: int) -> torch.Tensor:
    return torch.full((FLOATS,), float(index))


def interleaved(parts: list[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(zip(*parts, strict=True)))


def with_torch(part: list[Any], size: int) -> list[Any] | None:
    parts: Any = [None] * td.get_world_size() if td.get_rank() == 0 else None
    td.gather_object(part, parts)
    return parts and interleaved(parts)


def with_accelerate(part: list[Any], size: int) -> list[Any] | None:
    flat = accelerate.utils.gather_object(part)
    if td.get_rank() > 0:
        return None
    return interleaved([flat[start : start + len(part)] for start in range(0, size, len(part))])


COLLECTORS = {
    "muster": dist.collect_results,
    "gather_object": with_torch,
    "mmengine": mmengine.dist.collect_results_cpu,
    "Accelerate": with_accelerate,
}


def on_ranks(world_size: int, body: Callable[[], Runs]) -> Runs:
    """What `body` returns on rank 0 of a new group, with the roll call on."""
    forks, listener = multiprocessing.get_context("fork"), network.listen("127.0.0.1")
    port, answers = listener.getsockname()[1], forks.SimpleQueue()

    def live(rank: int, folder: str) -> None:
        me = dist.Identity(rank, world_size, rank, world_size, "127.0.0.1", port, "env")
        os.environ.update(me.environ(), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        os.chdir(folder)  # mmengine collects through files
        torch.set_num_threads(1)
        with dist.join(me, listener=listener):
            accelerate.PartialState(cpu=True)
            runs = body()
            if rank == 0:
                answers.put(runs)

    with listener, tempfile.TemporaryDirectory() as folder:
        ranks = [forks.Process(target=live, args=(rank, folder)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("A rank failed.")
    return answers.get()


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 976.6


def measure(
    call: Callable[[], Any], check: Callable[[Any], bool], gigabytes: float = 3
) -> tuple[float, float]:
    """The seconds until every rank is done, and the extra MB."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    dist.master_only(harness.touch_free_memory)(gigabytes)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    dist.barrier()
    began = time.perf_counter()
    result = call()
    gc.collect(0)  # A side that has put off a collection pays for it.
    dist.barrier()
    taken = time.perf_counter() - began, megabytes("VmHWM") - before
    assert dist.get_rank() > 0 or check(result), "a wrong result"
    return taken


def race(make: Make, size: int, names: list[str], rounds: int) -> Runs:
    rank, world_size = dist.get_dist_info()
    part = [make(index) for index in range(rank, size, world_size)]
    same = dict.__eq__ if isinstance(part[0], dict) else np.array_equal

    def check(results: list[Any]) -> bool:
        return len(results) == size and all(same(one, make(i)) for i, one in enumerate(results))

    sides = {name: partial(measure, partial(COLLECTORS[name], part, size), check) for name in names}
    first = dist.broadcast_object(harness.interleave(sides, 1))
    # A peer that took twice as long as another cannot be the fastest, and runs no more.
    best = min(seconds(first, name) for name in names if name != "muster")
    close = [name for name in names if name == "muster" or seconds(first, name) < 2 * best]
    rest = harness.interleave({name: sides[name] for name in close}, rounds - 1)
    return {name: first[name] + rest.get(name, []) for name in names}


def seconds(runs: Runs, side: str = "muster") -> float:
    return statistics.median(taken for taken, _ in runs[side])


def against_fastest(case: str, target: float | None, runs: Runs, note: str = "") -> Row:
    peer, *slower = sorted(set(runs) - {"muster"}, key=partial(seconds, runs))
    (ours, our_mb), (theirs, their_mb) = (zip(*runs[s], strict=True) for s in ("muster", peer))
    notes = [note, *(f"{name} {seconds(runs, name) / seconds(runs):.1f}x" for name in slower)]
    row = harness.compare(case, peer, target, ours, theirs, note="; ".join(filter(None, notes)))
    return replace(row, muster_mb=max(our_mb), peer_mb=max(their_mb))


def dicts(rounds: int) -> Iterator[Row]:
    for make, what in ((small_dict, "with a box"), (flat_dict, "of scalars")):
        runs = on_ranks(4, partial(race, make, 200_000, list(COLLECTORS), rounds))
        yield against_fastest(f"Collect 200,000 small dicts {what}, 4 ranks", 2.5, runs)


def buffers(rounds: int) -> Iterator[Row]:
    for make in (array, tensor):
        runs = on_ranks(4, partial(race, make, 2000, list(COLLECTORS), rounds))
        extra = max(mb for _, mb in runs["muster"]) / (2000 * FLOATS * 4 / 1e6)
        note = f"extra memory {extra:.2f}x the payload (target 1.2x)"
        yield against_fastest(f"Collect 2,000 {make.__name__}s of 128 KB, 4 ranks", 6, runs, note)


def reducing(rounds: int) -> Iterator[Row]:
    def with_mmengine(values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        values = dict(values)
        mmengine.dist.all_reduce_dict(values, "mean")
        return values

    def body() -> Runs:
        values = {f"loss_{key}": torch.tensor(key + float(dist.get_rank())) for key in range(20)}
        means = {name: key + 1.5 for key, name in enumerate(values)}

        def run(reduce: Callable[..., Any]) -> tuple[float, float]:
            taken, mb = measure(lambda: [reduce(values) for _ in range(200)][-1], means.__eq__)
            return taken / 200, mb

        sides = {"muster": dist.reduce_dict, "mmengine": with_mmengine}
        return harness.interleave({name: partial(run, f) for name, f in sides.items()}, rounds)

    yield against_fastest("reduce_dict of 20 scalars, 4 ranks", 1.5, on_ranks(4, body))


def growth(rounds: int) -> Iterator[Row]:
    def run(world_size: int, make: Make, size: int) -> Runs:
        names = ["muster", "gather_object"]
        return on_ranks(world_size, partial(race, make, size, names, max(rounds // 2, 1)))

    payloads = {"small dicts": (small_dict, 200_000), "arrays of 128 KB": (array, 400)}
    for what, (make, size) in payloads.items():
        small, large = run(4, make, size), run(4, make, 10 * size)
        note = f"{seconds(large) / seconds(small):.1f}x the time of a tenth as many"
        yield against_fastest(f"Collect {10 * size:,} {what}, 4 ranks", None, large, note)
    by_ranks = {world_size: run(world_size, small_dict, 200_000) for world_size in (2, 8, 16)}
    for world_size, runs in by_ranks.items():
        note = f"{seconds(runs) / seconds(by_ranks[2]):.1f}x the time of 2 ranks"
        yield against_fastest(f"Collect 200,000 small dicts, {world_size} ranks", None, runs, note)


def past_2_gb(rounds: int) -> Iterator[Row]:
    """The peers copy the payload many times over, so a bare transfer stands in for them."""

    def body(as_bytes: bool) -> Runs:
        rank = dist.get_rank()
        pattern = np.arange(OVER_2_GB // 8 * rank)
        result = pattern.tobytes() if as_bytes else pattern

        def bare() -> Any:
            if rank > 0:
                return td.send(torch.from_numpy(pattern), 0)
            td.recv(received := torch.empty(OVER_2_GB // 8, dtype=torch.int64), 1)
            return [None, received.numpy()]

        def check(results: list[Any]) -> bool:
            numbers = np.frombuffer(results[1], np.int64)
            return bool((numbers[::511] == np.arange(0, OVER_2_GB // 8, 511)).all())

        sides = {"muster": partial(dist.collect_results, [result], 2), "send and recv": bare}
        return {name: [measure(side, check, 8)] for name, side in sides.items()}

    for as_bytes, what in ((False, "an array"), (True, "a pickle")):
        runs = on_ranks(2, partial(body, as_bytes))
        yield against_fastest(f"Collect {what} of 2.1 GB from one rank", None, runs, "one round")


if __name__ == "__main__":
    cases = (dicts, buffers, reducing, growth, past_2_gb)
    harness.main({case.__name__: case for case in cases}, __doc__)
