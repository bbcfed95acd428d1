"""Puts weights into a model."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from muster import dist
from muster.engine.lazy.deferred import values_of, watching
from muster.engine.parts.module_state import set_attributes
from muster.errors import InputError

from . import adapters, foreign, quantized
from .weights import Weights

log = logging.getLogger(__name__)


def load_weights(
    model: nn.Module,
    weights: Weights,
    entry: str | None = None,
    strict: bool = True,
    say: Callable[[str], object] = log.info,
) -> None:
    """Loads through the model's own `load_state_dict`, so that its hooks see everything.

    Without `strict`, what does not fit is left as it was built, with a warning. `say` is told
    which part of another trainer's file was taken. A deferred parameter stays so, and only learns
    where its values lie. If the weights come from rank 0, every rank must call it.
    """
    with watching() as watcher:
        _load(model, weights, entry, strict, say)
    watcher.realize_all()  # what a hook has kept


def _load(
    model: nn.Module,
    weights: Weights,
    entry: str | None,
    strict: bool,
    say: Callable[[str], object],
) -> None:
    if weights.adapter and adapters.peft_model_in(model)[1] is None:
        adapters.merge(model, weights.source)
        return
    state = weights.entries.get("", {})
    modules = dict(model.named_modules())
    for name in weights.resized:  # torch loads a buffer only into one of the same shape.
        owner, _, attribute = name.rpartition(".")
        if owner in modules:
            like = state[name]
            modules[owner].register_buffer(attribute, torch.empty(like.shape, dtype=like.dtype))
    own = model.state_dict(keep_vars=True)
    is_plain = weights.entries.keys() == {""} and state.keys() <= own.keys()
    renamed = None
    if entry is not None or not is_plain:
        shapes = {name: getattr(value, "shape", None) for name, value in own.items()}
        entries = foreign.translate(weights.entries, model)
        renamed = adapters.fit_around_adapters(entries, model, weights.source, weights.adapter)
        state, choice = foreign.choose(renamed or entries, shapes, weights.source, entry)
        if choice:
            say(choice)
    state = quantized.load_scales(model, state)
    state = {name: _to_load(value, own.get(name)) for name, value in state.items()}
    state = _with_tied_names(state, own)

    missing, unused = _load_what_fits(model, state, weights.source)
    if weights.lacks_extra_state:
        missing = [name for name in missing if not name.endswith("_extra_state")]
    if renamed:  # The file is of the base alone, or of the adapter alone.
        missing = [name for name in missing if (".lora_" in name) == bool(weights.adapter)]
        strict |= bool(weights.adapter and unused)
    if missing or unused:
        misfit = (
            f"{weights.source} does not fit the model: it lacks {len(missing)} tensors "
            f"{missing[:5]} and has {len(unused)} of another name or shape {unused[:5]}."
        )
        if strict or len(unused) == len(state):
            raise InputError(f"{misfit} Give the model that made it, with model=NAME.")
        if dist.is_main_process():
            log.warning(f"{misfit} Those keep their initial values.")

    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name in weights.parameters and weights.parameters[name].shape == tensor.shape:
            tensor.detach().copy_(_to_load(weights.parameters[name], tensor))
    if strict:
        set_attributes(model, weights.attributes, weights.device)


def _to_load(value: Any, place: Any) -> Any:
    """Buffers and extra state are read now, since modules keep what they are given for those."""
    if place is not None and not isinstance(place, nn.Parameter):
        return values_of(value)
    return value.detach() if isinstance(value, torch.Tensor) else value  # one that is watched


def _with_tied_names(state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`state` with each tied weight under all of the model's names for it. A file needs one."""
    tensors = {name: value for name, value in own.items() if isinstance(value, torch.Tensor)}
    given = {tensors[name]: state[name] for name in tensors if name in state}
    return {name: given[tensor] for name, tensor in tensors.items() if tensor in given} | state


def _load_what_fits(
    model: nn.Module, state: dict[str, Any], source: str
) -> tuple[list[str], list[str]]:
    """Returns the model's keys that got no value, and the keys of `state` that found no place."""
    given = model.state_dict()  # It carries the modules' version numbers, which their hooks read.
    given.clear()
    given.update(state)
    try:
        return _load_and_compare(model, given)
    except RuntimeError as error:
        # Only now can shapes be compared, since a hook may have resized a buffer.
        own = model.state_dict()
        shapes = {name: getattr(value, "shape", None) for name, value in own.items()}
        fitting = {
            name: value
            for name, value in state.items()
            if name not in own or getattr(value, "shape", None) == shapes[name]
        }
        if len(fitting) == len(state):
            raise InputError(f"The model cannot load {source}. {error}") from None
        missing, unused = _load_what_fits(model, fitting, source)
        return missing, [name for name in state if name not in fitting] + unused


def _load_and_compare(model: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys, also from an override that returns nothing."""
    signature = inspect.signature(model.load_state_dict)
    options = {"strict": False} if len(signature.parameters) > 1 else {}
    keys = dict.fromkeys(state)
    outcomes = []  # torch's own method reports to this hook, however it is called.
    hook = nn.Module.register_load_state_dict_post_hook(model, lambda _, one: outcomes.append(one))
    with hook:
        outcome = model.load_state_dict(state, **options)
    for found in [outcome, *outcomes]:
        if hasattr(found, "missing_keys"):
            return list(found.missing_keys), list(found.unexpected_keys)
    own = model.state_dict()
    return [name for name in own if name not in keys], [name for name in keys if name not in own]
