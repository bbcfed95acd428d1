"""`fork=CHECKPOINT`: a new run from another's whole state, with what the new config changes."""

import copy
import inspect
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from muster import dist
from muster.engine.config import TrainConfig
from muster.engine.parts.layout import Layout
from muster.engine.parts.schedules import Schedule
from muster.engine.reading.identity import Identity
from muster.errors import InputError
from muster.runs import forks
from muster.runs.folder import RunFolder

from .reading import Checkpoint, copy_history

log = logging.getLogger(__name__)

Options = dict[str, Any]  # of one parameter group


def group_options(optimizers: list[Optimizer]) -> list[list[Options]]:
    """A copy of every parameter group's options.

    Checkpoints keep them as they were built. That tells what a fork's config has changed from what
    hooks, schedules and the optimizer have done to them since.
    """

    def options(group: Options) -> Options:
        return copy.deepcopy({key: value for key, value in group.items() if key != "params"})

    return [[options(group) for group in optimizer.param_groups] for optimizer in optimizers]


def forked_at(run: RunFolder, fork: "Fork | None") -> int:
    """The step at which the run left another, or 0. Every rank must call it."""
    origin = None
    if dist.is_main_process():
        origin = fork.origin if fork else run.result().get("fork")
    return dist.broadcast_object(origin["step"] if origin else 0)


@dataclass
class Fork:
    """The first start of a forked run. It saves at once, and later starts resume as any do."""

    checkpoint: Checkpoint
    saved: dict[str, Any]  # the loop's state in it
    changes: dict[str, list[Any]]
    has_other_data: bool = False

    @classmethod
    def open(cls, path: str, run: RunFolder, layout: Layout) -> "Fork":
        """Checks the checkpoint, and copies its run's history. Every rank must call it."""
        main = dist.is_main_process()
        found = forks.find_checkpoint(Path(path)) if main else None
        checkpoint = Checkpoint(dist.broadcast_object(found))
        if damage := checkpoint.joint_damage(layout):
            raise InputError(f"{path} is damaged: {damage}. Name another checkpoint.")
        fork = None
        if main:
            source = forks.source_of(checkpoint.path)
            with dist.watched("copying the run to fork"):
                copy_history(source, run)
            changes = forks.changes(source.config(), run.config())
            fork = cls(checkpoint, checkpoint.read("loop")["loop"], changes)
        return dist.broadcast_object(fork)

    @property
    def origin(self) -> dict[str, Any]:
        """For result.json."""
        return {
            "run": str(forks.source_of(self.checkpoint.path).path),
            "checkpoint": str(self.checkpoint.path),
            "step": self.saved["step"],
            "changes": self.changes,
        }

    def allow_other_data(self, identity: Identity) -> None:
        """A cool-down often has its own data, which a resume would refuse."""
        try:
            identity.load_state_dict(self.saved)
        except InputError:
            self.has_other_data = True
            log.warning("The fork's training set is not the one that the checkpoint was made with.")

    def old_config(self, cfg: TrainConfig) -> TrainConfig | None:
        """`cfg` as it cut the source's batches; None if those were of other data."""
        keys = [key for key in ("batch_size", "drop_last") if f"train.{key}" in self.changes]
        old = {key: self.changes[f"train.{key}"][0] for key in keys}
        return None if self.has_other_data else replace(cfg, **old)

    def adjust(
        self,
        optimizers: list[Optimizer],
        built: list[list[Options]],
        schedule: Schedule,
        schedulers: list[dict[str, Any]],
        max_steps: int,
    ) -> None:
        """Gives the restored optimizers what has changed in `built`, and restores the schedule.

        After a change of the learning rate or its schedule, it is from here on what it would be
        in a run that had had the new ones from the start.
        """
        done = self.saved["step"]
        if max_steps <= done:
            raise InputError(
                f"The checkpoint is at step {done}, and the fork would end at {max_steps}. "
                "Set train.max_steps to more."
            )
        is_retimed = any(key.startswith("schedule.") for key in self.changes)
        is_retimed |= schedule.is_built_for_length and max_steps != self.saved["max_steps"]
        built_then = self.saved["built_options"] or list(map(_as_released, optimizers))
        restarts = []
        for optimizer, new_groups, old_groups in zip(optimizers, built, built_then, strict=True):
            for group, new, old in zip(
                optimizer.param_groups, new_groups, old_groups, strict=False
            ):
                reached = group["lr"] / old["lr"] if schedule.on_plateau and old["lr"] else 1
                changed = {key: new[key] for key in new.keys() & old.keys() if new[key] != old[key]}
                group.update(copy.deepcopy(changed))
                is_retimed |= "lr" in changed
                restarts.append((group, new, reached))
        if not is_retimed:
            schedule.load_state_dict(schedulers)
            return
        for group, new, reached in restarts:
            group.update(
                {key: copy.deepcopy(new[key]) for key in ("lr", "initial_lr") if key in new}
            )
            if schedule.on_plateau:  # Its reductions cannot be worked out again.
                group["lr"] *= reached
        schedule.run_to(done)


def _as_released(optimizer: Optimizer) -> list[Options]:
    """The options as built, for a checkpoint without them. No hook could change them then."""
    arguments = inspect.signature(type(optimizer)).parameters
    groups = []
    for group in optimizer.param_groups:
        options = {key: group[key] for key in group.keys() & arguments.keys() - {"params"}}
        groups.append(options | {"lr": group.get("initial_lr", group.get("lr"))})
    return groups
