"""Runs train.py's job inside the test's own process, on one rank. It takes milliseconds."""

import copy
import functools
import signal
from contextlib import suppress

import torch
from omegaconf import OmegaConf

from muster.app import jobs
from muster.dist import signals
from muster.engine.config import TrainConfig
from muster.engine.train import make_batches
from muster.runs.folder import RunFolder
from support import ROOT


@functools.cache
def defaults():
    files = [OmegaConf.load(ROOT / "conf" / name) for name in ("base.yaml", "train.yaml")]
    merged = OmegaConf.to_container(OmegaConf.merge(*files))
    return {key: value for key, value in merged.items() if key not in ("defaults", "hydra")}


def configure(*overrides, **sections):
    """The defaults, with these sections merged in, and then with `key=value` overrides."""
    given = {"schedule": {"shape": "constant"}} | sections
    merged = OmegaConf.merge(defaults(), given, OmegaConf.from_dotlist(list(overrides)))
    return OmegaConf.to_container(merged, resolve=True)


def train(folder, config):
    """Returns the run. A SIGTERM stops it as it would stop train.py."""
    run = RunFolder(folder)
    run.write_config(config)
    handler = signal.signal(signal.SIGTERM, lambda *_: signals.received.append(signal.SIGTERM))
    threads = torch.get_num_threads()
    try:
        with suppress(signals.Interrupted):
            metrics = jobs.train(copy.deepcopy(config), run, torch.device("cpu"))
            run.update(status="completed", metrics=metrics)
    finally:
        signal.signal(signal.SIGTERM, handler)
        signals.received.clear()
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)
    return run


def config_of(file, *overrides):
    """The config of a task's YAML file that names no config group's option."""
    sections = OmegaConf.to_container(OmegaConf.load(file))
    del sections["defaults"]
    return configure(*overrides, **sections)


def batches_of(task, data, split=lambda size, lengths: [range(size)], seed=0, keyed=True, **keys):
    """The batches of a run with these `train.*` keys."""
    cfg = TrainConfig(**defaults()["train"] | keys)
    batches = make_batches(task, data, cfg, seed, split, keyed)
    batches.find_length()
    return batches
