"""Builds the scheduler of torch's that `schedule._target_` names."""

import dataclasses
import inspect
import logging
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from muster.app.makers import Config, Maker, find
from muster.engine.config import Objective, ScheduleConfig
from muster.errors import InputError

log = logging.getLogger(__name__)

SHAPE_KEYS = [field.name for field in dataclasses.fields(ScheduleConfig)]
WARMUPS = ("warmup_ratio", "warmup_epochs")


def scheduler_maker(node: Config, objective: Objective) -> Callable[..., Any]:
    """A function from an optimizer to its scheduler."""
    target = find("schedule", node)
    # The default schedule's file may have left its keys here.
    accepted = inspect.signature(target).parameters
    unused = [key for key in SHAPE_KEYS if key in node and key not in accepted]
    node = {key: value for key, value in node.items() if key not in WARMUPS or value is not None}
    if given := [key for key in WARMUPS if key in node and key in unused]:
        raise InputError(
            f"{node['_target_']} sets the learning rate, so it would ignore schedule.{given[0]}. "
            "Set that to null, and give the scheduler its own warm-up."
        )
    if node.get("warmup_steps") and "warmup_steps" in unused:
        log.info(f"{node['_target_']} sets the learning rate, so schedule.warmup_steps is unused")
    node = {key: value for key, value in node.items() if key not in unused}
    follows_metric = isinstance(target, type) and issubclass(target, ReduceLROnPlateau)
    if follows_metric and node.setdefault("mode", objective.mode) != objective.mode:
        raise InputError(
            f"schedule.mode is {node['mode']}, but objective.mode is {objective.mode}, and both "
            "are about objective.metric. Correct objective.mode, or leave schedule.mode out."
        )

    # SequentialLR and ChainedScheduler take other schedulers of the same optimizer.
    parts = [scheduler_maker(part, objective) for part in node.pop("schedulers", [])]
    make = Maker("schedule", node)
    if not parts:
        return make

    def make_with_parts(optimizer: Optimizer) -> Any:
        return make(optimizer=optimizer, schedulers=[part(optimizer) for part in parts])

    return make_with_parts
