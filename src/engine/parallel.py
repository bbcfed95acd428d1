"""What a strategy is: a way to spread a batch's gradient over the ranks. DDP is the default one.

A new strategy is one subclass of `Strategy`, and a line in `pick_strategy` of train.py.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as td
from torch import Tensor, nn

from muster import dist
from muster.dist.torch_private import refusing_collectives
from muster.errors import InputError

from .batches import Batch, MicroBatch, Rows, split_evenly, split_to_fit
from .config import TrainSettings
from .parts import private
from .parts.buffers import Buffers
from .parts.layout import local_part
from .parts.model import Parameters
from .parts.progress import Stopwatch
from .parts.step import Step
from .reading.lengths import Lengths, Limits, balanced_lanes
from .strategies.buckets import Buckets

log = logging.getLogger(__name__)
T = TypeVar("T")

COLLECTIVE_IN_LOSS = (
    "The task's loss calls a collective of torch.distributed, such as all_reduce, but the ranks "
    "have different numbers of micro-batches in this batch of {size}, so they would wait for ever. "
    "Take the call out and return the count with the loss, which Muster sums over the ranks. Or "
    "give every rank as many samples: set train.drop_last=true, and make train.batch_size a "
    "multiple of the number of ranks times train.micro_batch_size, in a task with no lengths()."
)


@dataclass
class Output:
    """What a forward pass gives: where its backward pass starts, and numbers to sum over ranks."""

    tensors: list[Tensor]
    gradients: list[Tensor] | None = None
    sums: list[Any] = field(default_factory=list)


Forward = Callable[[MicroBatch], Output]


class Caller(nn.Module):
    """Calls a task's function as a module, to shard or compile, while the task sees its model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.model, *arguments)


