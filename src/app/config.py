"""From Hydra's config to a checked `Job`. No torch is imported, so a typo is answered at once."""

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep
from hydra.core.utils import env_override
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

import muster.conf.resolvers  # noqa: F401  It registers ${run_name:}.
from muster.app import mine, sources
from muster.dist.identity import find_launcher
from muster.engine import InputError
from muster.engine.config import EvalSettings, HalvingConfig, TrainSettings
from muster.launch import DistConfig, Job
from muster.runs import credentials, forks, provenance
from muster.runs.credentials import map_text
from muster.runs.folder import RunFolder

T = TypeVar("T")

SETTINGS = {"train": TrainSettings, "evaluate": EvalSettings}
SOURCE_KEYS = {"train": ("resume", "fork"), "evaluate": ("checkpoint",)}  # Each names a run.
INPUT_KEYS = ("resume", "fork", "checkpoint", "predictions")
TRAINING_ONLY = ("train", "trainer", "optim", "schedule", "logger", "resume", "fork")
OTHER_KEYS = ("task", "data", "model", "dist", "repeats", "weights_entry", "guards", "halving")
DIRECTIONS = {"min": "minimize", "max": "maximize"}
# Stands for ${hydra:runtime.output_dir} until rank 0 has named the folder.
RUN_FOLDER = "<run folder>"


class LeaveFolderToRankZero(Callback):
    """Hydra would make hydra.run.dir on every rank, each by its own clock, before any check."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with open_dict(config):
            config.hydra.callbacks.folder.path = as_text(str(config.hydra.run.dir))
        config.hydra.run.dir = "."


class FollowTheObjective(Callback):
    """Optuna would minimize, whatever objective.mode says."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if "direction" in config.hydra.sweeper and config.objective.mode in DIRECTIONS:
            config.hydra.sweeper.direction = DIRECTIONS[config.objective.mode]


def require_one_direction(command: str, master: DictConfig) -> None:
    """Raises if the user has given the sweeper a direction that the objective contradicts."""
    key = "hydra.sweeper.direction"
    given = read_overrides(to_container(master.hydra.overrides.hydra, resolve=False))
    places = [*(file.values for file in config_files(command, master.hydra)), given]
    asked = [values[key] for values in places if key in values]
    mode = master.objective.mode
    if asked and mode in DIRECTIONS and str(asked[-1]).lower() != DIRECTIONS[mode]:
        raise InputError(
            f"{key} is {asked[-1]}, but objective.mode is {mode}. Set only objective.mode: the "
            "sweeper follows it."
        )


def absolute(path: object) -> str:
    """The full path, with `~` expanded and links left as they are."""
    return os.path.abspath(os.path.expanduser(str(path)))


def to_container(node: Any, resolve: bool = True) -> Any:
    """A config node as dicts and lists."""
    return OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve)


def as_text(value: Any) -> Any:
    """Keeps OmegaConf from resolving a `${` in a value that has been resolved already."""
    return map_text(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), value)


_schema: Any = functools.cache(OmegaConf.structured)


