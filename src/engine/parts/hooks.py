"""Calls the user's hooks: the task's, and those that the model has on its gradients."""

from typing import Any

import torch
from torch import nn

from muster.engine.task import HOOKS, Metrics, Task, defines

from . import private
from .model import Parameters
from .seeds import seed_all
from .step import Step


class Hooks:
    """Make it before the model is sharded, which replaces the parameters and drops their hooks."""

    def __init__(self, task: Task, model: nn.Module, seed: int, device: torch.device) -> None:
        self.task = task
        self.model = model
        self.seed = seed
        self.device = device
        self.defined = {name for name in HOOKS if defines(task, name)}
        # Autograd would call a parameter's hooks with a micro-batch's part of a summed loss.
        # They were written for the mean over the whole batch, so they wait for that.
        self.on_gradient: list[tuple[str, private.Hooks]] = []
        self.on_parameter: list[tuple[str, private.Hooks]] = []
        for name, parameter in model.named_parameters():
            if hooks := private.take_accumulation_hooks(parameter):
                self.on_parameter.append((name, hooks))
        self._take_gradient_hooks(dict(model.named_parameters()))

    def _take_gradient_hooks(self, parameters: dict[str, nn.Parameter]) -> None:
        self.on_gradient = [(name, hooks) for name, hooks in self.on_gradient if hooks]
        for name, parameter in parameters.items():
            if hooks := private.take_gradient_hooks(parameter):
                self.on_gradient.append((name, hooks))

    @property
    def read_gradients(self) -> bool:
        return bool("before_update" in self.defined or self.on_gradient or self.on_parameter)

    def _call(self, name: str, model: nn.Module, step: Step, *more: Any) -> None:
        if name in self.defined:
            seed_all(self.seed, name, step.number, device=self.device)
            with torch.no_grad():
                getattr(self.task, name)(model, step, *more)

    def before_step(self, parameters: Parameters, step: Step) -> None:
        self._call("before_step", self.model, step)
        self._take_gradient_hooks(parameters.trained)

    def before_update(self, parameters: Parameters, step: Step) -> None:
        if self.on_gradient or self.on_parameter:
            seed_all(self.seed, "gradient hooks", step.number, device=self.device)
            self._call_gradient_hooks(parameters.named)
        self._call("before_update", self.model, step)

    def after_step(self, step: Step) -> None:
        self._call("after_step", self.model, step)

    def after_evaluation(self, model: nn.Module, step: Step, metrics: Metrics) -> None:
        self._call("after_evaluation", model, step, metrics)

    @torch.no_grad()
    def _call_gradient_hooks(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, hooks in self.on_gradient:
            if (gradient := parameters[name].grad) is not None:
                for hook in list(hooks.values()):
                    if (changed := hook(gradient)) is not None:
                        gradient.copy_(changed)
        for name, hooks in self.on_parameter:
            if parameters[name].grad is not None:
                for hook in list(hooks.values()):
                    hook(parameters[name])
