"""Chat and preference tuning of SmolLM2-135M-Instruct on two CPU ranks, beside TRL.

From the command to the exit: each side reads and tokenizes the first records of a published file,
trains one epoch on the same global batches and tokens, and saves a checkpoint and the weights.
TRL "as it comes" has its defaults, but for the precision that the case names. "Tuned" has what its
docs advise for speed and a CPU can run: no activation checkpointing, and for chats transformers'
rebalanced batches. Its packing would change the batches, and needs flash attention.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import torch
from harness import ROOT, Row

from muster.data.chats import read_chat, read_pair
from muster.engine.parts.seeds import seed_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = ROOT.parent / "shared" / "data" / "chat"
RANKS = 2
TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}


class Job(NamedTuple):
    method: str
    keys: str  # Muster's, up to the file's name
    file: str
    steps: int
    batch: int
    rate: float
    tuned: dict[str, Any]


# The busiest rank then has 1.12 times its share of tokens. Twice the passes would give 1.07.
REBALANCED = {"train_sampling_strategy": "batch_rebalance", "per_device_train_batch_size": 2}
SFT = Job("SFT", "task=chat data.chats", "alpaca.json", 4, 16, 2e-5, REBALANCED)
DPO = Job("DPO", "task=preference data.pairs", "pairs.json", 2, 2, 1e-6, {})


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    losses: list[float]


def records_of(job: Job) -> list[Any]:
    return json.loads((DATA / job.file).read_text())[: job.steps * job.batch]


def for_trl(job: Job, record: Any) -> dict[str, Any]:
    if job is SFT:
        messages = read_chat(record).messages
        return {"prompt": messages[:-1], "completion": messages[-1:]}
    chosen, rejected = (side.messages for side in read_pair(record))
    return {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}


def muster_command(job: Job, precision: str, folder: Path) -> list[Any]:
    (folder / job.file).write_text(json.dumps(records_of(job)))
    keys = f"""{job.keys}={folder / job.file} task.held_out=0 objective.metric=null
        dist=local dist.nproc={RANKS} train.batch_size={job.batch} train.precision={precision}
        optim.lr={job.rate} optim.weight_decay=0 schedule=constant schedule.warmup_steps=0
        train.log_every=1 hydra.run.dir={folder}/run"""
    return [sys.executable, ROOT / "train.py", *keys.split()]


def trl_command(job: Job, precision: str, is_tuned: bool, folder: Path) -> list[Any]:
    options = {
        "use_cpu": True,
        "ddp_backend": "gloo",
        "bf16": precision == "bf16",
        "num_train_epochs": 1,
        "per_device_train_batch_size": job.batch // RANKS,
        "train_sampling_strategy": "sequential",
        "learning_rate": job.rate,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "report_to": "none",
    }
    if is_tuned:
        options |= job.tuned | {
            "activation_checkpointing": False,
            "ddp_find_unused_parameters": False,
        }
        passes = job.batch // RANKS // options["per_device_train_batch_size"]
        options["gradient_accumulation_steps"] = passes

    # The records lie so that TRL's sampler makes Muster's global batches of them.
    records = records_of(job)
    order = np.random.RandomState(seed_of(0, "order", 0) >> 32).permutation(len(records))
    if options["train_sampling_strategy"] != "sequential":
        drawn = torch.randperm(len(records), generator=torch.Generator().manual_seed(42))
        order = order[drawn.argsort().numpy()]
    given = [for_trl(job, records[index]) for index in order]
    described = {"method": job.method, "model": MODEL, "options": options, "records": given}
    (folder / "job.json").write_text(json.dumps(described))
    return [*harness.torchrun(RANKS), ROOT / "benchmarks" / "chatting_peers.py", folder]


def run(side: str, job: Job, precision: str) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if side == "Muster":
            command = muster_command(job, precision, folder)
        else:
            command = trl_command(job, precision, "tuned" in side, folder)
        env = os.environ | {"MUSTER_CACHE": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        os.sync()
        harness.touch_free_memory(12)
        seconds, megabytes = harness.run_watched(command, env=env)
        if side == "Muster":
            lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
            losses = [json.loads(line)["train/loss"] for line in lines]
        else:
            losses = json.loads((folder / "losses.json").read_text())
    print(f"{side}: {(measured := Measurement(seconds, megabytes, losses))}", flush=True)
    return measured


def race(job: Job, precision: str, targets: dict[str, float], rounds: int) -> Iterator[Row]:
    if not DATA.exists():
        print(f"Skipped, since {DATA} is not there.")
        return
    sides = {side: partial(run, side, job, precision) for side in ("Muster", *targets)}
    runs = harness.interleave(sides, rounds)
    ours = runs["Muster"]
    for peer, target in targets.items():
        gap = np.abs(np.subtract(ours[0].losses, runs[peer][0].losses)).max()
        if gap > TOLERANCE[precision]:
            sys.exit(f"Muster's losses differ from those of {peer} by {gap}.")
        yield harness.compare(
            f"{job.method} of SmolLM2 in {precision}, command to exit, 2 ranks",
            peer,
            target,
            [one.seconds for one in ours],
            [one.seconds for one in runs[peer]],
            muster_mb=max(one.megabytes for one in ours),
            peer_mb=max(one.megabytes for one in runs[peer]),
            note=f"losses within {gap:.0e}",
        )


if __name__ == "__main__":
    chat_targets = {"TRL as it comes": 1.8, "TRL, tuned": 1.1}
    cases = {
        "chat": partial(race, SFT, "fp32", chat_targets),
        "chat_bf16": partial(race, SFT, "bf16", chat_targets),
        "preference": partial(race, DPO, "fp32", {"TRL as it comes": 1.3}),
    }
    harness.main(cases, __doc__)
