"""What each rank does with a config: builds the objects that it names, and runs the engine."""

import gc
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from muster import dist
from muster.app.config import RUN_FOLDER, typed, without_scheduler
from muster.app.makers import Config, Maker, build_task, find
from muster.app.schedulers import scheduler_maker
from muster.engine import Metrics, Task
from muster.engine import evaluate as evaluation
from muster.engine.config import EvalSettings, Settings, TrainSettings
from muster.engine.parts import threads
from muster.engine.train import Makers, Trainer
from muster.errors import InputError
from muster.runs import limits
from muster.runs.credentials import map_text, reveal
from muster.runs.folder import RunFolder
from muster.runs.loggers import Loggers

S = TypeVar("S", bound=Settings)


def train(config: Config, run: RunFolder, device: torch.device) -> Metrics:
    """The job of train.py. Every rank must call it."""
    public = with_folder(config, run)  # Loggers pass it on, so it keeps its secrets hidden.
    config, settings, task = prepare(TrainSettings, config, run)
    loggers = {name: Maker("logger", node) for name, node in (config.get("logger") or {}).items()}
    make = makers(config, settings, partial(Loggers, loggers, run.path, public))
    trainer = trainer_maker(config)(task, make, settings, run, device)
    metrics = trainer.train()
    test = trainer.test
    step = trainer.best_step or trainer.done
    if test and test.evaluator.sets:
        del trainer
        gc.collect()  # The test builds its own model, and needs the room.
        test.score(make.model, step)
    return metrics


def makers(config: Config, settings: TrainSettings, loggers: Callable[[int], Loggers]) -> Makers:
    """What builds the config's model, optimizer and scheduler."""
    make = Makers(Maker("model", config["model"]), Maker("optim", config["optim"]), loggers)
    if "_target_" in config["schedule"]:
        make.scheduler = scheduler_maker(config["schedule"], settings.objective)
    return make


def trainer_maker(config: Config) -> Callable[..., Trainer]:
    """The class that `trainer._target_` names, with the keys beside it as its arguments."""
    node = {"_target_": "muster.engine.Trainer"} | (config.get("trainer") or {})
    kind = find("trainer", node)
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise InputError(
            f"trainer._target_ is {node['_target_']}. Name a subclass of muster.engine.Trainer."
        )
    return Maker("trainer", node)


def evaluate(config: Config, run: RunFolder, device: torch.device) -> Metrics:
    """The job of evaluate.py. Every rank must call it."""
    config, settings, task = prepare(EvalSettings, config, run)
    make_model = torch.nn.Identity if settings.predictions else Maker("model", config["model"])
    return evaluation.evaluate(task, make_model, settings, run, device)


def with_folder(config: Config, run: RunFolder) -> Config:
    return map_text(lambda text: text.replace(RUN_FOLDER, str(run.path)), config)


def prepare(kind: type[S], config: Config, run: RunFolder) -> tuple[Config, S, Task]:
    """Returns the config with its folder and secrets filled in, the settings, and the task."""
    config = reveal(with_folder(config, run))
    settings = typed(kind, without_scheduler(config))
    settings.automatic = limits.automatic(config)
    if settings.automatic:
        sizes = limits.STARTS | dist.broadcast_object(limits.remembered(run))
        for key in settings.automatic:
            section, name = key.split(".")
            if hasattr(settings, section):
                setattr(getattr(settings, section), name, sizes[key])
    is_auto = settings.threads == "auto"
    threads.use(threads.available(run.jobs_at_once) if is_auto else settings.threads)
    set_up_libraries(settings)
    return config, settings, build_task(config)


def set_up_libraries(settings: Settings) -> None:
    """Sets the switches that hold for the whole process. The task may still change them."""
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    if settings.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32
        torch.backends.cudnn.allow_tf32 = settings.tf32
    # On a GPU transformers would fetch kernels from the Hub in mid-run, and they round differently.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
