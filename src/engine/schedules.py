"""Learning-rate schedules."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from .config import ScheduleConfig


def _progress(step: float, length: float) -> float:
    return min(step / length, 1.0) if length > 0 else 1.0


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def rate_factor(schedule: ScheduleConfig, done: int, max_steps: int) -> float:
    """What multiplies each group's own rate in the step that follows `done` finished ones."""
    if done < schedule.warmup_steps:
        return (done + 1) / schedule.warmup_steps
    progress = _progress(done - schedule.warmup_steps, max_steps - schedule.warmup_steps)
    decay = {"cosine": _half_cosine(progress), "linear": 1 - progress, "constant": 1.0}
    return schedule.final_ratio + (1 - schedule.final_ratio) * decay[schedule.shape]


def cosine_lr_schedule(
    optimizer: Optimizer, epoch: float, max_epoch: float, init_lr: float, min_lr: float
) -> None:
    """Sets every group's rate on half a cosine from `init_lr` to `min_lr`, and holds it there."""
    for group in optimizer.param_groups:
        group["lr"] = min_lr + (init_lr - min_lr) * _half_cosine(_progress(epoch, max_epoch))


def warmup_lr_schedule(
    optimizer: Optimizer, step: float, max_step: float, init_lr: float, max_lr: float
) -> None:
    """Sets every group's rate on a line from `init_lr` to `max_lr`, and holds it there."""
    for group in optimizer.param_groups:
        group["lr"] = init_lr + (max_lr - init_lr) * _progress(step, max_step)
