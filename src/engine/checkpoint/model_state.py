"""The model's part of a checkpoint. Frozen parameters are stored once, until they change."""

import logging
from typing import Any

from torch import Tensor, nn

from muster import dist
from muster.engine.config import GuardConfig
from muster.engine.guards.fingerprints import fingerprints, joint_fingerprints
from muster.engine.guards.finite import BUFFER_ADVICE, WEIGHT_ADVICE, is_finite
from muster.engine.parts.model import Parameters
from muster.engine.parts.module_state import Attributes
from muster.runs.folder import RunFolder, published

from .reading import Checkpoint
from .saving import remove_weights, rename_weights, save_weights, stored_form
from .weights import Weights

log = logging.getLogger(__name__)


def store_frozen(model: nn.Module, run: RunFolder) -> Weights:
    """Writes a new run's frozen parameters, and says which they are. Every rank must call it."""
    frozen = {
        name: value
        for name, value in _state_of(model).items()
        if isinstance(value, nn.Parameter) and not value.requires_grad
    }
    if frozen:
        save_weights(run.frozen, frozen)
    return Weights(str(run.frozen), "", {}, frozen=dict(joint_fingerprints(frozen)))


def _state_of(model: nn.Module) -> dict[str, Any]:
    """The state dict, in which a tied weight stands once."""
    state = {}
    seen = set()
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, nn.Parameter) or value not in seen:
            state[name] = value
        if isinstance(value, nn.Parameter):
            seen.add(value)
    return state


class ModelState:
    def __init__(
        self, model: nn.Module, parameters: Parameters, start: Weights, guards: GuardConfig
    ) -> None:
        """`start` is what the model was loaded from, or what `store_frozen` returned."""
        self.model = model
        self.parameters = parameters
        self.guards = guards
        self.stored = start.frozen
        self.attributes = Attributes(model, start.attributes)

        state = _state_of(model)
        in_state = {id(value) for value in state.values()}
        stored = {id(state[name]) for name in self.stored}
        # One that the state dict leaves out comes from the model's constructor.
        unchanged = {
            name: parameter
            for name, parameter in parameters.frozen.items()
            if id(parameter) in stored
            or (id(parameter) not in in_state and name not in start.parameters)
        }
        self.unchanged = fingerprints(unchanged)
        self.resized_earlier = start.resized
        buffers = dict(model.named_buffers())
        self.layouts = {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
        # One that is infinite from the start, such as a mask, is meant to be.
        self.finite_buffers = {name for name, buffer in buffers.items() if is_finite(buffer)}

    def notice_changes(self) -> list[str]:
        """Returns the frozen parameters that have newly changed. Every rank must call it."""
        now = dict(self.model.named_parameters())
        still_frozen = self.unchanged.keys() & self.parameters.frozen.keys() & now.keys()
        self.unchanged = {name: old for name, old in self.unchanged.items() if name in still_frozen}
        if not self.unchanged:
            return []
        # A version counter would miss `p.data.mul_()` and `p.data = ...`, so contents are compared.
        found = fingerprints({name: now[name] for name in self.unchanged})
        own = [name for name, old in self.unchanged.items() if found[name] != old]
        changed = sorted({name for names in dist.all_gather(own) for name in names})
        for name in changed:
            del self.unchanged[name]
        return changed

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        changed = self.notice_changes()
        if changed and None in self.stored.values() and dist.is_main_process():
            self.stored = {name: old or "" for name, old in self.stored.items()}
            log.warning(
                f"The frozen {changed[0]} changes in training, as a momentum teacher does. The "
                "checkpoint is from a Muster that did not save such changes, so it has gone back "
                "to its initial value. For the result of an unbroken run, start a new one."
            )
        state = _state_of(self.model)
        unchanged = self._unchanged_ids()
        frozen = [name for name, value in state.items() if id(value) in unchanged]
        return {
            "model": {name: value for name, value in state.items() if id(value) not in unchanged},
            "frozen": frozen,
            "fingerprints": {name: self.stored[name] for name in frozen},
            "parameters": self._left_out_of(state),
            "attributes": self.attributes.changes(),
            "resized": self._resized_in(state),
        }

    def _unchanged_ids(self) -> set[int]:
        """The ids of the parameters that were stored once, and need no saving."""
        return {id(p) for name, p in self.model.named_parameters() if name in self.unchanged}

    def _resized_in(self, state: dict[str, Any]) -> list[str]:
        """The buffers that are new, or of another shape or type than they were built with."""
        names = []
        for name, buffer in self.model.named_buffers():
            has_changed = self.layouts.get(name) != (buffer.shape, buffer.dtype)
            if name in state and (has_changed or name in self.resized_earlier):
                names.append(name)
        return names

    def shared_part(self, state: dict[str, Any]) -> dict[str, Any]:
        """What of `state` all ranks must agree on. Buffers are rank 0's after each step anyway."""
        buffers = {id(buffer) for buffer in self.model.buffers()}
        named = state["model"] | state["parameters"]
        return {name: value for name, value in named.items() if id(value) not in buffers}

    def _left_out_of(self, state: dict[str, Any]) -> dict[str, Tensor]:
        """The parameters that have changed, and that a hook dropped from `state` or converted."""
        in_state = {id(value) for value in state.values()}
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if id(parameter) not in in_state and name not in self.unchanged
        }

    def must_be_finite(self, state: dict[str, Any]) -> dict[str, str]:
        """The paths of such tensors in `state`, each with advice for when it is not."""
        paths = {f"parameters/{name}": WEIGHT_ADVICE for name in state["parameters"]}
        buffers = {}
        for name, value in state["model"].items():
            if isinstance(value, nn.Parameter):
                paths[f"model/{name}"] = WEIGHT_ADVICE
            elif name in self.finite_buffers and name not in state["resized"]:
                buffers[f"model/{name}"] = BUFFER_ADVICE
        return paths | buffers if self.guards.finite else paths

    def save_final(self, run: RunFolder, task_state: dict[str, Any], origin: Any) -> None:
        """Writes the final weights. Every rank must call it, after the last checkpoint."""
        state = self.model.state_dict(keep_vars=True)
        unchanged = self._unchanged_ids()
        main = dist.is_main_process()
        # The final weights stand in for frozen.safetensors, unless a checkpoint needs a value
        # that has changed since.
        needed = [Checkpoint(path).frozen_names() for path in published(run)] if main else []
        stands_in = all(id(state.get(name)) in unchanged for names in needed for name in names)
        if main and not stands_in and not stored_form(run.frozen).exists():
            rename_weights(run.weights, run.frozen)
        save_weights(
            run.weights,
            state,
            task=task_state,
            origin=origin,
            parameters=self._left_out_of(state),
            attributes=self.attributes.changes(),
            resized=self._resized_in(state),
        )
        if main and stands_in:
            remove_weights(run.frozen)
