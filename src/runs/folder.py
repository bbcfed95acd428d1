"""One job's folder. docs/results.md describes every file."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from muster.disk import sync

from .files import RunError, read_json, read_lines, write_json, write_text, writing
from .owner import Claim, live_owner

FORMAT = 1
KILLED = "killed before it could save"


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 1}}` becomes `{"optim.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def check_format(stored: Mapping[str, Any], path: Path, known: int = FORMAT) -> None:
    """Raises if a file was written in a format that this Muster cannot read."""
    if stored.get("format", known) != known:
        raise RunError(
            f"{path} has format {stored['format']}, and this Muster reads format {known}. "
            "Use the newer Muster that wrote it."
        )


def limit_of(result: Mapping[str, Any]) -> str:
    """What marks a score that `eval.limit` has cut short; empty for a whole one."""
    limit = result.get("limited_to")
    return f"on the first {limit:,} samples only" if limit else ""


class Paused(Exception):
    """Raised on every rank, when a run has been saved and scored at its `pause_at`."""


class RunFolder:
    """Anyone may read. Only rank 0 writes, after `claim`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.weights = self.path / "model.safetensors"
        self.weights_index = self.path / "model.safetensors.index.json"  # in its place, if large
        self.frozen = self.path / "frozen.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.skipped = self.path / "skipped.jsonl"
        self.on_progress: Callable[[], None] = lambda: None  # see `record_progress`
        self.is_up_for_review = False  # It has the result, unless the data has changed since.
        self.pause_at: int | None = None  # the step at which a sweep stops it, to rank it
        self.jobs_at_once = 1  # that share this machine's cores
        self._claim: Claim | None = None
        self._ticked = 0, time.monotonic()
        self._updating = threading.Lock()  # The roll call's thread records failures.

    def config(self) -> dict[str, Any]:
        """The stored config; empty if there is none."""
        file = self.path / "config.yaml"
        try:
            return yaml.safe_load(file.read_bytes()) or {}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except yaml.YAMLError as error:
            raise RunError(f"{file} is damaged: {error}") from None

    def result(self) -> dict[str, Any]:
        """result.json as it was written; empty if there is none."""
        result = read_json(self.path / "result.json")
        check_format(result, self.path / "result.json")
        return result

    def state(self) -> dict[str, Any]:
        """Like `result`, but a `running` job whose process is gone is `interrupted`."""
        result = self.result()
        if result.get("status") == "running" and not live_owner(self.path):
            result = self.result()  # It may have ended in between.
            if result["status"] == "running":
                result |= {"status": "interrupted", "cause": KILLED}
        return result

    def lines(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return read_lines(self.metrics)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:08d}"

    def frozen_source(self) -> Path:
        """Frozen parameters are kept once: on their own at first, then in the final weights."""
        return self.frozen if self.frozen.exists() else self.weights

    def slurm_job(self) -> str | None:
        """The id of the last job submitted for this folder: `7`, or `7_2` in an array."""
        return read_json(self.path / "slurm" / "submitted.json").get("job")

    def claim(self) -> None:
        """Becomes the folder's only writer. Raises if a live run has it."""
        self._claim = Claim(self.path)
        for leftover in self.path.glob(".*.tmp"):
            leftover.unlink()

    def release(self) -> None:
        """Gives the folder up."""
        if self._claim:
            self._claim.release()
        self._claim = None

    @property
    def claimed(self) -> bool:
        """Whether this process is the folder's writer."""
        return self._claim is not None and self._claim.held()

    def check_claim(self) -> None:
        """Raises if another run has taken the folder over."""
        if self._claim and not self._claim.held():
            raise RunError(
                f"Another run took over {self.path} while this one gave no sign of life."
            )

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Replaces config.yaml."""
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def update(self, **fields: Any) -> None:
        """Changes fields of result.json."""
        with self._updating:
            self.check_claim()
            blank = {
                "format": FORMAT,
                "status": "running",
                "step": 0,
                "world_size": 1,
                "metrics": {},
            }
            result = blank | self.result() | fields | {"updated": time.time()}
            write_json(self.path / "result.json", result)

    def record_progress(self, step: int, max_steps: int) -> None:
        """Notes where the latest start took up the work.

        The engine calls it once its start-up checks have passed, and writes nothing before. Only
        then does the launcher, in `on_progress`, record a start in a folder that holds work.
        """
        self.on_progress()
        result = self.result()
        starts = result.get("starts", [])
        for start in starts[-1:]:
            start["step"] = step
        outdated = dict.fromkeys(result.keys() & {"test_metrics", "test_step"})
        self.update(step=step, max_steps=max_steps, starts=starts, **outdated)
        self._ticked = step, time.monotonic()

    def tick(self, step: int, **fields: Any) -> None:
        """Records the step, and the pace since the last tick."""
        steps = step - self._ticked[0]
        seconds = self.seconds_since_tick()
        pace = {"seconds_per_step": seconds / steps} if steps > 0 else {}
        self.update(step=step, **pace, **fields)
        self._ticked = step, time.monotonic()

    def seconds_since_tick(self) -> float:
        return time.monotonic() - self._ticked[1]

    def append_line(self, line: Mapping[str, Any]) -> None:
        """Adds a line to metrics.jsonl."""
        _append(self.metrics, line)

    def append_skip(self, line: Mapping[str, Any]) -> None:
        """Adds a line to skipped.jsonl."""
        _append(self.skipped, line)
        with writing(self.skipped):
            sync(self.skipped)

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Drops the lines and skips after `step`, which a resumed run writes again.

        Returns the lines that are left.
        """
        if self.skipped.exists():
            _rewind(self.skipped, step)
        return _rewind(self.metrics, step)


def _append(path: Path, line: Mapping[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def _rewind(path: Path, step: int) -> list[dict[str, Any]]:
    lines = [line for line in read_lines(path) if line["step"] <= step]
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    return lines


def published(run: RunFolder) -> list[Path]:
    """The run's checkpoints, oldest first."""
    paths = [path for path in run.checkpoints.glob("step_*") if path.name[5:].isdigit()]
    return sorted(paths, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))
