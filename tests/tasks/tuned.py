"""Tasks that show what Muster has chosen for them."""

import os
import sys
import time

import torch
from probe import Probe
from ragged import Ragged

from muster import dist
from muster.engine import Task


class Hungry(Ragged):
    """Only $FITS samples fit at a time: in evaluation, and from step 3 on rank $SHORT_RANK."""

    step = 0

    def before_step(self, model, step):
        self.step = step.number

    def allocate(self, batch):
        if len(batch) > int(os.environ["FITS"]):
            torch.empty(1 << 60, dtype=torch.uint8)

    def loss(self, model, batch):
        if self.step >= 3 and dist.get_rank() == int(os.environ["SHORT_RANK"]):
            self.allocate(batch)
        return super().loss(model, batch)

    def predict(self, model, batch):
        self.allocate(batch)
        return super().predict(model, batch)


class Unmeasured(Hungry):
    lengths = Task.lengths


class Noise:
    """A sample is a sum that is long enough for torch to split it among threads."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(float(os.environ.get("READING", 0)))
        return torch.randn(4, 1 << 16).sum(1) / 256, torch.randn(1 << 18).mean()[None]


class Threaded(Probe):
    def train_data(self):
        return Noise()

    def eval_data(self):
        return Probe().train_data()[:2]

    def score(self, predictions, data):
        return super().score(predictions, data) | {"threads": torch.get_num_threads()}


class Importing(Probe):
    """Says whether the module `text` was there before the task asked for it."""

    def build_model(self, make):
        self.was_warm = self.text in sys.modules
        __import__(self.text)
        return make()

    def score(self, predictions, data):
        return super().score(predictions, data) | {"warm": int(self.was_warm)}
