"""How long training stands still for a checkpoint of 400 MB, and how long a resume takes.

The state is a real Trainer's: a model and AdamW's two moments. Each side saves once before the
clock runs, so that its buffers exist. Memory is what a save adds. The files go to $TMPDIR.
"""

import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import harness
import psutil
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch import Tensor, nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.utils._pytree import tree_leaves

from muster import dist
from muster.app.config import typed
from muster.dist.monitor import network
from muster.engine import Task
from muster.engine.checkpoint.reading import Checkpoint
from muster.engine.config import TrainSettings
from muster.engine.train import Makers, Trainer
from muster.runs.folder import RunFolder, published
from muster.runs.loggers import Loggers


class Squares(Task):
    def train_data(self) -> Tensor:
        return torch.randn(64, 408)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, int]:
        return model(batch).square().sum(), len(batch)


def trainer_of(megabytes: int, folder: Path, device: torch.device) -> Trainer:
    """Each layer makes 2 MB of state."""
    files = [OmegaConf.load(harness.ROOT / "conf" / name) for name in ("base.yaml", "train.yaml")]
    settings = typed(TrainSettings, OmegaConf.to_container(OmegaConf.merge(*files)))
    loggers = partial(Loggers, {}, folder, {})

    def model() -> nn.Module:
        return nn.Sequential(*(nn.Linear(408, 408) for _ in range(megabytes // 2)))

    make = Makers(model, torch.optim.AdamW, loggers)
    return Trainer(Squares(), make, settings, RunFolder(folder), device)


@contextmanager
def joined() -> Iterator[tuple[Path, torch.device]]:
    """One rank with the roll call on. async_save needs gloo."""
    torch.set_num_threads(1)
    listener = network.listen("127.0.0.1")
    me = dist.Identity(0, 1, 0, 1, "127.0.0.1", listener.getsockname()[1], "local")
    with dist.join(me, "gloo", listener=listener) as context, tempfile.TemporaryDirectory() as tmp:
        yield Path(tmp), context.device


def timed(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """On a GPU, the next step also waits for the copies that were queued."""
    began, value = time.perf_counter(), call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began, value


def stall_of(save: Callable[[], Callable[[], Any]], device: torch.device) -> tuple[float, float]:
    """The stall, and the MB that the process grows by. `save` returns what waits for its end."""
    harness.touch_free_memory(2)
    done, sizes = threading.Event(), [psutil.Process().memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(psutil.Process().memory_info().rss)

    threading.Thread(target=watch).start()
    seconds, wait = timed(save, device)
    wait()
    done.set()
    return seconds, (max(sizes) - sizes[0]) / 1e6


def stalls(folder: Path, device: torch.device, rounds: int) -> Iterator[harness.Row]:
    trainer = trainer_of(400, folder / "run", device)
    trainer.train()
    trainer = trainer_of(400, folder / "run", device)
    peer = folder / "peer"
    (optimizer,) = trainer.optimizers.all
    state = {"model": trainer.model.state_dict(), "optimizer": optimizer.state_dict()}

    def muster() -> Callable[[], Any]:
        trainer.done += 1
        trainer.save()
        return trainer.checkpointer.wait

    def torch_save() -> Callable[[], Any]:
        torch.save(state, folder / "state.pt")
        return lambda: None

    # The next optimizer step must wait for the staging, so here that is part of the stall.
    on_gpu = device.type != "cpu"
    options = StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=on_gpu,
    )
    stager = DefaultStager(options)

    def async_save() -> Callable[[], Any]:
        future = dcp.async_save(state, checkpoint_id=peer, async_stager=stager)
        return lambda: (future.result(), shutil.rmtree(peer))

    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
    buffers = [torch.empty_like(tensor, device="cpu", pin_memory=on_gpu) for tensor in tensors]

    def bare_copy() -> Callable[[], Any]:
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        return lambda: None

    peers = {
        "torch.save": (torch_save, None),
        "async_save with a reused stager": (async_save, 1.5),
        "a bare copy": (bare_copy, round(1 / 1.1, 3)),
    }
    saves = {"Muster": muster} | {name: save for name, (save, _) in peers.items()}
    sides = {name: partial(stall_of, save, device) for name, save in saves.items()}
    first = {name: side() for name, side in sides.items()}
    runs = {
        name: list(zip(*one, strict=True))
        for name, one in harness.interleave(sides, rounds).items()
    }

    ours = Checkpoint(published(trainer.run)[-1]).read("model", "optimizer")
    theirs = torch.load(folder / "state.pt", "cpu")
    moments = [list(one["optimizer"]["state"].values()) for one in (ours, theirs)]
    torch.testing.assert_close(ours["model"], dict(theirs["model"]), rtol=0, atol=0)
    torch.testing.assert_close(*moments, rtol=0, atol=0)

    # The process need not grow for the kept copy, if freed memory happens to lie about.
    staged = sum(buffer.nbytes for buffer in trainer.checkpointer.staged.values()) / 1e6
    for name, (_, target) in peers.items():
        yield harness.compare(
            f"Stall for a 400 MB checkpoint, {device.type}",
            name,
            target,
            runs["Muster"][0],
            runs[name][0],
            muster_mb=max(staged, first["Muster"][1], *runs["Muster"][1]),
            peer_mb=max(first[name][1], *runs[name][1]),
            note=f"first save {first['Muster'][0]:.2f} s against {first[name][0]:.2f} s",
        )


def stall(rounds: int) -> Iterator[harness.Row]:
    with joined() as (folder, device):
        yield from stalls(folder, device, rounds)


def resume(rounds: int) -> Iterator[harness.Row]:
    """From nothing to ready for the next step. Only Muster verifies checksums."""
    with joined() as (folder, device):
        before = math.nan
        for megabytes in (40, 400):
            run, file = folder / str(megabytes), folder / "state.pt"
            (trained := trainer_of(megabytes, run, device)).train()
            torch.save([trained.model.state_dict(), trained.optimizers.all[0].state_dict()], file)

            def torch_load(megabytes: int = megabytes, file: Path = file) -> Trainer:
                fresh, state = trainer_of(megabytes, folder / "fresh", device), torch.load(file)
                fresh.model.load_state_dict(state[0])
                fresh.optimizers.all[0].load_state_dict(state[1])
                return fresh

            def side(load: Callable[[], Trainer], saved: Any = trained.model) -> float:
                harness.touch_free_memory(2)
                seconds, loaded = timed(load, device)
                assert loaded.model[-1].weight.equal(saved[-1].weight)
                return seconds

            muster = partial(trainer_of, megabytes, run, device)
            sides = {"ours": partial(side, muster), "theirs": partial(side, torch_load)}
            runs = harness.interleave(sides, rounds)
            note = f"{median(runs['ours']) / before:.1f}x the time of a tenth the size"
            case, note = f"Resume from {megabytes} MB", note if before > 0 else ""
            yield harness.compare(case, "torch.load", None, *runs.values(), note=note)
            before = median(runs["ours"])


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # gpu.py has the stall on a GPU.
    harness.main({"stall": stall, "resume": resume}, __doc__)
