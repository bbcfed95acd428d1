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
        if device.type == "cuda" and part.is_cpu and part.layout == torch.strided:
            return _copied_aside(part, device)
        # A Mac's GPU would read the batch later, when its memory may have been given away.
        return part.to(device, non_blocking=device.type != "mps", copy=copy)

    if device.type == "cpu" and not copy:
        return batch
    return map_movable(move, batch)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copied_aside(part: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The host runs ahead, so on a stream of its own the copy overlaps the pass before it."""
    with torch.cuda.stream(_copy_stream(device)):
        moved = part.to(device, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(_copy_stream(device))
    moved.record_stream(computing)
    return moved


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
