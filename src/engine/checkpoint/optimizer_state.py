"""An optimizer's whole `state_dict`, with parameters' names in place of their numbers."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from muster.engine.parts import private
from muster.errors import InputError

from .tensorfile import require_exact_types

# These follow the machine of the moment, not the checkpoint.
_NOT_RESTORED = ("fused", "foreach", "capturable")


def numbers_of(optimizer: Optimizer) -> dict[str, float]:
    """The attributes in which it may count its steps, as Lookahead does, outside its state."""
    return {key: value for key, value in vars(optimizer).items() if type(value) in (int, float)}


def optimizer_state(
    optimizer: Optimizer, names: Mapping[nn.Parameter, str], built: dict[str, float]
) -> dict[str, Any]:
    """All that `optimizer.state_dict()` returns, and the numbers changed since `built`."""
    rest = dict(optimizer.state_dict())
    slots = dict(rest.pop("state", {}))
    require_exact_types(slots, f"the state of {type(optimizer).__name__}")
    groups = rest.pop("param_groups", None)
    members = [[names[p] for p in group["params"]] for group in optimizer.param_groups]
    in_order = [name for group in members for name in group]
    return {
        "state": {name: slots.pop(index, {}) for index, name in enumerate(in_order)},
        "shared": slots,  # what belongs to no parameter, such as MADGRAD's step count
        "groups": groups,
        "members": members,
        "rest": rest,
        "numbers": dict(sorted(numbers_of(optimizer).items() - built.items())),
    }


def load_optimizer_state(
    optimizer: Optimizer, saved: dict[str, Any], parameters: Mapping[str, nn.Parameter]
) -> None:
    """The reverse of `optimizer_state`. The groups get the members that they had then."""
    names = list(saved["state"])
    if missing := [name for name in names if name not in parameters]:
        raise InputError(f"The checkpoint's optimizer has {missing[0]}, which the model lacks.")
    members = saved.get("members") or [[names[i] for i in g["params"]] for g in saved["groups"]]
    _regroup(optimizer, [[parameters[name] for name in group] for group in members])

    slots = {
        index: _laid_out(saved["state"][name], parameters[name])
        for index, name in enumerate(names)
        if saved["state"][name]
    }
    shared = saved.get("shared", {})
    state = dict(saved.get("rest", {}))
    if saved["groups"] is not None:
        groups = optimizer.state_dict()["param_groups"]
        for group, kept in zip(groups, saved["groups"], strict=False):
            group.update({key: value for key, value in kept.items() if key not in _NOT_RESTORED})
        state["param_groups"] = groups
        # torch would call an array's type on its items.
        state["state"] = private.map_only(np.ndarray, torch.from_numpy, slots) | shared
    optimizer.load_state_dict(state)
    for index, kept in slots.items():
        parameter = parameters[names[index]]
        optimizer.state[parameter] = _with_saved_types(optimizer.state[parameter], kept)
    vars(optimizer).update(saved.get("numbers", {}))


def _regroup(optimizer: Optimizer, members: list[list[nn.Parameter]]) -> None:
    """A hook may have thawed parameters, or added groups."""
    for number, parameters in enumerate(members):
        if number < len(optimizer.param_groups):
            optimizer.param_groups[number]["params"][:] = parameters
        else:
            optimizer.add_param_group({"params": parameters})


def _laid_out(value: Any, like: Tensor) -> Any:
    """Files are contiguous, but a fused optimizer needs its state in the parameter's layout."""
    if isinstance(value, dict):
        return _refilled(value, {key: _laid_out(item, like) for key, item in value.items()})
    if like.is_contiguous() or not isinstance(value, Tensor) or value.shape != like.shape:
        return value
    return torch.empty_like(like, dtype=value.dtype).copy_(value)


def _with_saved_types(loaded: Any, saved: Any) -> Any:
    """Undoes what torch's loading does to state that is not a tensor of the parameter's type.

    It casts fp32 master weights and integer counts, turns a string into a generator's text, and
    builds each container anew, so that a deque loses its bound.
    """
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        items = {key: _with_saved_types(item, saved.get(key)) for key, item in loaded.items()}
        return _refilled(saved, items)
    if type(loaded) in (list, tuple) and isinstance(saved, list | tuple):
        return type(loaded)(map(_with_saved_types, loaded, saved))
    if isinstance(loaded, deque) and isinstance(saved, deque):
        return deque(map(_with_saved_types, loaded, saved), saved.maxlen)
    return saved if isinstance(saved, str | set | frozenset | np.ndarray) else loaded


def _refilled(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """A dict of the same kind, with these items."""
    refilled = like.copy()
    refilled.clear()
    refilled.update(items)
    return refilled
