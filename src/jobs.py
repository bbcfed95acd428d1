"""What each rank does with a config: builds the objects that it names, and runs the engine."""

import inspect
from functools import partial, wraps
from typing import Any

import torch
from hydra.utils import get_object, instantiate

from muster.config import RUN_FOLDER, as_text, map_text, typed
from muster.engine import InputError, Metrics, Task
from muster.engine import evaluate as evaluation
from muster.engine.config import EvalSettings, TrainSettings
from muster.engine.loading import seed_all
from muster.engine.train import Trainer
from muster.runs.folder import RunFolder
from muster.runs.loggers import Loggers

Config = dict[str, Any]


def train(config: Config, run: RunFolder, device: torch.device) -> Metrics:
    config = map_text(lambda text: text.replace(RUN_FOLDER, str(run.path)), config)
    settings = typed(TrainSettings, config)
    torch.set_num_threads(settings.threads)
    seed_all(settings.seed, "task")
    loggers = {name: maker("logger", node) for name, node in (config.get("logger") or {}).items()}
    return Trainer(
        build_task(config),
        maker("model", config["model"]),
        maker("optim", config["optim"]),
        partial(Loggers, loggers, run.path, config),
        settings,
        run,
        device,
    ).train()


def evaluate(config: Config, run: RunFolder, device: torch.device) -> Metrics:
    config = map_text(lambda text: text.replace(RUN_FOLDER, str(run.path)), config)
    settings = typed(EvalSettings, config)
    torch.set_num_threads(settings.threads)
    seed_all(settings.seed, "task")
    make_model = torch.nn.Identity if settings.predictions else maker("model", config["model"])
    return evaluation.evaluate(build_task(config), make_model, settings, run, device)


def build_task(config: Config) -> Task:
    return maker("task or data", config["task"] | (config.get("data") or {}))()


def maker(group: str, node: Config) -> Any:
    """The node's `_target_` with its keys bound. Calling it leaves errors their own traceback."""
    name = str(node["_target_"])
    try:
        target = get_object(name)
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        # A missing target is bad input. What goes wrong inside its module is the module's error.
        absent = isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}.")
        if (
            cause
            and not absent
            and not (isinstance(cause, AttributeError) and cause.name in name.split("."))
        ):
            raise cause from None
        raise InputError(
            f"Cannot find {name}, the _target_ of {group}. Check its spelling. Its module must be "
            "installed, or lie in the working folder or in that of --config-dir."
        ) from None
    keys = {key: value for key, value in node.items() if not key.startswith("_")}
    try:
        inspect.signature(target).bind_partial(**keys)
    except TypeError as error:
        raise InputError(f"{name} {error}. Check the {group} keys.") from None

    @wraps(partial(target, **keys))
    def make(*args: Any, **kwargs: Any) -> Any:
        # Nested targets are built only now, under the caller's seed. Hydra resolves text twice.
        bound = instantiate(as_text(as_text(node)), _partial_=True, _convert_="all")
        return bound(*args, **kwargs)

    return make
