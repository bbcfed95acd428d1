"""Writes frozen and final weights, a tensor at a time.

A small model gets one file, such as model.safetensors. A large one in shards gets several, written
by different ranks, and model.safetensors.index.json, as on the Hugging Face Hub.
"""

import base64
import math
import secrets
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch.distributed as td
from torch import Tensor

from muster import dist
from muster.engine.lazy.deferred import own_rows
from muster.engine.parts.layout import is_shard
from muster.runs.files import read_json, replacing, write_json
from muster.runs.folder import RunFolder

from .streaming import as_bytes, copy_file, in_file_order, size_of, write_tensors
from .tensorfile import beside, is_storable, to_bytes

LARGEST_FILE = 10**9  # bytes of a model in shards, beyond which several ranks write it
LARGEST_HEADER = 1 << 20  # bytes of further state; more goes into a file of its own
PARTS = "weights-*-of-*.safetensors"

Tensors = dict[str, Tensor]


def index_for(path: Path) -> Path:
    return path.with_name(f"{path.name}.index.json")


def stored_form(path: Path) -> Path:
    """The weights file at `path`, or the index that stands in its place."""
    return index_for(path) if index_for(path).exists() else path


def frozen_source(run: RunFolder) -> Path:
    """Frozen parameters are kept once: on their own at first, then in the final weights."""
    return run.frozen if stored_form(run.frozen).exists() else run.weights


def save_weights(path: Path, state: Mapping[str, Any], **further: Any) -> None:
    """Writes a state dict, and `further` fields of `Weights`. Every rank must call it."""
    if "parameters" in further:
        further["parameters"] = {name: _gather(p, 0) for name, p in further["parameters"].items()}
    main = dist.is_main_process()
    tensors = {name: value for name, value in state.items() if is_storable(value)}
    # The rest goes into the header, to leave the file's keys exactly the model's.
    others = {name: value for name, value in state.items() if name not in tensors}
    metadata = _metadata(path, to_bytes({"others": others, **further})) if main else {}

    files = _divide(tensors)
    in_parts = len(files) > 1
    paths = [path]
    if in_parts:  # New names, so that the old weights stay whole until the index is replaced.
        token = dist.broadcast_object(secrets.token_hex(4))
        names = [f"weights-{token}-{n + 1:05d}-of-{len(files):05d}" for n in range(len(files))]
        paths = [path.with_name(f"{name}.safetensors") for name in names]
    rank = dist.get_rank()
    values = _own_values(files)
    if rank < len(files):
        with replacing(paths[rank]) as draft:
            write_tensors(
                draft, files[rank], {"format": "pt"} | ({} if in_parts else metadata), values
            )
    else:
        list(values)  # It has none, but the others need its rows.
    dist.barrier()

    if main and in_parts:
        write_index(path, dict(zip(paths, files, strict=True)), metadata)
    if main:
        (path if in_parts else index_for(path)).unlink(missing_ok=True)
        _remove_unlisted(path.parent)


def write_index(path: Path, files: dict[Path, Tensors], metadata: Mapping[str, str]) -> None:
    """Writes the index that stands for the weights file `path`, and says where each tensor is."""
    places = {name: file.name for file, tensors in files.items() for name in tensors}
    total = sum(size_of(tensor) for tensors in files.values() for tensor in tensors.values())
    index = {"metadata": {"total_size": total, **metadata}, "weight_map": places}
    write_json(index_for(path), index)


def _metadata(path: Path, further: bytes) -> dict[str, str]:
    if len(further) > LARGEST_HEADER:
        with replacing(beside(path)) as draft:
            draft.write_bytes(further)
        further = b""
    return {"muster.state": base64.b64encode(further).decode()}


def _divide(tensors: Tensors) -> list[Tensors]:
    """The tensors of each rank that writes a file. Rank 0 has those that are not in shards."""
    sharded = {name: tensor for name, tensor in tensors.items() if is_shard(tensor)}
    total = sum(map(size_of, sharded.values()))
    count = max(min(math.ceil(total / LARGEST_FILE), dist.get_world_size(), len(sharded)), 1)
    files: list[Tensors] = [{} for _ in range(count)]
    sizes = [0] * count
    for name, tensor in sharded.items():
        emptiest = sizes.index(min(sizes))
        files[emptiest][name] = tensor
        sizes[emptiest] += size_of(tensor)
    files[0] |= {name: tensor for name, tensor in tensors.items() if name not in sharded}
    return [in_file_order(file) for file in files]


def _own_values(files: list[Tensors]) -> Iterator[Tensor]:
    """The whole tensors of this rank's file, one after another. Every rank must exhaust it."""
    rank = dist.get_rank()
    in_turn = [[t for t in file.values() if is_shard(t)] for file in files]
    # In a round each writer gets one tensor, so that all write at the same time.
    rounds = zip_longest(*in_turn)
    for tensor in files[rank].values() if rank < len(files) else ():
        yield _gather_round(next(rounds)) if is_shard(tensor) else tensor
    for tensors in rounds:
        _gather_round(tensors)


def _gather_round(tensors: tuple[Tensor | None, ...]) -> Any:
    """Sends each tensor to the rank of its place. Returns this rank's."""
    own = None
    for writer, tensor in enumerate(tensors):
        if tensor is not None and (whole := _gather(tensor, writer)) is not None:
            own = whole
    return own


def _gather(tensor: Any, writer: int) -> Tensor | None:
    """The whole tensor in host memory on rank `writer`, and None on the others."""
    rank, world_size = dist.get_dist_info()
    if not is_shard(tensor):
        return tensor
    if not tensor.placements[0].is_shard(0):  # A hook has computed it from shards.
        with dist.waiting("the all-gather of the model"):
            whole = tensor.detach().full_tensor()
        return whole.cpu() if rank == writer else None
    own = as_bytes(tensor.detach().to_local().contiguous())
    row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
    # Unlike `gather`, this takes shards of different sizes.
    sent = [0] * world_size
    sent[writer] = len(own)
    received = [0] * world_size
    if rank == writer:
        received = [len(own_rows(len(tensor), other)) * row_bytes for other in range(world_size)]
    whole = own.new_empty(sum(received))
    with dist.waiting("gathering weights"):
        td.all_to_all_single(whole, own, received, sent)
    return whole.cpu().view(tensor.dtype).view(tensor.shape) if rank == writer else None


def _parts_of(index: Path) -> set[str]:
    return set(read_json(index).get("weight_map", {}).values())


def _remove_unlisted(folder: Path) -> None:
    """Removes the parts of earlier weights, and those that a killed save has left."""
    listed = {name for index in folder.glob("*.index.json") for name in _parts_of(index)}
    for part in folder.glob(PARTS):
        if part.name not in listed:
            part.unlink()


def remove_weights(path: Path) -> None:
    """Removes a weights file, in either form."""
    for file in (path, index_for(path), beside(path)):
        file.unlink(missing_ok=True)
    _remove_unlisted(path.parent)


def rename_weights(old: Path, new: Path) -> None:
    """Gives a weights file, in either form, another name in its folder."""
    if beside(old).exists():
        copy_file(beside(old), beside(new))
    if index_for(old).exists():
        index_for(old).rename(index_for(new))
    else:
        old.rename(new)


def copy_weights(old: Path, new: Path) -> None:
    """Copies a weights file, in either form, into another folder. There may be none."""
    copies = {old.with_name(name): new.with_name(name) for name in _parts_of(index_for(old))}
    copies |= {beside(old): beside(new), old: new, index_for(old): index_for(new)}
    for original, copy in copies.items():
        if original.exists():
            with replacing(copy) as draft:
                copy_file(original, draft)
