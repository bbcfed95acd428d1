"""short_job.py's job as a task."""

import torch.nn.functional as F
from short_job import INPUTS, TARGETS
from stopwatch import begin_step
from torch import Tensor, nn

from muster.engine import Task
from muster.engine.parts.step import Step


class Regression(Task):
    def train_data(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(INPUTS, TARGETS, strict=True))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, int]:
        return F.mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[0])


class Mortal(Regression):
    def before_step(self, model: nn.Module, step: Step) -> None:
        begin_step(step.number)