def typed(kind: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Those of `values` that are the dataclass's fields, converted and checked."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    given = as_text({name: values[name] for name in names if name in values})
    try:
        return OmegaConf.to_object(OmegaConf.merge(_schema(kind), given))  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise InputError(explain(error, prefix)) from None


def explain(error: OmegaConfBaseException, prefix: str = "") -> str:
    """OmegaConf's error as a message that names the key and the remedy."""
    key = f"{prefix}{error.full_key}"
    cause = str(error).partition("\n")[0]
    if "Unsupported interpolation type" in cause:
        return (
            f"{key}: {cause.rstrip('.')}. Register the resolver in mine/resolvers.py, or in a "
            "resolvers.py in the folder of --config-dir. A task's module is imported too late."
        )
    if isinstance(error, KeyError | AttributeError) and " not in " in cause:
        known = list(error.parent_node or ())
        close = difflib.get_close_matches(str(error.key), list(map(str, known)), 1)
        hint = f"Did you mean {key.removesuffix(str(error.key))}{close[0]}? " if close else ""
        return f"There is no config key {key}. {hint}`--cfg job` lists the keys."
    return f"{key}: {cause.rstrip('.')}. docs/config.md says what each key takes."


def read_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Each key's value; of a swept key, its first."""
    return dict(map(read_override, overrides))


@functools.cache  # Hydra's parser is slow, and a sweep's jobs repeat most lines.
def read_override(line: str) -> tuple[str, Any]:
    """One `key=value` as its key and its value; of a swept key, its first."""
    (one,) = OverridesParser.create().parse_overrides([line])
    listed = isinstance(one.value(), ChoiceSweep)
    return one.key_or_group, next(one.sweep_iterator()) if listed else one.value()


def source_key(command: str, given: dict[str, Any]) -> str | None:
    """The key by which the command line names a run, whose config is then reused."""
    keys = [key for key in SOURCE_KEYS[command] if given.get(key) is not None]
    if len(keys) > 1:
        raise InputError("Give either resume= to continue a run, or fork= to branch one off.")
    return keys[0] if keys else None


def source_run(command: str, given: dict[str, Any]) -> RunFolder | None:
    """The run that `resume=` names, or that `fork=` or `checkpoint=` lies in."""
    if (key := source_key(command, given)) is None:
        return None
    path = Path(absolute(given[key]))
    if key == "fork":
        path = path.resolve()
    for folder in [path] if key == "resume" else [path, *path.parents[:2]]:
        begun = (folder / "result.json").exists() or (folder / "slurm" / "job.json").exists()
        if begun and (folder / "config.yaml").exists():
            return RunFolder(folder)
    return None


def offer_stored_config(command: str, overrides: Iterable[str]) -> None:
    """Fills `stored: run` of the defaults list, so that overrides apply to the run's own config."""
    given = read_overrides(overrides)
    node = {}
    if run := source_run(command, given):
        stored = run.config()
        is_resumed = source_key(command, given) == "resume"
        if command == "evaluate":  # It kept the evaluations during training short.
            stored.get("eval", {}).pop("limit", None)
        dropped = {*INPUT_KEYS, *given}  # A group that is named replaces the stored one whole.
        dropped -= {"fork"} if is_resumed else set()  # It may have ended before its first save.
        dropped |= {"data", "objective", "eval"} if "task" in given else set()
        dropped |= {*TRAINING_ONLY, "dist", "weights_entry"} if command == "evaluate" else set()
        # A run that started its own ranks does so again, unless a launcher has started this one.
        launcher = stored.get("dist", {}).get("launcher")
        if launcher not in ("local", "slurm") or find_launcher(os.environ) != "single":
            dropped.add("dist")
        node = as_text({key: value for key, value in stored.items() if key not in dropped})
        groups = [group for group in ("model", "optim", "schedule", "task") if group in node]
        node["defaults"] = [{f"override /{group}": None} for group in groups]
        if is_resumed:
            node["hydra"] = {"run": {"dir": as_text(str(run.path))}}
    if node or "stored" in ConfigStore.instance().repo:  # or --help would list the group
        ConfigStore.instance().store("run", node, group="stored", package="_global_")


def dist_config(values: dict[str, Any]) -> DistConfig:
    """Under dist=slurm, any key that Muster does not know is an option of sbatch."""
    known = {field.name for field in dataclasses.fields(DistConfig)}
    others = {key: value for key, value in values.items() if key not in known}
    if others and values.get("launcher") != "slurm":
        raise InputError(f"dist.{next(iter(others))} has a meaning only with dist=slurm.")
    return typed(DistConfig, values | {"sbatch": values.get("sbatch", {}) | others}, "dist.")


def without_scheduler(config: dict[str, Any]) -> dict[str, Any]:
    """Leaves out a `schedule` that names a `_target_`, whose keys are that class's own."""
    if "_target_" not in (config.get("schedule") or {}):
        return config
    return {key: value for key, value in config.items() if key != "schedule"}


def check(command: str, config: dict[str, Any]) -> None:
    """Raises for bad values, and gives the engine's keys their types, in place."""
    shaped = without_scheduler(config)
    settings = dataclasses.asdict(typed(SETTINGS[command], shaped))
    if shaped is not config:
        del settings["schedule"]
    elif "schedule" in settings and settings["schedule"]["shape"] != "wsd":
        del settings["schedule"]["decay_ratio"]  # No other shape has it.
    config |= settings
    needed = {"task": True, "model": not config.get("predictions"), "optim": command == "train"}
    for group in filter(needed.get, needed):
        if "_target_" not in (config.get(group) or {}):
            raise InputError(f"The config has no {group}._target_. Choose one with {group}=NAME.")
    rate = config.get("optim", {}).get("lr", 0)
    if not (isinstance(rate, int | float) and rate >= 0):
        raise InputError(f"optim.lr is {rate!r}. Give a number that is not negative.")


def module_folders(hydra: DictConfig, source: RunFolder | None) -> list[str]:
    """Where a `_target_` may lie without being installed."""
    folders = [one.path for one in hydra.runtime.config_sources if one.provider == mine.PROVIDER]
    folders += [str(provenance.project()), os.getcwd()]
    for start in provenance.starts(source.path)[-1:] if source else []:
        folders += start.get("paths", [])
    return list(dict.fromkeys(folders))


def config_files(command: str, hydra: DictConfig) -> list[sources.ConfigFile]:
    """The files that the job's config was composed from, with the stored run that it names."""
    choosers = [
        *SOURCE_KEYS[command],
        *(group.partition("@")[0] for group in hydra.runtime.choices),
    ]
    lines = to_container(hydra.overrides.task, resolve=False)
    choices = [line for line in lines if read_override(line)[0] in choosers]
    return sources.config_files(hydra, choices)


def keys_that_are_read() -> set[str]:
    """The top-level keys that Muster reads."""
    settings = {field.name for kind in SETTINGS.values() for field in dataclasses.fields(kind)}
    return {*settings, *TRAINING_ONLY, *OTHER_KEYS}


def environment(hydra: DictConfig) -> dict[str, str]:
    """The variables of `hydra.job.env_set`, in which RUN_FOLDER stands for the job's folder."""
    with read_write(hydra):
        hydra.runtime.output_dir = RUN_FOLDER
    return {str(name): str(value) for name, value in to_container(hydra.job.env_set).items()}


def make_job(command: str, cfg: DictConfig, hydra: DictConfig, folder: str) -> Job:
    """Checks a composed config, and turns it into data that any launcher can carry to a rank."""
    if hydra.job.chdir:
        raise InputError(
            "Muster cannot honour hydra.job.chdir, since a stored config's relative paths must "
            "stay valid. Set it to false, and write to HydraConfig.get().runtime.output_dir."
        )
    files = config_files(command, hydra)
    sources.require_headers(files)
    written = to_container(cfg, resolve=False)
    written_env = to_container(hydra.job.env_set, resolve=False)
    credentials.note([written, written_env])
    env = environment(hydra)
    with env_override(env):  # for ${oc.env:...}
        config = to_container(cfg)
    # It is the sweep's, so that a job is the same run with it and without.
    halving = dataclasses.asdict(
        typed(HalvingConfig, config.pop("halving", None) or {}, "halving.")
    )
    if command == "evaluate" and config["eval"].get("precision") is None:
        config["eval"]["precision"] = (config.get("train") or {}).get("precision")
    for key in TRAINING_ONLY if command == "evaluate" else ():
        config.pop(key, None)  # A task's file sets them for train.py.
    check(command, config)
    dist = dist_config(credentials.reveal(config.get("dist") or {}))
    config |= credentials.hide(
        {key: value for key, value in config.items() if key not in INPUT_KEYS}, written
    )
    credentials.reveal(config)  # Raises for a variable that a stored config needs.
    # The batch script reads a secret for itself.
    setup = [credentials.REFERENCE.sub(r"${\1}", credentials.scrub(line)) for line in dist.setup]
    dist = dataclasses.replace(dist, setup=setup)

    # Only rank 0 needs to see the disk, so ranks that a launcher has started look after they join.
    joins = dist.way(os.environ) == "join"
    for key in INPUT_KEYS:
        is_stored = key == "fork" and config.get("resume")  # Its checkpoint may be long gone.
        if config.get(key) is None or is_stored:
            continue
        path = Path(absolute(config[key]))
        if not joins and not path.exists():
            raise InputError(f"{key}={config[key]} does not exist. Check the path.")
        if key == "fork" and path.exists():
            path = forks.find_checkpoint(path)
        if key in SOURCE_KEYS["train"]:
            config[key] = str(path)

    if dist.identity(os.environ).rank == 0:
        sources.warn_of_unread_keys(cfg, hydra, files, keys_that_are_read())
    given = read_overrides(to_container(hydra.overrides.task, resolve=False))
    options = {group: given.get(group) for group in hydra.runtime.choices}
    own: Any = OmegaConf.to_container(hydra, enum_to_str=True)
    source = source_run(command, given)
    if config.get("fork") and not source_key(command, given):
        raise InputError("Give fork= on the command line, where it brings its run's config along.")
    paths = module_folders(hydra, source)
    return Job(
        entry=f"muster.app.jobs:{command}",
        config=config,
        dist=dist,
        folder=absolute(folder),
        origin=provenance.origin() | {"paths": paths},
        paths=paths,
        halving=halving if halving["first_steps"] and command == "train" else {},
        env=credentials.hide(env, written_env),
        hydra={key: value for key, value in own.items() if key not in ("help", "hydra_help")},
        setup="muster.app.context:restore",
        defaults=sources.find_defaults(command, cfg, files, options),
        borrows_config=joins and not source and source_key(command, given) is not None,
    )
