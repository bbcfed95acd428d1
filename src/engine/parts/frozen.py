"""The models that a task uses and never trains, such as a reference or a teacher."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from muster.engine.checkpoint.loading import load_weights
from muster.engine.checkpoint.weights import read_weights
from muster.engine.config import Settings
from muster.engine.guards.fingerprints import joint_fingerprints
from muster.engine.task import Task, defines
from muster.errors import InputError

from .layout import Layout
from .model import build_model, place_to_run
from .seeds import seed_all


def origin_of(settings: Settings) -> dict[str, Any]:
    """What decides the weights from which a run starts."""
    return {"seed": settings.seed, "init_from": None, "entry": settings.weights_entry}


@dataclass
class _Builder:
    """Has `build_model` treat the frozen models as one model."""

    build_model: Callable[..., nn.Module]
    deferred_init: bool | None


class FrozenModels:
    """They are built again at each start. A run stores only what shows that they are the same."""

    def __init__(
        self,
        task: Task,
        make_model: Callable[..., nn.Module],
        origin: dict[str, Any],
        settings: Settings,
        layout: Layout,
    ) -> None:
        """`origin` comes from `origin_of`, or from an earlier start's `state_dict`."""
        self.task = task
        self.make_model = make_model
        self.origin = origin
        self.verify = settings.guards.frozen
        self.layout = layout
        self.models = nn.ModuleDict()
        self.fingerprints: dict[str, str] = {}

    def build(self, trained: nn.Module, precision: str) -> None:
        """Builds and checks them, and puts them on the device. Every rank must call it."""
        if not defines(self.task, "build_frozen_models"):
            return
        builder: Any = _Builder(self.collect, False if self.task.deferred_init is False else None)
        self.trained = {*trained.modules(), *trained.parameters()}
        build_model(builder, self.make_model, self.origin["seed"], self.layout)
        del self.trained
        self.models.eval().requires_grad_(False)
        self.fingerprints = joint_fingerprints(dict(self.models.named_parameters()))
        if self.verify:
            self.require_unchanged()
        blocks = Task.blocks(self.task, self.models)
        place_to_run(self.models, lambda _: blocks, self.layout, precision)

    def collect(self, make_model: Any) -> nn.Module:
        seed_all(self.origin["seed"], "frozen models", device=self.layout.device)
        models = self.task.build_frozen_models(self.make)
        if not isinstance(models, dict) or not all(
            isinstance(model, nn.Module) for model in models.values()
        ):
            raise InputError("The task's build_frozen_models() must return a dict of modules.")
        for name, model in models.items():
            if not self.trained.isdisjoint([model, *model.parameters()]):
                raise InputError(
                    f"The frozen model {name} shares parameters with the model that trains. Build "
                    "it with make(). To freeze a part of the model, use train.freeze."
                )
            # The prefix allows any name, also one of a module's methods.
            self.models[f"frozen {name}".replace(".", " ")] = model
        return self.models

    def make(self) -> nn.Module:
        """The config's model, with the weights that the run first started from."""
        # What build_model() keeps on the task must stay that of the model that trains.
        model = build_model(copy.copy(self.task), self.make_model, self.origin["seed"], self.layout)
        if path := self.origin["init_from"]:
            try:
                weights = read_weights(path, self.verify, self.layout)
            except InputError as error:
                raise InputError(
                    f"The task's frozen model needs the weights that the run started from. {error}"
                ) from None
            load_weights(model, weights, self.origin["entry"], strict=False)
        return model

    def require_unchanged(self) -> None:
        before = self.origin.get("fingerprints", {})
        changed = [name for name, now in self.fingerprints.items() if before.get(name, now) != now]
        if changed:
            source = self.origin["init_from"]
            where = f"train.init_from={source}, or the other files" if source else "the files"
            raise InputError(
                f"The {changed[0]} is not what the run started with. Restore {where} that "
                "build_frozen_models() reads. To go on with it as it is now, use fork= for a new "
                "run, or guards.frozen=false."
            )

    def state_dict(self) -> dict[str, Any] | None:
        """None if there are no frozen models."""
        if not self.models:
            return None
        source = self.origin["init_from"]
        source = source and str(Path(source).expanduser().absolute())  # for evaluate.py
        return self.origin | {"init_from": source, "fingerprints": self.fingerprints}
