"""Checkpoints: staged in memory, written in the background, and published by one rename."""

import bisect
import json
import secrets
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from muster import dist
from muster.disk import sync
from muster.engine.guards.finite import NotFinite, is_finite
from muster.engine.parts.layout import Layout, is_shard, local_part
from muster.runs.files import RunError, replacing, write_json, writing
from muster.runs.folder import RunFolder, published, step_of

from .reading import FORMAT
from .staging import Staging
from .streaming import write_tensors
from .tensorfile import encode

INTERIM = "interim"  # an empty file that marks such a checkpoint


class Checkpointer:
    """Rank 0 writes. The other ranks add their shards, if they have any."""

    def __init__(self, run: RunFolder, layout: Layout, keep: int, saved_step: int) -> None:
        """It keeps the last `keep` checkpoints. That of `saved_step` is on the disk already."""
        self.run = run
        self.keep = keep
        self.saved_step = saved_step
        self.saved_at = time.monotonic()
        self.first_step = saved_step
        self.interim = False  # of the save that is under way
        # Kept here, since listing the folder for each save would grow with their number.
        paths = published(run) if dist.is_main_process() else []
        self.interims = {path for path in paths if (path / INTERIM).exists()}
        self.regular = deque(path for path in paths if path not in self.interims)
        self.rank = dist.get_rank()
        self.shards = layout.writers
        self.staging = Staging(layout.device)
        self.thread = ThreadPoolExecutor(1, "checkpoint", _take_device, (layout.device,))
        self.pending: list[Future[None]] = []
        # When another rank fails, a save that is under way may still land.
        dist.on_failure(lambda cause: wait(self.pending, timeout=2.5))

    def save(
        self, step: int, state: dict[str, Any], finite: Mapping[str, str], interim: bool = False
    ) -> None:
        """Returns once `state` is copied. Every rank must call it.

        `finite` has the paths of the tensors that must be finite, each with advice if it is not.
        An `interim` checkpoint displaces no other, and goes with the next unless it is the best.
        """
        self.wait()
        self.saved_step = step
        self.saved_at = time.monotonic()
        self.interim = interim
        if self.rank >= self.shards:
            return
        tensors = {}

        def stage(key: str, tensor: Any) -> list[Any]:
            sharded = _is_split_by_rows(key, tensor)
            if sharded or self.rank == 0:
                tensors[key] = local_part(tensor)
            return [key, sharded]

        stored = {"shards": self.shards, "state": encode(state, stage)}
        self.staging.start(tensors)
        self.pending.append(self.thread.submit(self._write, step, stored, finite))

    def is_overdue(self, minutes: float | None) -> bool:
        """Whether so many minutes have passed since the last save."""
        return minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes

    def has_written(self, step: int) -> bool:
        """Whether this start has saved that step, and no later one."""
        return self.first_step < step == self.saved_step

    def then(self, add_to: Callable[..., None], *arguments: Any) -> None:
        """On rank 0, calls `add_to(the latest checkpoint, *arguments)` once that is written."""
        if self.rank == 0:
            watched = dist.watched("writing a checkpoint")(add_to)
            path = self.run.checkpoint(self.saved_step)
            self.pending.append(self.thread.submit(watched, path, *arguments))

    def mark_best(self, step: int) -> None:
        """Points `checkpoints/best` at that step's checkpoint, once it is written."""
        if self.rank == 0:
            self.pending.append(self.thread.submit(self._link_best, step))

    def check(self) -> None:
        """Raises if a write has failed."""
        while self.pending and self.pending[0].done():
            self.pending.pop(0).result()

    def wait(self) -> None:
        """Returns once all that was saved is on the disk."""
        with dist.long_work("writing a checkpoint"):  # The thread that writes is `watched`.
            wait(self.pending)
        self.check()

    def close(self) -> None:
        """After a failure, a lone rank lets its save land. Others must first tell their peers."""
        self.thread.shutdown(wait=dist.get_world_size() == 1)

    @dist.watched("writing a checkpoint")
    def _write(self, step: int, stored: dict[str, Any], finite: Mapping[str, str]) -> None:
        staged = self.staging.wait()
        for key, advice in finite.items():
            if key in staged and not is_finite(staged[key]):
                what = f"{key.partition('/')[2]} is not finite after step {step}"
                raise NotFinite(what, step, self.run, advice)
        path = self.run.checkpoint(step)
        draft = path.with_name(f".{path.name}")
        with writing(path):
            try:
                draft.mkdir(parents=True, exist_ok=True)
                file = draft / f"rank{self.rank}.safetensors"
                crc = write_tensors(file, staged)
                sync(file)
                if self.rank == 0:
                    self._publish(step, draft, stored, {file.name: crc})
                else:
                    dist.post(f"checkpoint/{step}/{self.rank}", str(crc))
            except BaseException:
                shutil.rmtree(draft, ignore_errors=True)
                raise

    def _publish(self, step: int, draft: Path, stored: Any, checksums: dict[str, int]) -> None:
        for rank in range(1, self.shards):
            name = f"rank{rank}.safetensors"
            checksums[name] = int(dist.pick_up(f"checkpoint/{step}/{rank}"))
            if not _appears(draft / name):
                raise RunError(f"Rank 0 cannot see rank {rank}'s shard. FSDP needs a shared disk.")
        text = json.dumps(stored).encode()
        (draft / "state.json").write_bytes(text)
        sync(draft / "state.json")
        checksums["state.json"] = zlib.crc32(text)
        manifest = {"format": FORMAT, "step": step, "checksums": checksums}
        write_json(draft / "manifest.json", manifest)
        if self.interim:
            (draft / INTERIM).touch()
        if self.run.metrics.exists():
            sync(self.run.metrics)
        self.run.check_claim()
        draft.rename(self.run.checkpoint(step))
        sync(self.run.checkpoints)
        if self.interim:
            self.interims.add(self.run.checkpoint(step))
        else:
            self.regular.append(self.run.checkpoint(step))
        self._prune()

    @dist.watched("writing a checkpoint")
    def _link_best(self, step: int) -> None:
        path = self.run.checkpoint(step)
        if not path.exists():
            return
        best = self.run.checkpoints / "best"
        if best.is_dir() and not best.is_symlink():  # `cp -rL` and `scp -r` turn a link into this.
            _remove(best)
        with replacing(best) as link:
            link.symlink_to(path.name)
        if path in self.interims:
            (path / INTERIM).unlink(missing_ok=True)
            self.interims.remove(path)
            bisect.insort(self.regular, path, key=step_of)
        self._prune()

    def _prune(self) -> None:
        best = (self.run.checkpoints / "best").resolve().name
        surplus = [self.regular.popleft() for _ in range(len(self.regular) - self.keep)]
        self.regular.extendleft(path for path in surplus if path.name == best)
        newest = max([*self.interims, *islice(reversed(self.regular), 1)], key=step_of)
        outdated = {path for path in self.interims if path != newest and path.name != best}
        self.interims -= outdated
        for path in [*surplus, *outdated]:
            if path.name != best and path.exists():
                _remove(path)


def _take_device(device: torch.device) -> None:
    """A new thread starts on GPU 0, where it would make a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def require_storable(state: dict[str, Any]) -> None:
    """Raises if `Checkpointer.save` would."""
    encode(state, _is_split_by_rows)


def _is_split_by_rows(key: str, tensor: Any) -> bool:
    """Whether each rank holds some of the tensor's rows. Raises if it is split in another way."""
    if not is_shard(tensor):
        return False
    if not tensor.placements[0].is_shard(0):
        raise RunError(f"{key} is not split by rows, so FSDP cannot save it. Use ddp.")
    return True


def _remove(checkpoint: Path) -> None:
    """It is renamed first, so that a kill leaves no half of one."""
    hidden = checkpoint.rename(checkpoint.with_name(f".old_{secrets.token_hex(4)}"))
    shutil.rmtree(hidden, ignore_errors=True)  # NFS keeps a file that is open somewhere.


def _appears(file: Path) -> bool:
    """Waits for a file. A network disk may show another node's file late."""
    deadline = time.monotonic() + 60
    while file not in file.parent.iterdir() and time.monotonic() < deadline:
        time.sleep(0.1)
        dist.advance()
    return file.exists()
