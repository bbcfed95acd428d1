"""From the steps' losses to lines of metrics.jsonl. Only making a line waits for the device."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from muster import dist
from muster.engine.guards.finite import MOST_OVERFLOWS, BadStep, NotFinite, is_finite
from muster.engine.guards.learning import TargetGuard
from muster.runs.folder import RunFolder

from .loss import Loss
from .observer import Observer
from .precision import LossScaler
from .step import Step, as_float

log = logging.getLogger(__name__)

Line = dict[str, Any]
RESERVED = ("loss", "lr", "grad_norm", "loss_scale")


class StepLog(Observer):
    def __init__(
        self, run: RunFolder, scaler: LossScaler, losses: list[Loss], guarded: bool
    ) -> None:
        """`guarded` says whether to stop an fp16 run that skips step after step."""
        self.run = run
        self.scaler = scaler
        self.losses = {loss.phase.name: loss for loss in losses}
        self.first = losses[0]
        self.guarded = guarded
        self.overflows = 0  # how many of the latest steps fp16 has skipped
        self.scale = scaler.get_scale()
        self.unread_losses: list[tuple[int, Loss, Tensor]] = []
        self.unread_scales: list[tuple[int, Tensor]] = []
        self.renamed: set[str] = set()
        self.targets = TargetGuard()

    def after_step(self, step: Step) -> None:
        """Keeps a step's losses, to look at with the next line."""
        number = step.number
        if step.skipped:
            return
        for phase, sums in step.sums.items():
            self.unread_losses.append((number, self.losses[phase], sums[:2]))
        if self.scaler.is_enabled():
            self.unread_scales.append((number, self.scaler.current()))

    def check(self, latest: Step | None = None) -> None:
        """Raises if a step since the last check went wrong. Every rank must call it."""
        is_empty: dict[int, bool] = {}
        for number, loss, (count, value) in _read(self.unread_losses):
            if not math.isfinite(value):
                what = "loss" if loss.phase.name == "loss" else f"loss of {loss.phase.name}"
                raise BadStep(f"The {what} is not finite ({value})", number)
            counts_nothing = bool(loss.counts) and count == value == 0
            is_empty[number] = is_empty.get(number, True) and counts_nothing
        for number, empty in is_empty.items():
            self.targets.note(number, empty, is_last=bool(latest and number == latest.total))
        if latest and not latest.skipped and not self.scaler.is_enabled():
            self.check_gradient(latest)
        for number, scale in _read(self.unread_scales):
            self.overflows = self.overflows + 1 if scale < self.scale else 0
            self.scale = scale
            if self.guarded and self.overflows >= MOST_OVERFLOWS:
                raise NotFinite(
                    f"fp16 has skipped {self.overflows} steps in a row up to step {number}, as the "
                    "gradient is not finite at any loss scale",
                    number,
                    self.run,
                    "Look for the cause with debug=anomaly, or start a new run with "
                    "train.precision=bf16.",
                )

    def check_gradient(self, step: Step) -> None:
        """A norm may overflow harmlessly, so one that is not finite counts if the weights agree."""
        norms = [as_float(norm) for norm in step.grad_norms.values()]
        if all(map(math.isfinite, norms)):
            return
        strategy = self.first.strategy
        if strategy.any_rank(not all(map(is_finite, strategy.parameters.trained.values()))):
            raise BadStep("The gradient is not finite", step.number)

    def make(self, step: Step) -> Line:
        """The step's line. Every rank must call it."""
        columns: dict[str, Any] = {}
        terms = {}
        for phase, sums in step.sums.items():
            loss = self.losses[phase]
            values = sums.tolist()
            columns[loss.phase.name] = values[1]
            terms[loss] = loss.named_terms(values)
        if step.lr is not None:
            columns["lr"] = float(step.lr)
        for phase, norm in step.grad_norms.items():
            name = "grad_norm" if phase == self.first.phase.name else f"grad_norm/{phase}"
            columns[name] = as_float(norm)
        if self.scaler.is_enabled():
            columns["loss_scale"] = self.scale
        line: Line = {"step": step.number, "epoch": step.epoch}
        line |= {f"train/{name}": _finite_or_none(value) for name, value in columns.items()}
        for loss, named in terms.items():
            self.extend(line, named, "term" if loss is self.first else loss.phase.name)
        self.extend(line, step.numbers, "logged")
        return line

    def extend(self, line: Line, numbers: dict[str, float], suffix: str) -> None:
        """Adds a task's own numbers. One whose name is taken gets the `suffix`."""
        for name, value in numbers.items():
            column = f"train/{name}"
            if name in RESERVED or column in line:
                column = f"{column}_{suffix}"
                if column not in self.renamed and dist.is_main_process():
                    log.warning(f"The name {name} is taken, so it is logged as {column}.")
                self.renamed.add(column)
            line[column] = _finite_or_none(value)

    def state_dict(self) -> dict[str, int]:
        return {"overflows": self.overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.overflows = state["overflows"]


def _read(unread: list[Any]) -> list[Any]:
    """Empties a list of tuples that end in a tensor, and gives them with its values instead."""
    if not unread:
        return []
    numbers = torch.stack([entry[-1] for entry in unread]).tolist()
    entries = [(*entry[:-1], number) for entry, number in zip(unread, numbers, strict=True)]
    unread.clear()
    return entries


def _finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
