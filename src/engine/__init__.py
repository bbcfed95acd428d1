"""The Task protocol and the loops over it. These names import without torch, but for `Trainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from muster.errors import InputError, require

from .parts.meters import LossMeter, count_parameters
from .parts.schedules import cosine_lr_schedule, warmup_lr_schedule
from .parts.step import Step
from .task import Metrics, Phase, Prediction, Shards, Task

if TYPE_CHECKING:
    from .train import Trainer

__all__ = [
    "InputError",
    "LossMeter",
    "Metrics",
    "Phase",
    "Prediction",
    "Shards",
    "Step",
    "Task",
    "Trainer",
    "cosine_lr_schedule",
    "count_parameters",
    "require",
    "warmup_lr_schedule",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports the trainer, and with it torch, on first use."""
        if name == "Trainer":
            return import_module(".train", __name__).Trainer
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
