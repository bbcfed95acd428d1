"""Tensors that take no memory until their values are needed, and then only for the rows asked for.

Like a tensor on the meta device, a `Deferred` has a shape and no storage. Unlike that, it knows how
to get its values, so other people's code can do with it what it does with any tensor. A cast or a
copy stays deferred. Other operations read it, and a view or a write makes it whole for good.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from muster import dist
from muster.engine.parts import private

aten = torch.ops.aten
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

# Gives a range of a tensor's rows, or for None all of it, in memory that nothing else uses.
Source = Callable[[range | None], Tensor]

_watchers: list["Watcher"] = []


@dataclass
class Cell:
    """What a deferred tensor shares with its aliases, such as its `.data`."""

    source: Source | None
    value: Tensor | None = None  # in place of a source, once it is whole


class Deferred(Tensor):
    cell: Cell

    __torch_function__ = private.no_torch_function

    @staticmethod
    def __new__(cls, cell: Cell, like: Tensor, device: Any = "cpu") -> "Deferred":
        tensor = private.tensor_without_storage(cls, like, device)
        tensor.cell = cell
        for watcher in _watchers[-1:]:
            watcher.made.append(weakref.ref(tensor))
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return Deferred(args[0].cell, args[0], args[0].device)
        if func is aten.copy_.default:
            return _copy(*args[:2])
        if (result := _deferred_result(func, args, kwargs)) is not None:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot reshape a deferred tensor in place.")
        for tensor in private.viewed_or_written(func, args, kwargs):
            _make_whole(tensor)
        args, kwargs = private.map_only(Deferred, values_of, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        cell = value.cell if isinstance(value, Deferred) else Cell(None, value.detach())
        SET_DATA(self, Deferred(cell, value, value.device))
        self.cell = cell

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"


def _on_whole(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.detach().view(self.shape), name)(*args, **kwargs)

    return method


# These go to a tensor's memory without passing `__torch_dispatch__`.
for _name in ("numpy", "tolist", "data_ptr", "untyped_storage", "share_memory_", "__reduce_ex__"):
    setattr(Deferred, _name, _on_whole(_name))


def defer(source: Source, shape: Iterable[int], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """A tensor whose values `source` will give."""
    return Deferred(Cell(source), torch.empty(tuple(shape), dtype=dtype, device="meta"), device)


def source_of(tensor: Any) -> Source | None:
    """None unless it is a deferred tensor that still takes no memory."""
    return tensor.cell.source if isinstance(tensor, Deferred) else None


def read(tensor: Tensor, rows: range | None = None) -> Tensor:
    """Some rows of any tensor, or all, on the device on which they are found."""
    if source := source_of(tensor):
        return source(rows)
    value = tensor.cell.value if isinstance(tensor, Deferred) else tensor
    assert value is not None
    return cut(value.detach(), rows)


def values_of(tensor: Any) -> Any:
    """A real tensor in place of a deferred one. Anything else is returned as it is."""
    return read(tensor).to(tensor.device) if isinstance(tensor, Deferred) else tensor


def own_rows(length: int, rank: int | None = None) -> range:
    """A rank's part of so many rows, as FSDP divides them; by default, this rank's."""
    rank = dist.get_rank() if rank is None else rank
    most = -(-length // dist.get_world_size())
    return range(min(rank * most, length), min((rank + 1) * most, length))


def cut(tensor: Tensor, rows: range | None) -> Tensor:
    return tensor if rows is None else tensor[rows.start : rows.stop]


def computed(function: Callable[..., Tensor], *inputs: Source) -> Source:
    """A source that works out all of a tensor, whichever rows are asked for."""
    return lambda rows: cut(function(*(source(None).cpu() for source in inputs)), rows)


def _cast(source: Source, dtype: torch.dtype, rows: range | None) -> Tensor:
    return source(rows).to(dtype)


def _deferred_result(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a cast, a clone or a join of deferred tensors. None for anything else."""
    if func in (private.to_copy, aten.clone.default):
        tensor = args[0]
        source = source_of(tensor)
        moves = kwargs.get("device", tensor.device) != tensor.device
        layout = kwargs.get("memory_format", torch.preserve_format)
        if source and not moves and layout in (torch.preserve_format, torch.contiguous_format):
            dtype = kwargs.get("dtype", tensor.dtype)
            return defer(partial(_cast, source, dtype), tensor.shape, dtype, tensor.device)
    if func in (aten.cat.default, aten.stack.default):  # as transformers joins a layer's experts
        parts, *rest = args
        sources = [source for part in parts if (source := source_of(part))]
        if len(sources) == len(parts):
            like = func([torch.empty(p.shape, dtype=p.dtype, device="meta") for p in parts], *rest)
            source = computed(lambda *values: func(values, *rest), *sources)
            return defer(source, like.shape, like.dtype, parts[0].device)
    return None


def _copy(target: Tensor, origin: Tensor) -> Tensor:
    if isinstance(target, Deferred) and source_of(target):
        source = source_of(origin)
        if source and origin.shape == target.shape:
            target.cell.source = partial(_cast, source, target.dtype)
            return target
        target.cell.value = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        target.cell.source = None
    read(target).copy_(read(origin))
    return target


def _make_whole(tensor: Any) -> None:
    if source_of(tensor):
        tensor.cell.value = values_of(tensor)
        tensor.cell.source = None


def tags(tensor: Tensor) -> dict[str, Any]:
    """The attributes that its owner has given a tensor, as for weight decay."""
    own = ("cell", private.PARAMETER_MARK) if isinstance(tensor, Deferred) else ()
    return {key: value for key, value in vars(tensor).items() if key not in own}


def realize(tensor: Tensor) -> None:
    """Turns a deferred tensor into an ordinary one, for all that refer to it."""
    if not isinstance(tensor, Deferred):
        return
    _make_whole(tensor)
    real = read(tensor)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(tags(tensor))
    private.hand_over_hooks(tensor, real)
    # One that a view or a graph refers to cannot be swapped. It passes all on to its values.
    with suppress(RuntimeError):
        torch.utils.swap_tensors(tensor, real)


class Watcher(TorchFunctionMode):
    """Notes the deferred tensors that other people's code makes."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[Deferred]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `real.data = deferred` passes no `__torch_dispatch__`, and would take its lack of storage.
        if func == SET_DATA and isinstance(args[1], Deferred) and not isinstance(args[0], Deferred):
            args = args[0], args[1].detach().view(args[1].shape)
        return func(*args, **(kwargs or {}))

    def realize_all(self, but: Iterable[Tensor] = ()) -> None:
        """Realizes those that are still in use, in the order in which they were made."""
        spared = set(map(id, but))
        if any(one() is not None and id(one()) not in spared for one in self.made):
            gc.collect()  # A model that was thrown away may be in a reference cycle.
        alive = [tensor for one in self.made if (tensor := one()) is not None]
        self.made.clear()  # A tensor with a weak reference cannot be swapped.
        for tensor in alive:
            if id(tensor) not in spared:
                realize(tensor)


@contextmanager
def watching() -> Iterator[Watcher]:
    """The context in which deferred tensors may be handed to other people's code."""
    _watchers.append(watcher := Watcher())
    try:
        with watcher:
            yield watcher
    finally:
        _watchers.pop()
