"""Samples and steps that a run leaves out, within the limits that its config sets."""

import logging
import math
import statistics
from collections import deque
from typing import Any

import torch

from muster import dist
from muster.engine.batches import Batch, Batches
from muster.engine.config import TrainConfig
from muster.engine.guards.finite import BadStep
from muster.engine.reading.samples import Unreadable
from muster.errors import InputError

from .history import History
from .layout import whole
from .precision import LossScaler
from .rollback import Rollback
from .step import Step
from .threads import one_thread

log = logging.getLogger(__name__)

RECENT_STEPS = 100  # over which the median gradient norm is taken
FEWEST_STEPS = 5  # before there is a median


def roomy_limit(needed: int) -> int:
    """A limit to propose, which the very next fault will not exceed."""
    return max(2 * needed, 10)


class TooManyBadSamples(Exception):
    """Raised on every rank, between two steps. So the run can still save."""

    def __init__(self, error: Exception | None) -> None:
        super().__init__()
        self.error = error  # to end the run with, on the rank that could not read the sample


class SampleSkips:
    """Leaves unreadable samples out of their batches, up to `train.max_bad_samples`."""

    def __init__(self, batches: Batches, history: History) -> None:
        self.batches = batches
        self.history = history
        self.run = history.run
        self.limit = batches.cfg.max_bad_samples
        self.known: set[str] = set()

    def readable_part(self, batch: Batch, number: int) -> Batch:
        """The batch of step `number`, without its bad samples. Every rank must call it."""
        if not self.limit and dist.get_world_size() > 1:  # That spares an all-reduce a step.
            for sample in batch.unreadable.values():
                raise sample.error(self.remedy(len(self.known) + 1))
            return batch
        left_out: dict[int, Unreadable] = {}
        # What is left is split anew, and a rank may then fail on a sample that another could read.
        while dist.all_reduce_numbers("the check for bad samples", numbers=[len(batch.unreadable)])[
            0
        ]:
            for theirs in dist.all_gather(batch.unreadable):
                left_out |= theirs
            self.require_room(left_out, batch)
            with one_thread():
                batch = self.batches.without(batch, left_out.keys())
        for _, sample in sorted(left_out.items()):
            self.record(sample, number)
        return batch

    def require_room(self, left_out: dict[int, Unreadable], batch: Batch) -> None:
        """Raises for the first of these samples that is over the limit."""
        names = set(self.known)
        needed = len(names | {sample.name.label for sample in left_out.values()})
        for row, sample in sorted(left_out.items()):
            names.add(sample.name.label)
            if len(names) > self.limit:
                error = sample.error(self.remedy(needed))
                raise TooManyBadSamples(error if row in batch.unreadable else None)

    def remedy(self, needed: int) -> str:
        limit = roomy_limit(needed)
        keys = f"resume={self.run.path} train.max_bad_samples={limit}"
        return f"Fix it, or leave out up to {limit} such samples with {keys}."

    def record(self, sample: Unreadable, number: int) -> None:
        name = sample.name
        if dist.is_main_process():
            line = {"step": number, "sample": name.number, "source": name.source, "file": name.file}
            line = {key: value for key, value in line.items() if value not in (None, "")}
            self.history.write(self.run.append_skip, line | {"cause": sample.cause})
            if name.label not in self.known:
                log.warning(f"Step {number} leaves out sample {name}: {sample.cause}")
        self.known.add(name.label)

    def state_dict(self) -> dict[str, Any]:
        return {"bad_samples": sorted(self.known)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.known = set(state["bad_samples"])


class StepSkips:
    """Takes back a step whose gradient is not finite, or is a spike.

    Unless `train.max_bad_steps` or `train.spike_factor` is set, it does nothing.
    """

    def __init__(
        self,
        cfg: TrainConfig,
        scaler: LossScaler,
        rollback: Rollback,
        history: History,
        phases: int,
    ) -> None:
        self.cfg = cfg
        self.scaler = scaler
        self.rollback = rollback
        self.history = history
        self.run = history.run
        self.enabled = bool(cfg.max_bad_steps or cfg.spike_factor)
        self.in_a_row = 0
        self.norms: deque[float] = deque(maxlen=RECENT_STEPS)
        if self.enabled and phases > 1:
            raise InputError(
                "A step of several phases cannot be skipped, as the earlier ones have updated the "
                "weights by then. Set train.max_bad_steps=0 and train.spike_factor=null."
            )

    def begin(self, step: Step) -> None:
        """Notes what the step's forward passes may change. Every rank must call it."""
        if self.enabled:
            self.rollback.take(step)

    def rejects(self, step: Step) -> bool:
        """Whether the step is bad, and has been taken back. Every rank must call it.

        Raises if it is one too many in a row.
        """
        if not self.enabled:
            return False
        (sums,) = step.sums.values()
        (norm,) = step.grad_norms.values()
        # One read, for which the host waits until the device has the gradient.
        loss_value, norm_value = torch.stack([sums[1], whole(norm).to(sums)]).tolist()
        self.rollback.find_changing()
        fault = self.fault_of(loss_value, norm_value)
        if not fault:
            self.in_a_row = 0
            if math.isfinite(norm_value):
                self.norms.append(norm_value)
            return False

        self.rollback.apply(step)
        self.scaler.skip()
        if self.in_a_row >= self.cfg.max_bad_steps:
            is_spike = math.isfinite(loss_value + norm_value)
            raise BadStep(fault, step.number, self.in_a_row + 1, is_spike)
        self.in_a_row += 1
        if dist.is_main_process():
            self.history.write(self.run.append_skip, {"step": step.number, "cause": fault})
            log.warning(f"Step {step.number} is skipped. {fault}.")
        return True

    def fault_of(self, loss: float, norm: float) -> str:
        """What is wrong with a step; empty if nothing is."""
        if not math.isfinite(loss):
            return f"The loss is not finite ({loss})"
        if not math.isfinite(norm):  # Under fp16 that is an overflow, which the scaler handles.
            return "" if self.scaler.is_enabled() else "The gradient is not finite"
        if self.cfg.spike_factor and len(self.norms) >= FEWEST_STEPS:
            median = statistics.median(self.norms)
            if norm > self.cfg.spike_factor * median > 0:
                return f"The gradient's norm ({norm:.3g}) is {norm / median:.3g} times its median"
        return ""

    def state_dict(self) -> dict[str, Any]:
        return {"bad_steps": self.in_a_row, "grad_norms": list(self.norms)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.in_a_row = state["bad_steps"] if self.enabled else 0
        self.norms.extend(state["grad_norms"])
