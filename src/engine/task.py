"""What a task gives the engine. Subclass `Task`; docs/tasks.md walks through one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from muster.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from .parts.step import Step

    # The summed loss, how many things it sums over, and optionally named sums to log. One that
    # is a pair (sum, count) is logged over its own count.
    Count = Tensor | float | None  # None if the task has divided already
    Loss = tuple[Tensor, Count] | tuple[Tensor, Count, dict[str, Any]]

T = TypeVar("T")
Prediction = dict[str, Any]
Metrics = dict[str, float | None]

HOOKS = ("before_step", "before_update", "after_step", "after_evaluation")


@dataclass(frozen=True)
class Shards:
    """A dataset that is read as a stream, such as tar files. The engine hands out the shards.

    `read` yields a shard's records and should be cheap. Costly work belongs in `decode`,
    which loader workers share and a resume skips.
    """

    shards: Sequence[Any]
    read: Callable[[Any], Iterable[Any]]
    decode: Callable[[Any], Any] = lambda record: record


@dataclass(frozen=True)
class Phase:
    """A loss, and the optimizers that take its gradient in the steps that `every` divides."""

    name: str
    loss: Callable[..., Loss]
    optimizers: Sequence[Optimizer]
    every: int = 1


class Task:
    """The config's `task.*` and `data.*` keys arrive as the constructor's keyword arguments."""

    pretrained = False  # whether evaluating the model as built, with no checkpoint, makes sense
    keep_arrays = False  # whether `score` gets tensors and arrays as they are, and not as lists
    pads = False  # whether `collate` pads, so that a micro-batch should have like `lengths`
    # Under FSDP, weights from `from_pretrained` are read only as shards. True does the same for
    # those that the model's constructor initializes, and False builds the whole model.
    deferred_init: bool | None = None

    def train_data(self) -> Any:
        """Anything with `__len__` and `__getitem__`, or `Shards`."""
        raise InputError(f"{type(self).__name__} has no train_data(). Run it with evaluate.py.")

    def eval_data(self) -> Any:
        """Like `train_data`; or a dict of named sets; or None, for no evaluation."""
        return None

    def loss(self, model: nn.Module, batch: Any, *args: Any, **kwargs: Any) -> Loss:
        """The loss summed over the batch, and its count: of samples, tokens, boxes...

        With `gather_features` it is `loss(model, batch, features, rows)`: `features` covers the
        global batch, and the sum is over `rows`, the places of this batch in it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a loss(model, batch)")

    def predict(self, model: nn.Module, batch: Any) -> Sequence[Prediction]:
        """One dict a sample, of JSON values, tensors or arrays. `id` defaults to its index.

        It and `score` get the set's name, if they have a parameter `name`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a predict(model, batch)")

    def score(self, predictions: list[Prediction], data: Any) -> Metrics:
        """Runs once, on every prediction of the evaluation set `data`, in its order."""
        return {}

    # The rest is optional.

    def test_data(self) -> Any:
        """Like `eval_data`. It is scored once, when training ends, with the best weights."""
        return None

    def sampler(self, data: Any, epoch: int) -> Iterable[Any]:
        """That epoch's indices, or lists of them for whole batches, as for one process.

        It is seeded, and may be called more than once for an epoch. The first epoch is 0.
        """
        raise NotImplementedError

    def lengths(self, data: Any) -> Any:
        """Each sample's cost, such as its tokens. Ranks and micro-batches get like sums of it."""
        raise NotImplementedError

    def download(self) -> None:
        """Runs on rank 0 with no time limit, then on the others, before any dataset is built."""

    def build_model(self, make: Callable[..., nn.Module]) -> nn.Module:
        """`make` builds the config's `model`, and takes further keyword arguments."""
        return make()

    def build_frozen_models(self, make: Callable[[], nn.Module]) -> dict[str, nn.Module]:
        """Modules that never train, and to which the task keeps its own references.

        `make()` builds the config's model, with the weights that the run first started from.
        """
        return {}

    def check(self, data: Any) -> None:
        """Called with each dataset that a model will read, before the model is built."""

    def check_model(self, model: nn.Module) -> None:
        """Called on every rank before the model is used: loaded, on its device, in eval mode."""

    def collate(self, samples: list[Any]) -> Any:
        """Makes a batch. Its tensors are moved to the device for you."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """As torch's optimizers take them. Frozen parameters join when they are thawed."""
        return [{"params": model.parameters()}]

    def build_phases(self, model: nn.Module, make: Callable[..., Optimizer]) -> list[Phase]:
        """What a step does, in order. `make(parameters)` builds the config's `optim`."""
        return [Phase("loss", self.loss, [make(self.parameter_groups(model))])]

    def gather_features(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Tensors with one row a sample, for a loss that compares the whole global batch.

        One whose name starts with `_` is not gathered: `loss` gets only its own rows of it.
        """
        raise NotImplementedError

    # These four hooks run on every rank, without gradients and under the same seed.

    def before_step(self, model: nn.Module, step: Step) -> None:
        """Runs before the step's forward passes. For ramps, schedules and thawing."""

    def before_update(self, model: nn.Module, step: Step) -> None:
        """Runs in each phase with the global gradient in `.grad`, before it is clipped."""

    def after_step(self, model: nn.Module, step: Step) -> None:
        """Runs after the optimizers. For teachers, queues and clamps."""

    def after_evaluation(self, model: nn.Module, step: Step, metrics: Metrics) -> None:
        """Gets the model as it was evaluated, to draw samples. It should change no state."""

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The units of sharding and of activation checkpointing: the stacks' layers."""
        from torch import nn

        is_stack = isinstance(model, nn.ModuleList | nn.Sequential)
        found = []
        for child in model.children():
            if is_stack and type(child).forward is not nn.Module.forward:
                found.append(child)
            else:
                found += Task.blocks(self, child)
        return [block for block in dict.fromkeys(found) if list(block.parameters())]

    def state_dict(self) -> dict[str, Any]:
        """JSON values and tensors, kept with checkpoints and with the final weights."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before any dataset or model is built, on a resume or with `checkpoint=`."""

    def read_predictions(self, path: Path, data: Any) -> list[Prediction]:
        """Reads the file of `predictions=PATH`."""
        from .predictions import read_predictions

        return read_predictions(path)

    def export(self, predictions: list[Prediction], data: Any, folder: Path) -> None:
        """Writes further files before scoring. Pictures in `folder/samples` reach the report."""

    def export_model(self, model: nn.Module, folder: Path) -> None:
        """Writes the final model for `muster export`. An override gets it whole, on the CPU."""
        from .checkpoint.exporting import save_model

        save_model(model, folder)

    def preprocessors(self, model: nn.Module) -> list[Any]:
        """What `muster export` saves beside the model, each through its `save_pretrained`."""
        names = "tokenizer", "image_processor", "feature_extractor", "processor"
        found = [getattr(owner, name, None) for name in names for owner in (self, model)]
        return list({id(one): one for one in found if hasattr(one, "save_pretrained")}.values())


def defines(task: Task, method: str) -> bool:
    """Whether the task has its own version of an optional method."""
    own = getattr(task, method)  # It may be an attribute of that name, which is none.
    return callable(own) and getattr(own, "__func__", None) is not getattr(Task, method)


def with_name(method: Callable[..., T], name: str) -> Callable[..., T]:
    """`predict` or `score`, with the set's name if it has a parameter for that."""
    return partial(method, name=name) if "name" in inspect.signature(method).parameters else method
