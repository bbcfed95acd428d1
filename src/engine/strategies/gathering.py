"""Evaluates a model in shards, although the ranks make different forward passes.

FSDP needs all ranks to call the same blocks in the same order, which uneven batches and `generate`
do not. Here a rank asks for the block that it needs, and all ranks send their rows of it, also
those that need another or have finished. So no sample is repeated or made up to keep them in step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from muster import dist
from muster.engine.lazy.deferred import Source, cut, defer, realize, source_of, tags
from muster.engine.parts import private

from .shards import gathered, has_rows, has_rows_of, independent, places_of, replace, shard_of

NOTHING = -1
# The error shows this name if other ranks make another call, as when score() runs the model.
CALL = "running the model in shards (outside predict and after_evaluation, set eval.strategy=ddp)"


class Gatherer:
    """Fills `model` from `shards`, which has a tensor for each name of a parameter.

    A block has real parameters only while it runs, and otherwise deferred ones. So code that reads
    a weight from outside its block gets the right values too. Every rank must make one, and must
    call `finish` between any use of the model and any other collective.
    """

    def __init__(self, model: nn.Module, shards: dict[str, Any], blocks: list[nn.Module]) -> None:
        self.shards = shards
        self.places = places_of(model)
        self.requests: list[list[str]] = []  # what a rank may ask for: a block, or one parameter
        self.served = NOTHING
        self.sources: dict[str, Source] = {}

        names = {parameter: name for name, parameter in model.named_parameters()}
        for module in independent(blocks, model):
            own = {p: names.pop(p) for p in module.parameters() if p in names and has_rows(p)}
            block = Block(self, list(own.values()))
            for inner in module.modules():  # A model may call a block's parts, and not the block.
                if own.keys() & set(inner.parameters()):
                    block.watch(inner)
        for name in [name for request in self.requests for name in request]:
            self.sources[name] = partial(self.read, self.add_request([name]))
            shard = shards[name]
            self.put(name, defer(self.sources[name], shard.shape, shard.dtype, shard.device))
        with dist.waiting("the all-gather of the model"):
            for name in names.values():  # What lies outside the blocks stays gathered.
                self.put(name, gathered(shards[name]))

    @classmethod
    def of(cls, model: nn.Module, blocks: list[nn.Module], device: torch.device) -> "Gatherer":
        """Shards a model that is only to be evaluated. Every rank must call it."""
        shards = {name: shard_of(p, device) for name, p in model.named_parameters()}
        gatherer = cls(model, shards, blocks)
        for module in model.modules():
            for name, buffer in private.own_buffers(module).items():
                if buffer is not None:
                    realize(buffer)
                    private.own_buffers(module)[name] = buffer.to(device)
        return gatherer

    def add_request(self, names: list[str]) -> int:
        self.requests.append(names)
        return len(self.requests) - 1

    def parameter(self, name: str) -> Any:
        return getattr(*self.places[name][0])

    def put(self, name: str, values: Tensor) -> None:
        parameter = nn.Parameter(values, requires_grad=False)
        vars(parameter).update(tags(self.parameter(name)))
        replace(self.places[name], parameter)

    def read(self, request: int, rows: range | None) -> Tensor:
        return cut(self.fetch(request)[0], rows)

    def fetch(self, request: int) -> list[Tensor]:
        """Serves the other ranks until this rank's turn comes. Returns the whole tensors."""
        while (due := self.agree(request)) != NOTHING:
            with dist.waiting("the all-gather of a block"):
                if due == request:
                    return [gathered(self.shards[name]) for name in self.requests[due]]
                for name in self.requests[due]:
                    gathered(self.shards[name])
        return []

    def finish(self) -> None:
        """Serves the other ranks until none needs more. Every rank must call it."""
        self.fetch(NOTHING)

    def agree(self, request: int) -> int:
        """The request to serve next. They are taken in a circle, so that ranks fall into step."""
        rank, world_size = dist.get_dist_info()
        own = [request if other == rank else 0 for other in range(world_size)]
        everyone = dist.all_reduce_numbers(CALL, numbers=own)
        wanted = {int(number) for number in everyone} - {NOTHING}
        ahead = [number for number in wanted if number > self.served]
        self.served = min(ahead or wanted, default=NOTHING)
        return self.served


class Block:
    """Gives a block real parameters for as long as it, or a part of it, runs."""

    def __init__(self, gatherer: Gatherer, names: list[str]) -> None:
        self.gatherer = gatherer
        self.names = names
        self.request = gatherer.add_request(names)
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
        for name, values in zip(self.names, gatherer.fetch(self.request), strict=True):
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
                is_unchanged = has_rows_of(real, gatherer.shards[name])
            if is_unchanged:
                replace(gatherer.places[name], deferred)
        self.lent = []
        self.is_checked = True
