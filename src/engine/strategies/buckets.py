"""Gradients as views of a few flat tensors, so that few messages carry them all."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from muster import dist
from muster.engine.parts import private

MOST_TERMS = 30
SUMS = 2 + 2 * MOST_TERMS  # the count, the loss, and the task's terms with their own counts
BUCKET_BYTES = 25 << 20
ALIGNMENT = 32  # elements; vectorised kernels want each gradient to start on a boundary


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Buckets:
    """The end of the last bucket carries two more things that must be summed over the ranks.

    `sums` has the count, the loss and its terms. `used` is above 0 for each tensor that got a
    gradient. An accelerator's would have to be waited for, so there the hosts sum it themselves.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = tensors
        self.bucket_of: list[int] = []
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
            self.bucket_of.append(len(sizes) - 1)
            offsets.append(sizes[-1])
            sizes[-1] += _round_up(tensor.numel(), ALIGNMENT)

        if not dtypes or dtypes[-1] not in (torch.float32, torch.float64):  # Counts must be exact.
            dtypes.append(torch.float32)
            sizes.append(0)
        end_of_gradients = sizes[-1]
        sizes[-1] += SUMS + len(tensors)

        self.flats = [
            torch.zeros(_round_up(size, dist.get_world_size()), dtype=dtype, device=device)
            for dtype, size in zip(dtypes, sizes, strict=True)
        ]
        tail = self.flats[-1][end_of_gradients:]
        self.sums = tail[:SUMS]
        self.each_sum = self.sums.unbind()
        self.used = tail[SUMS : SUMS + len(tensors)]
        self.views = []
        for tensor, bucket, offset in zip(tensors, self.bucket_of, offsets, strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()
            self.views.append(self.flats[bucket].as_strided(tensor.shape, strides, offset))

    def attach(self) -> None:
        """Makes autograd add each tensor's gradient into its bucket."""
        for tensor, view in zip(self.tensors, self.views, strict=True):
            tensor.grad = view

    def zero(self) -> None:
        private.zero_each_(self.flats)

    def mark_used(self, used: Collection[Tensor]) -> None:
        if not self.used.is_cpu:
            return
        indices = [index for index, tensor in enumerate(self.tensors) if tensor in used]
        if len(indices) == len(self.tensors):
            self.used.fill_(1)
        else:
            self.used[indices] = 1

    def drop_unused(self, used_here: Collection[Tensor]) -> None:
        """Leaves a tensor that no rank used without a gradient. Every rank must call it."""
        flags = [tensor in used_here for tensor in self.tensors]
        if self.used.is_cpu:
            counts = flags if all(flags) else self.used.tolist()
        else:
            counts = dist.all_reduce_numbers("the all-reduce of gradients", numbers=flags)
        for tensor, count in zip(self.tensors, counts, strict=True):
            if not count:
                tensor.grad = None
