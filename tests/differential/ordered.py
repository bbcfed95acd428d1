"""A task with samplers as people write them, and the plain loop that says what is right."""

import gc
import itertools
import math
import os
import random
import signal
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils import data as td

from muster import dist
from muster.engine import Task
from muster.engine.parts.seeds import seed_all

SAMPLES, BATCH, RATE = 23, 8, 0.05


def length_grouped(data, epoch):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(BATCH, lengths=[index % 7 + 1 for index in range(len(data))])


def curriculum(data, epoch):
    for index in np.random.permutation(min(5 + 9 * epoch, len(data))):
        yield index
        if random.random() < 0.3:
            yield index


def buckets(data, epoch):
    """Batches of 1 to 11 samples, in one list that it fills again and again."""
    batch = []
    for index in torch.randperm(len(data)):
        batch.append(index)
        if len(batch) == 11 or random.random() < 0.25:
            yield batch
            batch.clear()


class Estimated(td.Sampler):
    """As the samplers for re-identification: its length is a guess. As timm's: it has set_epoch."""

    def __init__(self, data):
        self.length = len(data)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.length), 12 + 5 * self.epoch))


def endless(data, epoch):
    while True:
        yield from torch.randperm(len(data)).tolist()


SOUND = {
    "weighted": lambda data, _: td.WeightedRandomSampler(torch.arange(len(data)) + 1.0, 30),
    "subset": lambda data, _: td.SubsetRandomSampler(range(3, 20)),
    "batches": lambda data, _: td.BatchSampler(td.RandomSampler(data), 5, drop_last=False),
    "tensor": lambda data, _: torch.randperm(len(data)),
    "length_grouped": length_grouped,
    "curriculum": curriculum,
    "buckets": buckets,
    "estimated": lambda data, _: Estimated(data),
    "endless": endless,
}
KEPT = torch.Generator().manual_seed(0)
UNSOUND = {
    "distributed": lambda data, _: td.DistributedSampler(data),
    "wrapped": lambda data, _: td.BatchSampler(td.DistributedSampler(data, 1, 0), 4, False),
    "too_large": lambda data, _: [0, len(data)],
    "negative": lambda data, _: [0, -1],
    "floats": lambda data, _: [0.5, 1.0],
    "pairs": lambda data, _: [(0, 224), (1, 224)],
    "mixed": lambda data, _: [[0, 1], 2],
    "empty_batch": lambda data, _: [[0, 1], []],
    "empty_later": lambda data, epoch: range(0 if epoch == 1 else 20),
    "nothing": lambda data, _: None,
    "unseeded": lambda data, _: np.random.default_rng().permutation(len(data)),
    "kept_generator": lambda data, _: td.RandomSampler(data, generator=KEPT),
    "by_rank": lambda data, _: range(dist.get_rank(), len(data), dist.get_world_size()),
    "by_environment": lambda data, _: [*range(22), int(os.environ.get("LAST", "22"))],
}


class Points:
    """Its inputs grow with the epoch."""

    def __init__(self, noise=0.0, seed=1):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(SAMPLES, 5, generator=generator, dtype=torch.float64)
        self.noise = noise
        self.scale = 1.0

    def set_epoch(self, epoch):
        self.scale = 1 + epoch / 4

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        x = self.x[index] * self.scale + self.noise * torch.randn(5)
        return x, x[:1] * x[1:2]


def model():
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)).double()


def groups_of(net):
    return [{"params": net[2].parameters()}, {"params": net[0].parameters(), "lr_scale": 0.25}]


@dataclass
class Unordered(Task):
    order: str = ""
    noise: float = 0.0

    def train_data(self):
        return td.ConcatDataset([td.Subset(Points(self.noise), range(SAMPLES))])

    def eval_data(self):
        return Points(seed=2)

    def test_data(self):
        return Points(seed=3)

    def parameter_groups(self, model):
        return groups_of(model)

    def before_step(self, model, step):
        step.log("epoch_in_hook", step.epoch)
        if step.number == int(os.environ.get("STOP", "0")):
            os.kill(os.getpid(), signal.SIGTERM)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])

    def predict(self, model, batch):
        return [{"error": error} for error in (model(batch[0]) - batch[1]).abs().flatten()]

    def score(self, predictions, data):
        return {"error": sum(one["error"] for one in predictions)}


class Ordered(Unordered):
    def sampler(self, data, epoch):
        return (SOUND | UNSOUND)[self.order](data, epoch)


class Contrasting(Ordered):
    def gather_features(self, model, batch):
        return {"output": model(batch[0])}

    def loss(self, model, batch, features, rows):
        centred = features["output"] - features["output"].mean()
        return (centred[rows] - batch[1]).square().sum(), len(rows)


class OneKindABatch(Ordered):
    """As with buckets by aspect ratio: only samples of one bucket can be stacked."""

    def train_data(self):
        return [(x, y, torch.zeros(index % 2 + 1)) for index, (x, y) in enumerate(Points())]

    def sampler(self, data, epoch):
        return [list(range(start, len(data), 4)) for start in range(4)]


class Watching(Ordered):
    """Its metrics count the optimizers and the layers that are still in memory."""

    def score(self, predictions, data):
        kinds = Counter(type(one) for one in gc.get_objects())
        return {"error": 0, "optimizers": kinds[torch.optim.SGD], "layers": kinds[nn.Tanh]}


@torch.no_grad()
def error_of(net, data):
    x, y = next(iter(td.DataLoader(data, SAMPLES)))
    return (net(x) - y).abs().sum().item()


def batches_in(order, epoch, max_steps):
    """What a DataLoader makes of the sampler, under the seed that the run gives it."""
    data = range(SAMPLES)
    seed_all(0, "sampler", epoch)
    sampler = SOUND[order](data, epoch)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    if order not in ("batches", "buckets"):
        sampler = td.BatchSampler(sampler, BATCH, drop_last=False)
    return [list(map(int, batch)) for batch in itertools.islice(sampler, max_steps)]


def plain_loop(order, epochs=3, max_steps=None):
    """Each step's epoch and loss, each epoch's last step and error, and the best one's test error.

    The rate warms up over the first epoch, or else over two steps, and then falls along a line.
    """
    orders = [batches_in(order, epoch, max_steps) for epoch in range(epochs)]
    total = sum(map(len, orders))
    warmup = 2 if max_steps else len(orders[0])
    net = model()
    groups = [group | {"lr": RATE * group.get("lr_scale", 1)} for group in groups_of(net)]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / warmup, (total - done) / (total - warmup))
    )
    data = Points()
    steps = []
    errors = {}
    best = math.inf, None, None
    for epoch, batches in enumerate(orders):
        data.set_epoch(epoch)
        for x, y in td.DataLoader(data, batch_sampler=batches):
            loss = nn.functional.mse_loss(net(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            steps.append((epoch, loss.item()))
        errors[len(steps)] = error_of(net, Points(seed=2))
        best = min(best, (errors[len(steps)], len(steps), error_of(net, Points(seed=3))))
    return steps, errors, best[1:]
