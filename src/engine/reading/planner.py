"""Cuts a task's sampler into steps, epoch after epoch. It runs in each rank, and in no worker."""

import logging
import math
import time
from typing import Any, NamedTuple

import numpy as np

from muster import dist
from muster.engine.config import TrainConfig
from muster.engine.task import Task
from muster.errors import InputError

from .sampler import INDICES_IN_A_PIECE, Mark, SamplerOrder
from .sources import Source

log = logging.getLogger(__name__)

# An epoch is taken to have no end once it is over both of these.
MOST_PASSES = 20  # times the dataset's length, or the sampler's own
MOST_SECONDS = 5
ONE_ORDER = (
    "Make the order depend on nothing but `data` and `epoch`, and draw from random, numpy.random "
    "or torch, which Muster seeds. Look for a generator that has no seed or that the task keeps, "
    "for state that training changes, and for an order that comes from a set."
)


class Plan(NamedTuple):
    """One step's global batch, and where the sampler stands after it."""

    done: int  # how many steps come before it
    epoch: int
    indices: np.ndarray
    place: int  # how many samples of the epoch come before it
    taken: int
    mark: Mark
    ends_epoch: bool


class Planner:
    def __init__(self, task: Task, source: Source, cfg: TrainConfig) -> None:
        self.task = task
        self.source = source
        self.cfg = cfg
        self.ends: list[int] = []  # the last step of each epoch, as far as that is known
        self.last = Plan(-1, 0, np.arange(0), 0, 0, Mark(), False)  # of the last step taken
        self.plans: dict[int, Plan] = {}  # of the recent steps, and of those that are read ahead
        self.planned = 0  # steps
        self.order: SamplerOrder | None = None
        self.compared: tuple[int, Mark] | None = None

    def open(self, epoch: int) -> SamplerOrder:
        self.source.set_epoch(epoch)  # The sampler may ask the dataset.
        return SamplerOrder(self.task, self.source.data, self.source.seed, epoch)

    def items_a_step(self, order: SamplerOrder) -> int:
        return 1 if order.has_batches else self.cfg.batch_size

    # Planning

    def plan(self, done: int) -> Plan:
        """That of the step after `done` finished ones."""
        while self.planned <= done:
            self.plans[self.planned] = self.next_plan()
            self.planned += 1
        return self.plans[done]

    def next_plan(self) -> Plan:
        order = self.order or self.begin(self.last.epoch)
        if not self.has_step(order):
            order = self.begin(order.epoch + 1)
        place = order.samples
        indices = order.take(self.items_a_step(order))
        ends_epoch = not self.has_step(order)
        self.note_length(order.epoch, self.planned + 1, ends_epoch)
        return Plan(self.planned, order.epoch, indices, place, order.taken, order.mark, ends_epoch)

    def begin(self, epoch: int) -> SamplerOrder:
        self.order = self.open(epoch)
        self.order.draw(1)  # That shows whether it has batches.
        if not self.has_step(self.order):
            raise self.empty_epoch(epoch, self.order.mark.items)
        self.ends += [self.planned] * (epoch - len(self.ends))  # A fork may have cut one short.
        return self.order

    def has_step(self, order: SamplerOrder) -> bool:
        """Whether the epoch has another batch. It draws no further than the run will need."""
        size = self.items_a_step(order)
        steps = (self.cfg.max_steps or math.inf) - self.planned + 1
        order.draw(order.taken + size, order.taken + steps * size)
        return self.cfg.steps_for(order.left, size) > 0

    def note_length(self, epoch: int, step: int, ends_epoch: bool) -> None:
        """Raises unless the epoch ends where it did when it was counted."""
        if epoch == len(self.ends):
            self.ends += [step] if ends_epoch else []
        elif ends_epoch != (step == self.ends[epoch]):
            raise InputError(
                f"Epoch {epoch} of the task's sampler() has another length than when the run's "
                f"steps were counted. {ONE_ORDER}"
            )

    def empty_epoch(self, epoch: int, indices: int) -> InputError:
        if indices:
            return InputError(
                f"In epoch {epoch}, the task's sampler() gives {indices} indices, too few for one "
                "step. Check train.batch_size and train.drop_last."
            )
        return InputError(
            f"Epoch {epoch} of the task's sampler() is empty. Give at least one index, and make a "
            "new iterator in each call: one that the task keeps is used up."
        )

    def advance(self, done: int) -> None:
        """The run has taken that step. The ones since the last logged step may yet be blamed."""
        self.last = self.plans[done]
        self.plans.pop(done - self.cfg.log_every - 1, None)

    # Counting

    def steps_until(self, epochs: int) -> int:
        """The step that ends so many epochs. Every rank must call it, before any is planned."""
        missing = range(len(self.ends), epochs)
        rank, world_size = dist.get_dist_info()
        with dist.long_work("counting the sampler's epochs"):
            own = {epoch: self.count(epoch) for epoch in missing[rank::world_size]}
        counts = {epoch: count for part in dist.all_gather(own) for epoch, count in part.items()}
        for epoch in missing:
            items, size = counts[epoch]
            if not self.cfg.steps_for(items, size):
                raise self.empty_epoch(epoch, items)
            if epoch == self.last.epoch:
                rest = max(items - self.last.taken, 0)
                self.ends.append(self.last.done + 1 + self.cfg.steps_for(rest, size))
            else:
                self.ends.append(self.ends[-1] + self.cfg.steps_for(items, size))
        return self.ends[epochs - 1] if epochs else 0

    def count(self, epoch: int) -> tuple[int, int]:
        """How many items the epoch has, and how many a step takes."""
        order = self.open(epoch)
        if order.known_items is not None:
            return order.known_items, self.items_a_step(order)
        deadline = time.monotonic() + MOST_SECONDS
        while not order.mark.ended:
            order.draw_piece(order.mark.items + INDICES_IN_A_PIECE)
            order.skip(math.inf)
            if order.samples > MOST_PASSES * order.likely_samples and time.monotonic() > deadline:
                raise InputError(
                    f"The task's sampler() seems to have no end: epoch {epoch} has over "
                    f"{order.samples:,} indices. Set train.max_steps, and give no length in "
                    "epochs. If it does end, give it a __len__."
                )
        return order.mark.items, self.items_a_step(order)

    # The same order everywhere

    def require_same_on_ranks(self, plan: Plan) -> None:
        """Compares whatever was newly drawn for this step. Every rank must call it."""
        if self.compared == (plan.epoch, plan.mark):
            return
        self.compared = plan.epoch, plan.mark
        by_rank = dist.all_gather(self.compared)
        if others := [rank for rank, theirs in enumerate(by_rank) if theirs != by_rank[0]]:
            raise InputError(
                f"In epoch {plan.epoch}, the task's sampler() gives another order on rank "
                f"{others[0]} than on rank 0. Write it as for one process: it must not ask for its "
                f"rank, as a DistributedSampler does. {ONE_ORDER}"
            )

    def require_repeatable(self) -> None:
        """Raises unless a resume would find the order that the run has."""
        last = self.last
        if not self.open(last.epoch).go_to(last.mark.items, last.mark):
            raise InputError(
                f"The task's sampler() gives another order when it is called again for epoch "
                f"{last.epoch}, so the run could not be resumed. {ONE_ORDER}"
            )

    # Going on

    def state_dict(self) -> dict[str, Any]:
        last = self.last
        return {
            "epoch": last.epoch,
            "taken": last.taken,
            "mark": list(last.mark),
            "ends": list(self.ends),
        }

    def go_on(self, done: int, state: dict[str, Any], is_fork: bool) -> None:
        """Draws the epoch of step `done` again, up to there. Only a fork's order may differ."""
        epoch = state["epoch"]
        order = self.open(epoch)
        is_same = order.go_to(state["taken"], Mark(*state["mark"]))
        if not is_same and not is_fork:
            raise InputError(
                f"In epoch {epoch}, the task's sampler() gives another order than before the run "
                f"stopped, so a resume would repeat some samples and skip others. {ONE_ORDER} To "
                "go on in the new order, in a new run, use fork=RUN."
            )
        if not is_same and dist.is_main_process():
            log.warning("The fork's sampler has another order. It goes on at the same place in it.")
        self.start_at(done, epoch, state["ends"][:epoch] if is_fork else state["ends"])
        self.last = self.last._replace(taken=order.taken, mark=order.mark)
        self.order = order if order.taken else None

    def start_at(self, done: int, epoch: int, ends: list[int]) -> None:
        """Has that epoch begin after `done` steps."""
        self.last = self.last._replace(done=done - 1, epoch=epoch)
        self.planned = done
        self.ends = ends
