"""Runs that would go to their end, and learn nothing or next to nothing."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from muster.engine.parts.layout import local_part
from muster.engine.parts.observer import Observer
from muster.errors import InputError

MOST_EMPTY_STEPS = 20
NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# How optimizers name the ways in which they keep what a narrow weight rounds away.
KEEPS_REMAINDER = re.compile("kahan|compensat|stochastic|master", re.IGNORECASE)


class TargetGuard:
    """Refuses a long streak of steps in which the loss counts nothing."""

    def __init__(self) -> None:
        self.in_a_row = 0
        self.longest = 0  # of the streaks that have ended. They are long where targets are rare.

    def note(self, number: int, is_empty: bool, is_last: bool) -> None:
        """Takes in a step, and raises if it is one empty step too many."""
        if not is_empty:
            self.longest = max(self.longest, self.in_a_row)
            self.in_a_row = 0
            return
        self.in_a_row += 1
        learned_nothing = is_last and self.in_a_row == number
        if learned_nothing or self.in_a_row >= MOST_EMPTY_STEPS + 4 * self.longest:
            raise InputError(
                f"The task's loss() has counted no target in steps {number - self.in_a_row + 1} "
                f"to {number}, so the model learns nothing. Look for labels that are all masked, "
                "or texts that are cut before their answers. If such steps are meant to be, "
                "return a count of at least 1."
            )

    def state_dict(self) -> dict[str, int]:
        return {"empty_steps": self.in_a_row, "most_empty_steps": self.longest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.in_a_row = state["empty_steps"]
        self.longest = state["most_empty_steps"]


class NarrowWeightGuard(Observer):
    """Refuses to train 16-bit weights, to which most updates are too small to add anything.

    It looks at an optimizer after its first update, when its state shows whether it copes.
    """

    def __init__(self, named: Mapping[str, nn.Parameter], passed: Iterable[Optimizer]) -> None:
        """The optimizers that have `passed` are those of a run that continues."""
        self.names: dict[Tensor, str] = {p: n for n, p in named.items() if p.dtype in NARROW}
        self.passed = {p for optimizer in passed for p in self.narrow_in(optimizer)}

    def narrow_in(self, optimizer: Optimizer) -> list[Tensor]:
        return [p for group in optimizer.param_groups for p in group["params"] if p in self.names]

    def after_update(self, optimizers: Iterable[Optimizer]) -> None:
        """Raises if one of these, which have just made an update, loses it to rounding."""
        for optimizer in optimizers if self.names else ():
            new = [p for p in self.narrow_in(optimizer) if p.requires_grad and p not in self.passed]
            if new and not _keeps_remainders(optimizer):
                raise InputError(
                    f"{self.names[new[0]]} is trained in {NARROW[new[0].dtype]}, where most "
                    "updates are too small to change a weight. Keep the weights that train in "
                    "fp32: pass dtype=torch.float32 to from_pretrained, or call .float() on them "
                    "in build_model(). Then train.precision=bf16 gives the speed of 16 bits."
                )
            self.passed.update(new)


def _keeps_remainders(optimizer: Optimizer) -> bool:
    """Whether it has a copy of the weights in fp32, sums with compensation or rounds at random."""
    tables = [vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]
    for table in tables:
        for key, value in table.items() if isinstance(table, Mapping) else ():
            if KEEPS_REMAINDER.search(str(key)) and value is not None and value is not False:
                return True
    return any(
        _is_wide_copy(value, parameter)
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, Tensor) and parameter.dtype in NARROW
        for value in state.values()
    )


def _is_wide_copy(value: Any, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.itemsize < 4 or value.shape != parameter.shape:
        return False
    own = local_part(parameter)
    return not own.numel() or (bool(own.any()) and local_part(value).to(own.dtype).equal(own))
