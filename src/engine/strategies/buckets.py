"""Gradients as views of a few flat tensors, so that few messages carry them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from muster import dist
from muster.engine.parts import private

MOST_TERMS = 30
SUMS = 2 + 2 * MOST_TERMS  # the count, the loss, and the task's terms with their own counts
VOTES = 16
BUCKET_BYTES = 25 << 20
ALIGNMENT = 32  # elements; vectorised kernels want each gradient to start on a boundary


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Buckets:
    """The end of the last bucket carries two more things that must be summed over the ranks.

    `sums` has the count, the loss and its terms. `notes` has numbers on which the hosts act, such
    as which tensors got a gradient. An accelerator's would have to be waited for, so there the
    hosts sum them themselves.
    """

    def __init__(
        self, tensors: Sequence[Tensor], device: torch.device, parameters: Sequence[Tensor] = ()
    ) -> None:
        """`parameters` stand in for `tensors`, where their gradients travel in another way."""
        self.tensors = tensors
        self.bucket_of: dict[Tensor, int] = {}
        offsets: list[int] = []
        dtypes: list[torch.dtype] = []
        sizes: list[int] = []
        for tensor in tensors:
            fits = (
                sizes and dtypes[-1] == tensor.dtype and sizes[-1] * tensor.itemsize < BUCKET_BYTES
            )
            if not fits:
                dtypes.append(tensor.dtype)
                sizes.append(0)
            self.bucket_of[tensor] = len(sizes) - 1
            offsets.append(sizes[-1])
            sizes[-1] += _round_up(tensor.numel(), ALIGNMENT)

        if not dtypes or dtypes[-1] not in (torch.float32, torch.float64):  # Counts must be exact.
            is_wide = not tensors and parameters and parameters[0].dtype == torch.float64
            dtypes.append(torch.float64 if is_wide else torch.float32)
            sizes.append(0)
        end_of_gradients = sizes[-1]
        notes = VOTES + len(tensors or parameters)
        sizes[-1] += SUMS + notes

        self.flats = [
            torch.zeros(_round_up(size, dist.get_world_size()), dtype=dtype, device=device)
            for dtype, size in zip(dtypes, sizes, strict=True)
        ]
        tail = self.flats[-1][end_of_gradients:]
        self.sums = tail[:SUMS]
        self.each_sum = self.sums.unbind()
        self.notes = tail[SUMS : SUMS + notes]
        self.views: dict[Tensor, Tensor] = {}
        self.members: list[set[Tensor]] = [set() for _ in sizes]
        for (tensor, bucket), offset in zip(self.bucket_of.items(), offsets, strict=True):
            self.members[bucket].add(tensor)
            strides = torch.empty_like(tensor, device="meta").stride()
            self.views[tensor] = self.flats[bucket].as_strided(tensor.shape, strides, offset)

    def attach(self) -> None:
        """Makes autograd add each tensor's gradient into its bucket."""
        for tensor, view in self.views.items():
            tensor.grad = view

    def zero(self) -> None:
        private.zero_each_(self.flats)

    def post(self, votes: list[float], flags: list[bool]) -> None:
        """Call it before the all-reduce. `flags` says which tensors got a gradient here."""
        self.posted = [*votes, *[0] * (VOTES - len(votes))], flags
        if self.notes.is_cpu:
            self.notes.numpy()[:] = [*self.posted[0], *flags]

    def collect(self) -> tuple[list[float], list[float]]:
        """The sums of what was posted, after the all-reduce. Every rank must call it."""
        if self.notes.is_cpu:
            sums = self.notes.tolist()
            return sums[:VOTES], sums[VOTES:]
        votes, flags = self.posted
        call = "the all-reduce of gradients"
        *tally, lacking = dist.all_reduce_numbers(call, numbers=[*votes, not all(flags)])
        return tally, dist.all_reduce_numbers(call, numbers=flags) if lacking else [*flags]
