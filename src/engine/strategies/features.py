"""An all-gather of named tensors, of which each rank has its own number of rows."""

import math
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor

from muster import dist
from muster.errors import InputError

Features = dict[str, Tensor]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and type of a row


class RowGatherer:
    """Remembers the ranks' layouts, which seldom change from step to step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.own: Any = None  # what this rank last told the others
        self.layout: Layout = {}
        self.with_gradient: list[str] = []  # the tensors that need a gradient on some rank

    def __call__(self, parts: list[Features]) -> Features:
        """Joins the rows of all ranks' `parts`, in order. A rank with none must call it too."""
        layouts = [
            {name: (tuple(v.shape[1:]), v.dtype) for name, v in one.items()} for one in parts
        ]
        needs = {name for part in parts for name, value in part.items() if value.requires_grad}
        rank, world_size = dist.get_dist_info()
        rows = [0] * world_size
        rows[rank] = sum(len(value) for part in parts for value in list(part.values())[:1])
        has_changed = self.own != (layouts, needs)
        changes, *counts = dist.all_reduce_numbers(
            "the all-gather of features", numbers=[has_changed, *rows]
        )
        if changes:
            self.own = layouts, needs
            by_rank = dist.all_gather(self.own)
            self.layout = _common([layout for theirs, _ in by_rank for layout in theirs])
            needed = set().union(*(theirs for _, theirs in by_rank))
            self.with_gradient = [name for name in self.layout if name in needed]
        return _all_gather_rows(parts, self.layout, list(map(int, counts)), self.device)


def _all_gather_rows(
    parts: list[Features], layout: Layout, rows_by_rank: list[int], device: torch.device
) -> Features:
    # As bytes, tensors of any type travel in one message. Shorter parts are padded.
    widths = [math.prod(shape) * dtype.itemsize for shape, dtype in layout.values()]
    own = torch.empty(max(rows_by_rank), sum(widths), dtype=torch.uint8, device=device)
    for name, columns in zip(layout, own.split(widths, 1) if widths else [], strict=True):
        if parts:
            rows = torch.cat([part[name].detach().to(device) for part in parts])
            columns[: len(rows)] = rows.flatten().view(torch.uint8).view(len(rows), -1)
    received = [own]
    if len(rows_by_rank) > 1:
        received = [torch.empty_like(own) for _ in rows_by_rank]
        with dist.waiting("the all-gather of features"):
            td.all_gather(received, own)

    joined: Features = {}
    start = 0
    for (name, (shape, dtype)), width in zip(layout.items(), widths, strict=True):
        pairs = zip(received, rows_by_rank, strict=True)
        columns = torch.cat([part[:count, start : start + width] for part, count in pairs])
        joined[name] = columns.flatten().view(dtype).view(len(columns), *shape)
        start += width
    return joined


def _common(layouts: list[Layout]) -> Layout:
    """The one layout that all micro-batches must have."""
    first = layouts[0]
    for other in layouts:
        for name in first.keys() | other.keys():
            if first.get(name) != other.get(name):
                raise InputError(
                    f"A row of the feature {name} is {_describe(first.get(name))} in one "
                    f"micro-batch, and {_describe(other.get(name))} in another. Give all the "
                    "same, padded to a fixed size, or start its name with _ to keep it on its rank."
                )
    return first


def _describe(row: Any) -> str:
    return "missing" if row is None else f"{row[1]} of shape {row[0]}"