class Strategy:
    """Splits a batch over the ranks, and computes its gradient."""

    keeps_graphs = False  # whether a forward pass's graph may outlive another's backward pass

    def __init__(
        self,
        model: nn.Module,
        blocks: Callable[[nn.Module], list[nn.Module]],
        settings: TrainSettings,
        device: torch.device,
        watch: Stopwatch,
    ) -> None:
        self.model = model
        self.blocks = blocks
        self.cfg = settings.train
        self.guards = settings.guards
        self.eval_precision = settings.eval.precision
        self.device = device
        self.watch = watch
        self.rank, self.world_size = dist.get_dist_info()
        if self.rank == 0 and self.cfg.batch_size < self.world_size:
            log.warning(
                f"train.batch_size counts all ranks, so only {self.cfg.batch_size} have work."
            )
        has_batch_norm = any(hasattr(module, "running_mean") for module in model.modules())
        fewest = 2 if has_batch_norm else 1
        self.limits = Limits(fewest, self.cfg.micro_batch_size, self.cfg.micro_batch_tokens, False)
        self.dealt: dict[tuple[int, Lengths], list[list[Rows]]] = {}
        self.caller: Any = Caller(model)
        self.prepare()
        if self.cfg.compile:
            self.caller = torch.compile(self.caller)
        self.parameters = Parameters(model)
        self.buffers = Buffers(model, device)
        self.votes: Callable[[], list[float]] = list  # that travel with the gradient
        self.tally: list[float] | None = None  # their sums
        self.audited = False  # whether the guards watch this step
        self.before_call: Callable[[], None] | None = None  # for a guard
        self.refusal: Exception | None = None  # of any collective that the task calls in this step

    def __getstate__(self) -> dict[str, Any]:
        """A loader worker that is spawned needs only what `split` does, and no model."""
        return {key: vars(self)[key] for key in ("cfg", "rank", "world_size", "limits", "dealt")}

    # What a strategy defines

    def prepare(self) -> None:
        """Puts the model on the device."""
        raise NotImplementedError

    def begin(self, parameters: list[nn.Parameter]) -> None:
        """Starts a gradient for `parameters` at zero."""
        raise NotImplementedError

    def accumulate(
        self, forward: Forward, batch: Batch, features: Sequence[Tensor] = (), last: bool = True
    ) -> None:
        """Adds each micro-batch's gradient. Every rank must call it if `last` or with `features`.

        `features` are tensors that all ranks hold. They get their gradient summed over the ranks.
        """
        raise NotImplementedError

    def finish(self, divides: bool) -> Tensor:
        """Returns the global count and the sums over it. It `divides` the gradient by it too."""
        raise NotImplementedError

    def explain(self, error: Exception) -> None:
        """Raises a plain error in place of `error`, if this strategy is its cause."""

    def model_to_evaluate(self, in_shards: bool) -> AbstractContextManager[nn.Module]:
        """A model of which ranks may make unequal passes."""
        return nullcontext(self.model)

    # What they share

    def forward_backward(
        self,
        loss: Callable[[Batch, Step], None],
        parameters: list[nn.Parameter],
        batch: Batch,
        step: Step,
    ) -> Tensor:
        """Leaves the global batch's gradient in `.grad`. Every rank must call it.

        Returns the count, the loss and its terms. A parameter that no sample used has no gradient.
        """
        for parameter in self.parameters.trained.values():
            parameter.grad = None
        self.audited = step.audited
        self.refusal = self.refusal_of_collectives(batch)
        self.begin(parameters)
        loss(batch, step)
        if self.audited and not self.cfg.exact:  # Exact mode compares its lanes.
            outcomes = [self.buffers.fingerprints()] if batch.micro_batches else []
            self.buffers.require_same(outcomes)
        return self.finish(divides=not step.is_summed)

    def lanes(self, size: int, lengths: Lengths) -> Sequence[Sequence[Rows]]:
        """A batch's micro-batches, in lanes that are each one rank's work. Here a rank has one."""
        ranks = self.world_size
        if size < 2 * ranks <= self.cfg.batch_size:  # BatchNorm fails on one sample: use fewer.
            ranks = max(size // 2, 1)
        if lengths:
            return balanced_lanes(lengths, min(ranks, size), self.limits)
        parts = split_evenly(range(size), ranks)
        return [split_to_fit(part, self.cfg.micro_batch_size) for part in parts]

    def deal(self, size: int, lengths: Lengths) -> list[list[Rows]]:
        """Each rank's micro-batches."""
        lanes = self.lanes(size, lengths)
        owned = split_evenly(range(len(lanes)), self.world_size)
        return [[part for lane in own for part in lanes[lane]] for own in owned]

    def by_rank(self, size: int, lengths: Lengths) -> list[list[Rows]]:
        """`deal`, which is worked out once for a step."""
        if (size, lengths) not in self.dealt:
            self.dealt = {(size, lengths): self.deal(size, lengths)}
        return self.dealt[size, lengths]

    def split(self, size: int, lengths: Lengths) -> list[Rows]:
        """This rank's micro-batches."""
        return self.by_rank(size, lengths)[self.rank]

    def refusal_of_collectives(self, batch: Batch) -> Exception | None:
        """The error for a loss that calls a collective, unless all ranks make as many passes."""
        if len(set(map(len, self.by_rank(batch.size, batch.lengths)))) == 1:
            return None
        return InputError(COLLECTIVE_IN_LOSS.format(size=batch.size))

    def visit(self, function: Callable[[MicroBatch], None], batch: Batch) -> None:
        """Runs forward passes that have no backward pass. Every rank must call it."""
        for micro_batch in batch.micro_batches:
            function(micro_batch)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(model, *arguments)`.

        It finds `.grad` empty, so that its own `backward()` and `zero_grad()`, as in adversarial
        training, cannot touch what earlier micro-batches have added up.
        """
        if self.before_call:
            self.before_call()
        trained = self.parameters.trained
        gradients = [parameter.grad for parameter in trained.values()]
        for parameter in trained.values():
            parameter.grad = None
        with refusing_collectives(self.refusal) if self.refusal else nullcontext():
            returned = self.caller(function, *arguments)
        dist.advance()
        for (name, parameter), gradient in zip(trained.items(), gradients, strict=True):
            if parameter.grad is not None and local_part(parameter.grad).any():
                raise InputError(
                    f"The task's loss left a gradient on {name}, from a backward() of its own. Add "
                    "that term to the loss that it returns, or call model.zero_grad() after it."
                )
            parameter.grad = gradient
        if thawed := self.parameters.thawed():
            raise InputError(
                f"{thawed[0]} was thawed in a forward pass, where the ranks cannot agree on it. "
                "Call requires_grad_(True) in the task's before_step(model, step) instead."
            )
        return returned

    def post(self, buckets: Buckets, tensors: Sequence[Tensor], used: set[Tensor]) -> None:
        """Adds this rank's votes, and which tensors got a gradient, to the gradient's message."""
        buckets.post([self.buffers.have_grown(), *self.votes()], [one in used for one in tensors])

    def settle(self, buckets: Buckets, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Acts on what the ranks have posted. Returns the tensors that none has used."""
        (have_grown, *tally), counts = buckets.collect()
        self.tally = tally
        self.buffers.broadcast(bool(have_grown))
        self.watch.lap("wait")
        unused = [tensor for tensor, count in zip(tensors, counts, strict=True) if not count]
        for tensor in unused:
            tensor.grad = None
        return unused

    def take_tally(self) -> list[float] | None:
        """The summed votes of this step, if it has had an all-reduce."""
        tally = self.tally
        self.tally = None
        return tally if self.world_size > 1 else None

    def any_rank(self, flag: bool) -> bool:
        """Whether `flag` is true anywhere. Every rank must call it."""
        return bool(dist.all_reduce_numbers("any_rank", numbers=[flag])[0])

    def all_reduce_features(self, features: Sequence[Tensor]) -> None:
        """Sums their gradients over the ranks. Every rank must call it."""
        if self.world_size == 1 or not features:
            return
        used_here = [feature.grad is not None for feature in features]
        gradients = [torch.zeros_like(f) if f.grad is None else f.grad for f in features]
        flags = [gradients[0].new_full((1,), flag) for flag in used_here]
        flat = torch.cat([*(gradient.flatten() for gradient in gradients), *flags])
        with dist.waiting("the all-reduce of features", counted=True):
            td.all_reduce(flat)
        *pieces, counts = flat.split([*(f.numel() for f in features), len(features)])
        # A feature that no rank's loss used must keep no gradient, as on one rank.
        if counts.is_cpu:
            used = used_here if all(used_here) else counts.real.tolist()
        else:  # An accelerator's counts would have to be waited for.
            used = dist.all_reduce_numbers("the all-reduce of features", numbers=used_here)
        for feature, piece, is_used in zip(features, pieces, used, strict=True):
            if is_used:
                feature.grad = piece.view_as(feature).to(feature.dtype)


def add_sums(totals: Sequence[Tensor], sums: list[Any]) -> None:
    """Adds a micro-batch's count, loss and terms to the step's, without a wait for the device."""
    for total, value in zip(totals, sums, strict=False):
        total.add_(value.detach().sum() if isinstance(value, Tensor) else value)


def divisor(count: Tensor) -> Tensor:
    """The global count; 1 if the task gave none, or the batch had nothing to learn from."""
    return count + count.logical_not()


class DataParallel(Strategy):
    """Every rank has the whole model, and gradients are all-reduced in buckets.

    This is the scheme of torch's DistributedDataParallel. That wrapper is not used because here the
    loss's count must travel with the gradient, and a rank may have no micro-batch in a ragged step.
    """

    keeps_graphs = True

    def prepare(self) -> None:
        self.model.to(self.device)
        self.buckets_by_phase: dict[tuple[int, ...], Buckets] = {}
        self.hooked: set[Tensor] = set()
        self.used: set[Tensor] = set()  # what got a gradient on this rank
        self.in_backward = False
        self.held_up: dict[Buckets, set[int]] = {}  # by an unused parameter, in the last step
        self.overlap: Overlap | None = None  # only in a step's last backward pass

    def begin(self, parameters: list[nn.Parameter]) -> None:
        key = tuple(map(id, parameters))
        if key not in self.buckets_by_phase:
            # A phase that has gained parameters needs its old buckets no more.
            known = self.buckets_by_phase.items()
            self.buckets_by_phase = {old: kept for old, kept in known if not set(old) < set(key)}
            # The backward pass reaches the last parameters first.
            self.buckets_by_phase[key] = Buckets(
                self.to_reduce(parameters)[::-1], self.device, parameters
            )
            self.held_up.clear()
            for parameter in set(parameters) - self.hooked:
                self.notice_gradients(parameter)
                self.hooked.add(parameter)
        self.buckets = self.buckets_by_phase[key]
        self.buckets.sums.zero_()
        self.used.clear()
        self.storages: set[int] = set()  # of the gradients that are in no bucket
        self.own_parameters = parameters
        self.has_bystanders = len(parameters) < len(self.parameters.trained)

    def to_reduce(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        """Those whose gradients go into buckets. A lone rank has no use for that copy."""
        return parameters if self.world_size > 1 else []

    def notice_gradients(self, tensor: Tensor) -> None:
        """Has `on_gradient` called whenever the tensor gets one, even if it is frozen for now."""
        requires_grad = tensor.requires_grad
        # The collector cannot see a cycle through a hook, so the model would never be freed.
        strategy = weakref.proxy(self)
        tensor.requires_grad_().register_post_accumulate_grad_hook(
            lambda tensor: strategy.on_gradient(tensor)
        )
        tensor.requires_grad_(requires_grad)

    def on_gradient(self, tensor: Tensor) -> None:
        if not self.in_backward:  # It comes from a backward() inside the task's loss.
            return
        if tensor not in self.used and tensor.grad is not None:
            self.used.add(tensor)
            self.take_first_gradient(tensor)
        if self.overlap:
            self.overlap.on_gradient(tensor)

    def take_first_gradient(self, tensor: Any) -> None:
        """Copies it into its bucket, which so needs no zeroing. Autograd adds later ones there."""
        gradient = tensor.grad.to_dense() if tensor.grad.is_sparse else tensor.grad
        if tensor in self.buckets.views:
            tensor.grad = self.buckets.views[tensor].copy_(gradient)
            return
        # Autograd may give two parameters views of one tensor, which would be divided twice.
        storage = gradient.untyped_storage().data_ptr()
        tensor.grad = gradient.clone() if storage in self.storages else gradient
        self.storages.add(storage)

    def accumulate(
        self, forward: Forward, batch: Batch, features: Sequence[Tensor] = (), last: bool = True
    ) -> None:
        overlap = Overlap(self.buckets, self.held_up.get(self.buckets, set()))
        for micro_batch in batch.micro_batches:
            if last and micro_batch is batch.micro_batches[-1] and self.world_size > 1:
                self.overlap = overlap
            self.forward_and_backward(forward, micro_batch, self.buckets)
        self.overlap = None
        self.all_reduce_features(features)
        if not last:
            return
        self.watch.lap("compute")
        if self.world_size > 1:
            for tensor in self.buckets.views.keys() - self.used:
                tensor.grad = self.buckets.views[tensor].zero_()
            self.post(self.buckets, self.buckets.tensors, self.used)
            with dist.waiting("the all-reduce of gradients", counted=True):
                overlap.finish()

    def forward_and_backward(
        self, forward: Forward, micro_batch: MicroBatch, buckets: Buckets
    ) -> None:
        output = forward(micro_batch)
        add_sums(buckets.each_sum, output.sums)
        inputs = None
        if self.has_bystanders:  # Another phase's parameters take no gradient.
            inputs = [tensor for tensor in self.own_parameters if tensor.requires_grad]
        if output.tensors and inputs != []:
            self.in_backward = True
            torch.autograd.backward(output.tensors, output.gradients, inputs=inputs)
            self.in_backward = False

    def finish(self, divides: bool) -> Tensor:
        buckets = self.buckets
        if self.world_size > 1 or buckets.tensors:
            unused = self.settle(buckets, buckets.tensors)
            self.held_up[buckets] = {buckets.bucket_of[tensor] for tensor in unused}
        sums = buckets.sums.clone()
        count = divisor(sums[0])
        gradients: list[Any] = buckets.flats if buckets.tensors else [p.grad for p in self.used]
        if divides and gradients:
            private.divide_each_(gradients, count)
        sums[1:] /= count
        return sums


class Overlap:
    """All-reduces each bucket as soon as it is full, while the backward pass goes on.

    All ranks send the buckets in one order. The last waits for the end, as it carries the sums.
    """

    def __init__(self, buckets: Buckets, held_up: set[int]) -> None:
        """The buckets that are `held_up` will likely never fill, so the others go first."""
        self.buckets = buckets
        *early, last = range(len(buckets.flats))
        self.waiting = [*sorted(early, key=held_up.__contains__), last]
        self.awaited = list(map(set, buckets.members))
        self.transfers: list[Any] = []

    def on_gradient(self, tensor: Tensor) -> None:
        bucket = self.buckets.bucket_of[tensor]
        if bucket not in self.waiting:
            raise InputError(
                "A parameter got a second gradient in one backward pass. Pass "
                "use_reentrant=False to activation checkpointing."
            )
        self.awaited[bucket].discard(tensor)
        while len(self.waiting) > 1 and not self.awaited[self.waiting[0]]:
            self.send_next()

    def send_next(self) -> None:
        self.transfers.append(td.all_reduce(self.buckets.flats[self.waiting.pop(0)], async_op=True))

    def finish(self) -> None:
        """Sends the rest, and waits for all. Every rank must call it."""
        while self.waiting:
            self.send_next()
        for transfer in self.transfers:
            transfer.wait()
