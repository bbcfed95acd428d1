"""Fully sharded training: each rank holds a slice of the weights, gradients and optimizer."""

import copy
import dis
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from muster import dist
from muster.dist.monitor import marks
from muster.engine.batches import Batch, Rows
from muster.engine.lazy.deferred import Deferred, own_rows, read, realize, tags
from muster.engine.parallel import Forward, Strategy, add_sums, divisor
from muster.engine.parts import private
from muster.engine.parts.layout import local_part
from muster.engine.parts.module_state import Attributes, extra_states, set_attributes
from muster.engine.reading.lengths import Lengths
from muster.errors import InputError

from . import exchange
from .buckets import Buckets
from .gathering import Gatherer
from .order import BlockOrder
from .shards import Places, has_rows, independent, patch_dtensor, places_of, replace
from .units import USE_DDP, Unit

T = TypeVar("T")

TORCHS_COMPLAINTS = re.compile(r"DTensor|[Ss]harding|placement change|fsdp::|storage of size 0")
MIXED_TYPES = re.compile(r"BFloat16|bfloat16|mixed dtype")


class FullySharded(Strategy):
    def prepare(self) -> None:
        _require_shardable(self.model)
        patch_dtensor()
        # A scalar, such as a learned temperature, has no rows. Every rank keeps all of it.
        self.scalars = [p for p in self.model.parameters() if not has_rows(p)]
        for tensor in [*self.model.buffers(), *self.scalars]:
            realize(tensor)
        self.outline = _outline_of(self.model)
        given_tags = {name: tags(parameter) for name, parameter in self.model.named_parameters()}
        places = {getattr(*own[0]): own for own in places_of(self.model).values()}
        places = {tensor: own for tensor, own in places.items() if isinstance(tensor, Deferred)}

        for scalar in self.scalars:
            scalar.data = scalar.data.to(self.device)
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        names = {module: name for name, module in self.model.named_modules()}
        self.used: set[Tensor] = set()  # what got a gradient on this rank
        self.order = BlockOrder() if self.guards.passes else None
        self.units = []
        for module in [*independent(self.blocks(self.model), self.model), self.caller]:
            for parameter in [p for p in module.parameters() if p in places]:
                self.read_own_rows(parameter, places.pop(parameter))
            unit = Unit(module, names.get(module, "the model"), self.used, self.order)
            policy = self.precision_of(unit)
            root = fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params={*self.scalars})
            unit.watch()
            self.units.append(unit)
        # Else ranks whose samples use different parameters would send different sizes.
        root.set_reduce_scatter_unused_params(True)
        for name, parameter in self.model.named_parameters():  # Tags, as for weight decay
            vars(parameter).update(given_tags[name])
        self.attributes = Attributes(self.model, {})

    def read_own_rows(self, deferred: Tensor, places: Places) -> None:
        """Replaces a deferred parameter by one of which only the rows that FSDP keeps are set."""
        rows = own_rows(len(deferred))
        values = torch.empty(deferred.shape, dtype=deferred.dtype, device=self.device)
        values[rows.start : rows.stop] = read(deferred, rows)
        replace(places, nn.Parameter(values, deferred.requires_grad))
        dist.advance()

    def precision_of(self, unit: Unit) -> MixedPrecisionPolicy:
        """Under bf16 a unit is gathered in bf16. Autograd would keep autocast's whole copies."""
        is_double = any(parameter.dtype == torch.float64 for parameter in unit.parameters())
        if self.cfg.precision != "bf16" or is_double:  # Autocast leaves float64 alone too.
            return MixedPrecisionPolicy()
        # Casting the inputs would round a batch's labels.
        return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)

    def deal(self, size: int, lengths: Lengths) -> list[list[Rows]]:
        """Every forward pass is a collective, so each rank makes as many as the busiest."""
        by_rank = super().deal(size, lengths)
        most = max(map(len, by_rank))
        return [own + [range(0)] * (most - len(own)) for own in by_rank]

    def begin(self, parameters: list[nn.Parameter]) -> None:
        self.own_parameters = parameters
        self.buckets = Buckets([], self.device, parameters)
        self.used.clear()
        for unit in self.units:
            unit.audited = self.audited

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        used = set(self.used)
        name = getattr(function, "__name__", "")
        with self.order.forward_pass(name) if self.order else nullcontext():
            returned = super().call(function, *arguments)
        self.used &= used  # A backward() inside the task's loss does not count.
        return returned

    def accumulate(
        self, forward: Forward, batch: Batch, features: Sequence[Tensor] = (), last: bool = True
    ) -> None:
        for micro_batch in batch.micro_batches:
            output = forward(micro_batch)
            add_sums(self.buckets.each_sum, output.sums)
            if output.tensors:
                torch.autograd.backward(output.tensors, output.gradients)
        self.all_reduce_features(features)

    def finish(self, divides: bool) -> Tensor:
        for unit in self.units:  # A forward pass with no backward pass leaves some gathered.
            unit.module.reshard()
        marks.mark(waiting="")
        self.watch.lap("compute")
        self.used.update(scalar for scalar in self.scalars if scalar.grad is not None)
        self.post(self.buckets, self.own_parameters, self.used)
        with dist.waiting("the all-reduce of gradients", counted=True):
            td.all_reduce(self.buckets.flats[0])
        used = set(self.own_parameters) - set(self.settle(self.buckets, self.own_parameters))
        for scalar in [scalar for scalar in self.scalars if scalar in used]:
            if scalar.grad is None:
                scalar.grad = torch.zeros_like(scalar)
            with dist.waiting("the all-reduce of gradients"):
                td.all_reduce(scalar.grad.div_(self.world_size))

        gradients = []
        for parameter in self.parameters.trained.values():
            if parameter not in used:  # FSDP gave it zeros, with which it would still be updated.
                parameter.grad = None
            elif parameter.grad is not None:
                gradients.append(local_part(parameter.grad))
        sums = self.buckets.sums
        count = divisor(sums[0])
        if gradients:  # FSDP has averaged them over the ranks.
            private.multiply_each_(gradients, self.world_size / count)
        sums[1:] /= count
        return sums

    def explain(self, error: Exception) -> None:
        if not _comes_from_torch(error):
            return
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        if TORCHS_COMPLAINTS.search(cause):
            raise InputError(
                "FSDP cannot do what the task or the optimizer asks. A parameter is whole only in "
                "its block's forward(), its gradient must be dense, and the loss may run no "
                f"backward pass of its own. torch says: {cause:.200}. Use train.strategy=ddp."
            ) from error
        if self.cfg.precision == "bf16" and MIXED_TYPES.search(cause):
            raise InputError(
                "Under FSDP with bf16 the weights are bf16 in a forward pass, also where autocast "
                f"does not act. torch says: {cause:.200}. Cast the weight or the input there, or "
                "use train.precision=fp32 or train.strategy=ddp."
            ) from error

    @contextmanager
    def model_to_evaluate(self, in_shards: bool) -> Iterator[nn.Module]:
        """A copy without FSDP, since ranks make unequal passes. Every rank must enter it.

        It is whole, or else a `Gatherer` fills it block by block.
        """
        model = self.empty_copy()
        shards = dict(self.model.named_parameters())
        places = places_of(model)
        blocks = self.blocks(model) if in_shards else []
        Gatherer(model, shards, blocks, self.eval_precision)
        yield model
        exchange.finish()
        # The copy may be in a reference cycle, as with activation checkpointing, and live on.
        for name, empty in self.outline.named_parameters():
            replace(places[name], empty)

    def empty_copy(self) -> nn.Module:
        """It has the model's present buffers and attributes, and parameters on the meta device."""
        model = _outline_of(self.outline)
        twins = dict(model.named_modules())
        for name, module in self.model.named_modules():
            if name in twins:
                twins[name].training = module.training
                private.own_buffers(twins[name]).update(private.own_buffers(module))
        set_attributes(model, self.attributes.changes(), self.device)
        for name, state in extra_states(self.model).items():
            model.get_submodule(name).set_extra_state(copy.deepcopy(state))
        return model


def _comes_from_torch(error: Exception) -> bool:
    """Whether torch's Python raised it, or a compiled function did, and no other `raise`."""
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    frame = trace.tb_frame
    is_statement = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return not is_statement or frame.f_globals.get("__name__", "").startswith("torch.")


def _require_shardable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"FSDP cannot shard {name}, a TorchScript module. Use ddp.")
    for name, parameter in model.named_parameters():
        if not parameter.is_contiguous() or parameter.is_complex():
            raise InputError(f"FSDP cannot shard {name}. Make it contiguous and real. {USE_DDP}")


def _outline_of(model: nn.Module) -> nn.Module:
    """A copy of `model` with parameters on the meta device. Tied ones stay tied."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        memo[id(parameter)] = nn.Parameter(empty, requires_grad=False)
    for module in model.modules():  # deepcopy refuses what weight_norm and pruning compute.
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
    return copy.deepcopy(model, memo)
