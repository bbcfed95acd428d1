"""Small records of samples, states and gradients, which can be compared between processes."""

import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from muster.engine.guards.digests import SIMPLE, digest
from muster.engine.guards.fingerprints import fingerprints
from muster.engine.parts.layout import whole

SKETCH_SIZE = 2048
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def model_digests(model: nn.Module) -> dict[str, str]:
    """Of each parameter and buffer, and of all else in the state dict."""
    state = dict(model.named_parameters()) | model.state_dict()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    others = {name: digest(value) for name, value in state.items() if name not in tensors}
    return fingerprints(tensors) | others


def attribute_digests(task: Any) -> dict[str, str]:
    """Of the task's numbers, texts, tensors and generators."""
    return {
        f"task.{name}": digest(value)
        for name, value in vars(task).items()
        if isinstance(value, (*SIMPLE, Tensor, np.ndarray))
    } | generator_states({"task": task})


def generator_states(owners: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each random generator among the attributes of these named objects."""
    return {
        f"{owner_name}.{name}": digest(_state_of(value))
        for owner_name, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    }


def own_generators(task: Any, model: nn.Module) -> dict[str, str]:
    """The states of the generators that the task and its model keep."""
    return generator_states({"task": task, **dict(model.named_modules(prefix="model"))})


def _state_of(generator: Any) -> Any:
    return (
        generator.get_state() if isinstance(generator, torch.Generator) else pickle.dumps(generator)
    )


def sketch_gradients(parameters: Mapping[str, nn.Parameter]) -> dict[str, np.ndarray]:
    """Each gradient, folded into a short vector. Under FSDP every rank must call it.

    The folding is linear, and roughly keeps the distance between two gradients.
    """
    sketches = {}
    for name, parameter in parameters.items():
        if parameter.grad is None:
            continue
        gradient = whole(parameter.grad)
        flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).flatten()
        if len(flat) > SKETCH_SIZE:
            rows = nn.functional.pad(flat, (0, -len(flat) % SKETCH_SIZE)).view(-1, SKETCH_SIZE)
            # Without these weights, the rows of a softmax's gradient would add up to zero.
            weights = torch.randn(len(rows), generator=torch.Generator().manual_seed(0))
            flat = weights @ rows.float()
        sketches[name] = flat.detach().double().numpy().copy()
    return sketches
