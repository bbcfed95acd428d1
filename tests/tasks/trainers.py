"""Trainers with a step of their own, for any task."""

import os
import signal

import torch

from muster.engine import Trainer
from muster.tasks.digits import Digits


class Tally:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Noisy(Trainer):
    """Draws before and after its passes, and keeps state in both of the ways that there are."""

    def __init__(self, *parts):
        super().__init__(*parts)
        self.steps = 0
        self.tally = Tally()
        self.parts.keep(tally=self.tally)

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]

    def train_step(self, batch, step):
        self.steps += 1
        self.tally.count += 2
        scale = torch.rand(()) * 0.1 / (self.steps + self.tally.count)
        self.begin_step(step)
        for loss in self.losses_of(step):
            self.compute_gradient(loss, batch, step)
            for parameter in self.model.parameters():
                parameter.grad += scale * torch.randn_like(parameter)
            self.update_weights(loss, step)
        self.end_step(step)
        if str(step.number) == os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)


class Twice(Trainer):
    def train_step(self, batch, step):
        self.compute_gradient(self.losses[0], batch, step)
        super().train_step(batch, step)


class ChangesItsBatch(Digits):
    def loss(self, model, batch):
        batch[0].mul_(2)
        return super().loss(model, batch)


class ByHand(Trainer):
    """It forgets the other ranks."""

    def train_step(self, batch, step):
        self.model.zero_grad()
        for micro_batch in batch.micro_batches:
            total, _ = self.task.loss(self.model, micro_batch.data)
            (total / batch.size).backward()
        step.optimizers[0].step()
