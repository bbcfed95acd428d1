"""Runs a model that is in shards and does not train, by gathering each block when it is needed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from muster import dist
from muster.engine.lazy.deferred import Source, cut, defer, realize, source_of, tags
from muster.engine.parts import private
from muster.engine.parts.precision import DTYPES

from .exchange import Request
from .shards import gathered, has_rows, has_rows_of, independent, places_of, replace, shard_of


class Gatherer:
    """Fills `model` from `shards`, which has a tensor for each name of a parameter.

    A block has real parameters only while it runs, and otherwise deferred ones. So code that reads
    a weight from outside its block gets the right values too. Every rank must make one.
    """

    def __init__(
        self, model: nn.Module, shards: dict[str, Any], blocks: list[nn.Module], precision: str
    ) -> None:
        self.shards = shards
        self.places = places_of(model)
        self.rounding = DTYPES.get(precision)  # in which a block's matrices are sent
        self.sources: dict[str, Source] = {}

        names = {parameter: name for name, parameter in model.named_parameters()}
        in_blocks: list[str] = []
        for module in independent(blocks, model):
            own = {p: names.pop(p) for p in module.parameters() if p in names and has_rows(p)}
            block = Block(self, list(own.values()))
            in_blocks += own.values()
            for inner in module.modules():  # A model may call a block's parts, and not the block.
                if own.keys() & set(inner.parameters()):
                    block.watch(inner)
        for name in in_blocks:
            shard = shards[name]
            self.sources[name] = partial(_read, Request(partial(gathered, [shard])))
            self.put(name, defer(self.sources[name], shard.shape, shard.dtype, shard.device))
        with dist.waiting("the all-gather of the model"):
            for name in names.values():  # What lies outside the blocks stays gathered.
                self.put(name, gathered([shards[name]])[0])

    @classmethod
    def shard(
        cls, model: nn.Module, blocks: list[nn.Module], device: torch.device, precision: str
    ) -> None:
        """Shards a model that is whole or deferred. Every rank must call it."""
        shards = {name: shard_of(p, device) for name, p in model.named_parameters()}
        cls(model, shards, blocks, precision)
        for module in model.modules():
            for name, buffer in private.own_buffers(module).items():
                if buffer is not None:
                    realize(buffer)
                    private.own_buffers(module)[name] = buffer.to(device)

    def parameter(self, name: str) -> Any:
        return getattr(*self.places[name][0])

    def put(self, name: str, values: Tensor) -> None:
        parameter = nn.Parameter(values, requires_grad=False)
        vars(parameter).update(tags(self.parameter(name)))
        replace(self.places[name], parameter)


def _read(request: Request, rows: range | None) -> Tensor:
    return cut(request.fetch()[0], rows)


class Block:
    """Gives a block real parameters for as long as it, or a part of it, runs."""

    def __init__(self, gatherer: Gatherer, names: list[str]) -> None:
        self.gatherer = gatherer
        self.names = names
        shards = [gatherer.shards[name] for name in names]
        self.request = Request(partial(gathered, shards, gatherer.rounding))
        self.depth = 0  # how many of its modules are running
        self.lent: list[tuple[str, Any, nn.Parameter]] = []  # each deferred one, and the real one
        self.is_checked = False

    def watch(self, module: nn.Module) -> None:
        if not isinstance(module, torch.jit.ScriptModule):  # That takes no hooks.
            module.register_forward_pre_hook(self.enter, prepend=True)
            module.register_forward_hook(self.leave, always_call=True)

    @torch.compiler.disable
    @torch.inference_mode(False)
    def enter(self, *_: object) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        gatherer = self.gatherer
        for name, values in zip(self.names, self.request.fetch(), strict=True):
            deferred = gatherer.parameter(name)
            if source_of(deferred) is gatherer.sources[name]:
                gatherer.put(name, values)
                self.lent.append((name, deferred, gatherer.parameter(name)))
            else:  # It was written to, as by an eval() that merges an adapter, and stays whole.
                realize(deferred)
        self.versions = private.versions([real for _, _, real in self.lent])

    @torch.compiler.disable
    def leave(self, *_: object) -> None:
        self.depth -= 1
        if self.depth > 0:
            return
        gatherer = self.gatherer
        versions = private.versions([real for _, _, real in self.lent])
        for number, (name, deferred, real) in enumerate(self.lent):
            is_unchanged = gatherer.parameter(name) is real
            is_unchanged &= versions[number] == self.versions[number]
            if is_unchanged and not self.is_checked:  # A write through `.data` has no version.
                is_unchanged = has_rows_of(real, gatherer.shards[name], gatherer.rounding)
            if is_unchanged:
                replace(gatherer.places[name], deferred)
        self.lent = []
        self.is_checked = True
