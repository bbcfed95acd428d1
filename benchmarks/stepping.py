"""The time of a training step, with logging and the roll call on.

Every side trains the same model on the same batches with fused AdamW, and must end with the same
weights. The clock is in the loss function, so start-up and the first steps are left out.
"""

import json
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
import torch.distributed as td
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from muster.engine import Task
from muster.engine.parts.seeds import seed_all, seed_of

WARM_UP, LOG_EVERY, RATE = 20, 10, 1e-4
HERE = Path(__file__).resolve()


WIDTHS = {"tiny": 64, "perceptron": 960}
GPTS = {
    "transformer": {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 1000},
    "distilgpt2": {"n_layer": 6},
}
CONTEXTS = {"transformer": 64, "distilgpt2": 256}
ON_GPU = "distilgpt2"


def network(name: str) -> nn.Module:
    """With random weights and no dropout."""
    if width := WIDTHS.get(name):
        layers = nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
        return nn.Sequential(*layers, nn.Linear(width, 10))
    from transformers import GPT2Config, GPT2LMHeadModel

    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    plain = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    return GPT2LMHeadModel(GPT2Config(**GPTS[name], **plain, **still))


class OwnDataset(TensorDataset):
    """Muster seeds three generators for each sample of a class that it does not know."""


@dataclass
class Timed(Task):
    folder: str
    name: str  # of the network
    steps: int
    batch_size: int
    passes: int = 1  # of the model in a step, on one rank
    own_class: bool = False
    compiled: bool = False
    calls: int = 0
    began: float = 0.0

    def train_data(self) -> TensorDataset:
        size, generator = self.steps * self.batch_size, torch.Generator().manual_seed(0)
        if self.name in GPTS:
            tokens = torch.randint(1000, (size, CONTEXTS[self.name] + 1), generator=generator)
            return TensorDataset(tokens[:, :-1], tokens[:, 1:])
        inputs = torch.randn(size, 64, generator=generator)
        return (OwnDataset if self.own_class else TensorDataset)(inputs, inputs[:, :10].argmax(1))

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, int]:
        self.tick()
        outputs = model(batch[0])
        logits = getattr(outputs, "logits", outputs).flatten(0, -2)
        return F.cross_entropy(logits, batch[1].flatten(), reduction="sum"), len(logits)

    @torch.compiler.disable
    def tick(self) -> None:
        self.calls += 1
        if self.calls in (WARM_UP * self.passes, self.steps * self.passes):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds, self.began = time.perf_counter() - self.began, time.perf_counter()
            if os.environ.get("RANK", "0") == "0":
                Path(self.folder, "seconds").write_text(str(seconds / (self.steps - WARM_UP)))

    def peer_parts(self) -> tuple[nn.Module, DataLoader[Any]]:
        """Muster's initial weights, and this rank's share of Muster's batches."""
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        order = np.random.RandomState(seed_of(0, "order", 0) >> 32)
        shares = order.permutation(self.steps * self.batch_size).reshape(self.steps, ranks, -1)
        data, batches = self.train_data(), shares[:, rank].tolist()
        seed_all(0, "model")
        loader = DataLoader(data, batch_sampler=batches, pin_memory=self.name == ON_GPU)
        return network(self.name), loader


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), RATE, fused=True)


def bare_loop(task: Timed) -> nn.Module:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if task.name == ON_GPU else "cpu")
    model, loader = task.peer_parts()
    wrapped = nn.parallel.DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    optimizer = optimizer_for(model)
    loss = torch.compile(task.loss) if task.compiled else task.loss
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        parts = zip(
            *(x.to(device, non_blocking=True).chunk(task.passes) for x in batch), strict=True
        )
        for number, part in enumerate(parts, 1):
            with wrapped.no_sync() if number < task.passes else nullcontext():
                with torch.autocast("cuda", torch.bfloat16, enabled=task.name == ON_GPU):
                    total, count = loss(wrapped, part)
                (total / (count * task.passes)).backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, total.item() / count)
    return model


def plain_script(task: Timed) -> nn.Module:
    """One process with torch's defaults, but for the fused optimizer."""
    return simple_loop(task, *task.peer_parts())


def sharded_loop(task: Timed) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    model, loader = task.peer_parts()
    for module in [*task.blocks(model), model]:
        fully_shard(module)
    return simple_loop(task, model, loader)


def simple_loop(task: Timed, model: nn.Module, loader: DataLoader[Any]) -> nn.Module:
    optimizer = optimizer_for(model)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        total, count = task.loss(model, batch)
        (total / count).backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, total.item() / count)
    return model


def lightning_loop(task: Timed) -> nn.Module:
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> Tensor:
            total, count = task.loss(self.model, batch)
            self.log("loss", loss := total / count)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer_for(self.model)

    logging.disable()
    warnings.simplefilter("ignore")
    module = Module()
    module.model, loader = task.peer_parts()
    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        plugins=LightningEnvironment(),
        devices=int(os.environ["WORLD_SIZE"]),
        max_epochs=1,
        logger=lightning.pytorch.loggers.CSVLogger(task.folder),
        log_every_n_steps=LOG_EVERY,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loader)
    return module.model


