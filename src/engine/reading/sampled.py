"""The batches of a task that has a sampler."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch

from muster.data.mixture import Mixture
from muster.engine.batches import OTHER_ORDER, Batch, Indexed, Split
from muster.engine.config import TrainConfig
from muster.engine.task import Task
from muster.errors import InputError

from .loading import load
from .planner import Plan, Planner
from .sources import Draw, Source
from .streams import as_shards


class Sampled(Indexed):
    """The order of the task's `sampler`. Each rank draws it, and hands workers a step at a time."""

    sizes_vary = True

    def __init__(self, task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split) -> None:
        if as_shards(data):
            raise InputError(
                "The task has a sampler(), but its training set is a stream, which has no indices. "
                "Remove sampler(), or give a dataset with __len__ and __getitem__, such as Records."
            )
        if isinstance(data, Mixture):
            raise InputError(
                "The task's sampler() would overrule the weights of its Mixture. Remove sampler(), "
                "or give a ConcatDataset, and weigh its parts in the sampler."
            )
        super().__init__(task, data, cfg, seed, split)
        self.source = Source(data, self.listeners, cfg.batch_size, seed)
        self.planner = Planner(task, self.source, cfg)

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned could not unpickle a generator."""
        return vars(self) | {"planner": None}

    def draws(self, done: int) -> list[Draw]:
        is_forgotten = done < self.planner.planned and done not in self.planner.plans
        return [] if is_forgotten else self.draws_of(self.planner.plan(done))

    def draws_of(self, plan: Plan) -> list[Draw]:
        placed = enumerate(plan.indices.tolist(), plan.place)
        return [Draw(self.source, plan.epoch, index, place) for place, index in placed]

    def fetch_planned(self, plan: Plan) -> Batch:
        return self.assemble(plan.done, self.draws_of(plan))

    def read_ahead(self, done: int, device: torch.device) -> Generator[Batch, None, None]:
        errors = []  # One that comes while planning ahead waits for its step.

        def plans() -> Iterator[Plan]:
            try:
                yield from map(self.planner.plan, range(done, self.max_steps))
            except Exception as error:
                errors.append(error)

        with closing(load(self.fetch_planned, plans(), self.cfg.workers, device)) as batches:
            for batch in batches:
                self.planner.require_same_on_ranks(self.planner.plan(batch.done))
                yield batch
        if errors:
            raise errors[0]

    def epoch_of(self, done: int) -> int:
        return self.planner.plans.get(done, self.planner.last).epoch

    def ends_epoch(self, done: int) -> bool:
        return self.planner.plan(done).ends_epoch

    def steps_until(self, epochs: int) -> int:
        return self.planner.steps_until(epochs)

    def advance(self, batch: Batch) -> None:
        self.planner.advance(batch.done)

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self.planner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state["sampler"]:
            raise InputError(OTHER_ORDER.format(then="had no", now="has one"))
        if not self.cfg.overfit:
            self.planner.go_on(state["step"], state["sampler"], is_fork=False)

    def branch_off(self, state: dict[str, Any], old: TrainConfig | None) -> None:
        if self.cfg.overfit:
            return
        if old and state["sampler"]:
            self.planner.go_on(state["step"], state["sampler"], is_fork=True)
        else:
            self.planner.start_at(state["step"], 0, [])
