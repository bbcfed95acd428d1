"""Copies between the host and the device, which block only where the backend knows no better."""

import dataclasses
import functools
from typing import Any

import torch

from muster.engine.parts.nested import map_movable


@functools.cache
def pins_memory(device: torch.device) -> bool:
    """Whether copies to and from this device go through pinned memory."""
    if device.type in ("cpu", "mps"):  # torch's DataLoader does not pin for a Mac either.
        return False
    try:
        return torch.empty(1, pin_memory=True).is_pinned()
    except RuntimeError:
        return False


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as a Mac's GPU."""
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def to_device(batch: Any, device: torch.device, copy: bool = False) -> Any:
    """The batch on `device`. With `copy`, the caller may change it in place, on a CPU too."""

    def move(part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return part.to(device)
        if part.dtype == torch.float64:  # Python's floats are collated to that.
            part = part.to(widest_float(device))
        if pins_memory(device):
            part = _pinned(part)
        # A Mac's GPU would read the batch later, when its memory may have been given away.
        return part.to(device, non_blocking=device.type != "mps", copy=copy)

    if device.type == "cpu" and not copy:
        return batch
    return map_movable(move, batch)


def _pinned(part: Any) -> Any:
    """Only a copy from pinned memory, and one without gaps, leaves the host free to run ahead."""
    if not isinstance(part, torch.Tensor) or not part.is_cpu or part.layout != torch.strided:
        return part
    # A clone has no gaps or repeats, and keeps an order such as channels_last.
    return (part if part.is_contiguous() or part.is_pinned() else part.clone()).pin_memory()


@dataclasses.dataclass
class Parcel:
    """DataLoader's own pinning would skip dataclasses, make tuples lists, and fail on `expand`."""

    item: Any

    def pin_memory(self) -> "Parcel":
        return Parcel(map_movable(_pinned, self.item))


class HostCopies:
    """Copies to the host that are queued ahead of the next step, so that only their reader waits.

    Without pinned memory each is made at once.
    """

    def __init__(self) -> None:
        self.events: dict[torch.device, torch.Event] = {}

    def start(self, tensor: torch.Tensor, buffer: torch.Tensor | None = None) -> torch.Tensor:
        """A contiguous copy, in an earlier one's `buffer` if that fits. Read it after `wait`."""
        queued = pins_memory(tensor.device)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=queued)
        buffer.copy_(tensor.detach(), non_blocking=queued)
        if queued:
            stream = torch.accelerator.current_stream(tensor.device)
            self.events[tensor.device] = stream.record_event()
        return buffer

    def wait(self) -> None:
        """Returns once all copies have arrived. Any thread may call it."""
        for event in self.events.values():
            event.synchronize()
