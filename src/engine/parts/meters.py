"""Small things to count with."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


class LossMeter:
    """The mean of the last `maxlen` values; 0 while there are none."""

    def __init__(self, maxlen: int = 100) -> None:
        self.values: deque[float] = deque(maxlen=maxlen)

    def update(self, value: Any) -> None:
        # A kept tensor would keep its graph alive.
        self.values.append(float(value.item() if hasattr(value, "item") else value))

    @property
    def val(self) -> float:
        return sum(self.values) / max(len(self.values), 1)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return str(self.val)


def count_parameters(model: nn.Module) -> int:
    """How many numbers training may change."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
