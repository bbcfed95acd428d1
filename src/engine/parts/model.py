"""From the task's model to one that is ready to train or evaluate."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from muster import dist
from muster.engine.checkpoint import quantized
from muster.engine.lazy.building import construct, materialize
from muster.engine.lazy.deferred import read, source_of
from muster.engine.task import Task
from muster.errors import InputError

from . import private
from .layout import Layout
from .module_state import Snapshot
from .seeds import seed_all


def build_model(task: Task, make: Callable[..., nn.Module], seed: int, layout: Layout) -> nn.Module:
    """The task's model, in training mode. Every rank must call it.

    All get rank 0's initial weights, even from a model that ignores the seed. Some may be
    deferred: see `construct`.
    """
    seed_all(seed, "model", device=layout.device)
    model = construct(task, make, layout.is_sharded)
    quantized.prepare(model, layout.is_sharded)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, tensor in tensors.items():
        if is_lazy(tensor):
            raise InputError(
                f"{name} belongs to a lazy module, and has no shape yet. Give the module its "
                "sizes, or pass one batch through the model in the task's build_model()."
            )
    if dist.get_world_size() > 1:
        _broadcast_from_main(tensors, layout.device)
    set_training_mode(model, _frozen_norms(model))
    return model


@torch.no_grad()
def _broadcast_from_main(tensors: dict[str, Tensor], device: torch.device) -> None:
    dist.require_same("the model", {name: tuple(value.shape) for name, value in tensors.items()})
    deferred = [name for name, value in tensors.items() if source_of(value)]
    dist.require_same("the weights that are deferred", dict.fromkeys(deferred, "deferred"))
    for tensor in tensors.values():
        if tensor.layout != torch.strided or source_of(tensor):
            continue
        tensor = read(tensor)
        received = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
        with dist.waiting("the broadcast of the initial weights"):
            td.broadcast(received.view(-1).view(torch.uint8), 0)
        if not received.to(tensor.device).equal(tensor):  # An expanded one cannot be written.
            tensor.copy_(received)


def place_to_run(
    model: nn.Module, blocks: Callable[[nn.Module], list[nn.Module]], layout: Layout, precision: str
) -> None:
    """Puts a model that does not train on the device, or in shards. Every rank must call it."""
    if layout.is_sharded:
        from muster.engine.strategies.gathering import Gatherer  # It is slow to import.

        Gatherer.shard(model, blocks(model), layout.device, precision)
    else:
        materialize(model)
        model.to(layout.device)


def _frozen_norms(model: nn.Module) -> set[str]:
    """The normalisation layers that their owner froze, and left in eval mode on purpose."""
    if not model.training:  # Hugging Face's models load so, and that says nothing of a layer.
        return set()
    names = set()
    for name, module in model.named_modules():
        if module.training or not hasattr(module, "running_mean"):
            continue
        parameters = list(module.parameters())
        parent = model.get_submodule(name.rpartition(".")[0])
        frozen = not any(parameter.requires_grad for parameter in parameters)
        if frozen and (parameters or parent.training):
            names.add(name)
    return names


class Modes:
    """Which of a model's modules are in eval mode while it trains."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def state_dict(self) -> dict[str, list[str]]:
        return {"eval_modules": modules_in_eval_mode(self.model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["eval_modules"] is not None:
            set_training_mode(self.model, but=state["eval_modules"])


def modules_in_eval_mode(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if not module.training]


def set_training_mode(model: nn.Module, but: Collection[str]) -> None:
    """Calls `model.train()`, and then puts the modules named in `but` back in eval mode."""
    model.train()
    wanted = {module: module.training and name not in but for name, module in model.named_modules()}
    for module, training in wanted.items():  # Parents come first, and switch their children too.
        if module.training != training:
            module.train(training)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Inside, the model is in eval mode. Afterwards each module has its earlier mode."""
    earlier = set(modules_in_eval_mode(model))
    # loralib's layers add an adapter to a frozen weight in eval(), and subtract it in train().
    # The rounding error of that would have every later checkpoint hold the weight.
    merging = [module for module in model.modules() if type(module).train is not nn.Module.train]
    weights = [p for module in merging for p in module.parameters(False) if not p.requires_grad]
    with preserved(weights):
        model.eval()
        try:
            yield
        finally:
            set_training_mode(model, earlier)


@contextmanager
def preserved(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Whatever happens inside, the parameters get their values back."""
    copies = [(parameter, parameter.detach().clone()) for parameter in parameters]
    try:
        yield
    finally:
        for parameter, copy in copies:
            parameter.detach().copy_(copy)


class Parameters:
    """A model's parameters by name. One is `trained` from when it first asks for a gradient."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.named = dict(model.named_parameters())
        self.trained: dict[str, nn.Parameter] = {}
        self.frozen = dict(self.named)
        self.mark_trained(self.thawed())

    def thawed(self) -> list[str]:
        """The names of those that count as frozen, and now ask for a gradient."""
        return [name for name, parameter in self.frozen.items() if parameter.requires_grad]

    def mark_trained(self, names: Iterable[str]) -> None:
        for name in names:
            self.frozen.pop(name, None)
        # The model's order, whenever they were thawed: sums depend on it.
        self.trained = {name: p for name, p in self.named.items() if name not in self.frozen}

    def state_dict(self) -> dict[str, bool]:
        """Whether each trained parameter asks for a gradient at the moment."""
        return {name: parameter.requires_grad for name, parameter in self.trained.items()}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self.mark_trained(state)
        for name, requires_grad in state.items():
            self.named[name].requires_grad_(requires_grad)


def matching(model: nn.Module, pattern: str, key: str) -> list[nn.Parameter]:
    """The parameters whose names match a glob pattern, given in the config's `key`."""
    named = list(model.named_parameters(remove_duplicate=False))
    if found := [parameter for name, parameter in named if fnmatchcase(name, pattern)]:
        return found
    # It is a typo, which would otherwise go unnoticed.
    examples = ", ".join(name for name, _ in named[:: max(len(named) // 4, 1)])
    raise InputError(f"{key}: {pattern!r} matches no parameter. Their names are like {examples}.")


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Applies `train.freeze`."""
    for pattern in patterns:
        for parameter in matching(model, pattern, "train.freeze"):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter left to train. Check train.freeze.")


def normalize_in_fp32(model: nn.Module) -> None:
    """Makes torch's norm layers widen bf16 weights, as their inputs or statistics may be fp32."""
    for module in model.modules():
        is_norm = isinstance(module, nn.LayerNorm | nn.GroupNorm) or hasattr(module, "running_mean")
        if is_norm and {p.dtype for p in module.parameters(recurse=False)} == {torch.float32}:
            module.forward = partial(_with_fp32_weights, module, module.forward)


def _with_fp32_weights(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    table = private.own_parameters(module)
    narrow = {name: p for name, p in table.items() if p is not None and p.dtype == torch.bfloat16}
    table.update({name: parameter.float() for name, parameter in narrow.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        table.update(narrow)


def recompute_activations(blocks: list[nn.Module]) -> None:
    """Turns on activation checkpointing. It patches `forward`, so the model keeps its own keys."""
    if not blocks:
        raise InputError("Activation checkpointing found no layers. Define the task's blocks().")
    for block in blocks:
        block.forward = partial(_recomputed, block, block.forward)


def _recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if not torch.compiler.is_compiling():  # A compiled graph changes its buffers only once.
        # The second forward pass must see what the first saw, in a cache too, and leave no trace.
        before = Snapshot(block, args, dict(kwargs))
        kwargs["context_fn"] = lambda: (nullcontext(), before)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
