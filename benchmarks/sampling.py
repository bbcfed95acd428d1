"""What a task's sampler costs: in a step, in a resume, and in memory.

The step is stepping.py's tiny model on two ranks, in Muster's own order either way. The long epoch
is ten million indices of torch's samplers, with nothing read.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
import stepping
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from muster.engine import Task
from muster.engine.parts.seeds import seed_of
from muster.engine.reading.sampled import Sampled

LENGTH = 10_000_000
BATCH = 1000
DONE = int(0.9 * LENGTH / BATCH)


class WithSampler(stepping.Timed):
    def sampler(self, data: Any, epoch: int) -> list[int]:
        order = np.random.RandomState(seed_of(0, "order", epoch) >> 32)
        return order.permutation(len(data)).tolist()


def step(rounds: int) -> Iterator[harness.Row]:
    run = partial(stepping.run, "muster", 2, name="tiny", steps=2000, batch_size=64)
    sides = {"with": partial(run, ["task._target_=sampling.WithSampler"]), "without": run}
    runs = harness.interleave(sides, rounds)
    case = "Step of a tiny model, 2 ranks, with a sampler"
    yield stepping.row(case, "the same without", 1 / 1.02, runs["with"], runs["without"])


class Long(Task):
    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make

    def sampler(self, data: Any, epoch: int) -> Any:
        return self.make()


def batches_of(task: Task) -> Sampled:
    cfg = harness.train_config(batch_size=BATCH)
    return Sampled(task, range(LENGTH), cfg, 0, lambda size, lengths: [range(size)])


def stopped(task: Task) -> tuple[dict[str, Any], float]:
    """The state at 90% of the first epoch, and the bytes an index that its order took at first."""
    batches = batches_of(task)
    batches.find_length()
    tracemalloc.start()
    batches.planner.plan(0)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for done in range(DONE):
        batches.planner.plan(done)
        batches.planner.advance(done)
    return batches.state_dict() | {"step": DONE}, kept / LENGTH


def resume(task: Task, state: dict[str, Any]) -> float:
    began = time.perf_counter()
    batches = batches_of(task)
    batches.load_state_dict(state)
    batches.find_length()
    batches.draws(DONE)
    return time.perf_counter() - began


def draw(make: Callable[[], Any]) -> float:
    began = time.perf_counter()
    list(make())
    return time.perf_counter() - began


def long_epoch(rounds: int) -> Iterator[harness.Row]:
    samplers = {
        "RandomSampler": partial(RandomSampler, range(LENGTH)),
        "WeightedRandomSampler": partial(WeightedRandomSampler, torch.rand(LENGTH), LENGTH),
    }
    for name, make in samplers.items():
        task = Long(make)
        state, size = stopped(task)
        sides = {"resume": partial(resume, task, state), "draw": partial(draw, make)}
        runs = harness.interleave(sides, rounds)
        case = f"Resume at 90% of 10M indices of {name}"
        note = f"{size:.1f} bytes an index"
        yield harness.compare(case, "list(sampler)", 1, runs["resume"], runs["draw"], note=note)


if __name__ == "__main__":
    harness.main({"step": step, "long_epoch": long_epoch}, __doc__)
