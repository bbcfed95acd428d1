"""A small task with all that makes training hard to repeat, for the engine's tests.

Faults come from the environment, so that the config stays the same when a run is continued:
FAULT="loss 5 1 SIGTERM" strikes in the fifth call of loss() on rank 1. TRACE names a file that
gets a line for each sample that is read.
"""

import gc
import io
import os
import random
import signal
import tarfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from muster import dist
from muster.engine import Shards, Task

calls = Counter()


def fault(place):
    calls[place] += 1
    where, call, rank, *deeds = os.environ.get("FAULT", "nowhere 0 0").split()
    if (where, int(call)) != (place, calls[place]) or rank not in ("any", str(dist.get_rank())):
        return []
    for deed in deeds:
        if deed == "raise":
            raise ZeroDivisionError("a bug in the task")
        if deed == "hang":
            print("hanging", flush=True, force=True)
            time.sleep(600)
        if deed.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[deed])
        if deed.startswith("all:"):
            os.killpg(0, signal.Signals[deed[4:]])
    return deeds


def trace(*words):
    if file := os.environ.get("TRACE"):
        with open(file, "a") as stream:
            stream.write(" ".join(map(str, words)) + "\n")


class Net(nn.Module):
    """Its odd sizes make uneven shards, and `gate` has fewer rows than there are ranks."""

    def __init__(self, rough=False, branches=False, tied=False, transposed=False, ballast=0):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(inputs, 7),
                nn.BatchNorm1d(7) if rough else nn.Identity(),
                nn.Tanh(),
                nn.Dropout(0.2 if rough else 0),
            )
            for inputs in (6, 7)
        )
        self.gate, self.head = nn.Linear(7, 1), nn.Linear(7, 3)
        self.rare = nn.Linear(7, 3) if branches else None
        self.unused = nn.Parameter(torch.ones(2)) if branches else None
        self.twin = nn.Linear(7, 3) if tied else None
        if tied:
            self.twin.weight = self.head.weight
        if transposed:
            self.head.weight = nn.Parameter(self.head.weight.detach().t().contiguous().t())
        self.ballast = nn.Parameter(torch.rand(ballast)) if ballast else None

    def forward(self, inputs, index):
        for block in self.blocks:
            inputs = block(inputs)
        outputs = self.head(inputs) * self.gate(inputs).sigmoid()
        if self.twin:
            outputs = outputs + self.twin(inputs).tanh()
        if self.rare and (index == 5).any():
            outputs = outputs + self.rare(inputs) * (index == 5)[:, None]
        return outputs if self.ballast is None else outputs + self.ballast.mean()


class Wide(Net):
    """Has a parameter of 28 MB between its layers."""

    def __init__(self, **options):
        super().__init__(**options)
        self.blocks[1].register_parameter("offsets", nn.Parameter(torch.rand(1_000_000, 7)))

    def forward(self, inputs, index):
        return super().forward(inputs + self.blocks[1].offsets[index, :6], index)


class Points:
    """A sample has one, two or three targets that count, as a text has more or fewer tokens."""

    def __init__(self, name, size, augment=False):
        self.name, self.augment = name, augment
        self.inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        fault("read")
        inputs, draws = self.inputs[index], []
        if self.augment:
            draws = [random.random(), np.random.rand(), torch.rand(()).item()]
        trace(self.name, index, *draws)
        return {
            "index": index,
            "inputs": inputs + 0.1 * sum(draws),
            "targets": inputs[:3] * 0.5 + inputs[3:] * 0.2,
            "mask": torch.arange(3) <= index % 3,
        }


