"""A copy of a run's state in host memory, from which the writer takes it while training goes on."""

from collections.abc import Mapping

import torch
from torch import Tensor

from muster.dist.wire import fresh_memory
from muster.engine.reading.transfer import pins_memory

ALIGNMENT = 64  # bytes


class Staging:
    """Its memory serves every save. A GPU's copies are queued, so that only their reader waits."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pins = pins_memory(device)
        self.blocks: list[Tensor] = []
        self.copies: dict[str, tuple[list[Tensor], torch.dtype, torch.Size]] = {}
        self.arrived: torch.Event | None = None

    def start(self, tensors: Mapping[str, Tensor]) -> None:
        """Lays the tensors end to end in the blocks."""
        sizes = [tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors.values()]
        self.reserve(sum(sizes))
        free = list(self.blocks)
        self.copies = {}
        for (key, tensor), size in zip(tensors.items(), sizes, strict=True):
            pieces = []
            while size:
                pieces.append(free[0][:size])
                size -= len(pieces[-1])
                free[0] = free[0][len(pieces[-1]) :]
                if not len(free[0]):
                    del free[0]
            self.copy(tensor.detach(), pieces)
            self.copies[key] = pieces, tensor.dtype, tensor.shape
        if self.pins:
            self.arrived = torch.accelerator.current_stream(self.device).record_event()

    def reserve(self, size: int) -> None:
        missing = size - sum(map(len, self.blocks))
        if missing > 0 and self.pins:  # torch rounds each pinned block up to a power of two.
            powers = [
                1 << bit for bit in reversed(range(missing.bit_length())) if missing >> bit & 1
            ]
            self.blocks += [torch.empty(n, dtype=torch.uint8, pin_memory=True) for n in powers]
        elif missing > 0:
            self.blocks.append(torch.frombuffer(fresh_memory(missing), dtype=torch.uint8))

    def copy(self, tensor: Tensor, pieces: list[Tensor]) -> None:
        if len(pieces) == 1:
            _shaped(pieces[0], tensor.dtype, tensor.shape).copy_(tensor, non_blocking=self.pins)
            return
        rest = tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        for piece in pieces:
            piece[: len(rest)].copy_(rest[: len(piece)], non_blocking=self.pins)
            rest = rest[len(piece) :]

    def wait(self) -> dict[str, Tensor]:
        """The copies, once all have arrived. Any thread may call it."""
        if self.arrived:
            self.arrived.synchronize()
        tensors = {}
        for key, (pieces, dtype, shape) in self.copies.items():
            if pieces:
                joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                tensors[key] = _shaped(joined, dtype, shape)
            else:
                tensors[key] = torch.empty(shape, dtype=dtype)
        return tensors


def _shaped(octets: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return octets.view(dtype)[: shape.numel()].view(shape)
