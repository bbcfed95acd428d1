"""A tiny task for the launchers' tests, which can be slow or fail on a chosen rank."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from muster import dist
from muster.engine import Task

VERSION = 1


def network(dropout):
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))


@dataclass
class Probe(Task):
    text: str = ""  # kept with the predictions
    file: str | None = None  # a number to report
    pause: float = 0.0  # seconds a forward pass
    slow_rank: int | None = None
    fault: str | None = None  # raise, exit, kill, freeze
    fault_rank: int = 0
    fault_while: str | None = None  # a file, without which there is no fault
    hold_while: str | None = None  # a file, which slows the steps down while it exists

    def train_data(self):
        inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        return [(row, row.sum(0, keepdim=True)) for row in inputs]

    def eval_data(self):
        return self.train_data()[:7]

    def loss(self, model, batch):
        if self.slow_rank in (None, dist.get_rank()):
            time.sleep(self.pause)
        if self.hold_while and Path(self.hold_while).exists():
            time.sleep(0.3)
        self.misbehave()
        return F.mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[0])

    def misbehave(self):
        if dist.get_rank() != self.fault_rank or not Path(self.fault_while or ".").exists():
            return
        if self.fault == "raise":
            raise ZeroDivisionError("a bug in the task")
        if self.fault == "exit":
            raise SystemExit(0)
        if self.fault:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[self.fault])

    def predict(self, model, batch):
        self.misbehave()
        errors = (model(batch[0]) - batch[1]).abs().flatten().tolist()
        return [{"error": error, "text": self.text} for error in errors]

    def score(self, predictions, data):
        error = sum(one["error"] for one in predictions) / len(predictions)
        read = {"read": float(Path(self.file).read_text())} if self.file else {}
        return {"error": error, "version": VERSION, **read}


class Unscored(Probe):
    def eval_data(self):
        return None
