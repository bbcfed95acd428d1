"""The engine's own trainer and evaluator, watched: all that they see goes into a `Trace`."""

import copy
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from muster import dist
from muster.engine import Metrics, Prediction, Step, Task
from muster.engine.batches import Batch, Rows
from muster.engine.guards.digests import digest
from muster.engine.parallel import Strategy
from muster.engine.parts.layout import is_shard
from muster.engine.parts.nested import leaves
from muster.engine.parts.observer import Observer
from muster.engine.reading.lengths import Lengths
from muster.engine.strategies.exact import Exact
from muster.engine.task import with_name

from .contents import attribute_digests, model_digests, own_generators, sketch_gradients
from .trial import Trace, Trial

PAUSE_SECONDS = 0.05


class Finished(Exception):
    """Ends a trial that has seen enough."""


@dataclass
class Collated:
    """A batch with its samples' digests, which may come from a loader worker."""

    batch: Any
    digests: list[str]


class WatchedTask:
    """Stands in for the user's task, and passes everything on to it."""

    def __init__(self, task: Task, trace: Trace) -> None:
        self.task = task
        self.trace = trace
        self.step = 0  # under which an evaluation is recorded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)

    def __copy__(self) -> Task:
        return copy.copy(self.task)

    def collate(self, samples: list[Any]) -> Collated:
        digests = [digest(sample) for sample in samples]
        return Collated(self.task.collate(samples), digests)

    def predict(self, model: nn.Module, collated: Collated, name: str) -> Any:
        if dist.get_world_size() > 1:
            time.sleep(PAUSE_SECONDS)  # or one rank might take all the batches
        else:
            self.record("evaluation samples", {"batch": digest(collated.digests)})
        return with_name(self.task.predict, name)(model, collated.batch)

    def score(self, predictions: list[Prediction], data: Any, name: str) -> Metrics:
        columns: dict[str, list[Any]] = {}
        for prediction in predictions:
            for key, value in prediction.items():
                columns.setdefault(key, []).extend(_plain_values(value))
        self.record("predictions", columns)
        metrics = with_name(self.task.score, name)(predictions, data)
        self.record("metrics", {key: _plain_values(value) for key, value in metrics.items()})
        return metrics

    def record(self, stage: str, values: dict[str, Any]) -> None:
        """Adds to what earlier batches and evaluation sets have given."""
        known = self.trace.stages.setdefault((self.step, stage), {})
        for name, value in values.items():
            known[name] = known[name] + value if name in known else value


def _plain_values(value: Any) -> list[Any]:
    """The numbers and texts in a prediction's value."""
    found = []
    for _, leaf in leaves(value):
        if isinstance(leaf, Tensor | np.ndarray | np.generic):
            found += leaf.reshape(-1).tolist()
        else:
            found.append(leaf)
    return found


class Lanes(Exact):
    """One rank that does the work of several: each lane starts from the same buffers.

    By default the lanes are the parts of two ranks, so dropout and BatchNorm act as on those.
    """

    parts: list[Rows] | None = None  # to give each of these a lane instead
    generators: Callable[[], Any] | None = None  # gives their states, to notice a draw
    has_drawn = False

    def prepare(self) -> None:
        super().prepare()
        torch.use_deterministic_algorithms(False)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.generators:
            return super().call(function, *arguments)
        before = self.generators()
        returned = super().call(function, *arguments)
        self.has_drawn |= self.generators() != before
        return returned

    def lanes(self, size: int, lengths: Lengths) -> Sequence[Sequence[Rows]]:
        if self.parts:
            return [[part] for part in self.parts]
        two = copy.copy(self)
        two.world_size = 2
        return [lane for lane in Strategy.lanes(two, size, lengths) if lane]


class Recorder(Observer):
    """Every rank's trainer gets one. It needs a `WatchedTask`."""

    def __init__(self, trial: Trial, watched: WatchedTask, strategy: Strategy, done: int) -> None:
        self.trial = trial
        self.watched = watched
        self.trace = watched.trace
        self.model = strategy.model
        self.parameters = strategy.parameters
        self.trace.rounds_coarsely = any(p.itemsize < 4 for p in self.parameters.trained.values())
        self.record_state(done, "restored" if done else "initial weights")

    def before_step(self, batch: Batch, step: Step) -> None:
        """Records the samples, and leaves the batch as the task made it."""
        if step.number == self.trial.stop_step:
            signal.raise_signal(signal.SIGTERM)
        real = [part for part in batch.micro_batches if not part.filler]
        for part in real:
            rows = zip(part.rows, part.data.digests, strict=True)
            self.trace.add(step.number, "samples", {f"row {row}": one for row, one in rows})
        for part in real:
            name = f"rows {part.rows[0]} to {part.rows[-1]}"
            self.trace.add(step.number, "batch", {name: digest(part.data.batch)})
        parts = batch.micro_batches
        parts[:] = [part._replace(data=part.data.batch) for part in parts]

    @contextmanager
    def around_passes(self, batch: Batch, step: Step) -> Iterator[None]:
        before = own_generators(self.watched.task, self.model)
        yield
        after = own_generators(self.watched.task, self.model)
        self.trace.generators |= {name for name in after if after[name] != before.get(name)}
        self.trace.add(step.number, "loss", {step.phase: step.losses()[step.phase].item()})
        self.trace.add(step.number, "gradient", sketch_gradients(self.parameters.trained))

    def after_step(self, step: Step) -> None:
        self.watched.step = step.number
        self.record_state(step.number, "weights")
        if step.number == self.trial.last_step:
            raise Finished

    def after_evaluation(self, step: Step) -> None:
        if step.number < step.total:
            self.trace.add(step.number, "evaluated", model_digests(self.model))

    def record_state(self, step: int, stage: str) -> None:
        if not any(map(is_shard, self.parameters.named.values())):
            self.trace.add(step, stage, model_digests(self.model))
        self.trace.attributes[step] = attribute_digests(self.watched.task)
        state = self.watched.task.state_dict()
        self.trace.task_states[step] = {str(key): digest(value) for key, value in state.items()}
