"""A resume proves itself: its first step must give the loss that was recorded for it.

That one check finds lost state of every kind. The record is a file in the checkpoint. It comes from
the step that the run took after saving, or from one that it takes for the purpose before it stops.
"""

import logging
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from muster import dist
from muster.engine.batches import Batches
from muster.engine.checkpoint.writing import Checkpointer
from muster.engine.config import TrainSettings
from muster.engine.parts.observer import Observer
from muster.engine.parts.step import Step
from muster.errors import InputError
from muster.runs import edits
from muster.runs.files import RunError, read_json, write_json

from .data import data_repeats

log = logging.getLogger(__name__)

FILE = "next_step.json"
SAME_MACHINE = 1e-5
ROUNDING = {"fp32": 2e-3, "bf16": 2e-2, "fp16": 2e-2}  # on a GPU, or on another kind of CPU


class LostState(InputError):
    """Raised on every rank, before the run has written anything."""


class ResumeGuard(Observer):
    """Rank 0 keeps the records and compares them."""

    def __init__(
        self,
        settings: TrainSettings,
        device: torch.device,
        length: int | None,
        resumed: Path | None,
        batches: Batches,
        checkpointer: Checkpointer,
    ) -> None:
        """`length` is the run's, if a step may depend on it. Every rank must call it."""
        self.checkpoint = resumed
        self.batches = batches
        self.checkpointer = checkpointer
        self.unevaluated = False  # whether the next step comes before an evaluation that is due
        self.precision = settings.train.precision
        self.on_cpu = device.type == "cpu"
        self.conditions: dict[str, Any] = {}
        self.expected: dict[str, Any] = {}
        if settings.guards.resume and dist.is_main_process():
            self.conditions = {
                "layout": _layout(settings, device) | {"length": length},
                "machine": _machine(),
                "code": edits.imported_code([]),
                "libraries": _libraries(),
            }
            with suppress(RunError):  # A checkpoint is whole without its record.
                record = read_json(resumed / FILE) if resumed else {}
                if record.get("layout") == self.conditions["layout"]:
                    self.expected = record
        self.awaits_proof: bool = dist.broadcast_object(bool(self.expected))

    def after_step(self, step: Step) -> None:
        """Compares the first step of a resume with its record, or makes one after a save."""
        if self.awaits_proof:
            self.prove(step.number, step.losses())
        elif self.checkpointer.has_written(step.number - 1):
            self.checkpointer.then(self.record, step.losses(), self.unevaluated)

    def record(self, checkpoint: Path, losses: Mapping[str, Tensor], unevaluated: bool) -> None:
        """Stores each phase's loss in the step after `checkpoint`. It waits for the device."""
        numbers = {phase: float(loss) for phase, loss in losses.items()}
        if self.conditions and checkpoint.exists() and all(map(math.isfinite, numbers.values())):
            record = {"losses": numbers, "unevaluated": unevaluated, **self.conditions}
            write_json(checkpoint / FILE, record)

    def prove(self, number: int, losses: Mapping[str, Tensor]) -> None:
        """Raises unless step `number` gave the recorded `losses`. Every rank must call it."""
        self.awaits_proof = False
        difference, excuse = dist.broadcast_object(self.compare(number, losses))
        if not difference:
            return
        if not excuse and not all(dist.all_gather(data_repeats(self.batches, number - 1))):
            excuse = "The training set gives other samples each time that it is read"
        if not excuse:
            raise LostState(
                f"{difference}, so the checkpoint lacks something that training depends on. "
                "Nothing has been changed. Usually that is a counter, a flag or a random "
                "generator on the task, on a module or in a global variable; or else the data has "
                "changed. Keep such state in the task's state_dict() and load_state_dict(), or in "
                "a module's get_extra_state() and set_extra_state(), or compute it from "
                "step.number in before_step(). To train on from the checkpoint as it is, in a new "
                f"run, use fork={self.checkpoint}"
            )
        if dist.is_main_process():
            log.warning(f"{difference}. {excuse}, which may be why.")

    def compare(self, number: int, losses: Mapping[str, Tensor]) -> tuple[str, str]:
        """How the losses differ from the record, and a known reason why they might."""
        if not self.expected:
            return "", ""
        if self.on_cpu and self.expected["machine"] == self.conditions["machine"]:
            tolerance = {"rel_tol": SAME_MACHINE}
        else:
            tolerance = dict.fromkeys(("rel_tol", "abs_tol"), ROUNDING[self.precision])
        for phase, recorded in self.expected["losses"].items():
            found = float(losses.get(phase, recorded))
            if not math.isclose(found, recorded, **tolerance):
                what = "loss" if phase == "loss" else f"loss of {phase}"
                numbers = f"is {found:.7g}, and was {recorded:.7g} before the run stopped"
                return f"The {what} in step {number} {numbers}", self.excuse()
        return "", ""

    def excuse(self) -> str:
        if edited := edits.differing(self.expected["code"], []):
            return f"{edited[0]} has been edited"
        for name, version in self.conditions["libraries"].items():
            if self.expected["libraries"].get(name, version) != version:
                return f"The version of {name} has changed"
        return "An evaluation has come in between" if self.expected["unevaluated"] else ""


def _layout(settings: TrainSettings, device: torch.device) -> dict[str, Any]:
    """What decides a step's random numbers, and which samples share a forward pass."""
    cfg = settings.train
    tokens = {"micro_batch_tokens": cfg.micro_batch_tokens} if cfg.micro_batch_tokens else {}
    return tokens | {
        "ranks": None if cfg.exact else dist.get_world_size(),
        "strategy": cfg.strategy,
        "micro_batch_size": cfg.micro_batch_size,
        "compile": cfg.compile,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }


def _machine() -> dict[str, Any]:
    """What decides how a CPU rounds."""
    return {
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }


def _libraries() -> dict[str, str]:
    """The versions of the imported packages."""
    packages = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    members = {name: getattr(module, "__dict__", {}) for name, module in packages.items()}
    found = {name: own.get("__version__") for name, own in members.items()}
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}
