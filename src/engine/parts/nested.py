"""Visits and copies what lies in nested containers, such as a state dict or a batch.

torch's pytree would take a subclass of dict, such as a tokenizer's output, for one value.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

CONTAINERS = Mapping | list | tuple | deque


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`value` and all that is inside it, each with its path, such as `state/0/step`."""
    yield path, value
    if isinstance(value, CONTAINERS):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from walk(item, f"{path}/{key}" if path else str(key))


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`walk`, less the containers."""
    return (pair for pair in walk(value, path) if not isinstance(pair[1], CONTAINERS))


def map_movable(change: Callable[[Any], Any], batch: Any) -> Any:
    """A copy of `batch`, changed in each part that has a `to`, as tensors do."""
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        for key, value in batch.items():
            changed[key] = map_movable(change, value)
        return changed
    if hasattr(batch, "to"):
        return change(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for name in getattr(batch, "__dict__", None) or [f.name for f in dataclasses.fields(batch)]:
            object.__setattr__(record, name, map_movable(change, getattr(batch, name)))
        return record
    if isinstance(batch, list | tuple):
        items = [map_movable(change, item) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch
