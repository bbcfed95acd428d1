"""Objects between ranks. Large tensors and arrays travel as they lie in memory, with no copy."""

import ctypes
import gc
import io
import mmap
import pickle
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import torch

from .group import side_group

Packet = list[memoryview]  # a pickle, then the buffers that it refers to

SMALLEST_BUFFER = 32 << 10  # Below this, a message of its own costs more than a copy.
HUGE_PAGE = 2 << 20
ALIGNMENT = 64
FAN_OUT = 8
OBJECTS, RESULTS, NUMBERS = range(3)  # Tags, which keep kinds of messages apart.


@contextmanager
def gc_paused() -> Iterator[None]:
    """Unpickling many objects sets off collections that find nothing, and take most of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This makes the new objects old, or the next allocation would search them after all. It
        # would also thaw what a launcher has frozen.
        if gc.get_count()[0] > 10_000 and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


def _bytes_of(tensor: torch.Tensor) -> pickle.PickleBuffer:
    """`tensor.numpy()` would need numpy, and would forbid the user to resize the tensor."""
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return pickle.PickleBuffer(memory)


def _tensor_from(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


class _Packer(pickle.Pickler):
    changed = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        if value.requires_grad or not value.is_cpu:
            self.changed = True
            value = value.detach().cpu()
        if value.layout != torch.strided or value.is_quantized or not value.numel():
            return value.__reduce_ex__(5)
        return _tensor_from, (_bytes_of(value), value.dtype, tuple(value.shape))


def pack(value: Any) -> tuple[Packet, bool]:
    """Also tells whether a tensor had to be detached or brought from a GPU."""
    buffers: Packet = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < SMALLEST_BUFFER or raw.readonly:
            return True
        buffers.append(raw)
        return False

    file = io.BytesIO()
    packer = _Packer(file, protocol=5, buffer_callback=keep_inside)
    packer.dump(value)
    return [file.getbuffer(), *buffers], packer.changed


def unpack(packet: Packet) -> Any:
    with gc_paused():
        return pickle.loads(packet[0], buffers=packet[1:])


def _allocate(sizes: list[int]) -> Packet:
    """One block for the buffers, on huge pages if possible: page faults cost more than the copy."""
    starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes[1:])]
    block: Any
    if starts[-1] < HUGE_PAGE:
        block = bytearray(starts[-1])
    else:
        block = mmap.mmap(-1, starts[-1], flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(block)
    buffers = [view[start : start + size] for start, size in zip(starts, sizes[1:], strict=False)]
    return [memoryview(bytearray(sizes[0])), *buffers]


def _as_tensors(packet: Packet) -> list[torch.Tensor]:
    return [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in packet]


def _integers(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, device="cpu")  # whatever the default device


def _post(packet: Packet, move: Callable[[torch.Tensor], Any]) -> list[Any]:
    sizes = _integers([buffer.nbytes for buffer in packet])
    return [move(part) for part in (_integers([len(packet)]), sizes, *_as_tensors(packet))]


def _fetch(count: torch.Tensor, move: Callable[[torch.Tensor], Any]) -> Packet:
    sizes = _integers([0] * int(count))
    move(sizes).wait()
    packet = _allocate(sizes.tolist())
    finish([move(part) for part in _as_tensors(packet)])
    return packet


def finish(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()


def send_to_main(packet: Packet, tag: int = OBJECTS) -> list[Any]:
    """Starts the transfers; `finish` waits for them."""
    group = side_group()
    return _post(packet, lambda part: group.send([part], 0, tag))


def receive(source: int | None, tag: int = OBJECTS) -> Packet:
    """From any rank if `source` is None."""
    group, count = side_group(), _integers([0])
    if source is None:
        transfer = group.recv_anysource([count], tag)
        transfer.wait()
        source = transfer._source_rank()
    else:
        group.recv([count], source, tag).wait()
    return _fetch(count, lambda part: group.recv([part], source, tag))


def broadcast(packet: Packet | None, source: int) -> Packet:
    """Only `source` gives a packet."""

    def move(part: torch.Tensor) -> Any:
        return side_group().broadcast(part, source)

    if packet is not None:
        finish(_post(packet, move))
        return packet
    count = _integers([0])
    move(count).wait()
    return _fetch(count, move)


def add_up(numbers: Sequence[float]) -> list[float]:
    """The sums over all ranks, up a tree and down again: gloo's ring takes two hops a rank."""
    group = side_group()
    rank, parent = group.rank(), (group.rank() - 1) // FAN_OUT
    children = range(rank * FAN_OUT + 1, min((rank + 1) * FAN_OUT + 1, group.size()))
    sums = torch.frombuffer(array("d", numbers), dtype=torch.float64)
    parts = {child: torch.empty_like(sums) for child in children}
    finish([group.recv([part], child, NUMBERS) for child, part in parts.items()])
    for part in parts.values():
        sums += part
    if rank > 0:
        share, sums = sums, torch.empty_like(sums)
        finish([group.recv([sums], parent, NUMBERS), group.send([share], parent, NUMBERS)])
    finish([group.send([sums], child, NUMBERS) for child in children])
    return sums.tolist()
