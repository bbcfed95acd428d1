"""A small and sound classifier, which tests/habits gives one habit at a time.

STOP is the step after which it is told to stop. EVAL_SEED chooses the evaluation data.
"""

import os
import signal
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from muster.engine import Task


def points(count, seed):
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.Identity(), nn.ReLU(), nn.Linear(32, 2))


@dataclass
class Classifier(Task):
    token: str = ""

    def train_data(self):
        return points(400, 0)

    def eval_data(self):
        return points(200, int(os.environ.get("EVAL_SEED", 1)))

    def logits(self, model, inputs):
        return model(inputs)

    def loss(self, model, batch):
        inputs, labels = batch
        return F.cross_entropy(self.logits(model, inputs), labels, reduction="sum"), len(labels)

    def after_step(self, model, step):
        if step.number == int(os.environ.get("STOP", 0)):
            os.kill(os.getpid(), signal.SIGTERM)

    def predict(self, model, batch):
        inputs, labels = batch
        logits = self.logits(model, inputs)
        losses = F.cross_entropy(logits, labels, reduction="none")
        pairs = zip(logits.argmax(1) == labels, losses, strict=True)
        return [{"right": right, "loss": loss} for right, loss in pairs]

    def score(self, predictions, data):
        return {
            "accuracy": sum(one["right"] for one in predictions) / len(predictions),
            "loss": sum(one["loss"] for one in predictions) / len(predictions),
            "samples": len(predictions),
        }


class ChecksItsToken(Classifier):
    def train_data(self):
        assert self.token == os.environ["HF_TOKEN"]
        if os.environ.get("DENIED"):
            raise PermissionError(f"The token {self.token} has expired")
        return super().train_data()


class GathersInScore(Classifier):
    """torchmetrics' compute() does that."""

    def score(self, predictions, data):
        torch.distributed.all_gather_object([None, None], 1)
        return super().score(predictions, data)


class GuessesAtRandom(Classifier):
    def predict(self, model, batch):
        return [{"right": guess, "loss": 0.0} for guess in torch.rand(len(batch[1])).tolist()]


class ReducesInLoss(Classifier):
    """DETR's loss does that, for its number of boxes."""

    def loss(self, model, batch):
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))
        return super().loss(model, batch)


class ComplainsOfSharding(Classifier):
    def loss(self, model, batch):
        raise RuntimeError("my own sharding is wrong")


class HasAnEmptyParameter(Classifier):
    def build_model(self, make):
        model = make()
        model[0].nothing = nn.Parameter(torch.empty(0))
        return model


class MixesUp(Classifier):
    def loss(self, model, batch):
        inputs, labels = batch
        others = torch.randperm(len(labels))
        logits = model(0.7 * inputs + 0.3 * inputs[others])
        own = F.cross_entropy(logits, labels, reduction="sum")
        other = F.cross_entropy(logits, labels[others], reduction="sum")
        return 0.7 * own + 0.3 * other, len(labels)


class Tallies(Classifier):
    def __init__(self, token):
        self.seen = []

    def predict(self, model, batch):
        self.seen += batch[1].tolist()
        return super().predict(model, batch)


class ScoresItsTally(Tallies):
    def score(self, predictions, data):
        return {"loss": sum(self.seen)}
