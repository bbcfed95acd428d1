"""`muster.load`: a trained model, for a notebook or a script."""

import copy
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from torch import nn

import hydra_plugins.muster_launcher  # noqa: F401  Hydra misses it in an editable install.
from muster.app import config as configs
from muster.app.makers import Config, Maker, build_task
from muster.app.mine import use_own_folders
from muster.engine.checkpoint import quantized
from muster.engine.checkpoint.loading import load_weights
from muster.engine.checkpoint.weights import Weights, read_weights_here
from muster.engine.lazy.building import construct, materialize
from muster.engine.parts.seeds import restore_generators, save_generators, seed_all
from muster.engine.task import Task
from muster.errors import InputError
from muster.runs import provenance
from muster.runs.credentials import map_text, reveal

log = logging.getLogger(__name__)


def load(
    path: str | os.PathLike[str], *overrides: str, model: nn.Module | None = None
) -> nn.Module:
    """The model of a run, a checkpoint or a weights file: on the CPU, and in eval mode.

    It is the model that `evaluate.py checkpoint=PATH OVERRIDES` would score. To load the weights
    into a model that you have built, give that as `model`. No process group is needed or used.
    """
    config, weights = open_run(path, overrides)
    with _own_random_state():
        if model is None:
            _, model = build(config, weights, in_shards=False)
    model.train()  # as it was when its weights were saved
    load_weights(model, weights, config["weights_entry"], say=print)
    materialize(model)
    model.eval()
    return model


def open_run(path: str | os.PathLike[str], overrides: Sequence[str]) -> tuple[Config, Weights]:
    """The config and the weights that `evaluate.py checkpoint=PATH OVERRIDES` would use."""
    config = _compose(path, overrides)
    return config, read_weights_here(Path(path).expanduser(), config["guards"]["frozen"])


def _compose(path: str | os.PathLike[str], overrides: Sequence[str]) -> Config:
    """The config that evaluate.py would have. A run's own modules become importable."""
    quoted = configs.absolute(path).replace("'", "\\'")
    lines = [f"checkpoint='{quoted}'", *overrides]
    run = configs.source_run("evaluate", {"checkpoint": str(path)})
    starts = provenance.starts(run.path)[-1:] if run else []
    folders = [folder for start in starts for folder in start.get("paths", [])]
    folders += [*map(str, use_own_folders()), os.getcwd()]
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    running = copy.copy(GlobalHydra.instance())  # A task may call this, to load its teacher.
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("muster.conf", version_base="1.3"):
            configs.offer_stored_config("evaluate", lines)
            config = configs.to_container(compose("evaluate", lines))
    finally:
        GlobalHydra.set_instance(running)
    folder = str(run.path if run else Path.cwd())
    return reveal(map_text(lambda text: text.replace(configs.RUN_FOLDER, folder), config))


def build(config: Config, weights: Weights, in_shards: bool) -> tuple[Task, nn.Module]:
    """The task, and its model before the weights are loaded."""
    task = build_task(config)
    if weights.task is not None:
        task.load_state_dict(weights.task)
    # A task may learn its model's sizes from its data, but most need none to build it.
    try:
        task.download()
        seed_all(config["seed"], "eval data")
        task.eval_data()
    except (InputError, OSError) as error:
        log.info(f"Building the model without its data: {error}")
    seed_all(config["seed"], "model")
    model = construct(task, Maker("model", config["model"]), in_shards)
    quantized.prepare(model, in_shards=False)
    return task, model


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Leaves the caller's generators as they were."""
    states = save_generators()
    try:
        yield
    finally:
        restore_generators(states)
