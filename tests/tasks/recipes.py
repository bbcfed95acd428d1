"""Tasks that change the training step, in float64, each beside its plain loop.

STOP_AT="5 SIGTERM" signals rank 0 in that step.
"""

import copy
import functools
import os
import signal
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from muster import dist
from muster.engine import Phase, Task
from muster.engine.parts.seeds import seed_of

SAMPLES, BATCH, STEPS, RATE = 23, 10, 8, 0.05  # An epoch has steps of 10, 10 and 3.


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return make()


def pairs(dtype=torch.float64):
    x = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return torch.utils.data.TensorDataset(x, x.roll(1, 1).tanh())


def batches():
    """Muster's batches, for a plain loop."""
    x, y = pairs().tensors
    for step in range(STEPS):
        epoch, number = divmod(step, 3)
        order = np.random.RandomState(seed_of(0, "order", epoch) >> 32).permutation(SAMPLES)
        rows = order[number * BATCH : (number + 1) * BATCH]
        yield step + 1, x[rows], y[rows]


def tower(*more):
    return nn.Sequential(nn.Linear(5, 6), *more, nn.Tanh(), nn.Linear(6, 4))


@dataclass
class Recipe(Task):
    double: bool = True

    def train_data(self):
        return pairs(torch.float64 if self.double else torch.float32)

    eval_data = train_data

    def build_model(self, make):
        model = seeded(make)
        return model.double() if self.double else model

    def before_step(self, model, step):
        number, name = os.environ.get("STOP_AT", "0 SIGTERM").split()
        if step.number == int(number) and dist.is_main_process():
            os.kill(os.getpid(), signal.Signals[name])

    def predict(self, model, batch):
        return [{"size": size} for size in model(batch[0]).square().sum(1)]

    def score(self, predictions, data):
        return {"size": sum(one["size"] for one in predictions)}


class Towers(nn.Module):
    """A small BLIP: two towers, a temperature, a head after the gather, a teacher and a queue."""

    def __init__(self, rough=False):
        super().__init__()
        self.left = tower(nn.BatchNorm1d(6), nn.Dropout(0.2)) if rough else tower()
        self.right = tower()
        self.teacher = copy.deepcopy(self.right).requires_grad_(False)
        self.head = nn.Linear(4, 1)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("queue", torch.zeros(4, 4))

    def forward(self, x):
        return self.left(x)


class Contrastive(Recipe):
    def gather_features(self, model, batch):
        x, y = batch
        x.mul_(2)  # A second forward pass must get the batch as it was.
        left = model.left(x)
        return {
            "left": F.normalize(left),
            "right": F.normalize(model.right(y)),
            "slow": model.teacher(y),
            "positive": y[:, 0] > 0,
            "_raw": left,
        }

    def loss(self, model, batch, features, rows):
        left, right = features["left"], features["right"]
        keys = torch.cat([right, model.queue.to(right.dtype)])
        total = F.cross_entropy(left[rows] @ keys.T / model.temperature, rows, reduction="sum")
        total += F.cross_entropy(right[rows] @ left.T / model.temperature, rows, reduction="sum")
        matched = model.head(features["_raw"] * features["slow"].mean(0)).flatten()
        matching = (matched.square() * features["positive"][rows]).sum()
        positives = features["positive"].sum().clamp(min=1)
        return total / len(left) + matching / positives, None

    def after_step(self, model, step):
        self.follow(model, step.features["slow"])
        step.log("temperature", model.temperature)

    @staticmethod
    def follow(model, slow):
        for teacher, student in zip(
            model.teacher.parameters(), model.right.parameters(), strict=True
        ):
            teacher.data = 0.5 * teacher.data + 0.5 * student.data
        model.queue.copy_(torch.cat([slow, model.queue])[:4])
        model.temperature.clamp_(0.45, 0.55)

    def plain(self, clip=1e9):
        model = self.build_model(Towers)
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
        for _, x, y in batches():
            features = self.gather_features(model, (x, y))
            optimizer.zero_grad()
            self.loss(model, None, features, torch.arange(len(x)))[0].backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            with torch.no_grad():
                self.follow(model, features["slow"])
        return model


