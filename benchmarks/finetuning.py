"""Fine-tuning distilgpt2 on two CPU ranks, beside Accelerate, Lightning and transformers' Trainer.

Every side tokenizes the same text, takes the same steps with fused AdamW and clipping, saves three
checkpoints of 1 GB, evaluates three times, and writes the final weights. All must end with the same
evaluation loss, so dropout is off. Muster runs its own `task=language_model`, with an empty cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness
import numpy as np
import stopwatch
from finetuning_peers import BATCH, CLIP, CONTEXT, EVERY, KEPT, LOG_EVERY, RANKS, RATE, STEPS
from harness import ROOT, Row
from transformers import AutoModelForCausalLM, AutoTokenizer

from muster.engine.parts.seeds import seed_of

MODEL = "distilbert/distilgpt2"
EVAL_WINDOWS = 16
# The rank that dies in each step: early, halfway and late between two checkpoints.
DEATHS = {11: 1, 16: 0, 21: 1}

JOB = f"""task=language_model task._target_=timed_language_model.Timed task.context={CONTEXT}
    dist=local dist.nproc={RANKS}
    optim.lr={RATE} optim.weight_decay=0 schedule=constant schedule.warmup_steps=0
    train.max_steps={STEPS} train.batch_size={RANKS * BATCH} train.clip_grad={CLIP}
    train.log_every={LOG_EVERY} train.keep_checkpoints={KEPT} eval.batch_size={BATCH}"""


@dataclass
class Measurement:
    seconds: float  # from the command to the exit
    step_seconds: float  # the mean, from the second step on
    lost_seconds: float
    loss: float


@contextmanager
def prepared() -> Iterator[Path]:
    """A folder with the model, two texts cut from the manual, and Muster's order of samples."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout).save_pretrained(folder / "model")
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokenizer.save_pretrained(folder / "model")

        manual = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
        words = [word for word in manual.split() if word.isascii() and word.isalpha()]
        held_out = 2 * EVAL_WINDOWS * CONTEXT

        def write(name: str, words: list[str], windows: int) -> None:
            tokens = tokenizer(" ".join(words), verbose=False)["input_ids"]
            assert len(tokens) > windows * CONTEXT, "The manual is too short for this job."
            (folder / name).write_text(tokenizer.decode(tokens[: windows * CONTEXT + 1]))

        windows = STEPS * RANKS * BATCH
        write("train.txt", words[:-held_out], windows)
        write("eval.txt", words[-held_out:], EVAL_WINDOWS)
        order = np.random.RandomState(seed_of(0, "order", 0) >> 32).permutation(windows)
        (folder / "order.json").write_text(json.dumps(order.tolist()))
        yield folder


def overrides(inputs: Path, every: int | None = EVERY) -> list[str]:
    """Muster's side of the job, on what `prepared` has made."""
    keys = [*JOB.split(), f"model.name={inputs}/model"]
    keys += [f"data.text={inputs}/train.txt", f"data.eval_text={inputs}/eval.txt"]
    return keys + [f"train.{key}_every={json.dumps(every)}" for key in ("checkpoint", "eval")]


def run(side: str, inputs: Path, deaths: dict[int, int], every: int | None) -> Measurement:
    """Runs one side's job to its end."""
    with tempfile.TemporaryDirectory(dir=inputs) as name:
        folder = Path(name)
        if side == "Muster":
            command = [sys.executable, ROOT / "train.py", *overrides(inputs, every)]
            command += [f"hydra.run.dir={folder}/run", f"dist.retries={len(deaths)}"]
        else:
            command = [*harness.torchrun(RANKS, len(deaths)), "finetuning_peers.py", side, folder]
        env = os.environ | stopwatch.environment(folder, deaths)
        env |= {"MUSTER_CACHE": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        os.sync()  # so that no side waits for another's files
        harness.touch_free_memory(8)
        began = time.perf_counter()
        ended = subprocess.run(command, cwd=ROOT / "benchmarks", env=env, capture_output=True)
        seconds = time.perf_counter() - began
        if ended.returncode:
            sys.exit(f"{side} failed:\n{ended.stderr.decode()}")

        if side == "Muster":
            loss = json.loads((folder / "run" / "result.json").read_text())["metrics"]["loss"]
        else:
            loss = float((folder / "loss").read_text())
        step_seconds = stopwatch.step_seconds(folder)
        measured = Measurement(seconds, step_seconds, stopwatch.lost_seconds(folder, deaths), loss)
        print(f"{side}: {measured}", flush=True)
        return measured


def race(
    peers: Sequence[str], rounds: int, deaths: dict[int, int], every: int | None = EVERY
) -> dict[str, list[Measurement]]:
    with prepared() as inputs:
        sides = {side: partial(run, side, inputs, deaths, every) for side in ("Muster", *peers)}
        runs = harness.interleave(sides, rounds)
    losses = [one.loss for side in runs.values() for one in side]
    if max(losses) - min(losses) > 1e-4:
        sys.exit(f"The sides disagree: their losses are {losses}.")
    return runs


def rows(case: str, target: float, field: str, runs: dict[str, list[Measurement]]) -> Iterator[Row]:
    seconds = {side: [getattr(one, field) for one in measured] for side, measured in runs.items()}
    ours = seconds.pop("Muster")
    for peer, theirs in seconds.items():
        yield harness.compare(case, peer, target, ours, theirs)


def whole(rounds: int) -> Iterator[Row]:
    runs = race(["Accelerate", "Lightning", "transformers' Trainer"], rounds, {})
    return rows("Fine-tune distilgpt2, command to exit, 2 ranks", 1.05, "seconds", runs)


def step(rounds: int) -> Iterator[Row]:
    """The mean takes in the second and third steps, which the guards audit."""
    runs = race(["a bare DDP loop"], rounds, {}, every=None)
    return rows("A step of that job, guards on", 1, "step_seconds", runs)


def killed(rounds: int) -> Iterator[Row]:
    """The peers run under torchrun --max-restarts. Lost time takes in the steps that are redone."""
    runs = race(["Accelerate"], rounds, DEATHS)
    return rows("Time lost to three kills in that job", 1.4, "lost_seconds", runs)


if __name__ == "__main__":
    harness.main({"whole": whole, "step": step, "killed": killed}, __doc__)
