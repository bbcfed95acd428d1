"""Short digests of tensors' contents, computed where the tensors lie."""

import functools
import hashlib
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from muster import dist
from muster.engine.lazy.deferred import Deferred, own_rows, read
from muster.engine.parts.layout import is_shard

K = TypeVar("K")

COLUMNS = 1021  # a prime, so that moving whole rows of a matrix shows
CHUNK = 1 << 17  # words; small enough for a CPU's cache


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Random numbers that never change, since checkpoints keep fingerprints."""
    noise = bytearray(hashlib.shake_128(b"muster").digest(8 * CHUNK))
    return torch.frombuffer(noise, dtype=torch.int64).to(device)


def _words(tensor: Any, offset: int = 0) -> Tensor:
    """This rank's part as 32-bit words. It lies `offset` bytes into a larger tensor."""
    local = tensor.to_local() if is_shard(tensor) else read(tensor)
    if local.layout != torch.strided:
        local = local.to_sparse().coalesce().values()
    octets = local.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
    if offset % 4 or len(octets) % 4 or octets.storage_offset() % 4:
        before = octets.new_zeros(offset % 4)
        after = octets.new_zeros(-(offset + len(octets)) % 4)
        octets = torch.cat([before, octets, after])
    return octets.view(torch.int32) if len(octets) else octets.int()


def fingerprints(tensors: Mapping[K, Tensor]) -> dict[K, str]:
    """A quick digest of each tensor, or of this rank's shard of it, that is never stored.

    The words are summed in columns, in one pass. It waits for the device once.
    """
    by_device: dict[torch.device, dict[K, Tensor]] = {}
    for key, tensor in tensors.items():
        words = _words(tensor)
        whole = len(words) - len(words) % COLUMNS
        if whole:
            sums = words[:whole].view(-1, COLUMNS).sum(0, dtype=torch.int32)
            words = torch.cat([sums, words[whole:]])
        by_device.setdefault(words.device, {})[key] = words
        dist.advance()
    found = {}
    for own in by_device.values():
        parts = torch.cat(list(own.values())).cpu().split(list(map(len, own.values())))
        for key, part in zip(own, parts, strict=True):
            found[key] = _digest(tensors[key], [zlib.crc32(part.numpy().data)])
    return {key: found[key] for key in tensors}


def _chunk_sums(tensor: Any, offset: int = 0) -> Tensor:
    """Each 32-bit word times its own factor, summed exactly. Any change shows, a swap too.

    `offset` says how many bytes into a larger tensor this one lies. The sums of its parts add up.
    """
    words = _words(tensor, offset)
    factors = _factors(words.device)
    products = torch.empty_like(factors[: len(words)])  # Fresh memory is slow to touch.
    start = offset // 4 % CHUNK
    sums = []
    for chunk in words.tensor_split(list(range(CHUNK - start, len(words), CHUNK))):
        size = len(chunk)
        sums.append(products[:size].copy_(chunk).mul_(factors[start : start + size]).sum())
        start = 0
    dist.advance()
    return torch.stack(sums)


def _digest(tensor: Tensor, sums: list[int]) -> str:
    content = repr((tuple(tensor.shape), tensor.dtype, sums))
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def lasting_fingerprints(tensors: Mapping[K, Tensor]) -> dict[K, str]:
    """A digest of each tensor, as checkpoints store it."""
    sums = {key: _chunk_sums(tensor) for key, tensor in tensors.items()}
    return {key: _digest(tensor, sums[key].tolist()) for key, tensor in tensors.items()}


def joint_fingerprints(tensors: Mapping[str, Any]) -> dict[str, str]:
    """The `lasting_fingerprints` of whole tensors, on any number of ranks. Every rank must call it.

    Of a sharded or deferred one, each rank looks only at its own rows. Of others, rank 0's count.
    """
    own = {}
    for name, tensor in tensors.items():
        is_sharded = is_shard(tensor)
        if tensor.ndim and tensor.numel() and (is_sharded or isinstance(tensor, Deferred)):
            rows = own_rows(len(tensor))
            part = tensor if is_sharded else read(tensor, rows)
            offset = rows.start * (tensor.numel() // len(tensor)) * tensor.dtype.itemsize
            if rows:
                own[name] = offset // 4 // CHUNK, _chunk_sums(part, offset).tolist()
        else:
            whole = tensor if is_sharded else read(tensor)
            if dist.is_main_process():
                own[name] = 0, _chunk_sums(whole).tolist()
    totals: dict[str, dict[int, int]] = {name: {} for name in tensors}
    for theirs in dist.all_gather(own):
        for name, (first, sums) in theirs.items():
            for chunk, value in enumerate(sums, first):
                total = totals[name].get(chunk, 0) + value
                totals[name][chunk] = (total + (1 << 63)) % (1 << 64) - (1 << 63)  # as in int64
    return {name: _digest(tensor, list(totals[name].values())) for name, tensor in tensors.items()}


def digests(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with each tensor replaced by its fingerprint, so that they can be compared."""
    tensors = {path: value for path, value in values.items() if isinstance(value, Tensor)}
    others = {
        path: value.tobytes() if hasattr(value, "tobytes") else repr(value)
        for path, value in values.items()
        if path not in tensors
    }
    found = others | fingerprints(tensors)
    return {path: found[path] for path in values}
