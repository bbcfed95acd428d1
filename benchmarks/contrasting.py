"""The time of a contrastive step on 2 ranks, with logging and the roll call on.

Every side trains the same two towers and their temperature on the same batches with fused AdamW,
and must end with the same weights. The clock is stepping.py's.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as td
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from stepping import LOG_EVERY, RATE, Timed, optimizer_for
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from muster.engine.parts.seeds import seed_all
from muster.engine.reading.orders import TableOrder

HERE = Path(__file__).resolve()
RANKS = 2
STEPS = 50
BATCH_SIZE = 512
MICRO_BATCHES = 4  # of a rank, with accumulation

Run = tuple[float, float, dict[str, Tensor]]  # the seconds a step, the peak MB and the weights


def tower(width: int = 960) -> nn.Module:
    layers = nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(width, 64))


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left = tower()
        self.right = tower()
        self.logit_scale = nn.Parameter(torch.tensor(2.0))

    def embed(self, left: Tensor, right: Tensor) -> Tensor:
        """Both embeddings of each pair in one tensor, so that one message carries them."""
        return F.normalize(torch.stack([self.left(left), self.right(right)], 1), dim=2)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """For DistributedDataParallel, which must see every parameter used."""
        return self.embed(left, right), self.logit_scale.exp()


def initial_model() -> Towers:
    seed_all(0, "model")
    return Towers()


def contrastive_loss(pairs: Tensor, scale: Tensor, rows: Tensor) -> Tensor:
    """Summed over `rows` of the global batch, as with open_clip's --local-loss."""
    left, right = pairs.unbind(1)
    one_way = F.cross_entropy(scale * left[rows] @ right.T, rows, reduction="sum")
    other_way = F.cross_entropy(scale * right[rows] @ left.T, rows, reduction="sum")
    return (one_way + other_way) / 2


class Contrastive(Timed):
    def train_data(self) -> TensorDataset:
        generator = torch.Generator().manual_seed(0)
        left, noise = torch.randn(2, self.steps * self.batch_size, 64, generator=generator)
        return TensorDataset(left, left.flip(1) + noise)

    def gather_features(self, model: Any, batch: Any) -> dict[str, Tensor]:
        return {"pairs": model.embed(*batch)}

    def loss(self, model: Any, batch: Any, features: dict[str, Tensor], rows: Tensor) -> Any:
        self.tick()
        return contrastive_loss(features["pairs"], model.logit_scale.exp(), rows), len(rows)


# The hand-written steps. Each leaves the gradient in `.grad`, and returns its rank's loss.


def all_gather(own: Tensor) -> Tensor:
    shares = [torch.empty_like(own) for _ in range(RANKS)]
    td.all_gather(shares, own)
    return torch.cat(shares)


