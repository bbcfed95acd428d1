"""Data parallelism: every rank has the whole model, and gradients are all-reduced in buckets.

This is the scheme of torch's DistributedDataParallel. That wrapper is not used because here the
loss's count must travel with the gradient, and a rank may have no micro-batch in a ragged step.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor, nn

from muster import dist
from muster.engine.batches.sampler import MicroBatch, Share
from muster.errors import InputError

from .base import Forward, Parallel, add_sums, divisor
from .buckets import Buckets


class DataParallel(Parallel):
    keeps_graphs = True

    def prepare(self) -> None:
        self.model.to(self.device)
        self.buckets_by_phase: dict[tuple[int, ...], Buckets] = {}
        self.hooked: set[Tensor] = set()
        self.used: set[Tensor] = set()  # what got a gradient on this rank
        self.in_backward = False
        self.overlap: Overlap | None = None  # only in a step's last backward pass

    def begin(self, parameters: list[nn.Parameter]) -> None:
        key = tuple(map(id, parameters))
        if key not in self.buckets_by_phase:
            # A phase that has gained parameters needs its old buckets no more.
            known = self.buckets_by_phase.items()
            self.buckets_by_phase = {old: kept for old, kept in known if not set(old) < set(key)}
            # The backward pass reaches the last parameters first.
            self.buckets_by_phase[key] = Buckets(parameters[::-1], self.device)
            for parameter in set(parameters) - self.hooked:
                self.notice_gradients(parameter)
                self.hooked.add(parameter)
        self.buckets = self.buckets_by_phase[key]
        self.buckets.zero()
        self.buckets.attach()
        self.used.clear()
        self.has_bystanders = len(parameters) < len(self.parameters.trained)

    def notice_gradients(self, tensor: Tensor) -> None:
        """Has `on_gradient` called whenever the tensor gets one, even if it is frozen for now."""
        requires_grad = tensor.requires_grad
        tensor.requires_grad_().register_post_accumulate_grad_hook(self.on_gradient)
        tensor.requires_grad_(requires_grad)

    def on_gradient(self, tensor: Tensor) -> None:
        if not self.in_backward:  # It comes from a backward() inside the task's loss.
            return
        self.used.add(tensor)
        if self.overlap:
            self.overlap.on_gradient(tensor)

    def accumulate(
        self, forward: Forward, batch: Share, features: Sequence[Tensor] = (), last: bool = True
    ) -> None:
        overlap = Overlap(self.buckets)
        for micro_batch in batch.micro_batches:
            if last and micro_batch is batch.micro_batches[-1] and self.world_size > 1:
                self.overlap = overlap
            self.forward_and_backward(forward, micro_batch, self.buckets)
        self.overlap = None
        self.all_reduce_features(features)
        if not last:
            return
        self.buckets.mark_used(self.used)
        self.watch.lap("compute")
        if self.world_size > 1:
            with dist.waiting("the all-reduce of gradients", counted=True):
                overlap.finish()

    def forward_and_backward(
        self, forward: Forward, micro_batch: MicroBatch, buckets: Buckets
    ) -> None:
        output = forward(micro_batch)
        add_sums(buckets.each_sum, output.sums)
        inputs = None
        if self.has_bystanders:  # Another phase's parameters take no gradient.
            inputs = [tensor for tensor in buckets.tensors if tensor.requires_grad]
        if output.tensors and inputs != []:
            self.in_backward = True
            torch.autograd.backward(output.tensors, output.gradients, inputs=inputs)
            self.in_backward = False

    def finish(self) -> Tensor:
        self.buffers.broadcast()
        self.watch.lap("wait")
        self.buckets.drop_unused(self.used)
        sums = self.buckets.sums.clone()
        count = divisor(sums[0])
        for flat in self.buckets.flats:
            flat.div_(count)
        sums[1:] = self.buckets.sums[1:]
        return sums


class Overlap:
    """All-reduces each bucket as soon as it is full, while the backward pass goes on.

    All ranks send the buckets in one order. The last waits for the end, as it carries the sums.
    """

    def __init__(self, buckets: Buckets) -> None:
        self.flats = buckets.flats
        self.bucket_of = dict(zip(buckets.tensors, buckets.bucket_of, strict=True))
        self.awaited: list[set[Tensor]] = [set() for _ in self.flats]
        for tensor, bucket in self.bucket_of.items():
            self.awaited[bucket].add(tensor)
        self.transfers: list[Any] = []

    def on_gradient(self, tensor: Tensor) -> None:
        bucket = self.bucket_of[tensor]
        if bucket < len(self.transfers):
            raise InputError(
                "A parameter got a second gradient in one backward pass. Pass "
                "use_reentrant=False to activation checkpointing."
            )
        self.awaited[bucket].discard(tensor)
        while len(self.transfers) < len(self.flats) - 1 and not self.awaited[len(self.transfers)]:
            self.send_next()

    def send_next(self) -> None:
        self.transfers.append(td.all_reduce(self.flats[len(self.transfers)], async_op=True))

    def finish(self) -> None:
        """Sends the rest, and waits for all. Every rank must call it."""
        while len(self.transfers) < len(self.flats):
            self.send_next()
        for transfer in self.transfers:
            transfer.wait()
