"""Watches the modules that FSDP gathers for a forward pass, for what FSDP gets wrong."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from muster.engine.parts import private
from muster.errors import InputError

from .order import BlockOrder
from .shards import has_rows, has_rows_of

USE_DDP = "Or use train.strategy=ddp."


class Unit:
    """Make it just before `fully_shard(module)`, and call `watch` just after."""

    def __init__(self, module: Any, name: str, used: set[Tensor], order: BlockOrder | None) -> None:
        """Without an `order`, the guards are off."""
        self.module = module
        self.name = name
        self.used = used
        self.order = order
        self.audited = False
        self.places = []  # of the parameters that no inner unit has taken
        types = set()
        for path, parameter in module.named_parameters():
            if has_rows(parameter) and not isinstance(parameter, DTensor):
                owner, _, attribute = path.rpartition(".")
                self.places.append((module.get_submodule(owner), attribute, path))
                types |= {parameter.dtype} if parameter.requires_grad else set()
        if len(types) > 1:
            raise InputError(
                f"FSDP cannot train parameters of several types in {name}. Give them one. {USE_DDP}"
            )
        self.hooked: set[Tensor] = set()

    def parameters(self) -> list[Any]:
        """The gathered copies during the module's forward pass, and else the shards."""
        return [getattr(owner, attribute) for owner, attribute, _ in self.places]

    def watch(self) -> None:
        self.shards = self.parameters()
        self.module.register_forward_pre_hook(self.before_gathering, prepend=True)
        self.module.register_forward_pre_hook(self.before_forward)
        self.module.register_forward_hook(self.after_forward, prepend=True)

    @torch.compiler.disable
    def before_gathering(self, *_: object) -> None:
        if self.order:
            self.order.arrive(self.name)

    @torch.compiler.disable
    def before_forward(self, *_: object) -> None:
        copies = self.parameters()
        self.versions = private.versions(copies)
        used = self.used  # A hook that held `self` would keep the model from being freed.
        for copy, shard in zip(copies, self.shards, strict=True):
            if copy.requires_grad and copy not in self.hooked:
                copy.register_post_accumulate_grad_hook(lambda _, shard=shard: used.add(shard))
                self.hooked.add(copy)

    @torch.compiler.disable
    def after_forward(self, *_: object) -> None:
        copies = self.parameters()
        for copy, shard in zip(copies, self.shards, strict=True):
            if copy.requires_grad != shard.requires_grad:
                shard.requires_grad_(copy.requires_grad)
        if not self.order:
            return
        versions = private.versions(copies)
        for number, (copy, shard) in enumerate(zip(copies, self.shards, strict=True)):
            written = versions[number] != self.versions[number]
            # A backward() inside the task's loss has freed the copy.
            compares = self.audited and not isinstance(copy, DTensor)
            if written or (compares and not has_rows_of(copy, shard)):
                raise InputError(
                    f"A forward pass of {self.name} changed {self.places[number][2]}. Under FSDP "
                    "that reaches only a copy, and is lost. Change it in the task's "
                    f"after_step(model, step). {USE_DDP}"
                )
