"""Calls that every rank must make. A bad argument raises on all ranks, and the group lives on."""

import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as td

from . import wire
from .garbage import gc_paused
from .group import get_default_group, get_dist_info, get_rank, get_world_size
from .identity import DistError
from .monitor.hub import name_ranks
from .monitor.marks import long_work, waiting
from .torch_private import raise_if_refused

T = TypeVar("T")
K = TypeVar("K")
Part = tuple[list[Any], list[int] | slice]  # a rank's results, and their places

_SLOTS = 62
_NOTHING = object()


def all_reduce_numbers(call: str, problem: str = "", numbers: Sequence[float] = ()) -> list[float]:
    """Sums `numbers` over the ranks. Every rank must call it.

    Raises unless all make the same `call` and none has a `problem`. Every collective starts with
    this one message of one size, so that different calls still pair up and can be told apart.
    """
    world_size = get_world_size()
    if world_size == 1:
        if problem:
            raise DistError(f"{call}: {problem}")
        return list(numbers)
    raise_if_refused()
    name = call.partition("(")[0]
    digest = zlib.crc32(call.encode())
    first = numbers[:_SLOTS]
    rest = numbers[_SLOTS:]
    padding = [0.0] * (_SLOTS - len(first))
    with waiting(name, counted=True):
        digests, problems, *sums = wire.all_reduce([digest, bool(problem), *first, *padding])
        if problems:
            raise DistError(f"{name}: {_by_rank(_gather(problem))}")
        if digests != world_size * digest:
            raise DistError(f"Ranks call different collectives: {_by_rank(_gather(call))}")
        return sums[: len(first)] + (wire.all_reduce(rest) if rest else [])


