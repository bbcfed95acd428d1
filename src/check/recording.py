"""The engine's own trainer and evaluator, watched: all that they see goes into a `Trace`."""

import copy
import signal
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from muster import dist
from muster.engine import Metrics, Prediction, Step, Task
from muster.engine.batches.sampler import Share
from muster.engine.batches.streams import Stream
from muster.engine.digests import digest
from muster.engine.guards.fingerprints import leaves
from muster.engine.parallel.exact import Exact
from muster.engine.rows import Outcome, Row
from muster.engine.train import Trainer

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

    def collate(self, samples: list[Any]) -> Collated:
        digests = [digest(sample) for sample in samples]
        return Collated(self.task.collate(samples), digests)

    def predict(self, model: nn.Module, collated: Collated) -> Any:
        if dist.get_world_size() > 1:
            time.sleep(PAUSE_SECONDS)  # or one rank might take all the batches
        else:
            self.record("evaluation samples", {"batch": digest(collated.digests)})
        return self.task.predict(model, collated.batch)

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        columns: dict[str, list[Any]] = {}
        for prediction in predictions:
            for key, value in prediction.items():
                columns.setdefault(key, []).extend(_plain_values(value))
        self.record("predictions", columns)
        metrics = self.task.score(predictions, data)
        self.record("metrics", {name: _plain_values(value) for name, value in metrics.items()})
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

    By default the lanes are the shares of two ranks, so dropout and BatchNorm act as on those.
    """

    parts: list[range] | None = None  # to give each of these a lane instead

    def lanes(self, size: int) -> list[list[range]]:
        if self.parts:
            return [[part] for part in self.parts]
        two = copy.copy(self)
        two.world_size = 2
        shares = [super(Exact, two).split(size, rank) for rank in range(2)]
        return [share for share in shares if share]


class RecordingTrainer(Trainer):
    """Every rank makes one. It needs a `WatchedTask`."""

    def __init__(self, trial: Trial, watched: Any, *arguments: Any) -> None:
        self.trial = trial
        self.watched: WatchedTask = watched
        self.trace: Trace = watched.trace
        super().__init__(watched, *arguments)
        self.trace.streams = isinstance(self.source, Stream)
        self.trace.rounds_coarsely = any(p.itemsize < 4 for p in self.parameters.trained.values())
        # A schedule that follows the metrics is meant to let evaluations change training.
        vars(self.schedule)["after_evaluation"] = lambda metrics: None
        watched_pass = partial(self.record_gradient, self.parallel.forward_backward)
        vars(self.parallel)["forward_backward"] = watched_pass
        self.record_state(self.done, "restored" if self.saved else "initial weights")

    def build_model(self, *arguments: Any) -> Any:
        weights = super().build_model(*arguments)
        if self.trial.as_two_ranks or self.trial.kind == "splitting":
            self.parallel = Lanes(
                self.model, self.task.blocks, self.settings, self.device, self.watch
            )
            self.parameters = self.parallel.parameters
            torch.use_deterministic_algorithms(False)
        return weights

    def train_step(self, batch: Share, step: Step) -> Outcome:
        if step.number == self.trial.stop_step:
            signal.raise_signal(signal.SIGTERM)
        outcome = super().train_step(self.record_data(batch, step), step)
        self.watched.step = step.number
        self.record_state(step.number, "weights")
        if step.number == self.trial.last_step:
            raise Finished
        return outcome

    def evaluate(self, row: Row) -> Row:
        columns = super().evaluate(row)
        if self.done < self.max_steps:
            self.trace.add(self.done, "evaluated", model_digests(self.model))
        return columns

    def record_data(self, batch: Share, step: Step) -> Share:
        """Returns the batch as the task made it."""
        real = [part for part in batch.micro_batches if not part.filler]
        for part in real:
            rows = zip(part.rows, part.data.digests, strict=True)
            self.trace.add(step.number, "samples", {f"row {row}": one for row, one in rows})
        for part in real:
            name = f"rows {part.rows.start} to {part.rows.stop - 1}"
            self.trace.add(step.number, "batch", {name: digest(part.data.batch)})
        parts = [part._replace(data=part.data.batch) for part in batch.micro_batches]
        return batch._replace(micro_batches=parts)

    def record_gradient(
        self, forward_backward: Any, loss: Any, parameters: Any, batch: Share, step: Step
    ) -> Tensor:
        """Stands in for the strategy's `forward_backward`."""
        before = own_generators(self.watched.task, self.model)
        values = forward_backward(loss, parameters, batch, step)
        after = own_generators(self.watched.task, self.model)
        self.trace.generators |= {name for name in after if after[name] != before.get(name)}
        phase = loss.phase.name
        self.trace.add(step.number, "loss", {phase: values[1].item()})
        sketches = sketch_gradients(self.parameters.trained)
        self.trace.add(step.number, "gradient", sketches)
        return values

    def record_state(self, step: int, stage: str) -> None:
        if not self.parallel.is_sharded:
            self.trace.add(step, stage, model_digests(self.model))
        self.trace.attributes[step] = attribute_digests(self.watched.task)
        state = self.task.state_dict()
        self.trace.task_states[step] = {str(key): digest(value) for key, value in state.items()}