def run(
    side: str, ranks: int, overrides: Sequence[str] = (), **task: Any
) -> tuple[float, float, dict[str, Tensor]]:
    """The seconds a step, the peak memory and the final weights."""
    with tempfile.TemporaryDirectory() as folder:
        task["folder"] = folder
        if side == "muster":
            command = [harness.ROOT / "train.py"]
            command += ["dist=local", f"dist.nproc={ranks}"] if ranks > 1 else []
            command += "task._target_=stepping.Timed", "~task.augment", "objective.metric=null"
            command += (
                "model._target_=stepping.network",
                f"+model.name={task['name']}",
                "~model.width",
            )
            command += "~model.dropout", "schedule=constant", f"optim.lr={RATE}", "train.epochs=1"
            command += f"train.batch_size={task['batch_size']}", "train.checkpoint_every=null"
            command += f"train.log_every={LOG_EVERY}", f"hydra.run.dir={folder}"
            command += [f"+task.{key}={value}" for key, value in task.items()]
            command += overrides
        else:
            command = [HERE, "--peer", side, ranks, json.dumps(task)]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        env |= {"OMP_NUM_THREADS": "1"} if ranks > 1 else {}  # as torchrun does
        env |= {"CUDA_VISIBLE_DEVICES": ""} if task["name"] != ON_GPU else {}
        _, megabytes = harness.run_watched([sys.executable, *command], cwd=HERE.parent, env=env)
        weights = {k: v.clone() for k, v in load_file(f"{folder}/model.safetensors").items()}
        return float(Path(folder, "seconds").read_text()), megabytes, weights


def row(case: str, peer: str, target: float | None, ours: Any, theirs: Any) -> harness.Row:
    a, our_mb, (our_weights, *_) = zip(*ours, strict=True)
    b, their_mb, (their_weights, *_) = zip(*theirs, strict=True)
    gaps = torch.cat([(v - their_weights[name]).flatten() for name, v in our_weights.items()])
    assert gaps.abs().mean() < RATE, f"{case}: the weights differ by more than one step's change"
    return harness.compare(case, peer, target, a, b, muster_mb=max(our_mb), peer_mb=max(their_mb))


def tiny(rounds: int) -> Iterator[harness.Row]:
    task = {"name": "tiny", "steps": 600, "batch_size": 64}
    sides = {side: partial(run, side, 2, **task) for side in ("muster", "bare", "lightning")}
    sides["seeded"] = partial(run, "muster", 2, own_class=True, **task)
    runs = harness.interleave(sides, rounds)
    for side, data in (("muster", "TensorDataset"), ("seeded", "own dataset class")):
        case = f"Step of a tiny model, 2 ranks, {data}"
        yield row(case, "bare DDP loop", 0.95, runs[side], runs["bare"])
        yield row(case, "Lightning", 1.8, runs[side], runs["lightning"])


def exact(rounds: int) -> Iterator[harness.Row]:
    """Exact mode makes a pass for each of its 8 lanes, so its cost depends on a pass's size."""
    for name, steps, batch_size in (("transformer", 50, 32), ("perceptron", 150, 256)):
        muster = partial(run, "muster", 2, name=name, steps=steps, batch_size=batch_size)
        sides = {
            "Muster's default": muster,
            "8 lanes": partial(muster, ["train.exact=true"], passes=4),
            "2 lanes": partial(muster, ["train.exact=true", "train.exact_lanes=2"]),
        }
        runs, (peer, *exact_sides) = harness.interleave(sides, rounds), sides
        for lanes in exact_sides:
            case = f"Exact step, {name} of 1M parameters, 2 ranks, {lanes}"
            yield row(case, peer, round(1 / 1.15, 3), runs[lanes], runs[peer])


def default(rounds: int) -> Iterator[harness.Row]:
    task = {"name": "transformer", "steps": 80, "batch_size": 32}
    sides = {
        "muster": partial(run, "muster", 1, **task),
        "plain": partial(run, "plain", 1, **task),
    }
    runs = harness.interleave(sides, rounds).values()
    yield row("Step of a 1M transformer, default settings, 1 rank", "a plain script", 0.97, *runs)


def fsdp(rounds: int) -> Iterator[harness.Row]:
    task = {"name": "transformer", "steps": 80, "batch_size": 32}
    sides = {
        "muster": partial(run, "muster", 2, ["train.strategy=fsdp"], **task),
        "sharded": partial(run, "sharded", 2, **task),
    }
    runs = harness.interleave(sides, rounds).values()
    yield row("Step of a 1M transformer, FSDP, 2 ranks", "a bare fully_shard loop", 0.97, *runs)


PEERS = {
    "bare": bare_loop,
    "lightning": lightning_loop,
    "plain": plain_script,
    "sharded": sharded_loop,
}


def peer_rank(rank: int, side: str, ranks: int, task: Timed) -> None:
    """The ranks meet through a file, so that nothing listens beyond loopback."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    if task.name == ON_GPU:
        torch.cuda.set_device(rank)
    backend, meeting = "nccl" if task.name == ON_GPU else "gloo", f"file://{task.folder}/store"
    td.init_process_group(backend, meeting, world_size=ranks, rank=rank)
    state = PEERS[side](task).state_dict()
    state = {k: v.full_tensor() if side == "sharded" else v for k, v in state.items()}
    if rank == 0:
        copies = {name: value.cpu().clone() for name, value in state.items()}
        save_file(copies, f"{task.folder}/model.safetensors")
    td.barrier()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        import torch._dynamo

        job = sys.argv[2], int(sys.argv[3]), Timed(**json.loads(sys.argv[4]))
        torch.multiprocessing.start_processes(peer_rank, job, job[1], start_method="fork")
    else:
        harness.main({case.__name__: case for case in (tiny, default, fsdp, exact)}, __doc__)
