"""The recipes, with bad data. The environment says what is bad, so a config need not change.

BROKEN="3 7" makes those samples raise. POISON="3:nan" gives a sample that input; 0 makes only
the gradient NaN, and 1e4 a spike.
"""

import os

import numpy as np
import recipes
import torch
from recipes import BATCH, RATE, SAMPLES, STEPS, Contrastive, Recipe, tower
from torch import nn
from torch.utils.data import Subset

from muster.data import Mixture, Records
from muster.engine import Shards
from muster.engine.parts.seeds import seed_of


def broken():
    return [int(word) for word in os.environ.get("BROKEN", "").split()]


def poison():
    pairs = [word.split(":") for word in os.environ.get("POISON", "").split()]
    return {int(index): float(value) for index, value in pairs}


class Samples:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if index in broken():
            raise OSError("broken data stream")
        x, y = self.data[index]
        return torch.full_like(x, poison()[index]) if index in poison() else x, y


def indices_by_step():
    """Muster's batches, for a plain loop."""
    for step in range(STEPS):
        epoch, number = divmod(step, 3)
        order = np.random.RandomState(seed_of(0, "order", epoch) >> 32).permutation(SAMPLES)
        yield step + 1, order[number * BATCH : (number + 1) * BATCH].tolist()


def steps_with(index):
    return [number for number, indices in indices_by_step() if index in indices]


def batch_of(data, indices):
    return torch.utils.data.default_collate([data[index] for index in indices])


class Net(nn.Module):
    """`updates` counts the calls of after_step."""

    def __init__(self, normed=False):
        super().__init__()
        self.layers = nn.Sequential(*tower(*[nn.BatchNorm1d(6)] * normed), nn.Linear(4, 5))
        self.scale = nn.Parameter(torch.ones(5))
        self.register_buffer("updates", torch.zeros(()))

    def forward(self, x):
        return self.layers(x) + x * self.scale


class Spoilt(Recipe):
    def train_data(self):
        return Samples(super().train_data())

    def eval_data(self):
        return recipes.pairs(torch.float64 if self.double else torch.float32)

    def loss(self, model, batch):
        x, y = batch
        lengths = (x * model.scale).square().sum(1).sqrt()  # Its gradient at 0 is NaN.
        return (model(x) - y).square().sum() + 0.01 * lengths.sum(), len(x)

    def after_step(self, model, step):
        model.updates += 1

    def plain(self, skipped=(), **options):
        """Leaves out the broken samples, and the `skipped` steps."""
        model = self.build_model(lambda: Net(**options))
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
        for number, indices in indices_by_step():
            indices = [index for index in indices if index not in broken()]
            if number in skipped or not indices:
                continue
            optimizer.zero_grad()
            total, count = self.loss(model, batch_of(self.train_data(), indices))
            (total / count).backward()
            optimizer.step()
            model.updates += 1
        return model


class Global(Contrastive):
    def train_data(self):
        return Samples(super().train_data())

    def plain(self, skipped=()):
        model = self.build_model(recipes.Towers)
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
        for number, indices in indices_by_step():
            indices = [index for index in indices if index not in broken()]
            if number in skipped:
                continue
            features = self.gather_features(model, batch_of(self.train_data(), indices))
            optimizer.zero_grad()
            self.loss(model, None, features, torch.arange(len(indices)))[0].backward()
            optimizer.step()
            with torch.no_grad():
                self.follow(model, features["slow"])
        return model


class Taught(Spoilt):
    """Changes a frozen parameter in its loss, as a teacher does."""

    def build_model(self, make):
        model = super().build_model(make)
        model.teacher = nn.Parameter(torch.zeros(5, dtype=torch.float64), requires_grad=False)
        return model

    def loss(self, model, batch):
        model.teacher.data = 0.5 * model.teacher.data + 0.5 * batch[0].mean(0)
        return super().loss(model, batch)


class Filed(Spoilt):
    """Its samples are named in the JSON Lines files under $CORPORA."""

    def records(self):
        samples = super().train_data()
        return Records(f"{os.environ['CORPORA']}/*.jsonl", lambda record: samples[record["n"]])

    def train_data(self):
        backwards = Subset(self.records(), range(SAMPLES - 1, -1, -1))
        return Mixture({"web": backwards, "clean": self.eval_data()}, {"web": 3, "clean": 1})


class Streamed(Spoilt):
    def train_data(self):
        return Shards([range(0, 12), range(12, SAMPLES)], iter, super().train_data().__getitem__)
