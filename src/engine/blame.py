"""After a bad step has ended the run: which samples it had, and which of them are at fault."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from muster import dist

from .batches.plans import Draw, read
from .batches.sampler import MicroBatch, Sampler, split_evenly
from .batches.samples import Name, Unreadable, list_samples
from .global_loss import GlobalLoss
from .guards.finite import BadStep, NotFinite, is_finite, local_part
from .loss import Loss
from .module_state import Snapshot
from .skips import roomy_limit
from .state import TrainState
from .step import Step

MOST_LOCATED = 4  # samples whose files a message names


def blame(state: TrainState, error: BadStep, streamed: Mapping[int, Sequence[Name]]) -> NotFinite:
    """The error to end the run with. Every rank must call it, and the model is spoilt afterwards.

    `streamed` has this rank's records in each recent step, if the data is a stream.
    """
    if not isinstance(state.source, Sampler):  # A stream cannot go back to its records.
        names = [name for own in dist.all_gather(streamed.get(error.step, [])) for name in own]
        samples = f"Its samples are {list_samples(names)}"
    elif culprits := _narrow_down(state, state.source, error):
        names = [draw.located() for draw in culprits[:MOST_LOCATED]]
        names += [draw.name for draw in culprits[MOST_LOCATED:]]
        noun = "sample" if len(names) == 1 else "samples"
        samples = f"That comes from {noun} {list_samples(names)}"
    else:
        names = [draw.name for draw in state.source.draws(error.step - 1)]
        samples = f"Its samples are {list_samples(names)}"
    what = f"{error.fault} at step {error.step}. {samples}"
    return NotFinite(what, error.step, state.run, _remedy(state, error))


def _remedy(state: TrainState, error: BadStep) -> str:
    resume = f"resume={state.run.path}"
    limit = roomy_limit(error.in_a_row)
    skipping = f"To skip {limit} such steps in a row, use {resume} train.max_bad_steps={limit}."
    if error.is_spike:
        return f"{skipping} To take it, raise train.spike_factor."
    if len(state.losses) > 1:
        return f"To find the operation at fault, use {resume} debug=anomaly."
    return f"{skipping} With debug=anomaly instead, the operation at fault is named."


def _narrow_down(state: TrainState, sampler: Sampler, error: BadStep) -> list[Draw]:
    """The samples that are bad by themselves. If they are the step before's, `error` is mended."""
    if error.is_spike:
        return []
    had_bad_weights = _replace_bad_weights(state)
    suspects = [(error.step, error.fault)]
    if had_bad_weights and error.step > 1:  # A bad gradient shows only in the next step's loss.
        suspects.append((error.step - 1, "The gradient is not finite"))
    for number, fault in suspects:
        draws = sampler.draws(number - 1)
        step = Step(number, state.max_steps, state.optimizers.all, lambda *media: None)
        culprits = _bad_by_themselves(state, draws, step)
        if 0 < len(culprits) < len(draws) or len(culprits) == len(draws) == 1:
            error.step = number
            error.fault = fault
            return culprits
    return []


@torch.no_grad()
def _replace_bad_weights(state: TrainState) -> bool:
    """Returns whether there were any. Bad data spoils the loss under any finite weights."""
    found = False
    for tensor in [*state.model.parameters(), *state.model.buffers()]:
        local = local_part(tensor)
        if is_finite(local):
            continue
        is_mask = not tensor.requires_grad and not local.isnan().any()
        if not is_mask:
            found = True
            local.copy_(
                0.02 * torch.randn_like(local) if local.ndim > 1 else torch.ones_like(local)
            )
    return state.parallel.any_rank(found)


def _bad_by_themselves(state: TrainState, draws: list[Draw], step: Step) -> list[Draw]:
    """Tries each sample alone. Under FSDP all ranks must make the same number of forward passes."""
    rank, world_size = dist.get_dist_info()
    shares = split_evenly(range(len(draws)), world_size)
    unreadable = [row for row in shares[rank] if isinstance(read([draws[row]])[0], Unreadable)]
    left_out = {row for theirs in dist.all_gather(unreadable) for row in theirs}
    rows = [row for row in range(len(draws)) if row not in left_out]
    snapshot = Snapshot(state.model)  # so that one sample cannot spoil the buffers for the next
    bad = set()
    with dist.long_work("looking for the bad sample"):
        for start in range(0, len(rows), world_size):
            row = rows[min(start + rank, len(rows) - 1)]
            with suppress(Exception), snapshot:  # Some models cannot take one sample alone.
                if _is_bad(state, read([draws[row]])[0], step):
                    bad.add(row)
    return [draws[row] for row in sorted(set().union(*dist.all_gather(bad)))]


def _is_bad(state: TrainState, sample: Any, step: Step) -> bool:
    """Whether a batch of this sample, twice, has a loss or a gradient that is not finite."""
    pair = MicroBatch(range(2), state.task.collate([sample, sample]))  # BatchNorm needs two.
    totals = [_summed_loss(loss, pair, step) for loss in state.losses]
    if not all(map(is_finite, totals)):
        return True
    if state.parallel.is_sharded or state.scaler.is_enabled():
        return False
    parameters = [p for p in state.parameters.trained.values() if p.requires_grad]
    gradients = torch.autograd.grad(totals, parameters, allow_unused=True)
    return not all(is_finite(gradient) for gradient in gradients if gradient is not None)


def _summed_loss(loss: Loss, pair: MicroBatch, step: Step) -> Tensor:
    more: tuple[Any, ...] = ()
    if isinstance(loss, GlobalLoss):
        more = loss.features(step, pair), torch.arange(2, device=loss.parallel.device)
    return loss.call(loss.phase.loss, loss.seed_name("forward"), step, pair, *more)[0]
