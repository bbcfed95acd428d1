"""What the engine does for a trainer that has a `train_step` of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from muster.engine.batches import Batch

from .observer import Observer
from .seeds import seed_all
from .step import Step


class StepSeeds(Observer):
    """Makes what such a step draws the same on every rank, and after a resume."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.device = device
        self.gradients = 0  # how many the step has computed

    def before_step(self, batch: Batch, step: Step) -> None:
        self.gradients = 0
        seed_all(self.seed, "train_step", step.number, self.gradients, device=self.device)

    @contextmanager
    def around_passes(self, batch: Batch, step: Step) -> Iterator[None]:
        yield  # Each rank's passes have seeds of their own.
        self.gradients += 1
        seed_all(self.seed, "train_step", step.number, self.gradients, device=self.device)
