"""Finding the checkpoint to continue from, checking it and reading it."""

import logging
import re
import shutil
import time
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from muster import dist
from muster.engine.lazy.deferred import read, values_of
from muster.engine.parts.layout import Layout
from muster.runs.files import RunError, read_json, replacing, writing
from muster.runs.folder import RunFolder, check_format, published

from .broadcasting import broadcast_deferred
from .saving import copy_weights, frozen_source
from .streaming import copy_file, index_of, joined
from .tensorfile import decode
from .upgrade import upgrade

log = logging.getLogger(__name__)

FORMAT = 1

WEIGHT = re.compile(r"(model|parameters|averaged|ema)/[^/]+")  # the key of one in a checkpoint
PARAMETERS_STATE = re.compile(r"(?:ema|optimizer/state|more_optimizers/\d+/state)/([^/]+)")


def checksum(file: Path) -> int:
    """The file's CRC-32."""
    crc = 0
    with dist.watched(f"reading {file}"), file.open("rb") as stream:
        while chunk := stream.read(4 << 20):
            crc = zlib.crc32(chunk, crc)
            dist.advance()
    return crc


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def damage(self, only: Collection[str] | None = None) -> str | None:
        """What is wrong with it, or with `only` some of its files, if anything."""
        try:
            manifest = read_json(self.path / "manifest.json")
        except RunError as error:
            return str(error)
        check_format(manifest, self.path, FORMAT)
        if "state.json" not in manifest.get("checksums", {}):
            return "its manifest is missing or incomplete"
        for name, expected in manifest["checksums"].items():
            if only is not None and name not in only:
                continue
            if not (self.path / name).is_file() or checksum(self.path / name) != expected:
                return f"{name} is missing or does not match its checksum"
        return None

    def joint_damage(self, layout: Layout) -> str | None:
        """`damage`, as the ranks that will read it find it. Every rank must call it."""
        rank, world_size = dist.get_dist_info()
        if not layout.is_sharded:
            return dist.broadcast_object(self.damage() if rank == 0 else None)
        if damage := dist.broadcast_object(self.damage(["state.json"]) if rank == 0 else None):
            return damage
        # Each file is checked by the rank that reads its first rows.
        shards = dist.broadcast_object(self._outline()["shards"] if rank == 0 else None)
        own = [_shard_name(n) for n in range(shards) if n * world_size // shards == rank]
        is_seen = (self.path / "manifest.json").exists()
        reports = dist.all_gather((own, is_seen, self.damage(own)))
        # Rank 0 has the last word, or one node's bad mount would condemn a good checkpoint.
        doubted = [name for names, _, damage in reports if damage for name in names]
        if damage := dist.broadcast_object(self.damage(doubted) if rank == 0 else None):
            return damage
        for other, (_, is_seen, damage) in enumerate(reports):
            if damage and is_seen:
                raise RunError(
                    f"{self.path} is whole on rank 0, but on rank {other} {damage}. FSDP needs a "
                    "disk that all nodes share. Check that node's, and start again."
                )
        return None

    def frozen_names(self) -> list[str]:
        """The parameters that it leaves to the run's frozen.safetensors; none if it is damaged."""
        try:
            return read_json(self.path / "state.json")["state"]["frozen"]
        except (RunError, KeyError):
            return []

    def _outline(self) -> dict[str, Any]:
        stored = read_json(self.path / "state.json")
        if not stored:
            raise RunError(f"Cannot see {self.path}. Name a checkpoint that exists.")
        return stored

    def _open(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The state as JSON, and its tensors by key, deferred. A sharded one has a piece a file."""
        stored = self._outline()
        first, *others = (index_of(self.path / _shard_name(n)) for n in range(stored["shards"]))
        tensors = {}
        for key, piece in first.items():
            more = [index[key] for index in others if key in index]
            tensors[key] = (joined([piece, *more]) if more else piece).tensor()
        return upgrade(stored["state"]), tensors

    def read(self, *parts: str, defer_weights: bool = False) -> dict[str, Any]:
        """Those of the state's named parts that it has, for this process alone."""
        state, tensors = self._open()

        def fetch(kept: list[Any]) -> Tensor:
            key = kept[0]
            return tensors[key] if defer_weights and WEIGHT.fullmatch(key) else read(tensors[key])

        return {part: decode(state[part], fetch) for part in parts if part in state}

    def open_together(self, layout: Layout) -> "OpenCheckpoint":
        """Every rank must call it, but only rank 0 needs to see the disk."""
        opened: Any = self._open() if dist.is_main_process() else None
        state, tensors = broadcast_deferred(opened, layout)
        return OpenCheckpoint(state, tensors, layout)


@dataclass
class OpenCheckpoint:
    state: dict[str, Any]  # as JSON
    tensors: dict[str, Tensor]  # deferred
    layout: Layout

    def read(self, entries: Collection[str], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """Those of the entries that it has. Every rank must call it.

        They are read a tensor at a time, and a parameter's state into that parameter's place.
        """

        def fetch(kept: list[Any]) -> Tensor:
            tensor = self.tensors[kept[0]]
            owner = PARAMETERS_STATE.match(kept[0])
            like = parameters.get(owner[1]) if owner else None
            if like is None or like.shape != tensor.shape or not like.ndim:
                return values_of(tensor)
            return self.layout.read_like(tensor, like)

        return {name: decode(self.state[name], fetch) for name in entries if name in self.state}


def _shard_name(rank: int) -> str:
    return f"rank{rank}.safetensors"


def find_checkpoint(
    run: RunFolder, resume: str | None, layout: Layout
) -> tuple[Checkpoint | None, dict[str, Any]]:
    """Where to continue, and the loop's state there. A run's own come before those of `resume`.

    Every rank must call it.
    """
    main = dist.is_main_process()
    if main and resume and not published(run) and Path(resume).resolve() != run.path.resolve():
        with dist.watched("copying checkpoints"):
            adopt(RunFolder(resume), run)
    checkpoint = newest(run, layout)
    state = checkpoint.read("loop")["loop"] if checkpoint and main else {}
    return checkpoint, dist.broadcast_object(state)


def newest(run: RunFolder, layout: Layout) -> Checkpoint | None:
    """The newest checkpoint that is whole. Every rank must call it.

    Damaged ones are set aside, and half-written ones go.
    """
    main = dist.is_main_process()
    for leftover in run.checkpoints.glob(".*") if main else []:
        with suppress(OSError):  # NFS keeps a file that is open somewhere, as .nfsXXXX.
            if leftover.is_dir() and not leftover.is_symlink():
                shutil.rmtree(leftover, ignore_errors=True)
            else:
                leftover.unlink()
    damaged: dict[Path, str] = {}
    for path in reversed(dist.broadcast_object(published(run) if main else None)):
        if damage := Checkpoint(path).joint_damage(layout):
            damaged[path] = damage
            continue
        for bad, damage in damaged.items() if main else []:
            log.warning(f"The checkpoint {bad} is damaged: {damage}. Falling back to {path.name}.")
            bad.rename(bad.with_name(f"damaged_{bad.name}_{int(time.time())}"))
        return Checkpoint(path)
    if damaged:
        causes = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise RunError(
            f"Every checkpoint in {run.checkpoints} is damaged ({causes}). Restore one, or "
            "delete that folder to start again."
        )
    return None


def copy_history(source: RunFolder, run: RunFolder) -> None:
    """Copies what goes with the checkpoints of `source`: its metrics and its frozen parameters."""
    copy_weights(frozen_source(source), run.frozen)
    for original, copy in ((source.metrics, run.metrics), (source.skipped, run.skipped)):
        if original.exists():
            with replacing(copy) as draft:
                copy_file(original, draft)


def adopt(source: RunFolder, run: RunFolder) -> None:
    """Lets `run` continue from `source`, which is left as it is."""
    if not published(source):
        raise RunError(f"{source.path} has no checkpoint to resume from. Start a new run.")
    copy_history(source, run)
    with writing(run.checkpoints):
        staging = run.path / ".checkpoints"
        drafts = shutil.ignore_patterns(".*")
        shutil.rmtree(staging, ignore_errors=True)
        shutil.copytree(
            source.checkpoints, staging, symlinks=True, ignore=drafts, copy_function=copy_file
        )
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        staging.rename(run.checkpoints)
