"""Objects between ranks. Large tensors and arrays travel as they lie in memory, with no copy."""

import ctypes
import io
import mmap
import pickle
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch

from .garbage import gc_paused
from .group import side_group
from .torch_private import source_rank

Packet = list[memoryview]  # a pickle, then the buffers that it refers to
Move = Callable[[torch.Tensor], Any]  # starts to send or to receive one message

SMALLEST_BUFFER = 32 << 10  # Below this, a message of its own costs more than a copy.
HEAD_BYTES = 16 << 10
HUGE_PAGE = 2 << 20
ALIGNMENT = 64
FAN_OUT = 8
OBJECTS, RESULTS, NUMBERS = range(3)  # Tags, which keep kinds of messages apart.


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
    """Pickles `value`. Also tells whether a tensor had to be detached or brought from a GPU."""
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
    """The object in a packet. Its tensors use the packet's memory."""
    with gc_paused():  # Many new objects set off collections that find nothing.
        return pickle.loads(packet[0], buffers=packet[1:])


def fresh_memory(size: int) -> memoryview:
    """On huge pages if possible: page faults cost more than the transfer."""
    if size < HUGE_PAGE:
        return memoryview(bytearray(size))
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)


def _allocate(pickle_size: int, *sizes: int) -> Packet:
    """The buffers share one block, which outlives the pickle."""
    *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    block = fresh_memory(end)
    buffers = [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    return [fresh_memory(pickle_size), *buffers]


def _tensor(buffer: Any) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _post(packet: Packet, move: Move) -> list[Any]:
    """Sends a head, with the number of parts; then their sizes; then the parts.

    A small packet travels in the head itself, after the number 0.
    """
    head = fresh_memory(HEAD_BYTES)
    if len(packet) == 1 and packet[0].nbytes <= HEAD_BYTES - 8:
        head[8 : 8 + packet[0].nbytes] = packet[0]
        return [move(_tensor(head))]
    head.cast("q")[0] = len(packet)
    sizes = array("q", [part.nbytes for part in packet])
    return [move(_tensor(part)) for part in (head, sizes, *packet)]


def _fetch(head: memoryview, move: Move) -> Packet:
    sizes = array("q", [0] * head.cast("q")[0])
    if not sizes:
        return [head[8:]]  # Unpickling ignores what follows the pickle.
    move(_tensor(sizes)).wait()
    packet = _allocate(*sizes)
    finish([move(_tensor(part)) for part in packet])
    return packet


def finish(transfers: list[Any]) -> None:
    """Waits for transfers that were started."""
    for transfer in transfers:
        transfer.wait()


def send_to_main(packet: Packet, tag: int = OBJECTS) -> list[Any]:
    """Starts to send a packet to rank 0. `finish` waits for the transfers."""
    group = side_group()
    return _post(packet, lambda part: group.send([part], 0, tag))


def receive(source: int | None, tag: int = OBJECTS) -> Packet:
    """Waits for a packet of `send_to_main`; from any rank if `source` is None."""
    group = side_group()
    head = fresh_memory(HEAD_BYTES)
    if source is None:
        transfer = group.recv_anysource([_tensor(head)], tag)
        transfer.wait()
        source = source_rank(transfer)
    else:
        group.recv([_tensor(head)], source, tag).wait()
    return _fetch(head, lambda part: group.recv([part], source, tag))


def broadcast(packet: Packet | None, source: int) -> Packet:
    """Returns the packet that `source` gives. Every rank must call it. The others give None."""

    def move(part: torch.Tensor) -> Any:
        return side_group().broadcast(part, source)

    if packet is not None:
        finish(_post(packet, move))
        return packet
    head = fresh_memory(HEAD_BYTES)
    move(_tensor(head)).wait()
    return _fetch(head, move)


def all_reduce(numbers: Sequence[float]) -> list[float]:
    """Sums a few numbers over all ranks, up a tree and down again. Every rank must call it."""
    sums = torch.frombuffer(array("d", numbers), dtype=torch.float64)
    group = side_group()
    rank = group.rank()
    parent = (rank - 1) // FAN_OUT
    children = range(rank * FAN_OUT + 1, min((rank + 1) * FAN_OUT + 1, group.size()))
    parts = {child: torch.empty_like(sums) for child in children}
    finish([group.recv([part], child, NUMBERS) for child, part in parts.items()])
    for part in parts.values():
        sums += part
    if rank > 0:  # One buffer serves both ways, as the answer comes only after all is sent.
        finish([group.recv([sums], parent, NUMBERS), group.send([sums], parent, NUMBERS)])
    finish([group.send([sums], child, NUMBERS) for child in children])
    return sums.tolist()
