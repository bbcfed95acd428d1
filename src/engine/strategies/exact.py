"""Bit-identical training on any number of ranks.

Floating-point sums depend on their order, so the order is fixed here. A batch is cut into
micro-batches, and those are dealt into lanes, without regard to the number of ranks. A lane adds
its micro-batches one after another, and lanes are added in pairs up a fixed binary tree. Ranks
only decide who works out which lanes.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as td
from torch import Tensor, nn

from muster import dist
from muster.engine.batches import Batch, MicroBatch, Rows, split_evenly, split_to_fit
from muster.engine.parallel import DataParallel, Forward
from muster.engine.parts import private
from muster.engine.parts.module_state import Snapshot
from muster.engine.reading.lengths import Lengths, balanced_lanes
from muster.errors import InputError

from .buckets import Buckets

log = logging.getLogger(__name__)

COLLECTIVE_IN_LOSS = (
    "The task's loss calls a collective of torch.distributed, such as all_reduce, whose result "
    "follows the number of ranks, so train.exact cannot hold. Take the call out, and return the "
    "summed loss with its count, which Muster sums over the ranks. For several counts, use "
    "gather_features(). Or set train.exact=false."
)


def subtrees(node: range, owned: range) -> list[range]:
    """The largest nodes under `node` whose lanes are all `owned`, from left to right."""
    if not owned or node.stop <= owned.start or owned.stop <= node.start:
        return []
    if owned.start <= node.start and node.stop <= owned.stop:
        return [node]
    return [tree for half in split_evenly(node, 2) for tree in subtrees(half, owned)]


def add_up(node: range, sums: dict[range, Tensor]) -> Tensor:
    """Finishes the tree under `node`, from the `sums` of some of its nodes."""
    if node in sums:
        return sums[node]
    left, right = split_evenly(node, 2)
    return add_up(left, sums).add_(add_up(right, sums))


class Exact(DataParallel):
    keeps_graphs = False  # Each lane rewrites the buffers that a graph may have saved.

    def prepare(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False
        super().prepare()
        self.stacks: dict[Buckets, list[Buckets]] = {}  # partial sums, up to the tree's height
        self.inboxes: dict[tuple[int, torch.dtype], Tensor] = {}  # Fresh memory is slow to touch.
        lanes = len(self.lanes(self.cfg.batch_size, ()))
        if self.rank == 0 and lanes < self.world_size:
            log.warning(
                f"Only {lanes} of {self.world_size} ranks have work. For more, start a new run "
                "with a larger train.exact_lanes or a smaller train.micro_batch_size."
            )

    def lanes(self, size: int, lengths: Lengths) -> Sequence[Sequence[Rows]]:
        if lengths:
            count = max(min(self.cfg.exact_lanes, size // self.limits.fewest), 1)
            return balanced_lanes(lengths, count, self.limits, by_halves=True)
        if self.cfg.micro_batch_size:
            parts = split_to_fit(range(size), self.cfg.micro_batch_size)
        else:  # BatchNorm fails on one sample.
            parts = split_evenly(range(size), max(1, min(self.cfg.exact_lanes, size // 2)))
        lanes = split_evenly(range(len(parts)), min(len(parts), self.cfg.exact_lanes))
        return [parts[lane.start : lane.stop] for lane in lanes]

    def refusal_of_collectives(self, batch: Batch) -> Exception | None:
        return InputError(COLLECTIVE_IN_LOSS) if self.world_size > 1 else None

    def each_lane(self, batch: Batch) -> Iterator[list[MicroBatch]]:
        """This rank's lanes. Each starts from the same module state, and the first's is kept."""
        remaining = iter(batch.micro_batches)
        lanes = self.lanes(batch.size, batch.lengths)
        owned = split_evenly(range(len(lanes)), self.world_size)[self.rank]
        lanes = lanes[owned.start : owned.stop]
        before = Snapshot(self.model) if len(lanes) > 1 else None
        kept = None
        outcomes = []
        for number, lane in enumerate(lanes):
            if before and number:
                kept = kept or Snapshot(self.model)
                before.restore()
            yield [next(remaining) for _ in lane]
            if self.audited:
                outcomes.append(self.buffers.fingerprints())
        if kept:
            kept.restore()
        if self.audited:
            self.buffers.require_same(outcomes)

    def visit(self, function: Callable[[MicroBatch], None], batch: Batch) -> None:
        for lane in self.each_lane(batch):
            for micro_batch in lane:
                function(micro_batch)
        self.buffers.broadcast(self.buffers.exist and self.any_rank(self.buffers.have_grown()))

    def to_reduce(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        return parameters

    def take_first_gradient(self, tensor: Tensor) -> None:
        """Each lane has zeroed buckets of its own attached."""

    def take_tally(self) -> list[float] | None:
        tally = super().take_tally()
        return None if tally and self.has_idle_ranks else tally  # They have sent no votes.

    def explain(self, error: Exception) -> None:
        if found := re.match(r"(\S+).* does not have a deterministic implementation", str(error)):
            raise InputError(
                f"train.exact cannot hold, since torch has no deterministic form of {found[1]} on "
                f"{self.device.type}. Replace that operation, run it on the CPU, or freeze what "
                "comes before it. Or set train.exact=false."
            ) from error

    def begin(self, parameters: list[nn.Parameter]) -> None:
        super().begin(parameters)
        live = self.buckets_by_phase.values()
        self.stacks = {buckets: self.stacks.get(buckets, [buckets]) for buckets in live}
        self.earlier: list[Tensor] = []  # the sum of an earlier `accumulate` in this step

    def accumulate(
        self, forward: Forward, batch: Batch, features: Sequence[Tensor] = (), last: bool = True
    ) -> None:
        stacks = [self.stacks[self.buckets]]
        if features:
            stacks.append([Buckets(features, self.device)])
            for feature in features:
                self.notice_gradients(feature)
        root = range(len(self.lanes(batch.size, batch.lengths)))
        nodes = [subtrees(root, owned) for owned in split_evenly(root, self.world_size)]

        self.has_idle_ranks = len(root) < self.world_size
        lanes = self.each_lane(batch)
        for depth, node in enumerate(nodes[self.rank]):
            self.sum_lanes(node, depth, stacks, lanes, forward)
        next(lanes, None)  # Lets it put the kept buffers in place.
        self.watch.lap("compute")

        for stack in stacks:
            self.post(stack[0], stack[0].tensors, self.used)
            if self.world_size > 1:
                with dist.waiting("the all-reduce of gradients", counted=True):
                    for bucket in range(len(stack[0].flats)):
                        self.all_reduce([level.flats[bucket] for level in stack], root, nodes)
            stack[0].attach()
        if features:
            for feature, count in zip(features, stacks[1][0].collect()[1], strict=True):
                feature.grad = feature.grad if count else None
        if self.earlier:
            private.add_each_(self.buckets.flats, self.earlier)
        self.earlier = [] if last else [flat.clone() for flat in self.buckets.flats]

    def sum_lanes(
        self,
        node: range,
        depth: int,
        stacks: list[list[Buckets]],
        lanes: Iterator[list[MicroBatch]],
        forward: Forward,
    ) -> None:
        """Leaves the gradient of the lanes under `node` at `depth` in each stack."""
        if len(node) > 1:
            left, right = split_evenly(node, 2)
            self.sum_lanes(left, depth, stacks, lanes, forward)
            self.sum_lanes(right, depth + 1, stacks, lanes, forward)
            for stack in stacks:
                private.add_each_(stack[depth].flats, stack[depth + 1].flats)
            return
        for stack in stacks:
            if depth == len(stack):
                stack.append(Buckets(stack[0].tensors, self.device))
            stack[depth].zero()
            stack[depth].attach()
        for micro_batch in next(lanes):
            self.forward_and_backward(forward, micro_batch, stacks[0][depth])

    def all_reduce(self, levels: list[Tensor], root: range, nodes: list[list[range]]) -> None:
        """Sums one bucket into `levels[0]`. Every rank must call it.

        `nodes` has each rank's nodes of the tree, and `levels` this rank's sums for them. Each
        rank finishes the tree for one slice of the bucket, and then all gather the slices.
        """
        flat = levels[0]
        width = len(flat) // self.world_size
        sums: dict[range, Tensor] = {}
        for depth in range(max(map(len, nodes))):
            widths = [width if depth < len(theirs) else 0 for theirs in nodes]
            sent = levels[depth] if widths[self.rank] else flat[:0]
            inbox = self.inboxes.setdefault((depth, flat.dtype), flat.new_empty(0))
            received = inbox.resize_(sum(widths))
            td.all_to_all_single(received, sent, widths, [widths[self.rank]] * self.world_size)
            senders = [theirs[depth] for theirs in nodes if depth < len(theirs)]
            sums |= dict(zip(senders, received.split(width), strict=True))
        td.all_gather(list(flat.split(width)), add_up(root, sums))
