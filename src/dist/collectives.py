"""Calls that every rank must make. A bad argument raises on all ranks, and the group lives on."""

import operator
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as td

from . import wire
from .group import get_default_group, get_dist_info, get_rank, get_world_size, side_group
from .hub import name_ranks
from .identity import DistError
from .marks import long_work, waiting

T = TypeVar("T")
K = TypeVar("K")

_SLOTS = 59
_NOTHING = object()


def meet(call: str, problem: str = "", numbers: Sequence[float] = ()) -> list[float]:
    """Checks that all ranks make the same `call` and that none has a `problem`; sums `numbers`.

    Every collective starts with this one message of one size, so that different calls still
    pair up and can be told apart.
    """
    world_size = get_world_size()
    if world_size == 1:
        if problem:
            raise DistError(f"{call}: {problem}")
        return list(numbers)
    high, low = divmod(zlib.crc32(call.encode()), 1 << 16)
    message = array("d", [high, high**2, low, low**2, bool(problem), *numbers[:_SLOTS]])
    message.extend([0.0] * (_SLOTS - len(numbers)))
    with waiting(call.partition("(")[0], counted=True):
        side_group().allreduce([torch.frombuffer(message, dtype=torch.float64)]).wait()
        # Numbers are all equal just if they have no variance.
        alike = all(world_size * int(message[i + 1]) == int(message[i]) ** 2 for i in (0, 2))
        if not alike or message[4]:
            calls, problems = zip(*_all_gather((call, problem)), strict=True)
            if any(problems):
                raise DistError(f"{call.partition('(')[0]}: {_by_rank(problems)}")
            raise DistError(f"Ranks call different collectives: {_by_rank(calls)}")
        rest = array("d", numbers[_SLOTS:])
        if rest:
            side_group().allreduce([torch.frombuffer(rest, dtype=torch.float64)]).wait()
    return [*message[5 : 5 + len(numbers)], *rest]


