"""`score` must not read what `predict` has added up on the task: each rank has only its part."""

from typing import Any

import numpy as np
from torch import Tensor

from muster import dist
from muster.engine.task import Task
from muster.errors import InputError

from .digests import digest


class TallyGuard:
    """Make it before the predictions."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.before = self.read()

    def read(self) -> dict[str, Any]:
        """The sizes of the lists, and the values of the numbers, that `score` names."""
        names = getattr(getattr(self.task.score, "__code__", None), "co_names", ())
        found: dict[str, Any] = {}
        for name in names:
            value = vars(self.task).get(name)
            if isinstance(value, list | set):
                found[name] = len(value)
            elif isinstance(value, int | float | Tensor | np.ndarray):
                found[name] = digest(value)
        return found

    def check(self) -> None:
        """Every rank must call it."""
        now = self.read()
        changed = [name for name, value in self.before.items() if now.get(name) != value]
        if found := max(dist.all_gather(changed)):
            raise InputError(
                f"predict() changes self.{found[0]}, and score() reads it. But score() runs in one "
                "process, which has predicted only some of the samples. Return the values from "
                "predict(), and add them up in score()."
            )
