"""How a run ends when a step fails: what the error says, and what is recorded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from muster import dist
from muster.dist import DistError
from muster.engine.batches import Batch
from muster.engine.checkpoint.writing import Checkpointer
from muster.engine.config import TrainSettings
from muster.engine.guards.finite import BadStep, NotFinite
from muster.engine.reading.samples import list_samples
from muster.errors import InputError
from muster.runs.files import RunError

from . import memory
from .blame import Blame
from .skips import TooManyBadSamples
from .step import Step


class Failures:
    def __init__(self, blame: Blame, checkpointer: Checkpointer, settings: TrainSettings) -> None:
        self.settings = settings
        self.blame = blame
        self.checkpointer = checkpointer

    @contextmanager
    def naming_samples(self, batch: Batch, step: Step) -> Iterator[None]:
        """Adds the step and this rank's samples to an exception of the user's code."""
        self.blame.streamed[step.number] = batch.names
        try:
            yield
        except (InputError, DistError, BadStep):
            raise
        except Exception as error:
            samples = list_samples(self.blame.batches.names(batch))
            error.add_note(f"That was in step {step.number}, with the samples {samples}.")
            if step.rows and memory.is_out_of_memory(error):
                error.add_note(self.advice_on_memory(batch, step))
            raise

    def advice_on_memory(self, batch: Batch, step: Step) -> str:
        sizes = {"train.micro_batch_size": len(step.rows)}
        if batch.lengths:
            tokens = int(sum(batch.lengths[row] for row in step.rows))
            sizes = {"train.micro_batch_tokens": tokens} | sizes
        settings = self.settings
        return memory.advice(sizes, len(step.rows), settings.automatic, settings.train.exact)

    def end_run(self, fault: TooManyBadSamples | BadStep | NotFinite, done: int) -> NoReturn:
        """Raises the error for a fault that every rank knows of. Every rank must call it."""
        self.checkpointer.wait()
        error: Exception | None = fault
        if isinstance(fault, BadStep):
            error = self.blame.explain(fault)
        elif isinstance(fault, TooManyBadSamples):
            error = fault.error
        self.record(error, done)
        dist.barrier()  # No rank ends the job while a good save is under way.
        while error is None:  # The rank that has the error ends this one.
            dist.barrier()
        raise error

    def record(self, error: Exception | None, done: int) -> None:
        """Writes the step that the run has reached to result.json."""
        step = error.step if isinstance(error, NotFinite) else done
        if dist.is_main_process():
            with suppress(RunError):  # The disk may be full, which is then the error at hand.
                self.checkpointer.run.update(step=step)
