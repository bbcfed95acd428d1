"""Switches off what may rightly follow the split of a batch: dropout, and BatchNorm's averages.

It replaces torch's functions, and not the model's modes, so that the rest of the model still acts
as in training. A recomputed forward pass sees the same functions.
"""

import inspect
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch.nn.functional as F
from torch import Tensor, nn

from muster.engine.parts.seeds import save_generators

BATCH_NORM: Any = F.batch_norm
ATTENTION: Any = F.scaled_dot_product_attention
DROPOUTS = [name for name in dir(F) if "dropout" in name and not name.startswith("_")]


def _batch_norm_arguments(*arguments: Any, **options: Any) -> dict[str, Any]:
    return dict(inspect.signature(BATCH_NORM).bind(*arguments, **options).arguments)


def learning_statistics() -> AbstractContextManager[Any]:
    """Inside, BatchNorm's running statistics become those of its latest batch."""

    def batch_norm(*arguments: Any, **options: Any) -> Tensor:
        return BATCH_NORM(**_batch_norm_arguments(*arguments, **options) | {"momentum": 1.0})

    return patch.object(F, "batch_norm", batch_norm)


def _fixed_batch_norm(*arguments: Any, **options: Any) -> Tensor:
    named = _batch_norm_arguments(*arguments, **options)
    if named["running_mean"] is None:
        channels = named["input"].shape[1]
        named["running_mean"] = named["input"].new_zeros(channels)
        named["running_var"] = named["input"].new_ones(channels)
    return BATCH_NORM(**named | {"training": False})


def _attention(*arguments: Any, **options: Any) -> Tensor:
    without_dropout = [0.0 if place == 4 else value for place, value in enumerate(arguments)]
    options.pop("dropout_p", None)
    return ATTENTION(*without_dropout, **options)


def _no_dropout(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return input


@contextmanager
def steady(model: nn.Module) -> Iterator[None]:
    """Inside, nothing is dropped out, and BatchNorm uses its running statistics."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(F, "batch_norm", _fixed_batch_norm))
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", _attention))
        for name in DROPOUTS:
            stack.enter_context(patch.object(F, name, _no_dropout))
        for module in model.modules():
            if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                stack.enter_context(patch.object(module, "dropout", 0.0))
        yield


def global_generators() -> bytes:
    """The state of the three generators that the engine seeds."""
    *others, of_torch = save_generators()
    return pickle.dumps((*others, of_torch.numpy()))
