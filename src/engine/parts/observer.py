"""How guards, the stopwatch and `muster check` watch a run, with no line in its step."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer

from muster.engine.batches import Batch

from .step import Step


class Observer:
    """Add one to `trainer.observers`. Every rank calls each method, so it may call collectives."""

    def before_step(self, batch: Batch, step: Step) -> None:
        """The batch has been read."""

    def around_passes(self, batch: Batch, step: Step) -> AbstractContextManager[None]:
        """A context for the forward and backward passes of the phase `step.phase`."""
        return nullcontext()

    def after_update(self, optimizers: Sequence[Optimizer]) -> None:
        """A phase's optimizers have changed the weights."""

    def after_step(self, step: Step) -> None:
        """The step is complete, and not yet logged or saved."""

    def before_save(self, number: int, state: dict[str, Any]) -> None:
        """`state` has each part's state after that step. To raise prevents the save."""

    def after_evaluation(self, step: Step) -> None:
        """The model is back in training mode."""


@contextmanager
def around_passes(observers: list[Observer], batch: Batch, step: Step) -> Iterator[None]:
    """Enters the context of each observer."""
    with ExitStack() as contexts:
        for observer in observers:
            if type(observer).around_passes is not Observer.around_passes:  # Few have one.
                contexts.enter_context(observer.around_passes(batch, step))
        yield
