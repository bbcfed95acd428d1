"""From the task's model to one that is ready to train or evaluate."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from muster import dist

from .loading import seed_all
from .task import InputError, Task


def build_model(
    task: Task, make: Callable[..., nn.Module], seed: int, device: torch.device
) -> nn.Module:
    """Every rank gets rank 0's initial weights, even from a model that ignores the seed."""
    seed_all(seed, "model", device=device)
    model = task.build_model(make)
    if dist.get_world_size() > 1:
        state = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        dist.require_same("the model", {name: tuple(value.shape) for name, value in state.items()})
        for value in state.values():
            on_device = value.to(device).contiguous()
            with dist.waiting("sharing the initial weights"):
                td.broadcast(on_device, 0)
            value.copy_(on_device)
    return model


def matching(model: nn.Module, pattern: str, key: str) -> list[nn.Parameter]:
    """A pattern that matches nothing is a typo, which would otherwise go unnoticed."""
    named = list(model.named_parameters(remove_duplicate=False))
    if found := [parameter for name, parameter in named if fnmatchcase(name, pattern)]:
        return found
    examples = ", ".join(name for name, _ in named[:: max(len(named) // 4, 1)])
    raise InputError(f"{key}: {pattern!r} matches no parameter. Their names are like {examples}.")


def freeze(model: nn.Module, patterns: list[str]) -> None:
    for pattern in patterns:
        for parameter in matching(model, pattern, "train.freeze"):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter left to train. Check train.freeze.")


def recompute_activations(blocks: list[nn.Module]) -> None:
    """Patches `forward` rather than wrapping, so that the model's keys stay its own."""
    if not blocks:
        raise InputError(
            "train.activation_checkpointing found no layers. Define the task's blocks()."
        )
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
