"""Whether a config may continue a folder."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import forks, inputs, journal, provenance
from .credentials import reveal
from .files import RunError
from .folder import RunFolder, flatten

Config = Mapping[str, Any]


class _Unset:
    def __repr__(self) -> str:
        return "not set"


# Keys that may change when a run is continued. A section's name stands for all keys in it.
FREE = {
    "dist",
    "guards",
    "logger",
    "repeats",
    "resume",
    "weights_entry",
    "eval.strategy",
    "eval.workers",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.eval_every",
    "train.keep_checkpoints",
    "train.log_every",
    "train.max_bad_samples",
    "train.max_bad_steps",
    "train.spike_factor",
    "train.test",
    "train.workers",
}
FREE_IN_TRAINING = {"eval.batch_size", "train.strategy", "train.detect_anomaly", "train.profile"}
# These change no more than the rounding.
FREE_UNLESS_EXACT = {
    "cudnn_benchmark",
    "tf32",
    "threads",
    "train.activation_checkpointing",
    "train.compile",
    "train.exact_lanes",
    "train.micro_batch_size",
    "train.micro_batch_tokens",
}
LENGTH = {"train.max_steps", "train.epochs"}  # may grow
OPTIONAL = {"schedule.warmup_ratio", "schedule.warmup_epochs"}  # Null is the same as absent.
UNSET = _Unset()


@dataclass
class Defaults:
    """The keys of a config that stand at their defaults. An older stored config may lack them."""

    shared: list[str] = field(default_factory=list)  # from the files that every run has
    of_options: list[str] = field(default_factory=list)  # from a task's file, a model's, and so on
    options: dict[str, str | None] = field(default_factory=dict)  # as the command line names them

    def keys_for(self, overrides: Mapping[str, Any]) -> set[str]:
        """Those that a run may lack, given the overrides that began it.

        What `model=b` has and `model=a` lacks is a difference between them, and no new key.
        """
        named = {group: overrides.get(group) for group in self.options}
        named = {group: option and str(option) for group, option in named.items()}
        return {*self.shared, *self.of_options} if named == self.options else set(self.shared)


def fixed_keys(config: Config, random_predictions: bool = False) -> dict[str, Any]:
    """The part of a config that decides the result, apart from the run's length."""
    train = config.get("train") or {}
    free = FREE | LENGTH
    if train:
        free |= FREE_IN_TRAINING
    if random_predictions:  # Each batch has its own seed.
        free -= {"eval.batch_size"}
    if not train.get("exact"):
        free |= FREE_UNLESS_EXACT
    if not train.get("patience"):
        free |= {"objective"}
    flat = flatten(config)
    free |= {key for key in OPTIONAL if flat.get(key) is None}
    return {
        key: value
        for key, value in flat.items()
        if key not in free and key.partition(".")[0] not in free
    }


def changed_keys(old: Config, new: Config, at_default: Collection[str]) -> list[str]:
    """Where two flat configs differ. `old` may lack a key that `new` has at its default."""
    # An older run has a secret's value, where a config now has its reference.
    changed = [key for key in old if old[key] not in (new.get(key), reveal(new.get(key)))]
    if "eval.precision" in at_default:  # An older run has fp32, where it now follows training's.
        changed = [key for key in changed if key != "eval.precision"]
    return changed + [key for key in new if key not in old and key not in at_default]


def _lengths(stored: Config, result: Config, config: Config) -> tuple[str, Any, Any]:
    """The key that sets the length, with its stored and its new value."""
    old = stored.get("train") or {}
    new = config.get("train") or {}
    if old.get("max_steps") or new.get("max_steps"):
        planned = old.get("max_steps") or result.get("max_steps") or 0
        return "train.max_steps", planned, new.get("max_steps")
    return "train.epochs", old.get("epochs") or 0, new.get("epochs") or 0