@dataclass
class Toy(Task):
    samples: int = 23
    held_out: int = 7
    augment: bool = False
    pause: float = 0.0  # seconds a forward pass

    def train_data(self):
        return Points("train", int(os.environ.get("SAMPLES", self.samples)), self.augment)

    def eval_data(self):
        return Points("eval", self.held_out)

    def errors(self, model, batch):
        return (model(batch["inputs"], batch["index"]) - batch["targets"]) * batch["mask"]

    def loss(self, model, batch):
        if os.environ.get("TEACHER"):
            model.blocks[0][0].bias.data += 0.01
        errors = self.errors(model, batch)
        if self.pause:
            time.sleep(self.pause)
        total, deeds = errors.square().sum(), fault("loss")
        if "nan" in deeds:
            total = total * float("nan")
        if "nan_gradient" in deeds:
            total = total + (total * 0).sqrt()
        return total, batch["mask"].sum(), {"absolute": errors.abs().sum()}

    def predict(self, model, batch):
        fault("predict")
        time.sleep(self.pause)
        errors = self.errors(model, batch).square().sum(1)
        for index in batch["index"].tolist():
            trace("predicted", index)
        pairs = zip(batch["index"], errors, strict=True)
        return [{"index": index, "error": error} for index, error in pairs]

    def score(self, predictions, data):
        fault("score")
        errors = [one["error"] for one in predictions]
        return {"error": sum(errors) / len(errors), "samples": len(errors)}


class Tars(Toy):
    """Streams the tar files that `write_tars` made in $TARS."""

    def train_data(self):
        return self.stream(super().train_data())

    def eval_data(self):
        return self.stream(Points("eval", self.samples))

    def stream(self, points):
        files = sorted(Path(os.environ["TARS"]).glob("*.tar"))
        return Shards(files, read_tar, lambda record: points[int(record)])


def read_tar(path):
    with tarfile.open(path) as tar:
        for member in tar:
            yield tar.extractfile(member).read()


def write_tars(folder, sizes):
    folder.mkdir()
    numbers = iter(range(sum(sizes)))
    for shard, size in enumerate(sizes):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for _ in range(size):
                record = str(next(numbers)).encode()
                member = tarfile.TarInfo(f"{record.decode()}.txt")
                member.size = len(record)
                tar.addfile(member, io.BytesIO(record))


class SplitByWorker(IterableDataset):
    """Written as torch's manual advises."""

    def __init__(self, points):
        self.points = points

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.points[index] for index in range(first, len(self.points), stride))


class Iterated(Toy):
    def train_data(self):
        return SplitByWorker(super().train_data())

    def eval_data(self):
        return SplitByWorker(super().eval_data())


class Hooked(Toy):
    """Uses the optional hooks. Its state is drawn afresh unless it is restored."""

    token = None

    def download(self):
        time.sleep(0.3 if dist.get_rank() == 0 else 0)
        trace("download", dist.get_rank())

    def eval_data(self):
        self.token = self.token or (os.getpid(), torch.tensor([1.5]))
        return {"near": Points("near", 3), "far": Points("far", 5)}

    def parameter_groups(self, model):
        rest = [p for name, p in model.named_parameters() if not name.startswith("head")]
        return [{"params": rest}, {"params": model.head.parameters(), "lr": 0.0}]

    def state_dict(self):
        return {"token": self.token}

    def load_state_dict(self, state):
        self.token = state["token"]

    def score(self, predictions, data):
        token = self.token[0] + self.token[1]
        return super().score(predictions, data) | {"token": token[0], "undefined": float("nan")}


class CountsPasses(Toy):
    def build_model(self, make):
        model = make()
        layer = model.blocks[0][0]
        layer.register_forward_pre_hook(
            lambda module, _: trace("pass") if module.training else None
        )
        return model


class CountsGradients(Toy):
    def score(self, predictions, data):
        held = sum(type(one).__name__ == "Buckets" for one in gc.get_objects())
        return {"gradients": held} | super().score(predictions, data)


class BareLoss(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch)[0]


class ShortPredictions(Toy):
    def predict(self, model, batch):
        return super().predict(model, batch)[1:]


class OwnLoader(Toy):
    def train_data(self):
        return DataLoader(super().train_data(), 4)


class ListScore(Toy):
    def score(self, predictions, data):
        return {"error": [1, 2]}


class KeepsSums(torch.optim.AdamW):
    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["sum"] = parameter.detach().sum()


def perceptron(width):
    """A user's own model for the digits."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(True), nn.Linear(width, 10))
