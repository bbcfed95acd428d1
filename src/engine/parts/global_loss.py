"""A loss that compares the samples of the whole global batch, as a contrastive one does.

It takes three rounds over a rank's micro-batches, so that activations are held for one at a time:

1. Compute the features, drop their graph, and all-gather them.
2. Compute the loss, with gradients for the parameters and for the gathered features.
3. Compute the features again, under the same seed, and pass those gradients back through them.

Where the strategy allows it, the last micro-batch keeps its graph, and skips the second forward
pass. So a rank with one micro-batch does no more work than a hand-written loop.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from muster.engine.batches import Batch, MicroBatch, Rows
from muster.engine.parallel import Output, Strategy
from muster.engine.reading.transfer import to_device
from muster.engine.strategies.features import Features, RowGatherer
from muster.engine.task import Phase, Task, defines
from muster.errors import InputError

from .loss import Loss
from .module_state import Snapshot
from .precision import LossScaler, widened
from .step import Step


def build_losses(
    task: Task, phases: list[Phase], strategy: Strategy, scaler: LossScaler, seed: int
) -> list[Loss]:
    """Each phase's loss, of the kind that the task needs."""
    if not defines(task, "gather_features"):
        return [Loss(phase, strategy, scaler, seed, alone=len(phases) == 1) for phase in phases]
    if len(phases) > 1:
        raise InputError(
            "A task cannot have both gather_features() and several phases. Add the losses in one "
            "phase, which may have several optimizers."
        )
    return [GlobalLoss(phases[0], strategy, scaler, seed, task.gather_features)]


class GlobalLoss(Loss):
    def __init__(
        self,
        phase: Phase,
        strategy: Strategy,
        scaler: LossScaler,
        seed: int,
        gather_features: Callable[..., Features],
    ) -> None:
        super().__init__(phase, strategy, scaler, seed)
        self.gather_features = gather_features
        self.shares_batch = True
        self.all_gather = RowGatherer(strategy.device)

    def __call__(self, batch: Batch, step: Step) -> None:
        strategy = self.strategy
        micro_batches = batch.micro_batches
        kept = micro_batches[-1:] if strategy.keeps_graphs else []
        repeated = micro_batches[: len(micro_batches) - len(kept)]
        before = Snapshot(strategy.model) if repeated else nullcontext()

        own: dict[int, Features] = {}  # by the micro-batch's id, cut off from their graph
        graphs: dict[int, Features] = {}

        def first_round(micro_batch: MicroBatch) -> None:
            features = self.features(step, micro_batch)
            own[id(micro_batch)] = {name: _leaf(value) for name, value in features.items()}
            if kept and micro_batch is kept[0]:
                graphs[id(micro_batch)] = features

        strategy.visit(first_round, batch)
        real = [_public(own[id(part)]) for part in micro_batches if not part.filler]
        step.features = self.all_gather(real)
        if batch.lengths:  # The ranks' rows are not in the batch's order.
            by_rank = strategy.by_rank(batch.size, batch.lengths)
            order = [row for own in by_rank for part in own for row in part]
            back = _indices(sorted(range(batch.size), key=order.__getitem__), strategy.device)
            step.features = {name: value[back] for name, value in step.features.items()}
        with_gradient = self.all_gather.with_gradient
        # Their gradient is a sum over all micro-batches, which bf16 would round too much.
        leaves = {name: widened(step.features[name]).requires_grad_() for name in with_gradient}

        def second_round(micro_batch: MicroBatch) -> Output:
            features = own[id(micro_batch)] | step.features
            features |= {name: leaf.to(features[name].dtype) for name, leaf in leaves.items()}
            indices = _indices(micro_batch.rows, strategy.device)
            return self.forward(step, micro_batch, features, indices)

        has_private_gradient = any(v.requires_grad for one in own.values() for v in one.values())
        goes_on = bool(leaves) or strategy.any_rank(has_private_gradient)
        strategy.accumulate(second_round, batch, list(leaves.values()), last=not goes_on)
        if not goes_on:
            return

        def third_round(micro_batch: MicroBatch) -> Output:
            first = own.pop(id(micro_batch))
            features = graphs.pop(id(micro_batch), None)
            if features is None:
                features = self.features(step, micro_batch)
                if step.audited:
                    _require_repeatable(first, features)
            return _with_gradients(features, first, leaves, micro_batch)

        if kept:
            strategy.accumulate(third_round, batch._replace(micro_batches=kept), last=not repeated)
        if repeated or not kept:
            with before:
                strategy.accumulate(third_round, batch._replace(micro_batches=repeated))

    def features(self, step: Step, micro_batch: MicroBatch) -> Features:
        """The task's features of one micro-batch."""
        features = self.call(self.gather_features, "features", step, micro_batch)
        if not isinstance(features, dict) or not all(map(torch.is_tensor, features.values())):
            raise InputError("The task's gather_features() must return a dict of tensors.")
        samples = len(micro_batch.rows)
        for name, value in _public(features).items():
            if value.shape[:1] != (samples,):
                raise InputError(
                    f"The feature {name} has shape {tuple(value.shape)} for {samples} samples. "
                    "Give it one row a sample, or start its name with _ to keep it on its rank."
                )
        return features


def _indices(rows: Rows, device: torch.device) -> Tensor:
    return to_device(torch.tensor(rows), device)


def _public(features: Features) -> Features:
    return {name: value for name, value in features.items() if not name.startswith("_")}


def _leaf(value: Tensor) -> Tensor:
    return value.detach().requires_grad_(value.requires_grad)


def _with_gradients(
    features: Features, first: Features, leaves: Features, micro_batch: MicroBatch
) -> Output:
    """Pairs each of a micro-batch's features with the gradient that the loss gave it."""
    tensors = []
    gradients = []
    for name, value in features.items():
        gradient: Any = leaves.get(name, first[name]).grad
        if gradient is None or not value.requires_grad:
            continue
        if name in leaves:
            gradient = gradient[_indices(micro_batch.rows, gradient.device)].to(value.dtype)
        tensors.append(value)
        gradients.append(torch.zeros_like(gradient) if micro_batch.filler else gradient)
    return Output(tensors, gradients)


def _require_repeatable(first: Features, second: Features) -> None:
    for name, value in second.items():
        if not value.requires_grad:
            continue
        error = (value.detach() - first[name].detach()).norm()
        if error > 0.01 * value.detach().norm():  # GPU kernels need not repeat to the bit.
            raise InputError(
                f"gather_features() gave another {name} when it was run again for the backward "
                "pass, so the gradient would be wrong. Draw only from random, numpy.random or "
                "torch, and change state in after_step()."
            )
