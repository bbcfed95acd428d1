"""One optimizer step, as a task's hooks see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


@dataclass
class Step:
    number: int  # as metrics.jsonl counts it: the first is 1
    total: int  # the run's length
    optimizers: list[Optimizer]
    save_media: Callable[[int, str, Any], None]
    epoch: int = 0  # of its batch: the first is 0
    samples: int = 0  # in the global batch
    logged: bool = True  # whether the step gets a line in metrics.jsonl
    audited: bool = False  # whether the guards watch its forward passes
    phase: str = ""  # the name of the phase that is under way
    features: dict[str, Tensor] = field(default_factory=dict)  # of the global batch, detached
    numbers: dict[str, float] = field(default_factory=dict)  # what `log` was given

    # What the trainer notes for the log. By phase: the count, the loss and its terms in one tensor.
    sums: dict[str, Tensor] = field(default_factory=dict)
    grad_norms: dict[str, Tensor] = field(default_factory=dict)
    rows: Sequence[int] = ()  # of this rank's latest forward pass
    is_summed: bool = False  # whether `.grad` has yet to be divided by the count
    lr: Any = None
    skipped: bool = False

    def losses(self) -> dict[str, Tensor]:
        """The loss of each phase so far, over the global batch."""
        return {phase: sums[1] for phase, sums in self.sums.items()}

    def log(self, name: str, value: Any) -> None:
        """Puts a number in this step's line as `train/NAME`, or text or a picture in `samples/`.

        A number is dropped, with no wait for the device, if the step has no line.
        """
        shape = getattr(value, "shape", None)
        is_number = isinstance(value, Real) or shape in ((), (1,))
        if not is_number:
            self.save_media(self.number, name, value)
        elif self.logged:
            self.numbers[name] = as_float(value)


def as_float(value: Any) -> float:
    """Reads one number. If it is sharded, every rank must call this."""
    return float(value.item() if hasattr(value, "item") else value)
