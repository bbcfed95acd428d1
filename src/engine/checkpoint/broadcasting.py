"""Gives all ranks the weights that rank 0 has opened, without sending them ahead of their use."""

import io
import pickle
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as td
from torch import Tensor

from muster import dist
from muster.engine.lazy.deferred import Deferred, cut, defer, read, source_of
from muster.engine.parts.layout import Layout

from .streaming import Stored, as_bytes

T = TypeVar("T")


def broadcast_deferred(state: T, layout: Layout) -> T:
    """Rank 0's `state`, in which deferred tensors stay so. Every rank must call it.

    Reading one is then a broadcast over the device's backend, so all ranks must read the same ones
    in the same order. In a sharded layout, ranks that all see rank 0's files read those instead.
    """
    if dist.get_world_size() == 1:
        return state
    tensors: list[Tensor] = []
    outline = dist.broadcast_object(_outline(state, tensors) if dist.is_main_process() else None)
    stored = _open_everywhere(tensors) if layout.is_sharded else {}

    def tensor_for(description: tuple[int, tuple[int, ...], torch.dtype]) -> Tensor:
        number, shape, dtype = description
        if number in stored:
            return stored[number].tensor()
        original = tensors[number] if tensors else None
        return defer(partial(_broadcast, original, description, layout.device), shape, dtype)

    unpickler = pickle.Unpickler(io.BytesIO(outline))
    unpickler.persistent_load = tensor_for  # type: ignore[method-assign]
    return unpickler.load()


def _outline(state: Any, tensors: list[Tensor]) -> bytes:
    """A pickle in which deferred tensors are only described. They are added to `tensors`."""

    def describe(value: Any) -> Any:
        if not isinstance(value, Deferred):
            return None
        tensors.append(value)
        return len(tensors) - 1, tuple(value.shape), value.dtype

    content = io.BytesIO()
    pickler = pickle.Pickler(content)
    pickler.persistent_id = describe  # type: ignore[method-assign]
    pickler.dump(state)
    return content.getvalue()


def _open_everywhere(tensors: list[Tensor]) -> dict[int, Stored]:
    """Those of rank 0's tensors that lie in files, by number; none if a rank cannot open one."""
    sources = dict(enumerate(map(source_of, tensors)))
    stored = {number: source for number, source in sources.items() if isinstance(source, Stored)}
    packed = dist.broadcast_object(pickle.dumps(stored))
    failed = False
    if not dist.is_main_process():
        try:
            stored = pickle.loads(packed)
        except OSError:
            failed = True
    return {} if dist.all_reduce_numbers("opening the weights", numbers=[failed])[0] else stored


def _broadcast(
    original: Tensor | None, description: Any, device: torch.device, rows: range | None
) -> Tensor:
    number, shape, dtype = description
    if original is None:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    else:
        tensor = read(original).to(device).resolve_conj().contiguous()
    dist.all_reduce_numbers(f"the broadcast of weights(tensor {number})")
    if tensor.numel():
        with dist.waiting("the broadcast of weights"):
            td.broadcast(as_bytes(tensor), 0)
    return cut(tensor, rows)
