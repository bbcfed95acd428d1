"""Runs the task's `build_model`. For a model in shards, its weights stay deferred."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import safetensors
import torch
from torch import Tensor, nn

from muster import dist
from muster.engine.checkpoint.streaming import open_tensors, size_of
from muster.engine.parts import private
from muster.errors import InputError

from .deferred import aten, computed, defer, realize, source_of, tags, watching

log = logging.getLogger(__name__)

FACTORIES = {aten.empty, aten.zeros, aten.ones, aten.full, aten.rand, aten.randn}
# What torch.nn.init and its like do to a whole tensor.
INITIALIZERS = {aten.uniform_, aten.normal_, aten.fill_, aten.zero_, aten.mul_, aten.add_}
INITIALIZERS |= {aten.div_, aten.clamp_, aten.erfinv_}
SMALLEST = 256  # elements of a tensor that is worth deferring
MUCH_MEMORY = 10**9  # bytes


class Builder(Protocol):
    """What `construct` needs of a task."""

    deferred_init: bool | None

    def build_model(self, make: Callable[..., nn.Module]) -> nn.Module: ...


def construct(task: Builder, make: Callable[..., nn.Module], in_shards: bool) -> nn.Module:
    """The task's model. Load its weights next, and then shard it or call `materialize`.

    With `in_shards`, what `from_pretrained` would read stays in its files. So does what a
    constructor would draw at random, if the task sets `deferred_init`.
    """
    in_shards = in_shards and task.deferred_init is not False
    with ExitStack() as contexts:
        if in_shards:
            watcher = contexts.enter_context(watching())
            contexts.enter_context(pretrained_weights_deferred())
        if task.deferred_init:
            contexts.enter_context(DeferredInit(in_shards))
            contexts.enter_context(private.wrapping_trunc_normal(_trunc_normal))
        try:
            model = task.build_model(make)
        except Exception as error:
            if in_shards and watcher.made:
                error.add_note(
                    "The model's weights were deferred, to load them in shards. If that is the "
                    "cause, set deferred_init = False in the task's class."
                )
            raise
    if in_shards:  # The rest are buffers, or belong to another model that the task keeps.
        watcher.realize_all(but=model.parameters())
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_meta:
            _await_weights(name, tensor)
    if in_shards and dist.is_main_process():
        _warn_if_whole(model)
    return model


def _warn_if_whole(model: nn.Module) -> None:
    """Otherwise only a lack of memory would tell that a large model was not deferred."""
    whole = {name: size_of(p) for name, p in model.named_parameters() if not source_of(p)}
    total = sum(whole.values())
    if total > MUCH_MEMORY:
        log.warning(
            f"Every rank has built {total / 1e9:.1f} GB of the weights whole, such as "
            f"{max(whole, key=whole.__getitem__)}. docs/training.md says how to avoid that."
        )


def materialize(model: nn.Module) -> None:
    """Makes all of a model's deferred tensors ordinary ones."""
    for tensor in [*model.parameters(), *model.buffers()]:
        realize(tensor)


def _await_weights(name: str, tensor: Tensor) -> None:
    """Turns a tensor of the meta device into one that can be loaded, and must be."""

    def refuse(rows: range | None) -> Tensor:
        raise InputError(
            f"{name} was built on the meta device, and no weights file gives its values. Build "
            "the model as usual, and set deferred_init = True in the task's class: that takes "
            "no more memory, and keeps buffers and initial values."
        )

    waiting = defer(refuse, tensor.shape, tensor.dtype)
    if isinstance(tensor, nn.Parameter):
        waiting = nn.Parameter(waiting, tensor.requires_grad)
    vars(waiting).update(tags(tensor))
    torch.utils.swap_tensors(tensor, waiting)


class DeferredInit(private.TorchDispatchMode):
    """Gives each random operation its own seed, so that it can be run later with the same result.

    With `postpones`, a new tensor only records how it is initialized.
    """

    def __init__(self, postpones: bool) -> None:
        super().__init__()
        self.postpones = postpones

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = partial(func, **kwargs)
        if kwargs.get("generator") is not None:
            return run(*args)
        if torch.Tag.nondeterministic_seeded in func.tags:
            run = partial(_seeded, int(torch.randint(1 << 62, (), device="cpu")), run)
        if not self.postpones:
            return run(*args)

        tensors = [one for one in [*args, *kwargs.values()] if isinstance(one, Tensor)]
        on_cpu = kwargs.get("device") == torch.device("cpu")
        if func.overloadpacket in FACTORIES and on_cpu and not tensors:
            like = func(*args, **kwargs | {"device": "meta"})
            if like.numel() >= SMALLEST and like.layout == torch.strided and like.is_contiguous():
                make = partial(run, *args, dtype=like.dtype)
                return defer(computed(make), like.shape, like.dtype)
        if func.overloadpacket in INITIALIZERS and len(tensors) == 1:
            target, *rest = args
            if source := source_of(target):
                target.cell.source = computed(lambda values: run(values, *rest), source)
                return target
        return run(*args)


def _seeded(seed: int, run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return run(*args, **kwargs)


def _trunc_normal(
    fill: Callable[..., Tensor], tensor: Any, *numbers: float, generator: Any = None
) -> Tensor:
    """torch's looks at what it has drawn, so it can only be deferred in one piece."""
    if generator is not None or not tensor.is_cpu:
        return fill(tensor, *numbers, generator=generator)
    seed = int(torch.randint(1 << 62, (), device="cpu"))

    def draw(values: Tensor) -> Tensor:
        return fill(values, *numbers, generator=torch.Generator().manual_seed(seed))

    if not source_of(tensor):
        return draw(tensor)
    empty = partial(torch.empty, tensor.shape, dtype=tensor.dtype, device="cpu")
    tensor.cell.source = computed(lambda: draw(empty()))
    return tensor


@contextmanager
def pretrained_weights_deferred() -> Iterator[None]:
    """Inside, transformers finds deferred tensors in a safetensors file.

    All else is `from_pretrained`'s own doing: it builds on the meta device, renames and ties
    weights, computes the buffers that no file holds, and initializes a new head.
    """
    real_open = safetensors.safe_open
    is_active = True

    def deferring_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        file = real_open(filename, *args, **kwargs)
        # transformers imports this only to quantize, which takes real tensors.
        quantizes = "transformers.integrations.bitsandbytes" in sys.modules
        return _File(file, Path(filename)) if is_active and not quantizes else file

    def install(opener: Any) -> None:  # transformers may be imported before, or in between.
        for name in ("safetensors", "transformers.modeling_utils"):
            if name in sys.modules:
                vars(sys.modules[name])["safe_open"] = opener

    install(deferring_open)
    try:
        yield
    finally:
        is_active = False
        install(real_open)


class _File:
    """An open safetensors file, in which `get_slice(name)[...]` is deferred."""

    def __init__(self, file: Any, path: Path) -> None:
        self.file = file
        self.tensors = open_tensors(path)

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self.file.get_slice(name), self.tensors[name])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: Any) -> None:
        self.file.__exit__(*error)


class _Slice:
    def __init__(self, real: Any, tensor: Tensor) -> None:
        self.real = real
        self.tensor = tensor

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor.clone() if index is Ellipsis else self.real[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)
