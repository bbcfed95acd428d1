"""The lines of metrics.jsonl. The best step and early stopping follow from them, with no state."""

import copy
import signal
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from muster import dist
from muster.dist.signals import Interrupted
from muster.engine.config import Objective
from muster.engine.task import Metrics
from muster.errors import InputError
from muster.runs.folder import RunFolder
from muster.runs.loggers import Loggers

from .media import save_media
from .step_log import Line


class History:
    """The same on every rank. Rank 0 also writes it, and tells the loggers.

    Until `open`, what it is given to write waits, so that a run that is refused changes nothing.
    """

    def __init__(self, run: RunFolder, objective: Objective, step: int, forked_at: int) -> None:
        """Reads the lines up to `step`. Those up to `forked_at` are another run's: they never win.

        Every rank must call it.
        """
        self.run = run
        self.objective = objective
        self.first_step = step
        self.forked_at = forked_at
        self.last_step = 0
        self.metrics: Metrics = {}  # of the latest evaluation
        self.scores: dict[int, float | None] = {}  # the objective by step, larger being better
        self.main = dist.is_main_process()
        for line in dist.broadcast_object(run.lines() if self.main else None):
            if line["step"] <= step:
                self._note(line)
        self.loggers: Loggers | None = None
        self.was_opened = False
        self.waiting: list[Callable[[], object]] | None = []

    def open(self, make_loggers: Callable[[int], Loggers]) -> None:
        """Drops the lines that the run will write again, and writes what has waited."""
        self.was_opened = True
        waiting = self.waiting or []
        self.waiting = None
        if self.main:
            self.run.rewind(self.first_step)
            self.loggers = make_loggers(self.first_step)
        for action in waiting:
            action()

    def hold(self) -> None:
        """From now on nothing is written."""
        self.waiting = []

    def write(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """On rank 0, calls a function that changes the run's folder."""
        if self.main and self.waiting is None:
            action(*arguments, **options)
        elif self.main and self.waiting is not None:
            self.waiting.append(partial(action, *arguments, **options))

    def add(self, line: Line, speed: dict[str, float]) -> None:
        """Writes a line. Only the loggers get `speed`, which depends on the clock."""
        self._note(line)
        self.write(self._write_line, line, speed)

    def add_media(self, step: int, name: str, value: Any) -> None:
        """Writes text or a picture."""
        if self.main and self.waiting is not None:  # The task may go on to change it.
            value = value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        self.write(self._write_media, step, name, value)

    def _write_line(self, line: Line, speed: dict[str, float]) -> None:
        assert self.loggers
        self.run.append_line(line)
        self.loggers.log(line | {f"speed/{name}": value for name, value in speed.items()})

    def _write_media(self, step: int, name: str, value: Any) -> None:
        assert self.loggers
        self.loggers.log_media(step, name, save_media(self.run, step, name, value))

    def _note(self, line: Line) -> None:
        self.last_step = line["step"]
        metrics = {key[5:]: value for key, value in line.items() if key.startswith("eval/")}
        if not metrics:
            return
        self.metrics = metrics
        score = metrics.get(self.objective.metric or "")
        if score is not None and self.objective.mode == "min":
            score = -score
        self.scores[line["step"]] = score

    def best_of(self, steps: Iterable[int | None]) -> int | None:
        """Which of these steps has the best objective. The earlier one wins a tie."""
        own = (step for step in steps if step and step > self.forked_at)
        scored = {step: self.scores.get(step) for step in sorted(own)}
        defined = {step: score for step, score in scored.items() if score is not None}
        return max(defined, key=defined.__getitem__, default=None)

    def evaluations_since_best(self) -> int:
        best = self.best_of(self.scores) or self.forked_at
        return sum(step > best for step in self.scores)

    def check_objective(self, metrics: Metrics) -> None:
        if self.objective.metric and self.objective.metric not in metrics:
            raise InputError(
                f"objective.metric is {self.objective.metric!r}, but the task's metrics are "
                f"{list(metrics)}. Name one of them, and run the command again."
            )

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self.loggers:
            preempted = isinstance(error, Interrupted) and error.signal != signal.SIGINT
            self.loggers.close(ok=error is None, preempted=preempted)
