"""Hydra needs a fifth of a second to compose a config, so it is asked as seldom as possible."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from muster import config


@contextmanager
def only_once(sweeping: bool) -> Iterator[None]:
    """Left alone, Hydra composes a config just to read its hydra.mode, and then again to run it."""
    app: Any = Hydra
    get_mode = app.get_mode

    def get_mode_and_keep(self: Any, config_name: str, overrides: list[str]) -> RunMode | None:
        if sweeping:
            return None
        loader = self.config_loader
        try:
            cfg = loader.load_configuration(config_name, overrides, RunMode.RUN)
        except Exception:  # It may be a sweep all the same. If not, Hydra raises this again.
            return get_mode(self, config_name, overrides)

        def kept(**_: object) -> DictConfig:
            del loader.load_configuration
            return cfg

        if cfg.hydra.mode != RunMode.MULTIRUN:
            loader.load_configuration = kept
        return cfg.hydra.mode

    app.get_mode = get_mode_and_keep
    try:
        yield
    finally:
        app.get_mode = get_mode


class Composer:
    """The jobs of a sweep that differ only in values share one composition."""

    def __init__(self, command: str, master: DictConfig, load: Callable[..., DictConfig]) -> None:
        self.command, self.master, self.load = command, master, load
        self.shared = functools.cache(self.afresh)

    def afresh(self, *overrides: str) -> DictConfig:
        config.offer_stored_config(self.command, overrides)
        return self.load(self.master, list(overrides))

    def __call__(self, overrides: Sequence[str]) -> DictConfig:
        pairs = [(line, *config.read_override(line)) for line in overrides]
        values = {
            key: value
            for line, key, value in pairs
            if line.startswith(f"{key}=") and is_value(self.master, key)
        }
        shared = self.shared(*(line for line, key, _ in pairs if key not in values))
        # A config that reads Hydra's own, such as its overrides, needs that to be true.
        reads_hydra = "${hydra:" in str([values, {**config.plain(shared, False), "hydra": 0}])
        if reads_hydra or not all(is_value(shared, key) for key in values):
            return self.afresh(*overrides)
        composed = copy.deepcopy(shared)
        for key, value in values.items():
            OmegaConf.update(composed, key, value)
        composed.hydra.overrides.task = list(overrides)
        return composed


def is_value(cfg: DictConfig, key: str) -> bool:
    """Whether `key=...` does nothing but replace a number, a string or null."""
    found = OmegaConf.select(cfg, key, default={}, throw_on_resolution_failure=False)
    if found is None:
        return "." in key  # Any other may name a group.
    return isinstance(found, int | float | str) and key not in config.INPUT_KEYS
