"""Calls `set_epoch` and `set_step` on the parts of a training set that have them."""

import multiprocessing
import os
from multiprocessing.sharedctypes import Synchronized
from typing import Any

from torch import Tensor

from muster.engine.task import Shards

from .contents import all_datasets


class Listeners:
    def __init__(self, data: Any) -> None:
        self.of_step = _having("set_step", data)
        self.of_epoch = _having("set_epoch", data)
        self.epochs: list[int | None] = [None] * len(self.of_epoch)  # that each was last told
        self.process = os.getpid()

    def within(self, part: Any) -> list[int]:
        """Which of those with `set_epoch` belong to this part of the training set."""
        inside = set(map(id, _having("set_epoch", part)))
        return [number for number, one in enumerate(self.of_epoch) if id(one) in inside]

    def set_step(self, number: int) -> None:
        self.unshare()
        for listener in self.of_step:
            listener.set_step(number)

    def set_epoch(self, epoch: int, which: list[int] | None = None) -> None:
        """Tells only those that do not know yet, since it may take them long."""
        self.unshare()
        which = list(range(len(self.of_epoch))) if which is None else which
        if any(self.epochs[number] != epoch for number in which):
            for number in which:
                self.of_epoch[number].set_epoch(epoch)
                self.epochs[number] = epoch

    def unshare(self) -> None:
        """Gives a loader worker its own copy of an epoch that lies in shared memory.

        Hugging Face's and OpenCLIP's datasets keep it there. Workers read ahead, each as far as it
        likes, so they would overwrite each other's.
        """
        if self.process == os.getpid():
            return
        self.process = os.getpid()
        self.epochs = [None] * len(self.of_epoch)
        for listener in [*self.of_step, *self.of_epoch]:
            for owner in [listener, *_attributes(listener).values()]:
                _copy_shared_numbers(owner)


def _having(method: str, data: Any) -> list[Any]:
    """The innermost come first, so that a wrapper that passes the call on has the last word."""
    roots = [data]
    if isinstance(data, Shards):  # A plain iterable is its only shard.
        owners = [getattr(function, "__self__", None) for function in (data.read, data.decode)]
        roots = [*data.shards[:1], *owners]
    parts = {id(part): part for root in roots for part in all_datasets(root)}
    return [part for part in reversed(parts.values()) if hasattr(type(part), method)]


def _attributes(owner: Any) -> dict[str, Any]:
    return dict(getattr(owner, "__dict__", {}))


def _copy_shared_numbers(owner: Any) -> None:
    for name, value in _attributes(owner).items():
        if "epoch" not in name and "step" not in name:
            continue
        if isinstance(value, Tensor) and value.is_shared():
            setattr(owner, name, value.clone())
        elif isinstance(value, Synchronized):
            setattr(owner, name, multiprocessing.Value(type(value.get_obj()), value.value))
