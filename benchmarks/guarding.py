"""What the guards add to a run on 2 ranks, from the command to the exit.

Two runs differ by more than the 2% that is in question. So rank 0 times the guards' own functions
in one run, and the peer is that run less their time.
"""

import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import torch
from torch import Tensor, nn

from muster.engine import Task, evaluate, train
from muster.engine.checkpoint import model_state
from muster.engine.guards import data, learning, passes, resume, tallies, weights
from muster.engine.parts import buffers, loss
from muster.tasks import digits, language_model

GUARDS = {
    train: ["check_training_data", "require_one_split", "require_storable"],
    evaluate: ["check_evaluation_data"],
    loss: ["require_sum"],
    model_state: ["fingerprints"],
    model_state.ModelState: ["__init__", "notice_changes"],
    passes.PassGuard: ["state"],
    buffers.Buffers: ["fingerprints", "require_same"],
    data.HookGuard: ["__init__", "before_save"],
    learning.NarrowWeightGuard: ["after_update"],
    resume.ResumeGuard: ["__init__", "record", "prove"],
    tallies.TallyGuard: ["read", "check"],
    weights.SameStateGuard: ["before_save"],
}
running: list[Callable[..., Any]] = []  # One guard may call another.


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        running.append(function)
        returned = function(*args, **kwargs)
        seconds = time.perf_counter() - began
        running.pop()
        if not running and os.environ["RANK"] == "0":
            with open(os.environ["GUARD_SECONDS"], "a") as file:
                print(seconds, file=file)
        return returned

    return wrapper


class TimesGuards(Task):
    def download(self) -> None:
        for owner, names in GUARDS.items():
            for name in names:
                setattr(owner, name, timed(getattr(owner, name)))
        super().download()


class Digits(TimesGuards, digits.Digits):
    pass


class LanguageModel(TimesGuards, language_model.LanguageModel):
    pass


class Probe(TimesGuards):
    """A trained head on a large frozen trunk, which every save must look at."""

    def train_data(self) -> Tensor:
        return torch.randn(4096, 2048)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, int]:
        return model(batch).square().sum(), len(batch)


def frozen_trunk() -> nn.Module:
    trunk = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12))).requires_grad_(False)
    return nn.Sequential(trunk, nn.Linear(2048, 10))


DIGITS = ["task._target_=guarding.Digits"]
PROBE = "task._target_=guarding.Probe ~task.augment model._target_=guarding.frozen_trunk"
PROBE += " ~model.width ~model.dropout objective.metric=null train.max_steps=300"
CASES = {
    "the digits": DIGITS,
    "the digits in exact mode": [*DIGITS, "train.exact=true"],
    "200 MB frozen, 300 steps, 3 saves": PROBE.split(),
}


def run(overrides: list[str]) -> tuple[float, float]:
    """The seconds of the whole command, and of the guards."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "seconds")
        command = [sys.executable, harness.ROOT / "train.py", "dist=local", "dist.nproc=2"]
        command += [*overrides, f"hydra.run.dir={folder}/run"]
        env = os.environ | {"GUARD_SECONDS": str(file), "CUDA_VISIBLE_DEVICES": ""}
        seconds, _ = harness.run_watched(command, cwd=Path(__file__).parent, env=env)
        return seconds, sum(map(float, file.read_text().split()))


def guards(rounds: int) -> Iterator[harness.Row]:
    import finetuning  # The ranks import this file too, and need none of the peers.

    with finetuning.prepared() as inputs:
        job = [*finetuning.overrides(inputs), "task._target_=guarding.LanguageModel"]
        yield from measure(CASES | {"distilgpt2, 24 steps, 3 saves": job}, rounds)


def measure(cases: dict[str, list[str]], rounds: int) -> Iterator[harness.Row]:
    for case, overrides in cases.items():
        runs = [run(overrides) for _ in range(rounds)]
        whole = [seconds for seconds, _ in runs]
        unguarded = [seconds - guarding for seconds, guarding in runs]
        note = f"the guards add {sum(whole) / sum(unguarded) - 1:.1%}"
        peer = "the same run less its guards"
        yield harness.compare(f"A run of {case}", peer, 1 / 1.02, whole, unguarded, note=note)


if __name__ == "__main__":
    harness.main({"guards": guards}, __doc__)
