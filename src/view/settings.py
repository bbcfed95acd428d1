"""Repeats are one setting: runs that differ only in their seed, or in a key named in `repeats`."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from muster.runs.sweep import differing

from .run import Run, read_config

# These say how a job was run, not what it computed.
INCIDENTAL = {"dist", "hydra", "logger", "repeats", "resume"}


class Spread(NamedTuple):
    mean: float | None
    std: float | None  # the sample standard deviation, which needs two values
    n: int


@dataclass
class Setting:
    values: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    best: bool = False

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "completed"]

    @property
    def counted(self) -> list[Run]:
        """The runs that its means are of."""
        return comparable(self.runs)

    @property
    def stopped_at(self) -> int | None:
        """The step of its means, if halving has stopped it."""
        return next((run.step for run in self.counted if run.status == "stopped"), None)

    @property
    def scored(self) -> list[Run]:
        """The finished runs whose objective is defined."""
        return [run for run in self.finished if score(run) is not None]

    def spread(self, column: str) -> Spread:
        """Over the counted runs in which that metric, such as `eval/loss`, is defined."""
        values = [run.value(column) for run in self.counted]
        defined = [float(value) for value in values if value is not None]
        mean = statistics.mean(defined) if defined else None
        std = statistics.stdev(defined) if len(defined) > 1 else None
        return Spread(mean, std, len(defined))

    @property
    def note(self) -> str:
        """Says whether it won, and which of its runs the mean leaves out."""
        counted = self.counted
        left_out = Counter(run.status for run in self.runs if run not in counted)
        for run in counted:
            if run.objective and score(run) is None:
                left_out[f"without {run.objective}"] += 1
        parts = ["best"] if self.best else []
        if self.stopped_at:
            parts.append(f"stopped at step {self.stopped_at}")
        return "; ".join(parts + [f"{count} {why}" for why, count in left_out.items()])


def comparable(runs: list[Run]) -> list[Run]:
    """The completed runs. If there are none, the stopped ones that got furthest."""
    stopped = [run for run in runs if run.status == "stopped"]
    furthest = max((run.step or 0 for run in stopped), default=0)
    completed = [run for run in runs if run.status == "completed"]
    return completed or [run for run in stopped if run.step == furthest]


def score(run: Run) -> float | None:
    """A completed or stopped run's objective, signed so that more is better."""
    value = run.metrics.get(run.objective or "")
    if value is None or run.status not in ("completed", "stopped"):
        return None
    return -value if run.mode == "min" else value


def best_first(runs: list[Run]) -> tuple[bool, float, float]:
    """A sort key: by how far these runs got, then by their mean score. With none they come last."""
    runs = comparable(runs)
    scores = [value for value in map(score, runs) if value is not None]
    if not scores:
        return True, 0, 0
    reached = math.inf if runs[0].status == "completed" else runs[0].step or 0
    return False, -reached, -statistics.mean(scores)


def repeat_keys(config: dict[str, Any]) -> list[str]:
    """`seed` and the keys that `repeats` names. An empty `repeats` turns them all off."""
    named = config.get("repeats", ["seed"])
    if not named:
        return []
    listed = named if isinstance(named, list) else [named]
    return list(dict.fromkeys(["seed", *map(str, listed)]))


def telling_keys(configs: list[dict[str, Any]]) -> list[str]:
    """The keys that differ. Those such as `dist` count only if nothing else tells runs apart."""
    keys = differing(configs)
    essential = [key for key in keys if key.split(".")[0] not in INCIDENTAL]

    def distinct(by: list[str]) -> int:
        return len({repr([config.get(key) for key in by]) for config in configs})

    return essential if distinct(essential) == distinct(keys) else keys


def sweep_jobs(sweep: Path, entries: list[dict[str, Any]]) -> list[Run]:
    """The jobs that sweep.json lists, with their swept values, not yet read."""
    jobs = {sweep / str(entry["folder"]): dict(entry["values"]) for entry in entries}
    keys = telling_keys(list(jobs.values()))

    # Jobs with the same overrides are no repeats: a config file was edited between them.
    twins = defaultdict(list)
    for path, overrides in jobs.items():
        twins[repr([overrides.get(key) for key in keys])].append(path)
    for paths in twins.values():
        if len(paths) > 1:
            keys += telling_keys(list(filter(None, map(read_config, paths))))
    keys = list(dict.fromkeys(keys))

    # An override comes first, since a completed job's config.yaml is not written again.
    latest = list(reversed(jobs))
    named = next((jobs[path] for path in latest if "repeats" in jobs[path]), None)
    repeats = repeat_keys(named or next(filter(None, map(read_config, latest)), {}))

    runs = []
    for path, known in jobs.items():
        if not known.keys() >= set(keys):  # Its command left the key at its default.
            known = read_config(path) | known
        values = {key: known[key] for key in keys if key in known}
        runs.append(Run(path, sweep=sweep, values=values, repeats=repeats))
    return runs


def varied_repeats(runs: list[Run]) -> list[str]:
    """The swept keys that are repeats."""
    return list(dict.fromkeys(key for run in runs for key in run.values if key in run.repeats))


def rank_settings(runs: list[Run]) -> list[Setting]:
    """Groups comparable runs into settings, best mean first, and marks the best."""
    settings: dict[tuple[str, int], Setting] = {}
    copies: Counter[str] = Counter()
    for run in runs:
        # A second run with the very same values is no further repeat, so it stands apart.
        copies[repr(run.values)] += 1
        values = {key: value for key, value in run.values.items() if key not in run.repeats}
        identity = repr(values), copies[repr(run.values)]
        settings.setdefault(identity, Setting(values)).runs.append(run)
    ranked = sorted(settings.values(), key=lambda setting: best_first(setting.runs))

    only_repeats = len(ranked) == 1 and len(runs) > 1
    if ranked and ranked[0].scored and not only_repeats:
        ranked[0].best = True
    return ranked


def mark_best(settings: list[Setting]) -> None:
    """Marks the runs whose scores made their setting the best."""
    for setting in settings:
        for run in setting.scored:
            run.best = setting.best
