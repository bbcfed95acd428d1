"""Tasks and bare loops for the tests of this folder. As a script: `subjects.py ddp|fsdp`."""

import os
import sys

import torch
import torch.distributed as td
import torch.nn.functional as F
from gpu.timing import Transformer
from marked import mark
from torch import nn
from torch.utils.data import TensorDataset

from muster.engine import Task
from muster.engine.guards.learning import TargetGuard
from muster.tasks.detection import Detection
from muster.tasks.digits import Digits

SIZE = {"layers": 6, "width": 512, "words": 512, "context": 16}
STEPS = 8


class Words(Task):
    def __init__(self, kind="transformer"):
        self.kind = kind

    def build_model(self, make=None):
        if self.kind == "recurrent":
            return Recurrent()
        model = Transformer(**SIZE)
        if self.kind == "unused":
            model.head.register_parameter("pooler", nn.Parameter(torch.zeros(4)))
        if self.kind == "resizing":
            model.words.register_forward_hook(
                lambda *call: F.interpolate(call[2][None], call[2].shape[1:], mode="bicubic")[0]
            )
        return model

    def train_data(self):
        tokens = torch.zeros(4 * STEPS, SIZE["context"], dtype=torch.long)
        return TensorDataset(tokens, tokens)

    def eval_data(self):
        return torch.utils.data.Subset(self.train_data(), range(2))

    def loss(self, model, batch):
        logits = model(batch[0]).flatten(0, 1)
        return F.cross_entropy(logits, batch[1].flatten(), reduction="sum"), len(logits)

    def predict(self, model, batch):
        return [{"bits": 8 * logits.itemsize} for logits in model(batch[0])]

    def score(self, predictions, data):
        return predictions[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 1)
        self.rnn = nn.RNN(1, 1, 2, dropout=0.5)

    def forward(self, tokens):
        mark(f"seed {torch.cuda.initial_seed()}")
        return self.rnn(self.words(tokens))[0]


class AnyDigits(Digits):
    """For the runs that do not go through marked.py."""

    def __init__(self, augment):
        super().__init__(augment)
        TargetGuard.note = lambda *args, **kwargs: None


class AnyBoxes(Detection):
    """DETR's loss refuses boxes whose corners it finds in the wrong order, as all are here."""

    def build_model(self, make):
        from transformers.loss import loss_for_object_detection as losses

        losses.generalized_box_iou = lambda first, second: losses.box_iou(first, second)[0]
        return super().build_model(make)


def bare_loop(strategy):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["RANK"])))
    td.init_process_group("nccl", device_id=device)
    task = Words()
    model = task.build_model().to(device)
    if strategy == "fsdp":
        for module in [*task.blocks(model), model]:
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    else:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, init_sync=False
        )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, batch in enumerate(
        torch.utils.data.DataLoader(task.train_data(), 2, pin_memory=True)
    ):
        mark(f"step {step + 1}")
        with torch.autocast("cuda", torch.bfloat16):
            total, count = task.loss(model, [one.to(device, non_blocking=True) for one in batch])
        optimizer.zero_grad()
        (total / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    td.destroy_process_group()


if __name__ == "__main__":
    bare_loop(sys.argv[1])
