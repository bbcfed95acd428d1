"""A step of one's own: sharpness-aware minimization (SAM) takes two gradients for one update.

python train.py --config-dir examples task=sam
"""

from typing import Any

import torch

from muster.engine import Step, Trainer
from muster.engine.batches import Batch


class SharpnessAware(Trainer):
    def __init__(self, *parts: Any, radius: float) -> None:
        super().__init__(*parts)
        self.radius = radius

    def train_step(self, batch: Batch, step: Step) -> None:
        self.begin_step(step)
        for loss in self.losses_of(step):
            self.compute_gradient(loss, batch, step)
            weights = self.climb()
            self.compute_gradient(loss, batch, step)
            for parameter, weight in weights.items():
                parameter.detach().copy_(weight)
            self.update_weights(loss, step)
        self.end_step(step)

    @torch.no_grad()
    def climb(self) -> dict[torch.Tensor, torch.Tensor]:
        """Moves the weights by `radius` up the gradient. Returns their earlier values."""
        weights = {p: p.clone() for p in self.model.parameters() if p.grad is not None}
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in weights]).item()
        for parameter in weights:
            parameter.add_(parameter.grad, alpha=self.radius / (norm + 1e-12))
        return weights
