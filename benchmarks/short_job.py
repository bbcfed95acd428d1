"""One short job twice: as a Muster task, and as a bare script: `short_job.py STEPS RATE FILE`."""

import sys

import torch
import torch.distributed as td
import torch.nn.functional as F
from torch import Tensor, nn

from muster.engine import Task

INPUTS = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(1, keepdim=True)


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))


class Regression(Task):
    def train_data(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(INPUTS, TARGETS, strict=True))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, int]:
        return F.mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[0])


def bare(steps: int, rate: float, file: str) -> None:
    td.init_process_group("gloo")
    mine = slice(td.get_rank(), None, td.get_world_size())
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        F.mse_loss(model(INPUTS[mine]), TARGETS[mine]).backward()
        optimizer.step()
        if td.get_rank() == 0:
            print(f"train step {step}/{steps}", flush=True)
    if td.get_rank() == 0:
        torch.save(model.module.state_dict(), file)
    del model
    td.destroy_process_group()


if __name__ == "__main__":
    bare(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
