"""Rank 0 saves for all ranks, which is right only while they hold the same state."""

import math
from typing import Any

import torch
from torch import Tensor

from muster import dist
from muster.dist.monitor.hub import name_ranks
from muster.engine.checkpoint.model_state import ModelState
from muster.engine.parts.layout import is_shard
from muster.engine.parts.loss import Loss
from muster.engine.parts.nested import leaves
from muster.engine.parts.observer import Observer
from muster.errors import InputError

from .fingerprints import digests

WEIGHT_CAUSE = (
    "Something changes it on one rank only, as score() would, or from that rank's own samples, as "
    "an update in loss() or Embedding(max_norm=...) would. Make such changes in the task's "
    "after_step(model, step)."
)
OPTIMIZER_CAUSE = (
    "Either the optimizer divides its state among the ranks, as distributed Muon does, or "
    "something changes it on one rank only, as score() would. Use its single-device form, and "
    "change it in the task's hooks."
)


class SameStateGuard(Observer):
    def __init__(self, weights: ModelState, losses: list[Loss]) -> None:
        self.weights = weights
        self.losses = losses

    def before_save(self, number: int, state: dict[str, Any]) -> None:
        require_same_terms({loss.phase.name: loss.terms for loss in self.losses})
        if self.weights.guards.weights:
            optimizers = {key: state["optimizers"][key] for key in ("optimizer", "more_optimizers")}
            require_same_state(self.weights.shared_part(state["weights"]), optimizers)


def require_same_state(model_state: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
    """Raises unless the ranks hold the same. Every rank must call it.

    Different processors may round differently. Then every rank takes rank 0's values.
    """
    if dist.get_world_size() == 1:
        return
    causes = {}
    values = {}
    for state, cause in ((model_state, WEIGHT_CAUSE), (optimizer_state, OPTIMIZER_CAUSE)):
        for path, value in leaves(state):
            if not is_shard(value):  # A shard is each rank's own.
                values[path] = value
                causes[path] = cause
    own = digests(values)
    main = dist.broadcast_object(own)
    differing = [path for path in main | own if own.get(path) != main.get(path)]

    for path in dict.fromkeys(path for paths in dist.all_gather(differing) for path in paths):
        value = values.get(path)
        reference = dist.broadcast_object(value.detach() if torch.is_tensor(value) else value)
        agrees = path not in differing or _differs_by_rounding(value, reference)
        if ranks := [rank for rank, same in enumerate(dist.all_gather(agrees)) if not same]:
            raise InputError(
                f"{path} on {name_ranks(ranks)} differs from rank 0's. "
                f"{causes.get(path, OPTIMIZER_CAUSE)}"
            )
        if isinstance(value, Tensor):
            value.detach().copy_(reference)


def _differs_by_rounding(value: Any, reference: Any) -> bool:
    if isinstance(value, float) and isinstance(reference, float):
        return math.isclose(value, reference, rel_tol=1e-5)
    if not (isinstance(value, Tensor) and isinstance(reference, Tensor)):
        return isinstance(value, set | frozenset) and value == reference
    if value.shape != reference.shape or not (value.is_floating_point() or value.is_complex()):
        return False
    tolerance = min(100 * torch.finfo(value.dtype).eps, 0.01) * reference.abs().max().item()
    if not math.isfinite(tolerance):  # That has a guard of its own.
        return not value.isfinite().all()
    return (value.detach().cpu() - reference).abs().max().item() <= tolerance


def require_same_terms(terms: dict[str, dict[str, bool] | None]) -> None:
    """Raises unless all ranks' losses name the same terms. Every rank must call it.

    `terms` has each phase's names, or None on a rank that has had no sample yet.
    """
    by_rank = dist.all_gather(terms)
    for phase, expected in by_rank[0].items():
        for rank, theirs in enumerate(by_rank):
            if theirs[phase] not in (None, expected):
                raise InputError(
                    f"The task's loss() named the terms {list(expected or ())} on rank 0, and "
                    f"{list(theirs[phase] or ())} on rank {rank}. Name the same ones each time, "
                    "with a count or without, and with 0 for one that is absent."
                )
