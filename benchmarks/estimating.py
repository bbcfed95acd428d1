"""Estimates a rank's peak memory on its device, for a Llama of 7B parameters under FSDP.

Muster's own strategy and loss run two steps as rank 0 of torch's fake process group, on tensors
that have no storage, and torch's tracker adds up the live ones. Nothing is measured: the
allocator's waste, the backend's buffers and kernels' workspaces come on top.
"""

import argparse
import warnings
from collections.abc import Sequence
from functools import partial

import harness
import peft
import torch
import torch.distributed as td
from omegaconf import OmegaConf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, LlamaConfig

from muster import dist
from muster.app.config import typed
from muster.engine import Phase
from muster.engine.batches import Batch, MicroBatch
from muster.engine.config import TrainSettings
from muster.engine.parts.loss import Loss
from muster.engine.parts.model import recompute_activations
from muster.engine.parts.precision import LossScaler
from muster.engine.parts.progress import Stopwatch
from muster.engine.parts.step import Step
from muster.engine.strategies.fsdp import FullySharded
from muster.tasks.language_model import LanguageModel
from muster.view.table import format_table

CPU = torch.device("cpu")
CONTEXT = 2048  # tokens in each rank's one sample
RECIPES = {
    "all weights, bf16": {"lora": False, "dtype": torch.float32},
    "LoRA, bf16, frozen weights in bf16": {"lora": True, "dtype": torch.bfloat16},
}


class Tracker(MemTracker):
    """Keeps only the total. torch's figures by module fail on frozen parameters."""

    def ignore(self, *_: object) -> None:
        pass

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = ignore


def agree_alone(call: str, problem: str = "", numbers: Sequence[float] = ()) -> list[float]:
    """In place of `dist.all_reduce_numbers`, whose few numbers the fake group cannot carry."""
    return list(numbers)


def settings_for(ranks: int) -> TrainSettings:
    files = [OmegaConf.load(harness.ROOT / "conf" / name) for name in ("base.yaml", "train.yaml")]
    train = {"strategy": "fsdp", "precision": "bf16", "batch_size": ranks, "max_steps": 2}
    config = OmegaConf.merge(*files, {"train": train})
    return typed(TrainSettings, OmegaConf.to_container(config))


def estimate(ranks: int, layers: int, lora: bool, dtype: torch.dtype) -> float:
    """In GB."""
    settings = settings_for(ranks)
    task = LanguageModel("no tokenizer", context=CONTEXT)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers), dtype=dtype)
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=8))
    td.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    with fake_mode:
        make_fake(model)
    recompute_activations(task.blocks(model.train()))
    strategy = FullySharded(
        model, task.blocks, settings, CPU, Stopwatch()
    )  # Its mesh must be real.
    with fake_mode:
        trained = list(strategy.parameters.trained.values())
        optimizer = torch.optim.AdamW(trained)
        scaler = LossScaler(settings.train, CPU)
        loss = Loss(Phase("loss", task.loss, [optimizer]), strategy, scaler, seed=0)
        tokens = torch.zeros(1, CONTEXT, dtype=torch.long)
        batch = Batch(ranks, [MicroBatch(range(1), (tokens, tokens))])

        tracker = Tracker()
        tracker.track_external(*(parameter.to_local() for parameter in model.parameters()))
        with tracker:
            for number in (1, 2):  # The second has the optimizer's state.
                strategy.forward_backward(loss, trained, batch, Step(number, 2, [optimizer], print))
                optimizer.step()
    td.destroy_process_group()
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"] / 1e9


def make_fake(model: torch.nn.Module) -> None:
    """Replaces the tensors of the meta device by those of the active `FakeTensorMode`."""

    def empty(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype)

    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(empty(old), old.requires_grad))
        for name, old in list(module.named_buffers(recurse=False)):
            setattr(module, name, empty(old))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    dist.all_reduce_numbers = agree_alone
    warnings.simplefilter("ignore", UserWarning)  # torch's, about fake tensors
    rows = []
    for name, recipe in RECIPES.items():
        peak = partial(estimate, layers=args.layers, **recipe)
        rows.append({"recipe": name} | {f"GB on {n} ranks": peak(n) for n in args.ranks})
    print(format_table(rows))


if __name__ == "__main__":
    main()
