"""How a model's tensors are spread over the ranks: whole on each, or in shards of rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from muster import dist
from muster.engine.lazy.deferred import own_rows, read


@dataclass(frozen=True)
class Layout:
    device: torch.device
    is_sharded: bool = False

    @classmethod
    def of(cls, strategy: str | None, device: torch.device) -> "Layout":
        """Without a process group, FSDP is plain training or evaluation."""
        return cls(device, strategy == "fsdp" and dist.is_distributed())

    @property
    def writers(self) -> int:
        """How many ranks write a file of a checkpoint."""
        return dist.get_world_size() if self.is_sharded else 1

    def read_like(self, stored: Tensor, parameter: Any) -> Tensor:
        """Reads as much of a stored tensor as this rank holds of `parameter`, onto its device."""
        if not is_shard(parameter):
            return read(stored).to(self.device)
        rows = read(stored, own_rows(len(parameter))).to(self.device, copy=True)
        return type(parameter).from_local(
            rows,
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )


def is_shard(tensor: Any) -> bool:
    """Whether it is one of torch's distributed tensors, whose class is slow to import."""
    return hasattr(tensor, "to_local")


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a tensor, or all of one that is whole."""
    return tensor.to_local() if is_shard(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All of a tensor. If it is in shards, every rank must call this."""
    return tensor.full_tensor() if is_shard(tensor) else tensor
