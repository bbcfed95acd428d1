"""The files that a config was composed from, and the defaults that they give."""

import difflib
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from muster.app.hydra_private import config_source
from muster.app.mine import MINE
from muster.errors import InputError
from muster.launch.job import warn_once
from muster.runs.folder import flatten
from muster.runs.reuse import Defaults

PRESETS = ("experiment", "debug")  # Their files are bundles of overrides, and hold no defaults.
FREE_GROUPS = ("dist", "logger", "stored", "hydra")
SECTIONS = {"task", "data", "model", "optim", "schedule", "objective", "train", "eval"}


@dataclass
class ConfigFile:
    """One entry of Hydra's defaults list."""

    name: str  # such as `train` or `model/cnn`
    package: str  # where its keys land; empty for the top level
    has_header: bool  # whether Hydra found its `# @package` line
    values: dict[str, Any]  # flat, under their full names, and not resolved

    @property
    def group(self) -> str:
        """`model` for model/cnn; empty for a file at the top of conf/."""
        return self.name.split("/")[0] if "/" in self.name else ""


def config_files(hydra: DictConfig, choices: list[str]) -> list[ConfigFile]:
    """The files that these overrides choose, in the order in which Hydra merges them."""
    places = [(one.schema, one.provider, one.path) for one in hydra.runtime.config_sources]
    search = OmegaConf.to_container(hydra.overrides.hydra)
    assert isinstance(search, list)
    search = [line for line in search if "hydra.searchpath" in line]
    return _read_files(hydra.job.config_name, (*search, *choices), tuple(places))


@functools.cache  # Most jobs of a sweep have the same files.
def _read_files(
    primary: str, overrides: tuple[str, ...], places: tuple[tuple[str, str, str], ...]
) -> list[ConfigFile]:
    loader = GlobalHydra.instance().config_loader()
    sources = [config_source(*place) for place in places]
    files = []
    for entry in loader.compute_defaults_list(primary, list(overrides), RunMode.RUN).defaults:
        name = str(entry.config_path)
        if name.startswith("hydra/"):
            continue
        holder, *hidden = (one for one in sources if one.available() and one.is_config(name))
        if holder.provider == "main" and "/" in name:
            _require_none_hidden(name, hidden)
        loaded = holder.load_config(name)
        content: Any = OmegaConf.to_container(loaded.config)
        if isinstance(content, dict):
            content.pop("defaults", None)
        values = flatten({entry.package: content} if entry.package else content)
        has_header = loaded.header.get("package") is not None
        files.append(ConfigFile(name, entry.package or "", has_header, values))
    return files


def _require_none_hidden(name: str, hidden: list[ConfigSource]) -> None:
    """Raises if Hydra has taken a file of Muster's, and mine/ has one of that name too."""
    if any(Path(source.path) == MINE.absolute() for source in hidden):
        raise InputError(
            f"{MINE / name}.yaml has the name of a file in Muster's conf/, which hides it. Rename "
            "yours, and choose it by its new name."
        )


def no_header(name: str) -> str:
    """The message for a file whose keys have landed under its group's name."""
    return (
        f"{name.removesuffix('.yaml')}.yaml must begin with `# @package _global_`, with no "
        "comment, `---` or byte-order mark before it. Otherwise Hydra puts its keys out of reach."
    )


def require_headers(files: list[ConfigFile]) -> None:
    """Raises for a file that is meant for the top level, where Hydra has not put it."""
    for file in files:
        if file.has_header or file.package.partition(".")[0] != file.group:
            continue
        keys = {key.removeprefix(f"{file.package}.").partition(".")[0] for key in file.values}
        is_arguments = "_target_" in keys or not keys & SECTIONS
        if file.group in PRESETS or (file.group == "task" and not is_arguments):
            raise InputError(no_header(file.name))


def warn_of_unread_keys(
    cfg: DictConfig, hydra: DictConfig, files: list[ConfigFile], read: set[str]
) -> None:
    """Names each top-level key that neither Muster nor an interpolation reads."""
    written = [OmegaConf.to_container(node) for node in (cfg, hydra)]
    text = str([written, [file.values for file in files]])
    referred = set(re.findall(r"[\w-]+", " ".join(re.findall(r"(?<=\$\{)[^$]*?(?=[}$])", text))))
    # A stored config is resolved, so it no longer shows what its keys were for.
    stored = {key.split(".")[0] for file in files if file.group == "stored" for key in file.values}
    for key in map(str, cfg):
        if key not in read | referred | stored and not key.startswith("_"):
            close = difflib.get_close_matches(key, read, 1)
            hint = f"Did you mean {close[0]}?" if close else "A task gets only task.* and data.*."
            warn_once(f"Nothing reads the top-level config key {key}. {hint}")


def find_defaults(
    command: str, cfg: DictConfig, files: list[ConfigFile], options: dict[str, Any]
) -> Defaults:
    """A key's default is its value in the first file that has it.

    `options` has each config group, with the option that the command line names, or None.
    """
    # An evaluation has the run's config in place of a task's and a model's files.
    skipped = (*PRESETS, "stored") if command == "train" else PRESETS
    first: dict[str, ConfigFile] = {}
    for file in reversed(files):
        if file.group not in skipped:
            first |= dict.fromkeys(file.values, file)
    written: Any = OmegaConf.to_container(cfg)
    unchanged = [
        key
        for key, value in flatten(written).items()
        if key in first and first[key].values[key] == value
    ]
    return Defaults(
        shared=[key for key in unchanged if not first[key].group],
        of_options=[key for key in unchanged if first[key].group],
        options={
            group: option and str(option)
            for group, option in options.items()
            if group.split("/")[0] not in FREE_GROUPS
        },
    )
