"""Parameters whose rows are divided among the ranks."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from muster import dist
from muster.engine.lazy.deferred import own_rows, read
from muster.engine.parts import private

Places = list[tuple[nn.Module, str]]  # where a model has one parameter; several if it is tied

ALIGNMENT = 16  # bytes of the widest type


def has_rows(tensor: Tensor) -> bool:
    """A scalar has none, nor has a tensor of no elements. Every rank keeps all of such a one."""
    return bool(tensor.ndim and tensor.numel())


def shard_of(tensor: Tensor, device: torch.device) -> Tensor:
    """Reads this rank's rows of a whole or deferred tensor."""
    if not has_rows(tensor):
        return read(tensor).to(device)
    rows = read(tensor, own_rows(len(tensor)))
    rows = rows.to(device, copy=True, memory_format=torch.contiguous_format)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=tensor.shape, stride=stride)


@torch.no_grad()
def gathered(shards: list[Any], rounding: torch.dtype | None = None) -> list[Tensor]:
    """Whole copies, from one all-gather. Every rank must call it.

    `rounding` is the type of autocast, in which the matrices are then sent.
    """
    if not all(isinstance(shard, DTensor) for shard in shards):
        return [shard.clone() for shard in shards]
    world_size = dist.get_world_size()
    parts = [_rounded(shard.to_local(), rounding) for shard in shards]
    shapes = [(-(-len(shard) // world_size), *shard.shape[1:]) for shard in shards]
    sizes = [math.prod(shape) * part.itemsize for shape, part in zip(shapes, parts, strict=True)]
    widths = [size + -size % ALIGNMENT for size in sizes]
    received = parts[0].new_empty((world_size, sum(widths)), dtype=torch.uint8)
    places = [
        columns[:, :size].view(part.dtype).unflatten(1, shape)
        for columns, size, part, shape in zip(
            received.split(widths, 1), sizes, parts, shapes, strict=True
        )
    ]
    rank = dist.get_rank()
    for place, part in zip(places, parts, strict=True):
        place[rank, : len(part)] = part
    td.all_gather(list(received), received[rank])
    return [
        place.to(shard.dtype).contiguous().flatten(0, 1)[: len(shard)].detach()
        for place, shard in zip(places, shards, strict=True)
    ]


def _rounded(part: Tensor, rounding: torch.dtype | None) -> Tensor:
    is_matrix = part.ndim > 1 and part.dtype == torch.float32
    return part.to(rounding) if rounding and is_matrix else part


@torch.no_grad()
def has_rows_of(copy: Tensor, shard: DTensor, rounding: torch.dtype | None = None) -> bool:
    """Whether a gathered copy, which may be of a narrower type, still has this rank's rows."""
    rows = read(copy, own_rows(len(copy)))
    own = _rounded(shard.to_local(), rounding).to(copy.dtype)
    return torch.allclose(rows, own, 0, 0, equal_nan=True)


def independent(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """The blocks that share no parameter with the rest. The others are sharded with the root."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    overall = uses(model)
    paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return [
        block
        for block in blocks
        if all(paths[block] * n == overall[p] for p, n in uses(block).items())
    ]


def places_of(model: nn.Module) -> dict[str, Places]:
    """By each parameter's name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    places: dict[str, Places] = {name: [] for name in names.values()}
    for module in model.modules():
        for attribute, parameter in private.own_parameters(module).items():
            if parameter is not None:
                places[names[parameter]].append((module, attribute))
    return places


def replace(places: Places, parameter: nn.Parameter) -> None:
    for module, attribute in places:
        setattr(module, attribute, parameter)


def patch_dtensor() -> None:
    """Makes `x.data = value` and `x.item()` do what they do to a whole tensor, in this process.

    torch's sharded tensors get these two habits of ordinary code wrong, with no error.
    """
    DTensor.data = property(Tensor.data.__get__, _assign)  # type: ignore[assignment, attr-defined]
    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, _of_whole(getattr(Tensor, name)))


def _assign(shard: DTensor, value: Tensor) -> None:
    """torch would ignore it. MoCo's teacher and many optimizers are written so."""
    shard.detach().copy_(value)


def _of_whole(read: Callable[[Tensor], Any]) -> Callable[[DTensor], Any]:
    """torch would give the norm or the sum of this rank's rows. Every rank must read the number."""
    return lambda tensor: read(tensor.full_tensor().detach())