def _by_rank(texts: Iterable[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        ranks.setdefault(text, []).append(rank)
    return "; ".join(f"{name_ranks(who)}: {text}" for text, who in ranks.items() if text)


def _all_gather(value: T) -> list[T]:
    packet, _ = wire.pack(value)
    if get_rank() > 0:
        wire.finish(wire.send_to_main(packet))
        return wire.unpack(wire.broadcast(None, 0))
    values = [value, *(wire.unpack(wire.receive(rank)) for rank in range(1, get_world_size()))]
    wire.broadcast(wire.pack(values)[0], 0)
    return values


def all_gather(value: T) -> list[T]:
    """Every rank's small `value`, on every rank."""
    meet("all_gather")
    with waiting("all_gather"):
        return _all_gather(value) if get_world_size() > 1 else [value]


def require_same(what: str, values: Mapping[str, Any]) -> None:
    """Raises unless all ranks give equal `values`, and names the keys and ranks that differ."""
    texts = {key: repr(value) for key, value in values.items()}
    digest = zlib.crc32(repr(sorted(texts.items())).encode())
    if len(set(all_gather(digest))) > 1:
        ranks = all_gather(texts)
        columns = {
            key: [r.get(key, "absent") for r in ranks] for key in sorted(set().union(*ranks))
        }
        lines = [f"{key} ({_by_rank(row)})" for key, row in columns.items() if len(set(row)) > 1]
        raise DistError(f"Ranks differ in {what}: {', '.join(lines[:10])}. Give all the same.")


def barrier(group: Any = None) -> None:
    """Returns once every rank of `group` has called it."""
    if group is None or group is get_default_group():
        meet("barrier")
    elif get_world_size(group) > 1:
        with waiting("barrier"):
            td.barrier(group)


@contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block, for as long as it takes, and then the others do. For downloads."""
    if get_rank() > 0:
        meet("main_first")
    with long_work("main_first"):
        yield
    if get_rank() == 0:
        meet("main_first")


def broadcast_object(obj: Any = None, src: int = 0) -> Any:
    """Rank `src`'s `obj` on every rank. Tensors in it arrive on the CPU."""
    rank, world_size = get_dist_info()
    packet, problem = None, "" if src in range(world_size) else f"there is no rank {src}"
    if rank == src and world_size > 1:
        try:
            packet, _ = wire.pack(obj)
        except Exception as error:
            problem = f"the object cannot be pickled: {error}"
    meet(f"broadcast_object(src={src})", problem)
    if world_size > 1:
        with waiting("broadcast_object"):
            packet = wire.broadcast(packet, src)
    return obj if rank == src or packet is None else wire.unpack(packet)


def reduce_dict(values: Mapping[K, Any], average: bool = True) -> dict[K, float]:
    """The mean or the sum over the ranks of each number, in float64, the same on every rank."""
    keys: list[K] = []
    numbers, problem, key = [], "", None
    try:
        keys = sorted(values.keys(), key=repr)
        for key in keys:
            value = values[key]
            # Multiplying refuses a string, which float() would parse.
            numbers.append(float(1.0 * (value.item() if hasattr(value, "item") else value)))
    except Exception as error:
        numbers, problem = [], f"needs a dict of single numbers; at key {key!r}: {error}"
    sums = meet(f"reduce_dict(keys={keys}, average={bool(average)})", problem, numbers)
    by_key, divisor = dict(zip(keys, sums, strict=True)), get_world_size() if average else 1
    return {key: by_key[key] / divisor for key in values}


def collect_results(
    part: Iterable[T], size: int, indices: Iterable[int] | None = None
) -> list[T] | None:
    """The `size` results of all ranks, in order, on rank 0; None on the others.

    `indices` gives each result's place. Without it, rank r holds results r, r + W, r + 2W...
    Padding is dropped either way. Tensors arrive on the CPU.
    """
    rank, world_size = get_dist_info()
    problem = ""
    with wire.gc_paused():
        try:
            size = operator.index(size)
            mine = _own_share(list(part), size, indices)
            try:
                packet, changed = wire.pack(mine)
            except Exception as error:
                raise DistError(f"a result cannot be pickled: {error}") from error
        except Exception as error:
            problem = str(error) or repr(error)
        meet(f"collect_results(size={size}, indices={indices is not None})", problem)

        results = None
        if rank > 0:
            with waiting("collect_results"):
                wire.finish(wire.send_to_main(packet))
        else:
            results = [_NOTHING] * size
            _place(results, *(wire.unpack(packet) if changed else mine))
            del packet
            for source in range(1, world_size):
                with waiting("collect_results"):
                    packet = wire.receive(source)
                try:
                    _place(results, *wire.unpack(packet))
                except Exception as error:
                    problem = f"rank {source}'s results cannot be unpickled: {error!r}"
            if indices is not None and not problem:
                missing = [index for index, result in enumerate(results) if result is _NOTHING]
                if missing:
                    problem = f"{len(missing)} of {size} results are missing, at {missing[:10]}"
        meet("collect_results", problem)
    return results  # type: ignore[return-value]


def _own_share(
    part: list[Any], size: int, indices: Iterable[int] | None
) -> tuple[list[Any], list[int] | slice]:
    """This rank's results without padding, and their places."""
    rank, world_size = get_dist_info()
    if size < 0:
        raise DistError(f"size is {size}")
    if indices is None:
        due = len(range(rank, size, world_size))
        if len(part) < due:
            raise DistError(f"it has {len(part)} results, but its share of size {size} is {due}")
        return part[:due], slice(rank, size, world_size)
    places = [operator.index(index) for index in indices]
    if len(places) != len(part):
        raise DistError(f"it has {len(part)} results but {len(places)} indices")
    if outside := [index for index in places if not 0 <= index < size]:
        raise DistError(f"the indices {outside[:10]} lie outside size {size}")
    return part, places


def _place(results: list[Any], part: list[Any], places: list[int] | slice) -> None:
    if isinstance(places, slice):
        results[places] = part
        return
    for index, result in zip(places, part, strict=True):
        if results[index] is _NOTHING:
            results[index] = result
