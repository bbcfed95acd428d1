"""What modules keep besides their parameters: buffers, counters, flags and cached tensors.

A `Snapshot` takes it back, for a pass that is repeated or skipped. `Attributes` finds the part that
a state dict lacks, for a checkpoint.

Neither touches the flag with which a module notes that it has set itself up, by adding hooks or
swapping submodules. That work can be neither saved nor taken back, and the flag must stay with it.
"""

import copy
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from muster.engine.checkpoint.tensorfile import encode
from muster.engine.guards.fingerprints import fingerprints
from muster.errors import InputError

from . import private
from .layout import local_part
from .nested import leaves

Changes = dict[str, dict[str, Any]]  # by the module's name, and then by the attribute's

LARGEST_MASK = 1 << 16  # elements of one byte; beyond that it is a constant, or packed weights
TORCHS_OWN = frozenset(vars(nn.Module()))


def extra_states(model: nn.Module) -> dict[str, Any]:
    """What `get_extra_state` gives, by the name of each module that has it."""
    return {
        name: module.get_extra_state()
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def set_extra_states(model: nn.Module, states: dict[str, Any]) -> None:
    """The reverse of `extra_states`."""
    for name, state in states.items():
        model.get_submodule(name).set_extra_state(state)


def saved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that belong in its state dict, with those that are still None."""
    unsaved = private.unsaved_buffer_names(module)
    return {name: one for name, one in private.own_buffers(module).items() if name not in unsaved}


class SetUp:
    """Tells which flags have come with new hooks or submodules, since it was made."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self.children = {name: list(module.children()) for name, module in modules.items()}
        self.hooks = {name: private.hooks_of(module) for name, module in modules.items()}
        self.before = {name: dict(vars(module)) for name, module in modules.items()}

    def flags(self) -> set[str]:
        """The names of the changed flags of each such module, or else of its nearest parent."""
        modules = self.modules.items()
        swapped = [name for name, one in modules if list(one.children()) != self.children[name]]
        hooked = [name for name, one in modules if private.hooks_of(one) != self.hooks[name]]
        of_swaps = {flag for name in swapped for flag in self._nearest_flags(name, set())}
        # Hooks have a flag of their own, which may lie above that of a swap.
        hooked = [name for name in hooked if name not in swapped]
        return of_swaps.union(*(self._nearest_flags(name, of_swaps) for name in hooked))

    def _nearest_flags(self, name: str, taken: set[str]) -> set[str]:
        while not (flags := self._changed_flags(name) - taken) and name:
            name = name.rpartition(".")[0]
        return flags

    def _changed_flags(self, name: str) -> set[str]:
        before = self.before[name]
        return {
            key
            for key, value in vars(self.modules[name]).items()
            if type(value) in (bool, str) and key not in TORCHS_OWN
            if type(before.get(key)) is not type(value) or before[key] != value
        }


class Snapshot:
    """A model's buffers and attributes as they are now, and what `others` hold, such as a cache.

    `restore` goes back to it. Inside `with snapshot:` the model has a copy of it, and afterwards
    its own state again.
    """

    def __init__(self, model: nn.Module, *others: Any) -> None:
        modules = dict(model.named_modules())
        self.set_up = SetUp(modules)
        self.tables: list[Any] = [vars(module) for module in modules.values()]
        self.tables += [private.own_buffers(module) for module in modules.values()]
        self.values = {
            value: local_part(value).clone()
            for table in self.tables
            for value in table.values()
            if _may_change_in_place(value)
        }
        self.tables += _tables_in(others, set())
        self.taken = self._read()

    @torch.no_grad()
    def restore(self) -> None:
        """Puts the values back into the same tensors, which others may refer to."""
        self._write(self.taken)
        for tensor, value in self.values.items():
            if local_part(tensor).shape == value.shape:
                local_part(tensor).copy_(value)
            else:
                tensor.data = value.clone()

    def __enter__(self) -> None:
        self.live = self._read()
        # A graph may have saved the model's own tensors, so they must not be written to.
        copies = {id(own): value.clone() for own, value in self.values.items() if _is_state(own)}
        self._write(self.taken, lambda value: copies.get(id(value), value))

    def __exit__(self, *error: object) -> None:
        self._write(self.live)

    def _read(self) -> list[Any]:
        return [list(one) if isinstance(one, list) else dict(one.items()) for one in self.tables]

    def _write(self, contents: list[Any], swap: Callable[[Any], Any] = lambda value: value) -> None:
        flags = self.set_up.flags()
        for table, content in zip(self.tables, contents, strict=True):
            if isinstance(table, list):
                table[:] = content
                continue
            for key in set(table.keys()) - content.keys() - flags:
                del table[key]
            for key, value in content.items():
                value = swap(value)
                if key not in flags and (key not in table or table[key] is not value):
                    table[key] = value


def _tables_in(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """The lists and dicts in these values, and those that hold their objects' attributes."""
    for value in values:
        if isinstance(value, Tensor) or callable(value) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, tuple):
            yield from _tables_in(value, seen)
        elif type(value) in (list, dict):
            yield value
            yield from _tables_in(value.values() if isinstance(value, dict) else value, seen)
        elif hasattr(value, "__dict__"):
            yield from _tables_in([vars(value)], seen)


def _may_change_in_place(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad or not is_writable(value):
        return False
    return not value.is_inference() and (value.itemsize > 1 or value.numel() <= LARGEST_MASK)


def is_writable(tensor: Tensor) -> bool:
    """Sparse and expanded tensors cannot be written element by element."""
    return tensor.layout == torch.strided and (tensor.is_contiguous() or 0 not in tensor.stride())


class Attributes:
    """Tells which attributes and unsaved buffers have changed since it was made."""

    def __init__(self, model: nn.Module, changed_earlier: Changes) -> None:
        self.modules = dict(model.named_modules())
        self.set_up = SetUp(self.modules)
        self.changed_earlier = changed_earlier
        self.built = self._digests()

    def changes(self) -> Changes:
        """Leaves out a module that has built something that cannot be saved.

        It will build that again, and its numbers and flags would otherwise say that it need not.
        """
        flags = self.set_up.flags()
        changes: Changes = {}
        for name, digests in self._digests().items():
            values = _attributes(self.modules[name])
            built = self.built[name]
            new = [key for key in digests if built.get(key, "null") == "null"]
            if any(digests[key] is None and not _has_graph(values[key]) for key in new):
                continue
            for key, digest in digests.items():
                has_changed = digest != built.get(key) or key in self.changed_earlier.get(name, ())
                if has_changed and digest is not None and key not in flags:
                    changes.setdefault(name, {})[key] = values[key]
        return changes

    def _digests(self) -> dict[str, dict[str, str | None]]:
        """Text that changes when a value does; None for one that cannot be saved."""
        return {
            name: {key: _digest(value) for key, value in _attributes(module).items()}
            for name, module in self.modules.items()
        }


def _attributes(module: nn.Module) -> dict[str, Any]:
    values = {key: value for key, value in vars(module).items() if key not in TORCHS_OWN}
    for key in private.unsaved_buffer_names(module):
        values[key] = private.own_buffers(module).get(key)
    return values


def _digest(value: Any) -> str | None:
    def fingerprint(path: str, tensor: Tensor) -> str:
        if not _is_state(tensor):
            raise InputError(f"{path} is a parameter or an activation.")
        return fingerprints({path: tensor})[path]

    try:
        return json.dumps(encode(value, fingerprint))
    except (InputError, RecursionError):
        return None


def _is_state(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.requires_grad and not tensor.is_meta


def _has_graph(value: Any) -> bool:
    """Whether it holds an activation, which the next forward pass will replace."""
    tables = [value, *_tables_in([value], set())]
    return any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for _, leaf in leaves(tables))


def set_attributes(model: nn.Module, changes: Changes, device: torch.device) -> None:
    """Gives the modules the values that `Attributes.changes` found."""
    modules = dict(model.named_modules())
    for name in changes.keys() & modules.keys():
        for key, value in changes[name].items():
            _set(modules[name], key, value, device)


def _set(module: nn.Module, key: str, value: Any, device: torch.device) -> None:
    old = getattr(module, key, None)
    if isinstance(value, Tensor) and old is None and key not in private.own_buffers(module):
        vars(module).pop(key, None)
        # As a buffer it follows the model to its device, where the module would have built it.
        module.register_buffer(key, value.to(device, copy=True), persistent=False)
        return
    place = old.device if isinstance(old, Tensor) else device
    value = private.map_only(Tensor, lambda tensor: tensor.to(place), copy.deepcopy(value))
    # A hook or another module may refer to the same container.
    if isinstance(old, dict | set) and isinstance(value, Mapping | set):
        old.clear()
        old.update(value)
    elif isinstance(old, list | deque) and isinstance(value, list | deque):
        old.clear()
        old.extend(value)
    else:
        setattr(module, key, value)