class AllGather(torch.autograd.Function):
    """With one all-reduce as its backward pass, as BLIP's has."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        return all_gather(own)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.contiguous()
        td.all_reduce(gradient)
        return gradient.chunk(RANKS)[td.get_rank()]


def own_loss(pairs: Tensor, scale: Tensor) -> Tensor:
    rows = torch.arange(BATCH_SIZE).chunk(RANKS)[td.get_rank()]
    return contrastive_loss(AllGather.apply(pairs), scale, rows) / len(rows)


def gathering_step(model: DistributedDataParallel, batch: list[Tensor]) -> Tensor:
    loss = own_loss(*model(*batch))
    loss.backward()
    return loss


def caching_step(model: DistributedDataParallel, batch: list[Tensor], keep: bool) -> Tensor:
    """The gradient cache of Gao et al. (2021). The towers have no dropout, so it saves no seeds.

    With `keep`, the last micro-batch keeps its graph and is not run again, as in Muster.
    """
    parts = list(zip(*(tensor.chunk(MICRO_BATCHES) for tensor in batch), strict=True))
    repeated = parts[:-1] if keep else parts
    with torch.no_grad():
        embedded = [model.module.embed(*part) for part in repeated]
    if keep:
        embedded.append(model.module.embed(*parts[-1]))
    pairs = torch.cat(embedded).detach().requires_grad_()
    scale = model.module.logit_scale.detach().exp().requires_grad_()
    loss = own_loss(pairs, scale)
    loss.backward()

    gradients = pairs.grad.chunk(MICRO_BATCHES)
    if keep:
        embedded[-1].backward(gradients[-1])
    for part, gradient in zip(repeated, gradients, strict=False):
        with nullcontext() if part is repeated[-1] else model.no_sync():
            torch.autograd.backward(model(*part), [gradient, scale.grad / len(repeated)])
    return loss


PEERS = {
    "gather": gathering_step,
    "cache": partial(caching_step, keep=False),
    "keeping cache": partial(caching_step, keep=True),
}


def peer_rank(rank: int, side: str, task: Contrastive) -> None:
    """The ranks meet through a file, so that nothing listens beyond loopback."""
    os.environ["RANK"] = str(rank)
    td.init_process_group("gloo", f"file://{task.folder}/store", world_size=RANKS, rank=rank)
    order = TableOrder(STEPS * BATCH_SIZE, 0, "order", 0).table
    shares = order.reshape(STEPS, RANKS, -1)[:, rank].tolist()
    model = DistributedDataParallel(initial_model(), gradient_as_bucket_view=True)
    optimizer = optimizer_for(model)
    for step, batch in enumerate(DataLoader(task.train_data(), batch_sampler=shares), 1):
        task.tick()
        optimizer.zero_grad()
        loss = PEERS[side](model, batch)
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, loss.item())
    if rank == 0:
        save_file(model.module.state_dict(), f"{task.folder}/model.safetensors")
    td.barrier()


def muster_command(task: dict[str, Any], micro_batches: int) -> list[Any]:
    settings = {
        "dist": "local",
        "dist.nproc": RANKS,
        "task._target_": "contrasting.Contrastive",
        "model._target_": "contrasting.Towers",
        "objective.metric": "null",
        "schedule": "constant",
        "optim.lr": RATE,
        "train.epochs": 1,
        "train.batch_size": BATCH_SIZE,
        "train.micro_batch_size": BATCH_SIZE // RANKS // micro_batches,
        "train.checkpoint_every": "null",
        "train.log_every": LOG_EVERY,
        "hydra.run.dir": task["folder"],
        "+task.passes": micro_batches,
    }
    settings |= {f"+task.{key}": value for key, value in task.items()}
    of_digits = "~task.augment", "~model.width", "~model.dropout"
    overrides = [f"{key}={value}" for key, value in settings.items()]
    return [harness.ROOT / "train.py", *of_digits, *overrides]


def run(side: str, micro_batches: int = 1) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        task = {"folder": folder, "name": "towers", "steps": STEPS, "batch_size": BATCH_SIZE}
        if side == "muster":
            command = muster_command(task, micro_batches)
        else:
            command = [HERE, "--peer", side, json.dumps(task)]
        env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, *command]
        _, megabytes = harness.run_watched(command, cwd=HERE.parent, env=os.environ | env)
        stored = load_file(f"{folder}/model.safetensors")
        weights = {name: value.clone() for name, value in stored.items()}
        return float(Path(folder, "seconds").read_text()), megabytes, weights


def row(
    case: str, peer: str, target: float | None, ours: list[Run], theirs: list[Run]
) -> harness.Row:
    our_seconds, our_mb, our_weights = zip(*ours, strict=True)
    their_seconds, their_mb, their_weights = zip(*theirs, strict=True)
    for name, start in initial_model().state_dict().items():
        gap = (our_weights[0][name] - their_weights[0][name]).norm()
        change = (their_weights[0][name] - start).norm()
        assert gap < 0.01 * change, f"{peer}: {name} differs by {gap / change:.1%} of its change"
    memory = {"muster_mb": max(our_mb), "peer_mb": max(their_mb)}
    return harness.compare(case, peer, target, our_seconds, their_seconds, **memory)


def gathered(rounds: int) -> Iterator[harness.Row]:
    runs = harness.interleave({side: partial(run, side) for side in ("muster", "gather")}, rounds)
    case = "Contrastive step, 2M parameters, 2 ranks"
    peer = "DDP loop with a differentiable all-gather"
    yield row(case, peer, round(1 / 1.05, 3), runs["muster"], runs["gather"])


def accumulated(rounds: int) -> Iterator[harness.Row]:
    names = "muster", "cache", "keeping cache"
    runs = harness.interleave({side: partial(run, side, MICRO_BATCHES) for side in names}, rounds)
    case = f"Contrastive step, 2M parameters, 2 ranks of {MICRO_BATCHES} micro-batches"
    yield row(case, "gradient cache", 1.0, runs["muster"], runs["cache"])
    peer = "gradient cache that keeps its last graph too"
    yield row(case, peer, None, runs["muster"], runs["keeping cache"])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        import torch._dynamo  # once, before the fork

        job = sys.argv[2], Contrastive(**json.loads(sys.argv[3]))
        torch.multiprocessing.start_processes(peer_rank, job, RANKS, start_method="fork")
    else:
        harness.main({"gathered": gathered, "accumulated": accumulated}, __doc__)
