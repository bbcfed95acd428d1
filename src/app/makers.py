"""Builds the objects that a config names."""

import dataclasses
import inspect
import logging
from functools import partial, update_wrapper
from typing import Any

from hydra.utils import get_object, instantiate

from muster import dist
from muster.app import arguments
from muster.app.config import as_text, typed
from muster.engine import InputError, Task
from muster.engine.parts.seeds import seed_all

log = logging.getLogger(__name__)

Config = dict[str, Any]

SCALAR_TYPES = [kind for one in (str, int, float, bool) for kind in (one, one | None)]


def build_task(config: Config) -> Task:
    """The task, with the `task.*` and `data.*` keys as its arguments."""
    seed_all(config["seed"], "task")
    target = find("task", config["task"])
    keys = {group: convert(target, group, config.get(group) or {}) for group in ("task", "data")}
    return Maker("task and data", keys["task"] | keys["data"])()


def convert(target: Any, group: str, node: Config) -> Config:
    """Gives a dataclass's scalar fields their types, so that `data.images=2024` names a folder."""
    fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
    scalars = [
        (field.name, field.type)
        for field in fields
        if field.type in SCALAR_TYPES and node.get(field.name) is not None
    ]
    return node | vars(typed(dataclasses.make_dataclass(group, scalars), node, f"{group}."))


def find(group: str, node: Config) -> Any:
    """Imports the node's `_target_`. What goes wrong inside its module keeps its traceback."""
    name = str(node["_target_"])
    try:
        return get_object(name)
    except (ImportError, ValueError) as error:
        missing = getattr(error.__cause__, "name", None)
        if error.__cause__ and f".{missing}." not in f".{name}.":
            raise error.__cause__ from None
    raise InputError(
        f"Cannot find {name}, the _target_ of {group}. Check its spelling. Its module must be "
        "installed, or lie in mine/, in the working folder or in that of --config-dir."
    )


class Maker:
    """Calls a `_target_`. To `inspect.signature` it looks like the target with its keys bound."""

    def __init__(self, group: str, node: Config) -> None:
        target = find(group, node)
        signature = inspect.signature(target)
        keys = {key: value for key, value in node.items() if not key.startswith("_")}
        try:
            signature.bind_partial(**keys)
        except TypeError as error:
            raise InputError(f"{node['_target_']} {error}. Check the {group} keys.") from None
        keys = arguments.unquote(signature, keys)
        update_wrapper(self, partial(target, **keys))
        self.node = node | keys
        self.doubts = [
            f"{group.split()[0]}.{key} is the text {text!r}"
            for key, text in arguments.doubtful(signature, keys).items()
        ]
        if self.doubts and dist.is_main_process():
            log.warning(f"{', and '.join(self.doubts)}. Unless text is meant, drop the quotes.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.bind()(*args, **kwargs)  # Outside Hydra, which would wrap an error.
        except Exception as error:
            cause = error.__cause__ or error
            if self.doubts and isinstance(cause, TypeError):
                raise InputError(
                    f"{self.node['_target_']} raised TypeError: {cause}\n"
                    f"{', and '.join(self.doubts)}. Write it without quotes."
                ) from error
            raise

    def bind(self) -> Any:
        """Builds nested targets. That is left until the call, so that its seed decides them."""
        escaped = as_text(as_text(self.node))  # `instantiate` resolves text twice.
        return instantiate(escaped, _partial_=True, _convert_="all")