def require_same_result(run: RunFolder, config: Config, defaults: Defaults) -> bool:
    """Raises unless `config` continues the run. Returns whether it makes the run longer."""
    stored = run.config()
    random_predictions = run.result().get("random_predictions", False)
    old = fixed_keys(stored, random_predictions)
    new = fixed_keys(config, random_predictions)
    at_default = defaults.keys_for(provenance.overrides(run.path))
    changes = [
        (key, old.get(key, UNSET), new.get(key, UNSET))
        for key in changed_keys(old, new, at_default)
    ]
    key, before, after = _lengths(stored, run.result(), config)
    if after is None or after < before:
        changes.append((key, before, after))
    if changes:
        listed = ", ".join(f"{key} (was {was!r}, now {now!r})" for key, was, now in changes)
        raise RunError(
            f"{run.path} holds a run with another config: {listed}. Restore those values, or "
            "start a new run in another folder. fork=RUN branches one off with other settings, "
            "and train.init_from=RUN begins one from a run's weights."
        )
    return after > before


def _journals(run: RunFolder) -> list[Path]:
    folders = "", "eval/*/", "test/", "test/*/"
    return [file for folder in folders for file in run.path.glob(folder + journal.NAME)]


def discard_predictions(run: RunFolder) -> bool:
    """Makes an unfinished evaluation start again. Returns whether there was one."""
    journals = _journals(run)
    for file in journals:
        file.unlink()
    return bool(journals)


def holds_work(run: RunFolder) -> bool:
    """Whether the folder has anything that a start with another config would spoil."""
    has_weights = run.weights.exists() or run.weights_index.exists()
    if run.result().get("status") == "completed" or has_weights:
        return True
    return any(run.checkpoints.glob("step_*")) or bool(_journals(run))


def _is_outdated(run: RunFolder, command: str, config: Config) -> bool:
    """Whether a completed job has more to do, although its config is the same or free to change."""
    if command == "evaluate":
        return inputs.have_changed(run, config)
    stored = run.config()
    now_tests = config["train"].get("test") and stored["train"].get("test") is False
    return now_tests or stored.get("objective") != config.get("objective")  # It picks the best.


def _refuse_to_start_over(run: RunFolder) -> None:
    raise RunError(
        f"{run.path} has a result, but no checkpoint to "
        "continue from, so training would start over and replace its result. Put its checkpoints "
        f"back, or begin a new run from its weights with train.init_from={run.path}"
    )


def needs_running(run: RunFolder, command: str, config: Config, defaults: Defaults) -> bool:
    """False if the folder has this job's result. Raises if running there would spoil another's."""
    if run.path.exists() and not run.path.is_dir():
        raise RunError(f"{run.path} is a file. Name a folder.")
    result = run.result()
    if not result and not (run.path / "slurm" / "job.json").exists():
        names = ["config.yaml", "predictions.jsonl", "sweep.json"]
        scored = Path(config.get("predictions") or "").resolve()  # That one is only read.
        others = [run.path / name for name in names]
        for file in (run.weights, run.weights_index, run.metrics, *others):
            if file.exists() and file.resolve() != scored:
                raise RunError(f"{run.path} is no run, but has a {file.name}. Name another folder.")
    if result.get("command", command) != command:
        raise RunError(f"{run.path} belongs to {result['command']}.py. Name another folder.")

    if holds_work(run):
        longer = require_same_result(run, config, defaults)
        completed = result.get("status") == "completed"
        is_due = longer or not completed or _is_outdated(run, command, config)
        if is_due and command == "train" and not any(run.checkpoints.glob("step_*")):
            _refuse_to_start_over(run)
        return is_due
    if config.get("resume"):
        source = RunFolder(config["resume"])
        if not source.config():
            raise RunError(f"resume={source.path} is no run. Name a folder with a config.yaml.")
        if source.path.resolve() != run.path.resolve():
            require_same_result(source, config, defaults)
        if holds_work(source):
            return True
    if config.get("fork"):
        forks.require_fit(config)
    return True
