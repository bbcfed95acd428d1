"""A job as plain data."""

import functools
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from muster.runs import edits, limits
from muster.runs.files import RunError
from muster.runs.folder import KILLED, RunFolder, limit_of, published, step_of
from muster.runs.owner import live_owner, refuse_if_owned
from muster.runs.reuse import Defaults, holds_work, needs_running
from muster.view.table import format_value, harmless

from .config import DistConfig

# Exit statuses
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 75

METRICS_SHOWN = 12


@dataclass
class Job:
    """All that a rank needs to do one run or evaluation."""

    entry: str  # `module:function`, called on each rank with the config, the run and the device
    config: dict[str, Any]
    dist: DistConfig
    folder: str
    origin: dict[str, Any]  # for provenance.json
    paths: list[str]  # where the user's own modules lie
    defaults: Defaults = field(default_factory=Defaults)
    env: dict[str, str] = field(default_factory=dict)  # variables to set on each rank
    setup: str | None = None  # `module:function`, called on each rank with the job, before `entry`
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own config, for `setup`
    in_sweep: bool = False
    borrows_config: bool = False  # this rank cannot see the run that its config comes from
    notes: str | None = None  # a folder in which the ranks tell their launcher of a failure
    halving: dict[str, int] = field(default_factory=dict)  # the sweep's keys, if it halves
    pause_at: int | None = None  # the step of the rung that it runs to
    jobs_at_once: int = 1  # on this machine

    # What the launcher has seen
    found: dict[str, Any] | None = None  # result.json, before the job was started
    refused: bool = False  # whether a rank met bad input

    def to_json(self) -> dict[str, Any]:
        """The job as JSON values, to be sent to a rank."""
        config = yaml.safe_dump(self.config, sort_keys=False)  # JSON has only text keys.
        return asdict(self) | {"config": config, "found": None}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Job":
        """The job that `to_json` described."""
        return replace(
            cls(**stored),
            config=yaml.safe_load(stored["config"]),
            dist=DistConfig(**stored["dist"]),
            defaults=Defaults(**stored["defaults"]),
        )

    def in_sweep_folder(self, folder: Path) -> "Job":
        """This job in the folder that its sweep gave it, having compared their options."""
        defaults = replace(self.defaults, options={})
        return replace(self, folder=str(folder), in_sweep=True, defaults=defaults)

    @property
    def command(self) -> str:
        """`train` or `evaluate`."""
        return self.entry.rpartition(":")[2]

    @property
    def run(self) -> RunFolder:
        """The job's folder."""
        return RunFolder(self.folder)

    @property
    def refusal_file(self) -> Path:
        """Where rank 0 of a SLURM job leaves word of bad input, since srun's status may not."""
        return self.run.path / "slurm" / "refused"

    def refusal(self) -> str:
        """The message in `refusal_file`."""
        return self.refusal_file.read_text(encoding="utf-8")

    @property
    def detached(self) -> bool:
        """Whether the command returns before the job has run."""
        return self.dist.way(os.environ) == "submit" and (self.dist.dry_run or not self.dist.wait)

    def needs_running(self) -> bool:
        """Whether ranks must start. Raises if the folder holds another job, or a live one.

        Only a rank can tell whether an evaluation's data is still the same.
        """
        refuse_if_owned(Path(self.folder))
        self.found = self.run.result()
        return self.has_work_left() or self.command == "evaluate"

    def has_work_left(self) -> bool:
        """False if the folder has this job's result. Raises if it holds another job's."""
        return needs_running(self.run, self.command, self.config, self.defaults)

    def is_past_pause(self) -> bool:
        """Whether it has paused at its rung, or has saved a later step."""
        if not self.pause_at:
            return False
        saved = map(step_of, published(self.run))
        has_paused = str(self.pause_at) in self.run.result().get("rungs", {})
        return has_paused or max(saved, default=0) > self.pause_at

    @property
    def may_restart(self) -> bool:
        """Whether it needs a parent process, to start its ranks again."""
        return bool(self.dist.retries or limits.automatic(self.config))

    def exit_status(self) -> int:
        """What became of the job, once its ranks have ended."""
        if self.detached:
            return 0
        if self.refused:
            return FAILED if self.in_sweep else BAD_INPUT
        result = self.run.state()
        if result.get("status") == "completed":
            # A run that was to do more still says `completed` if it never started again.
            untouched = result == self.found
            return FAILED if untouched and self.has_work_left() else 0
        if result.get("status") == "stopped":
            return 0 if self.is_past_pause() else INTERRUPTED
        if result.get("cause") == KILLED:  # A full disk keeps the true cause out of the file.
            return FAILED
        return INTERRUPTED if result.get("status") == "interrupted" else FAILED

    def objective(self) -> float | None:
        """What a sweeper gets. It takes None for a failed trial."""
        result = self.run.result()
        completed = result.get("status") == "completed"
        return result["metrics"].get(self.config["objective"]["metric"]) if completed else None

    def summary(self, outcome: str) -> str:
        """Two lines for the terminal: `outcome` with the metrics, and the folder."""
        result = self.run.result()
        metrics = result.get("metrics", {})
        words = [f"{name} {format_value(value)}" for name, value in metrics.items()]
        if len(words) > METRICS_SHOWN:
            words[METRICS_SHOWN:] = [f"and {len(words) - METRICS_SHOWN} more in result.json"]
        if limit := limit_of(result):
            words.append(f"({limit})")
        if self.command == "train":
            tested = list((result.get("test_metrics") or {}).items())[:METRICS_SHOWN]
            words += [f"test/{name} {format_value(value)}" for name, value in tested]
        return "\n".join(
            map(harmless, ["  ".join([outcome, *words]), f"Run folder: {self.folder}"])
        )

    def report_completed(self) -> None:
        """Says that there is nothing to do."""
        self.warn_of_edits()
        print(self.summary("Already completed"))

    def warn_of_edits(self) -> None:
        """For a completed job, which is not run again just because its code has changed."""
        if edited := edits.edited_files(self.run.path, self.paths):
            warn_once(
                f"The code has changed since this result was made: {', '.join(map(str, edited))}. "
                "For a result of the new code, name another folder."
            )

    def record_unseen_end(self, before: dict[str, Any], status: str, cause: str) -> None:
        """For ranks that ended without a word. `before` is the result from before they began."""
        with suppress(RunError):
            result = self.run.result()
            if result.get("status") == "completed" or live_owner(self.run.path):
                return
            if result == before and self.refused and holds_work(self.run):
                return  # A refusal changes nothing.
            if result == before or result["status"] == "running":
                self.run.update(status=status, cause=cause, command=self.command)


@functools.cache
def warn_once(text: str) -> None:
    """Prints a warning that every job of a sweep may have cause for."""
    print(f"Warning: {harmless(text)}", file=sys.stderr)
