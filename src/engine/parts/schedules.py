"""Learning-rate schedules."""

from __future__ import annotations

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from muster.errors import InputError

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from muster.engine.config import Objective, ScheduleConfig
    from muster.engine.task import Metrics

log = logging.getLogger(__name__)

LENGTH_ARGUMENTS = ("total_steps", "T_max")  # of OneCycleLR and CosineAnnealingLR
RATE_ARGUMENTS = ("max_lr", "base_lr")  # of OneCycleLR and CyclicLR


def _progress(step: float, length: float) -> float:
    return min(step / length, 1.0) if length > 0 else 1.0


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def lr_factor(schedule: ScheduleConfig, done: int, max_steps: int) -> float:
    """What multiplies each group's peak learning rate in the step after `done` finished ones."""
    if done < schedule.warmup_steps:
        return (done + 1) / schedule.warmup_steps
    decay_start = schedule.warmup_steps
    if schedule.shape == "wsd":
        decay_start = max(decay_start, max_steps - round(schedule.decay_ratio * max_steps))
    if done < decay_start:
        return 1.0
    progress = _progress(done - decay_start, max_steps - decay_start)
    decay = {
        "cosine": _half_cosine(progress),
        "linear": 1 - progress,
        "wsd": 1 - progress,
        "constant": 1.0,
    }
    return schedule.final_ratio + (1 - schedule.final_ratio) * decay[schedule.shape]


class Schedule:
    """Sets the optimizers' learning rates as the run goes on."""

    is_built_for_length = False  # whether its state holds for one length of the run only
    on_plateau = False  # whether it follows the evaluations, and not the steps
    metric: str | None = None  # the one that it then follows

    def step(self) -> None:
        """Moves on to the next step's learning rates."""

    def apply(self) -> None:
        """Gives the current learning rate to any parameter group that lacks it."""

    def run_to(self, done: int) -> None:
        """For a new schedule and groups at their first learning rate: moves past `done` steps."""

    def after_evaluation(self, metrics: Metrics) -> None:
        """Takes note of an evaluation."""

    def state_dict(self) -> list[dict[str, Any]]:
        return []

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        pass

    def require_length(self, planned_steps: int) -> None:
        """Raises unless it can go on from a run of that length."""


class ShapedSchedule(Schedule):
    """One of the shapes in conf/schedule/: a function of the step, with no state of its own."""

    def __init__(
        self, cfg: ScheduleConfig, optimizers: list[Optimizer], done: int, max_steps: int
    ) -> None:
        self.cfg = cfg
        self.optimizers = optimizers
        self.done = done
        self.max_steps = max_steps
        self.warned = False
        for group in self.groups():
            group.setdefault("initial_lr", group["lr"])

    def groups(self) -> list[dict[str, Any]]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [group for group in groups if group.get("lr") is not None]

    def step(self) -> None:
        self.done += 1
        self.apply()

    def apply(self) -> None:
        """Writes only when the factor changes, so that under `constant` a hook may own the rate."""
        factor = lr_factor(self.cfg, self.done, self.max_steps)
        for group in self.groups():
            peak = group.setdefault("initial_lr", group["lr"])
            if group.get("lr_factor") == factor:
                continue
            if "lr_factor" in group and group["lr"] != peak * group["lr_factor"]:
                self.warn_of_overwriting()
            group["lr"] = peak * factor
            group["lr_factor"] = factor

    def run_to(self, done: int) -> None:
        for group in self.groups():
            group.pop("lr_factor", None)
        self.done = done
        self.apply()

    def warn_of_overwriting(self) -> None:
        if not self.warned:
            self.warned = True
            log.warning(
                f"A hook or the optimizer changed a learning rate, which schedule={self.cfg.shape} "
                "sets again after each step. To set it yourself, use schedule=constant. For one "
                "of torch's schedulers, set schedule._target_."
            )


