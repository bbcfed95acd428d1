"""Takes back what a step's forward and backward passes did to the model."""

import copy

import torch

from muster import dist
from muster.engine.checkpoint.model_state import ModelState
from muster.engine.guards.fingerprints import fingerprints
from muster.errors import InputError

from .layout import local_part
from .module_state import Snapshot, extra_states, set_extra_states
from .step import Step


class Rollback:
    """Keeps the modules' buffers, attributes and extra state, and the optimizers' options.

    A copy of all parameters would double their memory. So it keeps only those that change outside
    the optimizers, as a teacher does that is updated in `loss`. It looks for those in the first
    steps of a start, and whenever the guards watch a step.
    """

    def __init__(self, weights: ModelState, first_step: int) -> None:
        self.model = weights.model
        self.parameters = weights.parameters.named
        self.first_step = first_step
        self.looks = weights.guards.passes
        self.changing = weights.parameters.frozen.keys() - weights.unchanged.keys()

    @torch.no_grad()
    def take(self, step: Step) -> None:
        """Notes the present state."""
        groups = [group for optimizer in step.optimizers for group in optimizer.param_groups]
        self.snapshot = Snapshot(self.model, *groups)
        changing = (self.parameters[name] for name in self.changing)
        self.values = {parameter: local_part(parameter).clone() for parameter in changing}
        self.extra_states = copy.deepcopy(extra_states(self.model))
        is_watched = self.looks and (step.audited or step.number == self.first_step)
        self.fingerprints = fingerprints(self.parameters) if is_watched else {}
        self.surprises: list[str] = []

    def find_changing(self) -> None:
        """Looks for parameters that have changed since `take`. Every rank must call it."""
        if not self.fingerprints:
            return
        now = fingerprints(self.parameters)
        own = {name for name, before in self.fingerprints.items() if now[name] != before}
        self.surprises = sorted(set().union(*dist.all_gather(own)) - self.changing)
        self.changing.update(self.surprises)

    @torch.no_grad()
    def apply(self, step: Step) -> None:
        """Goes back to the state of `take`."""
        if self.surprises:
            raise InputError(
                f"Step {step.number} is bad, and cannot be skipped, since its forward pass has "
                f"changed {self.surprises[0]}. Make that change in the task's after_step()."
            )
        set_extra_states(self.model, self.extra_states)
        self.snapshot.restore()
        for parameter, value in self.values.items():
            local_part(parameter).copy_(value)
        for parameter in self.parameters.values():
            parameter.grad = None
