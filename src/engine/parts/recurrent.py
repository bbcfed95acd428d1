"""cuDNN keeps a state for the dropout inside an RNN, and builds it again after each new seed."""

import torch
from torch import nn

from muster.engine.batches import Batch
from muster.engine.checkpoint.writing import Checkpointer
from muster.engine.parallel import Strategy

from . import seeds
from .observer import Observer
from .step import Step


class RecurrentDropout(Observer):
    """Has a pass seed the GPU's generator through a twin, of which cuDNN does not hear.

    The state starts anew after each checkpoint, so that a resume draws the same masks.
    """

    @staticmethod
    def is_needed(strategy: Strategy, repeats_passes: bool) -> bool:
        """Exact mode, and a pass that is repeated, need each pass's masks to follow its seed."""
        if strategy.device.type != "cuda" or strategy.cfg.exact or repeats_passes:
            return False
        modules = strategy.model.modules()
        return any(isinstance(one, nn.RNNBase) and one.dropout for one in modules)

    def __init__(self, device: torch.device, checkpointer: Checkpointer) -> None:
        self.generator = torch.cuda.default_generators[device.index]
        self.checkpointer = checkpointer
        self.has_begun = False
        seeds.cuda_twin = self.generator.graphsafe_get_state()

    def before_step(self, batch: Batch, step: Step) -> None:
        if self.checkpointer.saved_step == step.number - 1 or not self.has_begun:
            self.generator.manual_seed(self.generator.initial_seed())
        self.has_begun = True