class TorchSchedule(Schedule):
    """The scheduler that `schedule._target_` names, built once for each optimizer."""

    def __init__(
        self,
        make: Callable[..., Any],
        optimizers: list[Optimizer],
        objective: Objective,
        max_steps: int,
    ) -> None:
        self.metric = objective.metric
        self.max_steps = max_steps
        arguments = inspect.signature(make).parameters
        # What the config leaves out, and the run knows.
        self.filled: dict[str, Any] = {}
        epochs_given = "epochs" in arguments and arguments["epochs"].default is not None
        for name in LENGTH_ARGUMENTS:
            if name in arguments and arguments[name].default in (None, inspect.Parameter.empty):
                self.filled[name] = None if epochs_given else max_steps
        self.schedulers = [
            make(optimizer, **self.filled, **_scaled_rates(optimizer, arguments))
            for optimizer in optimizers
        ]
        self.is_built_for_length = any(self.filled.values())
        # The order is right, but a step may be skipped, or may not be due in every phase.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

        first = self.schedulers[0]
        self.on_plateau = "metrics" in inspect.signature(first.step).parameters
        if self.on_plateau and not self.metric:
            raise InputError("This schedule needs a metric to watch. Set objective.metric.")
        if getattr(first, "total_steps", max_steps) < max_steps:
            raise InputError(
                f"The schedule ends after {first.total_steps} steps, and the run has {max_steps}. "
                "Leave its length out, and it gets the run's."
            )

    def step(self) -> None:
        if not self.on_plateau:
            for scheduler in self.schedulers:
                scheduler.step()

    def run_to(self, done: int) -> None:
        for _ in range(done):
            self.step()

    def after_evaluation(self, metrics: Metrics) -> None:
        value = metrics.get(self.metric or "")
        if self.on_plateau and value is not None:
            for scheduler in self.schedulers:
                scheduler.step(value)

    def state_dict(self) -> list[dict[str, Any]]:
        watched = {"watches": self.metric} if self.on_plateau else {}
        return [scheduler.state_dict() | watched for scheduler in self.schedulers]

    def require_length(self, planned_steps: int) -> None:
        if self.is_built_for_length and planned_steps != self.max_steps:
            raise InputError(
                f"torch's scheduler was built for {planned_steps} steps, and cannot be stretched. "
                "Restore the run's length, or branch off a longer run with fork=RUN."
            )

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for scheduler, saved in zip(self.schedulers, state, strict=True):
            same_metric = saved.pop("watches", self.metric) == self.metric
            same_mode = saved.get("mode") == getattr(scheduler, "mode", None)
            # Under another objective the best score means nothing. The groups keep their rates.
            if not self.on_plateau or (same_metric and same_mode):
                scheduler.load_state_dict(saved)


def _scaled_rates(optimizer: Optimizer, arguments: Mapping[str, Any]) -> dict[str, list[float]]:
    """A scheduler that sets one rate for all groups would undo their `lr_scale`."""
    scales = [group.get("lr_scale", 1) for group in optimizer.param_groups]
    rates = {name: arguments[name].default for name in RATE_ARGUMENTS if name in arguments}
    return {
        name: [rate * scale for scale in scales]
        for name, rate in rates.items()
        if isinstance(rate, int | float) and set(scales) != {1}
    }


def with_warmup_steps(
    cfg: ScheduleConfig, max_steps: int, steps_in: Callable[[float], int]
) -> ScheduleConfig:
    """`cfg` with a warm-up in steps, however it was given. `steps_in` counts those of epochs."""
    if cfg.warmup_ratio is not None:  # It rounds up, as transformers does.
        return replace(cfg, warmup_steps=math.ceil(round(cfg.warmup_ratio * max_steps, 6)))
    if cfg.warmup_epochs is not None:
        return replace(cfg, warmup_steps=steps_in(cfg.warmup_epochs))
    return cfg


def cosine_lr_schedule(
    optimizer: Optimizer, epoch: float, max_epoch: float, init_lr: float, min_lr: float
) -> None:
    """Sets every group's learning rate on half a cosine from `init_lr` to `min_lr`."""
    for group in optimizer.param_groups:
        group["lr"] = min_lr + (init_lr - min_lr) * _half_cosine(_progress(epoch, max_epoch))


def warmup_lr_schedule(
    optimizer: Optimizer, step: float, max_step: float, init_lr: float, max_lr: float
) -> None:
    """Sets every group's learning rate on a line from `init_lr` to `max_lr`."""
    for group in optimizer.param_groups:
        group["lr"] = init_lr + (max_lr - init_lr) * _progress(step, max_step)
