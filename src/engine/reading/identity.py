"""What a checkpoint remembers of the training set, so that a resume can tell that it changed."""

import os
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster import dist
from muster.data.mixture import Mixture
from muster.engine.task import Shards
from muster.errors import InputError

from .contents import LONGEST_LIST, all_datasets
from .streams import as_shards, length_of

REMEDY = "Restore the data, or start a new run from these weights with train.init_from."
MOST_NAMED = 5
PROBE_BYTES = 4096
PROBES = 16_384  # over all of a stream's files, which may be too large to read at each start


class Identity:
    """A part of a checkpoint that is not loaded, but compared. Every rank must make one."""

    def __init__(self, data: Any) -> None:
        self.values = identify(data)
        dist.require_same("dataset length", {"training set": self.values["length"]})

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_unchanged(self.values, state)


def identify(data: Any) -> dict[str, Any]:
    """JSON values that tell the dataset from another. Every rank must call it."""
    identity: dict[str, Any] = {"length": length_of(data)}
    datasets = [data]
    if isinstance(data, Mixture):
        names = sorted(data.parts)  # Their order makes no difference to the run.
        identity["sources"] = {
            name: f"{len(data.parts[name])} samples and a share of {data.shares[name]}"
            for name in names
        }
        datasets = [data.parts[name] for name in names]
    shards = [
        [path, checksum]
        for dataset in datasets
        for inner in all_datasets(dataset)
        if hasattr(type(inner), "shard_checksums")
        for path, checksum in inner.shard_checksums()
    ]
    if not shards and (stream := as_shards(data)):
        shards = dist.broadcast_object(_stream_files(stream) if dist.is_main_process() else None)
    if shards:
        identity["shards"] = shards
    _require_same_on_ranks(identity)
    return identity


def _stream_files(data: Shards) -> list[list[str]]:
    """The files that are a stream's shards, or that a lone iterable keeps, with their checksums."""
    named = list(data.shards)
    if len(named) == 1:
        for value in getattr(named[0], "__dict__", {}).values():
            named += value[:LONGEST_LIST] if isinstance(value, list | tuple) else [value]
    paths = [str(one) for one in named if isinstance(one, str | Path) and os.path.isfile(one)]
    return [[path, _probe(path, max(PROBES // len(paths), 2))] for path in paths]


def _probe(path: str, probes: int) -> str:
    """The file's size, and a checksum of so many evenly spread pieces."""
    size = os.path.getsize(path)
    checksum = 0
    with suppress(OSError), open(path, "rb") as file:  # The reader will name what it cannot open.
        stride = max(size // min(probes, 256), PROBE_BYTES)
        for start in *range(0, size, stride), max(size - PROBE_BYTES, 0):
            checksum = zlib.crc32(os.pread(file.fileno(), PROBE_BYTES, start), checksum)
    return f"{size} {checksum:x}"


def _require_same_on_ranks(identity: dict[str, Any]) -> None:
    """Nodes that have their own copies of the files may have different ones."""
    shards = enumerate(identity.get("shards", []), 1)
    values = {f"shard {number}, {Path(path).name}": checksum for number, (path, checksum) in shards}
    dist.require_same("their training data", values | identity.get("sources", {}))


def require_unchanged(now: dict[str, Any], saved: dict[str, Any]) -> None:
    """Raises unless `now`, from `identify`, fits the loop's `saved` state."""
    if "shards" in saved and (change := _change_in_shards(saved["shards"], now.get("shards", []))):
        raise InputError(f"The training set has changed since the checkpoint. {change} {REMEDY}")
    old_sources = saved.get("sources", {})
    new_sources = now.get("sources", {})
    for name in old_sources | new_sources:
        old = old_sources.get(name, "no share")
        new = new_sources.get(name, "no share")
        if old != new:
            raise InputError(f"The mixture's part {name} had {old}, and now has {new}. {REMEDY}")
    if saved["length"] != now["length"]:
        raise InputError(
            f"The training set's length was {saved['length']} and is now {now['length']}. {REMEDY}"
        )


def _change_in_shards(old: list[list[str]], new: list[list[str]]) -> str:
    """Names the files at fault. Only their contents count, so they may be copied or renamed."""
    if [checksum for _, checksum in old] == [checksum for _, checksum in new]:
        return ""
    differing = _unmatched(new, old)
    names = {Path(path).name for path in differing}
    missing = [path for path in _unmatched(old, new) if Path(path).name not in names]
    moved = [path for (path, now), (_, then) in zip(new, old, strict=False) if now != then]
    findings = {"Changed or new": differing, "Missing": missing}
    if not differing and not missing:
        findings = {"In another order": moved}
    return " ".join(f"{what}: {_some(paths)}." for what, paths in findings.items() if paths)


def _unmatched(shards: list[list[str]], others: list[list[str]]) -> list[str]:
    """The paths of those `shards` whose content is not among the `others`."""
    spare = Counter(checksum for _, checksum in others)
    paths = []
    for path, checksum in shards:
        spare[checksum] -= 1
        if spare[checksum] < 0:
            paths.append(path)
    return paths


def _some(paths: list[str]) -> str:
    rest = len(paths) - MOST_NAMED
    return ", ".join(paths[:MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
