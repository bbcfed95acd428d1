"""Runs on torch's CUDA build over tests/cuda/null, and what its log says of them."""

import shlex
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import support
from support import ROOT, local, result

HERE = Path(__file__).resolve().parent
PATH = f"{HERE.parent}:{HERE}:{ROOT / 'examples'}"


class Event(NamedTuple):
    pid: int
    gpu: int
    kind: str  # launch, copy, sync, context, pin, nccl, fault or mark
    detail: str


def environment(folder, gpus=2, **more):
    return {
        "NULL_GPUS": gpus,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "NULL_LOG": f"{folder}.log",
        "PYTHONPATH": PATH,
    } | more


def start(command, folder, ranks, overrides, **env):
    words = *local(ranks), *shlex.split(overrides)
    return support.Process(
        HERE / "marked.py", *command(folder, *words), env=environment(folder, **env)
    )


def train(folder, ranks, overrides, **env):
    return start(support.train_command, folder, ranks, overrides, **env)


def evaluate(folder, ranks, overrides, **env):
    return start(support.evaluate_command, folder, ranks, overrides, **env)


def events(folder):
    """By process."""
    found = defaultdict(list)
    for line in Path(f"{folder}.log").read_text().splitlines():
        pid, _, gpu, kind, *detail = line.split(" ", 4)
        found[int(pid[4:])].append(Event(int(pid[4:]), int(gpu[4:]), kind, "".join(detail)))
    return found


def between(own, first, last):
    marks = {event.detail: place for place, event in enumerate(own) if event.kind == "mark"}
    return own[marks[first] : marks[last]]


def in_step(folder, number):
    """For each rank, all from the start of that step to the start of the next."""
    ranks = [own for own in events(folder).values() if any(one.kind == "mark" for one in own)]
    return [between(own, f"step {number}", f"step {number + 1}") for own in ranks]


def of_kind(some, kind):
    return [event.detail for event in some if event.kind == kind]


def assert_ran(folder, ranks):
    """Each rank had a GPU of its own, and no process made a context on a second one."""
    assert result(folder)["status"] == "completed"
    assert result(folder)["devices"] == [f"cuda:{rank}" for rank in range(ranks)]
    contexts = [
        [one.gpu for one in own if one.kind == "context"] for own in events(folder).values()
    ]
    assert {len(own) for own in contexts} <= {0, 1}, contexts
    assert {gpu for own in contexts for gpu in own} == set(range(ranks))