def _by_rank(texts: Iterable[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        ranks.setdefault(text, []).append(rank)
    return "; ".join(f"{name_ranks(who)}: {text}" for text, who in ranks.items() if text)


def _try_to_pack(value: Any) -> tuple[wire.Packet, str]:
    """The packet, or the problem to bring to `all_reduce_numbers`."""
    try:
        return wire.pack(value)[0], ""
    except Exception as error:
        return [], f"the object cannot be pickled: {error}"


def _gather(value: T) -> list[T]:
    if get_rank() > 0:
        wire.finish(wire.send_to_main(wire.pack(value)[0]))
        return wire.unpack(wire.broadcast(None, 0))
    values = [value, *(wire.unpack(wire.receive(rank)) for rank in range(1, get_world_size()))]
    wire.broadcast(wire.pack(values)[0], 0)
    return values


def all_gather(value: T) -> list[T]:
    """A list of all ranks' small `value`s, in rank order. Every rank must call it."""
    if get_world_size() == 1:
        return [value]
    all_reduce_numbers("all_gather", _try_to_pack(value)[1])
    with waiting("all_gather"):
        return _gather(value)


def require_same(what: str, values: Mapping[str, Any]) -> None:
    """Raises unless all ranks give equal `values`. Every rank must call it.

    The message names the keys and the ranks that differ.
    """
    texts = {key: repr(value) for key, value in values.items()}
    digest = zlib.crc32(repr(sorted(texts.items())).encode())
    if len(set(all_gather(digest))) == 1:
        return
    ranks = all_gather(texts)
    differences = []
    for key in sorted(set().union(*ranks)):
        by_rank = [theirs.get(key, "absent") for theirs in ranks]
        if len(set(by_rank)) > 1:
            differences.append(f"{key} ({_by_rank(by_rank)})")
    raise DistError(f"Ranks differ in {what}: {', '.join(differences[:10])}. Give all the same.")


def barrier(group: Any = None) -> None:
    """Waits for the other ranks. Every rank of `group` must call it."""
    if group is None or group is get_default_group():
        all_reduce_numbers("barrier")
    elif get_world_size(group) > 1:
        with waiting("barrier"):
            td.barrier(group)


@contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block, and then the others do. Every rank must call it.

    Rank 0 may take as long as it needs, as for a download.
    """
    if get_rank() > 0:
        all_reduce_numbers("main_first")
    with long_work("main_first"):
        yield
    if get_rank() == 0:
        all_reduce_numbers("main_first")


def broadcast_object(obj: Any = None, src: int = 0) -> Any:
    """Returns rank `src`'s `obj`. Tensors in it arrive on the CPU. Every rank must call it."""
    rank, world_size = get_dist_info()
    packet = None
    problem = ""
    if rank == src and world_size > 1:
        packet, problem = _try_to_pack(obj)
    if src not in range(world_size):
        problem = f"there is no rank {src}"
    all_reduce_numbers(f"broadcast_object(src={src})", problem)
    if world_size == 1:
        return obj
    with waiting("broadcast_object"):
        packet = wire.broadcast(packet, src)
    return obj if rank == src else wire.unpack(packet)


def reduce_dict(values: Mapping[K, Any], average: bool = True) -> dict[K, float]:
    """The mean or the sum over the ranks of each number, in float64. Every rank must call it."""
    keys: list[K] = []
    numbers = []
    problem = ""
    key = None
    try:
        keys = sorted(values.keys(), key=repr)
        for key in keys:
            value = values[key]
            # Multiplying refuses a string, which float() would parse.
            numbers.append(float(1.0 * (value.item() if hasattr(value, "item") else value)))
    except Exception as error:
        numbers = []
        problem = f"needs a dict of single numbers; at key {key!r}: {error}"
    sums = all_reduce_numbers(
        f"reduce_dict(keys={keys}, average={bool(average)})", problem, numbers
    )
    by_key = dict(zip(keys, sums, strict=True))
    divisor = get_world_size() if average else 1
    return {key: by_key[key] / divisor for key in values}


def collect_results(
    part: Iterable[T], size: int, indices: Iterable[int] | None = None
) -> list[T] | None:
    """Gathers all ranks' `size` results, in order, on rank 0. Every rank must call it.

    The others get None. `indices` gives each result's place. Without it, rank r holds results r, r
    + W, r + 2W... Padding is dropped either way. Tensors arrive on the CPU.
    """
    results = None
    problem = ""
    with gc_paused():
        try:
            size = operator.index(size)
            own = _with_places(list(part), size, indices)
            packet, changed = wire.pack(own)
        except DistError as error:
            problem = str(error)
        except Exception as error:
            problem = f"the results cannot be listed and pickled: {error!r}"
        all_reduce_numbers(f"collect_results(size={size}, indices={indices is not None})", problem)

        if get_rank() == 0:
            if changed:  # Copied, since the packet points into the caller's tensors.
                own = wire.unpack([memoryview(bytearray(buffer)) for buffer in packet])
            del packet
            results, problem = _receive_parts(own, size)
        else:
            with waiting("collect_results"):
                wire.finish(wire.send_to_main(packet))
        all_reduce_numbers("collect_results", problem)
    return results


def _with_places(part: list[Any], size: int, indices: Iterable[int] | None) -> Part:
    rank, world_size = get_dist_info()
    if size < 0:
        raise DistError(f"size is {size}")
    if indices is None:
        due = len(range(rank, size, world_size))
        if len(part) < due:
            raise DistError(f"it has {len(part)} results, but its part of size {size} is {due}")
        return part[:due], slice(rank, size, world_size)
    places = [operator.index(index) for index in indices]
    if len(places) != len(part):
        raise DistError(f"it has {len(part)} results but {len(places)} indices")
    if outside := [index for index in places if not 0 <= index < size]:
        raise DistError(f"the indices {outside[:10]} lie outside size {size}")
    return part, places


def _receive_parts(own: Part, size: int) -> tuple[list[Any], str]:
    """The results, and any problem with them. Every rank is heard out, so that none hangs."""
    results = [_NOTHING] * size
    problem = ""
    _place(results, *own)
    for source in range(1, get_world_size()):
        with waiting("collect_results"):
            packet = wire.receive(source)
        try:
            _place(results, *wire.unpack(packet))
        except Exception as error:
            problem = f"rank {source}'s results cannot be unpickled: {error!r}"
    if not isinstance(own[1], slice) and not problem:
        missing = [index for index, result in enumerate(results) if result is _NOTHING]
        if missing:
            problem = f"{len(missing)} of {size} results are missing, at {missing[:10]}"
    return results, problem


def _place(results: list[Any], part: list[Any], places: list[int] | slice) -> None:
    if isinstance(places, slice):
        results[places] = part
        return
    for index, result in zip(places, part, strict=True):
        if results[index] is _NOTHING:
            results[index] = result
