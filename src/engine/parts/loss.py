"""Forward passes through a task's loss, one micro-batch at a time."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muster.engine.batches import Batch, MicroBatch
from muster.engine.guards.means import require_sum
from muster.engine.parallel import Output, Strategy
from muster.engine.reading.transfer import to_device
from muster.engine.strategies.buckets import MOST_TERMS
from muster.engine.task import Phase
from muster.errors import InputError

from .precision import LossScaler, autocast
from .seeds import seed_all
from .step import Step


class Loss:
    """A phase's loss, for a task whose samples do not depend on each other."""

    def __init__(
        self, phase: Phase, strategy: Strategy, scaler: LossScaler, seed: int, alone: bool = True
    ) -> None:
        """`alone` says that it is the task's only phase."""
        self.phase = phase
        self.strategy = strategy
        self.scale: Callable[[Tensor], Tensor] = scaler.scale
        self.seed = seed
        self.alone = alone
        self.shares_batch = not alone  # whether later forward passes need the batch unchanged
        # The further sums' names, each with whether it has its own count. None before any pass.
        self.terms: dict[str, bool] | None = None
        self.counts: bool | None = None

    def __call__(self, batch: Batch, step: Step) -> None:
        """Runs the forward and backward passes of this rank's micro-batches."""
        self.strategy.accumulate(partial(self.forward, step), batch)

    def is_first_run(self, step: Step) -> bool:
        """Whether no earlier step of the run has had this phase."""
        return step.number == self.phase.every

    def seed_name(self, purpose: str) -> str:
        """Each of several phases draws its own random numbers."""
        return purpose if self.alone else f"{purpose} of {self.phase.name}"

    def forward(self, step: Step, micro_batch: MicroBatch, *features: Any) -> Output:
        """One forward pass through the task's loss."""
        returned = self.call(
            self.phase.loss, self.seed_name("forward"), step, micro_batch, *features
        )
        total, count, terms = self.checked(returned)
        if micro_batch.filler:
            return Output([self.scale(total * 0)])
        if step.audited or self.is_first_run(step):
            samples = len(micro_batch.rows)
            require_sum(total, returned[1], samples, is_whole_batch=samples == step.samples)
        return Output([self.scale(total)], sums=[count, total, *terms])

    def named_terms(self, sums: list[float]) -> dict[str, float]:
        """The terms by name, from a step's divided sums."""
        values = iter(sums[2:])
        terms = {}
        for name, has_count in (self.terms or {}).items():
            terms[name] = next(values)
            if has_count:  # Both were divided by the loss's count, which cancels.
                terms[name] /= next(values) or math.nan
        return terms

    def call(
        self,
        function: Callable[..., Any],
        seed_name: str,
        step: Step,
        micro_batch: MicroBatch,
        *more: Any,
    ) -> Any:
        """Calls `function(model, batch, *more)`, seeded by the batch's place in the step."""
        device = self.strategy.device
        step.rows = micro_batch.rows
        seed_all(self.seed, seed_name, step.number - 1, micro_batch.rows[0], device=device)
        batch = to_device(micro_batch.data, device, copy=self.shares_batch)
        cfg = self.strategy.cfg
        # A compiled graph would hide a mean. Exact mode's bits are those of the compiled one.
        is_eager = cfg.compile and not cfg.exact and self.is_first_run(step)
        stance = torch.compiler.set_stance("force_eager") if is_eager else nullcontext()
        with stance, autocast(cfg.precision, device):
            return self.strategy.call(function, batch, *more)

    def checked(self, returned: Any) -> tuple[Tensor, Any, list[Any]]:
        """The summed loss, its count, and its further sums and their counts."""
        if not isinstance(returned, tuple) or len(returned) not in (2, 3):
            raise InputError("The task's loss() must return (the summed loss, its count).")
        total, count, terms = returned if len(returned) == 3 else (*returned, {})
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise InputError("The task's loss() must sum its loss into a tensor of one number.")
        names = {name: isinstance(terms[name], tuple | list) for name in sorted(terms)}
        sums = [one for name in names for one in (terms[name] if names[name] else [terms[name]])]
        if len(sums) != len(names) + sum(names.values()) or any(one is None for one in sums):
            raise InputError("Each term of the task's loss() must be a sum, or (a sum, its count).")
        if self.terms is None:
            self.terms = names
            self.counts = count is not None
        if self.terms != names or len(names) > MOST_TERMS:
            raise InputError(
                f"The task's loss() named the terms {list(self.terms)}, and now {list(names)}. "
                f"Name the same ones each time, with a count or without, and at most {MOST_TERMS}."
            )
        if self.counts != (count is not None):
            raise InputError("The task's loss() must give a count each time, or None each time.")
        if isinstance(count, Tensor) and count.requires_grad:
            raise InputError(
                "The count that the task's loss() returns has a gradient, which would be lost. "
                "Detach it, or divide by it yourself and return None for the count."
            )
        return total, 0 if count is None else count, sums
