"""The time of a transformer's step in bf16, in Muster and in a bare loop, on one device.

Both take the same weights, batches and fused AdamW, and read the loss every ten steps. The clock
is in the loss function, so start-up and the first steps are left out. As a script, this file is
the bare loop.
"""

import json
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from muster.engine import Task
from muster.engine.parts.seeds import seed_all, seed_of

TARGET = 1.02
RATE = 1e-4
LOG_EVERY = 10
FULL = {"layers": 6, "width": 768, "words": 8192, "context": 512, "batch_size": 16, "steps": 100}
TINY = {"layers": 1, "width": 64, "words": 16, "context": 8, "batch_size": 2, "steps": 5}


class Transformer(nn.Module):
    def __init__(self, layers, width, words, context):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words))

    def forward(self, tokens):
        return self.head(self.blocks(self.words(tokens) + self.places))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@dataclass
class Timed(Task):
    file: str  # gets the seconds a step, and the last loss
    size: dict
    calls: int = 0
    began: float = 0.0

    def build_model(self, make=None):
        seed_all(0, "model")
        return Transformer(*(self.size[key] for key in ("layers", "width", "words", "context")))

    def train_data(self):
        """Each word's successor is to be learned, so the loss falls."""
        shape = self.size["steps"] * self.size["batch_size"], self.size["context"]
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.size["words"] - 1, shape, generator=generator)
        return TensorDataset(tokens, tokens + 1)

    def loss(self, model, batch):
        tokens, targets = batch
        logits = model(tokens).flatten(0, 1)
        total = F.cross_entropy(logits, targets.flatten(), reduction="sum")
        self.tick(total, len(logits))
        return total, len(logits)

    def tick(self, total, count):
        self.calls += 1
        steps = self.size["steps"]
        warm_up = steps // 5
        if self.calls not in (warm_up, steps):
            return
        loss = total.item() / count  # That waits for the device.
        now = time.perf_counter()
        if self.calls == steps:
            seconds = (now - self.began) / (steps - warm_up)
            Path(self.file).write_text(json.dumps({"seconds": seconds, "loss": loss}))
        self.began = now


def bare_loop(task):
    device = torch.accelerator.current_accelerator()
    model = task.build_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    data = task.train_data()
    order = np.random.RandomState(seed_of(0, "order", 0) >> 32).permutation(len(data))
    batches = order.reshape(task.size["steps"], -1).tolist()
    loader = DataLoader(data, batch_sampler=batches, pin_memory=device.type == "cuda")
    for step, batch in enumerate(loader, 1):
        batch = [tensor.to(device, non_blocking=True) for tensor in batch]
        with torch.autocast(device.type, torch.bfloat16):
            total, count = task.loss(model, batch)
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, total.item() / count)


def time_one(on, side, folder, size):
    from support import train_command

    file = folder / "clock.json"
    folder.mkdir()
    command = [__file__, file, json.dumps(size)]
    if side == "muster":
        overrides = ["task._target_=gpu.timing.Timed", "~task.augment", f"+task.file={file}"]
        overrides += [f"+task.size.{key}={value}" for key, value in size.items()]
        overrides += ["objective.metric=null", "schedule=constant", f"optim.lr={RATE}"]
        overrides += ["train.epochs=1", f"train.batch_size={size['batch_size']}"]
        overrides += ["train.precision=bf16", f"train.log_every={LOG_EVERY}"]
        command = train_command(folder / "run", *overrides, "train.checkpoint_every=null")
    on.command(*command).ok()
    return json.loads(file.read_text())


def measure(on, folder, rounds=3):
    """A line for the record. Each round starts with the other side."""
    size = FULL if on.kind == "cuda" else TINY
    seconds = {"muster": [], "bare": []}
    for number in range(rounds):
        last_losses = []
        for side in sorted(seconds, reverse=number % 2 == 1):
            clock = time_one(on, side, folder / f"{side}{number}", size)
            seconds[side].append(clock["seconds"])
            last_losses.append(clock["loss"])
        assert math.isclose(*last_losses, rel_tol=0.05), f"the losses differ: {last_losses}"

    ours, bare = (statistics.median(times) for times in seconds.values())
    ratios = [a / b for a, b in zip(*seconds.values(), strict=True)]
    verdict = "met" if ours / bare <= TARGET else "MISSED"
    if on.kind != "cuda":
        verdict = "not judged without a GPU"
    return (
        f"{1000 * ours:.1f} ms, and {1000 * bare:.1f} ms in a bare loop: {ours / bare:.3f} times "
        f"(rounds: {min(ratios):.3f} to {max(ratios):.3f}; target {TARGET}: {verdict})"
    )


if __name__ == "__main__":
    bare_loop(Timed(sys.argv[1], json.loads(sys.argv[2])))
