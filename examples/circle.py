"""The smallest task: does a point lie inside a circle? `muster new` writes it, with comments."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from muster.engine import Task


def points(size):
    places = torch.randn(size, 2)
    inside = places.norm(dim=1) < 1.2
    return TensorDataset(places, inside.long())


def network(width):
    return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 2))


class Circle(Task):
    def train_data(self):
        return points(2000)

    def eval_data(self):
        return points(500)

    def loss(self, model, batch):
        places, labels = batch
        return F.cross_entropy(model(places), labels, reduction="sum"), len(labels)

    def predict(self, model, batch):
        places, labels = batch
        return [{"right": right} for right in model(places).argmax(1) == labels]

    def score(self, predictions, data):
        return {"accuracy": sum(one["right"] for one in predictions) / len(predictions)}
