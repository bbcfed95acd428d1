"""A user's own model that passes for a large one, with habits that break FSDP's evaluation."""

import os
import signal
import weakref

import torch
from torch import nn

from muster import dist
from muster.engine import Task
from muster.engine.checkpoint import saving
from muster.engine.lazy.deferred import source_of

WIDTH = 20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("turn", torch.linspace(0.5, 1, WIDTH), persistent=False)

    def forward(self, x):
        return x + self.linear(self.norm(x) * self.turn).tanh()


class Net(nn.Module):
    def __init__(self, outputs=17, normed=False):
        super().__init__()
        self.entry = nn.BatchNorm1d(WIDTH) if normed else nn.Identity()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, outputs)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head.weight.data.normal_(std=0.3)

    def forward(self, x):
        x = self.entry(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain

    def wander(self, x, number):
        """Which blocks run, how often and through which door depends on the sample."""
        for turn in range(number % 5):
            x = self.blocks[(number * turn) % 3](x)
        if number % 2:
            x = self.blocks[1].linear(x)
        if number % 3 == 0:
            x = x @ self.blocks[2].linear.weight.T
        return x.sum()


class Large(Task):
    deferred_init = True

    def train_data(self):
        return list(torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0)))

    def eval_data(self):
        return list(enumerate(self.train_data()[:11]))

    def build_model(self, make):
        saving.LARGEST_FILE = 1000
        model = make()
        self.deferred = [name for name, p in model.named_parameters() if source_of(p)]
        return model

    def before_step(self, model, step):
        step.log("deferred", len(self.deferred))
        if os.environ.get("KILL") == f"step {step.number}":
            os.kill(os.getpid(), signal.SIGKILL)

    def loss(self, model, batch):
        return (model(batch).float() - 1).square().mean(1).sum(), len(batch)

    def predict(self, model, batch):
        numbers, x = batch
        if os.environ.get("KILL") == f"sample {numbers[0]}":
            os.kill(os.getpid(), signal.SIGKILL)
        whole = sum(not source_of(block.linear.weight) for block in model.blocks[:2])
        pairs = zip(numbers.tolist(), x, strict=True)
        return [{"n": n, "sum": model.wander(row, n), "whole": whole} for n, row in pairs]

    def score(self, predictions, data):
        assert [one["n"] for one in predictions] == list(range(len(data)))
        total = sum(abs(one["sum"]) for one in predictions)
        return {"sum": total, "whole": max(one["whole"] for one in predictions)}

    def after_evaluation(self, model, step, metrics):
        if dist.is_main_process():  # as one draws samples
            step.log("drawn", model(model.gain.new_ones(2, WIDTH)).mean())


class CountsCopies(Large):
    """Logs how many whole weights of blocks outlive a forward pass, and an evaluation."""

    evaluated = ()

    def loss(self, model, batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = super().loss(model, batch)
        weights = [tensor for tensor in saved if tensor.shape == (WIDTH, WIDTH)]
        self.kept = sum(weight.untyped_storage().nbytes() > 0 for weight in weights)
        return loss

    def after_evaluation(self, model, step, metrics):
        self.evaluated = [weakref.ref(parameter) for parameter in model.parameters()]

    def after_step(self, model, step):
        step.log("kept", self.kept)
        step.log("alive", sum(parameter() is not None for parameter in self.evaluated))


class RunsInScore(Large):
    def predict(self, model, batch):
        self.model = model
        return super().predict(model, batch)

    def score(self, predictions, data):
        return {"sum": self.model(torch.ones(2, WIDTH)).sum()}


class OnMeta(Large):
    deferred_init = None

    def build_model(self, make):
        with torch.device("meta"):
            return super().build_model(make)


class OwnExport(Large):
    def export_model(self, model, folder):
        torch.jit.trace(model, torch.ones(2, WIDTH)).save(folder / "traced.pt")
