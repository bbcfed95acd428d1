"""Keeps the buffers that a model saves the same on all ranks."""

import torch
import torch.distributed as td
from torch import Tensor, nn

from muster import dist
from muster.engine.guards.fingerprints import fingerprints
from muster.errors import InputError

from . import private
from .module_state import is_writable, saved_buffers

Place = tuple[nn.Module, str]  # A module may replace a buffer, so it is looked up each time.


class Buffers:
    """The buffers that a model saves, such as BatchNorm's statistics."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.modules = list(self.names)
        self.device = device
        self.exist = bool(self.get())
        self.agreed = self.layouts()  # on all ranks

    def get(self) -> dict[Place, Tensor | None]:
        return {
            (module, name): buffer
            for module in self.modules
            for name, buffer in saved_buffers(module).items()
        }

    def named(self) -> dict[str, Tensor]:
        """Those that are set, by their names in the state dict."""
        return {
            f"{self.names[module]}.{name}".removeprefix("."): buffer
            for (module, name), buffer in self.get().items()
            if buffer is not None
        }

    def fingerprints(self) -> dict[str, str]:
        """Of all but running statistics, for which part of a batch is enough."""
        statistics = {name for module, name in self.names.items() if _keeps_statistics(module)}
        named = self.named().items()
        return fingerprints({n: one for n, one in named if n.rpartition(".")[0] not in statistics})

    def require_same(self, outcomes: list[dict[str, str]]) -> None:
        """Raises for a buffer in which lanes or ranks differ. Every rank must call it.

        `outcomes` has the `fingerprints` after each of this rank's parts of the batch.
        """
        if not self.exist:
            return
        first, *others = (one for theirs in dist.all_gather(outcomes) for one in theirs)
        differing = [name for other in others for name in first if other.get(name) != first[name]]
        if differing:
            raise InputError(
                f"A forward pass updates the buffer {differing[0]} from its own samples, so all "
                "but the first rank's or lane's part of the batch would be lost to it. Return "
                "what it needs from the task's gather_features(), and update it from "
                "step.features in after_step(). If it is only there to be looked at, register "
                "it with persistent=False."
            )

    def layouts(self) -> list[object]:
        return [_layout(buffer) for buffer in self.get().values()] if self.exist else []

    def have_grown(self) -> bool:
        """Whether one has another shape or type here than at the last broadcast."""
        return self.layouts() != self.agreed

    @torch.no_grad()
    def broadcast(self, have_grown: bool) -> None:
        """Gives every rank the buffers of rank 0, as torch's DDP does. Every rank must call it.

        `have_grown` says whether they have on any rank.
        """
        world_size = dist.get_world_size()
        if world_size == 1 or not self.exist:
            return
        buffers = self.get()
        if have_grown:
            self._broadcast_with_shapes(buffers)
            self.agreed = self.layouts()
            return
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in buffers.values():
            if buffer is not None and is_writable(buffer):
                by_type.setdefault(buffer.dtype, []).append(buffer)
        for group in by_type.values():
            flat = torch.cat([buffer.flatten() for buffer in group])
            with dist.waiting("the broadcast of buffers"):
                td.broadcast(flat.view(torch.uint8), 0)
            pieces = flat.split([buffer.numel() for buffer in group])
            private.copy_each_(group, list(map(Tensor.view_as, pieces, group)))

    def _broadcast_with_shapes(self, buffers: dict[Place, Tensor | None]) -> None:
        named = [
            (self.modules.index(owner), name, value) for (owner, name), value in buffers.items()
        ]
        for index, name, value in dist.broadcast_object(named):
            on_device = None if value is None else value.to(self.device)
            self.modules[index].register_buffer(name, on_device)


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether it is a normalisation layer, or an observer of torch's quantization."""
    return hasattr(module, "running_mean") or hasattr(module, "calculate_qparams")


def _layout(buffer: Tensor | None) -> tuple[torch.Size, torch.dtype] | None:
    return None if buffer is None else (buffer.shape, buffer.dtype)
