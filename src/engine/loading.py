"""From indices to batches on the device, with random draws that depend on the seed alone."""

import copy
import dataclasses
import hashlib
import random
import signal
import sys
from collections.abc import Callable, Generator, Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np
import numpy.random  # numpy would import it on first use, in every forked rank
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from muster.dist import signals


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """torch.manual_seed visits every kind of device, which takes longer than a small sample."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_all(*key: object, device: torch.device | None = None) -> None:
    """Every draw follows a call to this, so a checkpoint needs no generator's state."""
    seed = seed_of(*key)
    random.seed(seed)
    np.random.seed(seed >> 32)
    seed_torch(seed, device)


def read_samples(data: Any, indices: Sequence[int], *key: object) -> list[Any]:
    """Each sample's augmentation depends on `key` and its index, not on who reads it."""
    if type(data) in (TensorDataset, torch.Tensor, np.ndarray, list):
        seed_all(*key, indices[-1])  # These draw nothing, but collate may.
        return [data[index] for index in indices]
    samples = []
    for index in indices:
        seed_all(*key, index)
        samples.append(data[index])
    return samples


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        # Only a copy from pinned memory leaves the host free to run ahead.
        pin = batch.is_cpu and device.type == "cuda" and not batch.is_sparse
        return (batch.pin_memory() if pin else batch).to(device, non_blocking=True)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if hasattr(batch, "to"):
        return batch.to(device)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        vars(record).update(to_device(vars(batch), device))
        return record
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch


class _Fetcher(Dataset[Any]):
    def __init__(self, fetch: Callable[[Any], Any]) -> None:
        self.fetch = fetch

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.fetch(key)
        except Exception as error:
            if getattr(error, "plain", False):  # DataLoader would put a traceback in its text.
                return error
            raise


def load(
    fetch: Callable[[Any], Any], keys: Iterable[Any], workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """`fetch(key)` for each key in order, worked out ahead if there are workers."""
    if not workers:
        yield from map(fetch, keys)
        return
    loader = DataLoader(
        _Fetcher(fetch),
        batch_size=None,
        sampler=iter(keys),
        num_workers=workers,
        collate_fn=_as_is,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        multiprocessing_context="fork" if sys.platform == "linux" else None,
    )
    # SLURM and Ctrl-C signal the workers too, whose death would end the run before it saves.
    # They inherit this mask and keep it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        items: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        # Python's exit would send them SIGTERM, and then wait for ever.
        items._shutdown_workers()
        for worker in items._workers:
            worker.kill()


def _as_is(item: Any) -> Any:
    return item


def _start_worker(worker: int) -> None:
    signals.die_with_parent()
    # The engine divides the work. A dataset that took only "its worker's" part would lose the rest.
    torch.utils.data._utils.worker._worker_info = None
