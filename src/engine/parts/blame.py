"""After a bad step has ended the run: which samples it had, and which of them are at fault."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from muster import dist
from muster.engine.batches import Batches, MicroBatch, split_evenly
from muster.engine.guards.finite import BadStep, NotFinite, is_finite
from muster.engine.reading.samples import Name, Unreadable, list_samples
from muster.engine.reading.sources import Draw, read
from muster.runs.folder import RunFolder

from .global_loss import GlobalLoss
from .layout import is_shard, local_part
from .loss import Loss
from .module_state import Snapshot
from .skips import roomy_limit
from .step import Step

MOST_LOCATED = 4  # samples whose files a message names


class Blame:
    def __init__(
        self, run: RunFolder, batches: Batches, losses: list[Loss], optimizers: list[Optimizer]
    ) -> None:
        self.run = run
        self.batches = batches
        self.losses = losses
        self.optimizers = optimizers
        self.strategy = losses[0].strategy
        self.streamed: dict[int, Sequence[Name]] = {}  # a stream's records in the unchecked steps

    def draws(self, number: int) -> list[Draw]:
        return self.batches.draws(0 if self.batches.cfg.overfit else number - 1)

    def explain(self, error: BadStep) -> NotFinite:
        """The error to end the run with. Every rank must call it, and it spoils the model."""
        draws = self.draws(error.step)
        if not draws:  # A stream cannot go back to its records.
            names = [
                name for own in dist.all_gather(self.streamed.get(error.step, [])) for name in own
            ]
            samples = f"Its samples are {list_samples(names)}"
        elif culprits := self.narrow_down(error):
            names = [draw.located() for draw in culprits[:MOST_LOCATED]]
            names += [draw.name for draw in culprits[MOST_LOCATED:]]
            noun = "sample" if len(names) == 1 else "samples"
            samples = f"That comes from {noun} {list_samples(names)}"
        else:
            names = [draw.name for draw in draws]
            samples = f"Its samples are {list_samples(names)}"
        what = f"{error.fault} at step {error.step}. {samples}"
        return NotFinite(what, error.step, self.run, self.remedy(error))

    def remedy(self, error: BadStep) -> str:
        resume = f"resume={self.run.path}"
        limit = roomy_limit(error.in_a_row)
        skipping = f"To skip {limit} such steps in a row, use {resume} train.max_bad_steps={limit}."
        if error.is_spike:
            return f"{skipping} To take it, raise train.spike_factor."
        if len(self.losses) > 1:
            return f"To find the operation at fault, use {resume} debug=anomaly."
        return f"{skipping} With debug=anomaly instead, the operation at fault is named."

    def narrow_down(self, error: BadStep) -> list[Draw]:
        """The samples that are bad by themselves. If of the step before, `error` then says so."""
        if error.is_spike:
            return []
        had_bad_weights = self.replace_bad_weights()
        suspects = [(error.step, error.fault)]
        if had_bad_weights and error.step > 1:  # A bad gradient shows only in the next step's loss.
            suspects.append((error.step - 1, "The gradient is not finite"))
        for number, fault in suspects:
            draws = self.draws(number)
            step = Step(number, self.batches.max_steps, self.optimizers, lambda *media: None)
            culprits = self.bad_by_themselves(draws, step)
            if 0 < len(culprits) < len(draws) or len(culprits) == len(draws) == 1:
                error.step = number
                error.fault = fault
                return culprits
        return []

    @torch.no_grad()
    def replace_bad_weights(self) -> bool:
        """Returns whether there were any. Bad data spoils the loss under any finite weights."""
        found = False
        for tensor in [*self.strategy.model.parameters(), *self.strategy.model.buffers()]:
            local = local_part(tensor)
            if is_finite(local):
                continue
            is_mask = not tensor.requires_grad and not local.isnan().any()
            if not is_mask:
                found = True
                local.copy_(
                    0.02 * torch.randn_like(local) if local.ndim > 1 else torch.ones_like(local)
                )
        return self.strategy.any_rank(found)

    def bad_by_themselves(self, draws: list[Draw], step: Step) -> list[Draw]:
        """Tries each sample alone. Under FSDP all ranks must make equally many forward passes."""
        rank, world_size = dist.get_dist_info()
        parts = split_evenly(range(len(draws)), world_size)
        unreadable = [row for row in parts[rank] if isinstance(read([draws[row]])[0], Unreadable)]
        left_out = {row for theirs in dist.all_gather(unreadable) for row in theirs}
        rows = [row for row in range(len(draws)) if row not in left_out]
        snapshot = Snapshot(
            self.strategy.model
        )  # so that one sample cannot spoil the buffers for the next
        bad = set()
        with dist.long_work("looking for the bad sample"):
            for start in range(0, len(rows), world_size):
                row = rows[min(start + rank, len(rows) - 1)]
                with suppress(Exception), snapshot:  # Some models cannot take one sample alone.
                    if self.is_bad(read([draws[row]])[0], step):
                        bad.add(row)
        return [draws[row] for row in sorted(set().union(*dist.all_gather(bad)))]

    def is_bad(self, sample: Any, step: Step) -> bool:
        """Whether a batch of this sample, twice, has a loss or a gradient that is not finite."""
        pair = MicroBatch(
            range(2), self.batches.task.collate([sample, sample])
        )  # BatchNorm needs two.
        totals = [_summed_loss(loss, pair, step) for loss in self.losses]
        if not all(map(is_finite, totals)):
            return True
        parameters = [p for p in self.strategy.parameters.trained.values() if p.requires_grad]
        if any(map(is_shard, parameters)) or self.strategy.cfg.precision == "fp16":
            return False
        gradients = torch.autograd.grad(totals, parameters, allow_unused=True)
        return not all(is_finite(gradient) for gradient in gradients if gradient is not None)


def _summed_loss(loss: Loss, pair: MicroBatch, step: Step) -> Tensor:
    more: tuple[Any, ...] = ()
    if isinstance(loss, GlobalLoss):
        more = loss.features(step, pair), torch.arange(2, device=loss.strategy.device)
    return loss.call(loss.phase.loss, loss.seed_name("forward"), step, pair, *more)[0]