class Traced(Contrastive):
    def download(self):
        torch.compile = functools.partial(torch.compile, backend="aot_eager")


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = tower().requires_grad_(False)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.trunk(x))


class Regression(Recipe):
    def loss(self, model, batch):
        x, y = batch
        return (model(x) - y).square().sum(), len(x)


class Thawed(Regression):
    """Each hook acts once or in every step: on flags, on the optimizer and on the gradient."""

    def before_step(self, model, step):
        super().before_step(model, step)
        if step.number == 4:
            model.trunk.requires_grad_(True)
        if step.number == 2:
            step.optimizers[0].param_groups[0]["weight_decay"] = 0.1

    def before_update(self, model, step):
        model.head.weight.grad.clamp_(-0.05, 0.05)

    def plain(self):
        model = self.build_model(Trunk)
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
        for number, x, y in batches():
            model.trunk.requires_grad_(number >= 4)
            optimizer.param_groups[0]["weight_decay"] = 0.1 if number >= 2 else 0
            optimizer.zero_grad()
            (model(x) - y).square().sum().div(len(x)).backward()
            model.head.weight.grad.clamp_(-0.05, 0.05)
            optimizer.step()
        return model


class AddsGroup(Regression):
    """Thaws in the other usual way."""

    def before_step(self, model, step):
        super().before_step(model, step)
        if step.number == 4:
            self.thaw(model, step.optimizers[0])

    @staticmethod
    def thaw(model, optimizer):
        model.trunk.requires_grad_(True)
        optimizer.add_param_group({"params": model.trunk.parameters(), "lr": 0.01})

    def plain(self):
        model = self.build_model(Trunk)
        optimizer = torch.optim.SGD(model.head.parameters(), RATE, momentum=0.9)
        for number, x, y in batches():
            if number == 4:
                self.thaw(model, optimizer)
            optimizer.zero_grad()
            (model(x) - y).square().sum().div(len(x)).backward()
            optimizer.step()
        return model


class Rivals(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(*tower(), nn.Linear(4, 5))
        self.critic = tower()

    def forward(self, x):
        return self.generator(x)


class Adversarial(Recipe):
    """Each phase's loss reaches the other's parameters. The generator has two optimizers."""

    def build_phases(self, model, make):
        first, *rest = model.generator.parameters()
        optimizers = [make(rest), torch.optim.Adam([first], 0.01)]
        return [
            Phase("critic", self.critic_loss, [make(model.critic.parameters())]),
            Phase("generator", self.generator_loss, optimizers, every=2),
        ]

    def critic_loss(self, model, batch):
        x, y = batch
        return (F.softplus(model.critic(model(x))) + F.softplus(-model.critic(y))).sum(), len(x)

    def generator_loss(self, model, batch):
        return F.softplus(-model.critic(model(batch[0]))).sum(), len(batch[0])

    def plain(self, clip=1e9):
        model = self.build_model(Rivals)
        phases = self.build_phases(model, lambda given: torch.optim.SGD(given, RATE, momentum=0.9))
        for number, x, y in batches():
            for phase, part in zip(phases, (model.critic, model.generator), strict=True):
                if number % phase.every == 0:
                    model.zero_grad()
                    (phase.loss(model, (x, y))[0] / len(x)).backward()
                    nn.utils.clip_grad_norm_(part.parameters(), clip)
                    for optimizer in phase.optimizers:
                        optimizer.step()
        return model


class ClipsEach(Regression):
    """DINO's clipping by parameter, which reads norms on the host, beside Muon."""

    def build_phases(self, model, make):
        model.requires_grad_(True)
        matrices = [p for p in model.parameters() if p.ndim == 2]
        rest = [p for p in model.parameters() if p.ndim < 2]
        return [Phase("loss", self.loss, [torch.optim.Muon(matrices, 0.02), make(rest)])]

    def before_update(self, model, step):
        for parameter in model.parameters():
            norm = parameter.grad.data.norm(2).item()
            parameter.grad.data.mul_(min(0.1 / (norm + 1e-6), 1))
        step.log("last_norm", norm)
