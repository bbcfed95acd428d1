"""The training loop. `Trainer.train_step` is one optimizer step; if you need more, edit it."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

import torch

from muster import dist
from muster.dist import signals
from muster.dist.signals import Interrupted
from muster.runs.folder import RunFolder, limit_of

from .batches.loading import load
from .batches.sampler import Share
from .batches.seeds import seed_all
from .batches.streams import Stream
from .checkpoint.reading import published, step_of
from .checkpoint.writing import Checkpointer
from .config import TrainSettings
from .failures import Failures
from .guards.data import data_repeats
from .guards.finite import BadStep, NotFinite
from .guards.learning import NarrowWeightGuard
from .guards.resume import LostState, ResumeGuard
from .history import History
from .meters import count_parameters
from .optim import clip_gradients
from .progress import Progress, Speedometer, describe, profiled
from .rows import Outcome, Row, Rows
from .skips import SampleSkips, StepSkips, TooManyBadSamples
from .state import Makers, TrainState
from .step import Step
from .stopping import StopCheck
from .task import Metrics, Task, defines

log = logging.getLogger(__name__)

LONGEST_EXTRA_STEP = 30  # seconds that a run spends on a record when a time limit is near


def due(step: int, every: int | None) -> bool:
    """Whether something that happens `every` so many steps, or never, falls on this step."""
    return step % every == 0 if every else False


class Trainer(TrainState):
    """Every rank makes one, and calls `train`. state.py builds the parts that it uses."""

    def __init__(
        self,
        task: Task,
        make: Makers,
        settings: TrainSettings,
        run: RunFolder,
        device: torch.device,
    ) -> None:
        super().__init__(task, make, settings, run, device)
        saved = self.saved
        main = dist.is_main_process()
        self.first_step = self.done + 1
        self.position = self.source.position if isinstance(self.source, Stream) else None
        # A step is saved before it is evaluated, so a checkpoint carries what is still due.
        self.row: Row | None = saved.get("row")
        self.evaluation_due: bool = saved.get("evaluating", False)

        origin = self.fork.origin if self.fork else None
        origin = dist.broadcast_object(origin or run.result().get("fork") if main else None)
        self.history = History(run, settings.objective, self.done, origin["step"] if origin else 0)
        self.make_loggers = make.loggers
        self.bad_samples = SampleSkips(self, self.history)
        self.bad_steps = StepSkips(self, self.history)
        self.rows = Rows(
            run, self.scaler, self.losses[0], settings.guards.finite, saved.get("overflows", 0)
        )
        self.rows.targets.load_state_dict(saved)
        is_resumed = self.resumed_from is not None
        self.narrow_weights = NarrowWeightGuard(
            self.parameters.named, passed=self.optimizers.all if is_resumed else []
        )
        # The run's length reaches a step's loss through the hooks, or an earlier phase's rate.
        length = self.max_steps if self.hooks.defined or len(self.losses) > 1 else None
        self.proof = ResumeGuard(settings, device, length, self.resumed_from)
        self.checkpointer = Checkpointer(run, self.cfg, 0 if self.fork else self.done)
        self.failures = Failures(self, self.checkpointer)
        self.saved_at = time.monotonic()
        self.best_step: int | None = None  # of the checkpoints
        self.stop_check = StopCheck(run, self.watch, self.done)
        self.speedometer = Speedometer(self.watch, device)

        log.info(f"Training {count_parameters(self.model):,} parameters for {self.max_steps} steps")
        if self.fork:
            log.info(f"Forking {self.fork.checkpoint.path}")
        if saved:
            log.info(f"Continuing from step {self.done}")
        if (planned := saved.get("max_steps", self.max_steps)) != self.max_steps:
            log.info(f"The schedule is stretched from {planned} to {self.max_steps} steps")
        if not self.proof.awaits_proof:
            self.open_folder()
        self.progress = Progress("train", "step", self.done, self.max_steps)

    def open_folder(self) -> None:
        """Records this start. Until then nothing is written, so that a refusal changes nothing."""
        if dist.is_main_process():
            self.run.record_progress(self.first_step - 1, self.max_steps)
            if self.fork:
                self.run.update(fork=self.fork.origin)
        self.history.open(self.make_loggers)

    # One step

    def train_step(self, batch: Share, step: Step) -> Outcome:
        """One optimizer step on this rank's share of a global batch."""
        outcome = Outcome(step)
        self.hooks.before_step(self.parameters, step)
        if self.optimizers.admit_thawed():
            self.ema.sources()
            self.schedule.apply()
        self.bad_steps.begin(step)

        outcome.skipped = not batch.size  # All of its samples were unreadable.
        for loss, parameters in zip(self.losses, self.optimizers.members, strict=True):
            phase = loss.phase  # There is one, unless the task has more.
            if outcome.skipped or not due(step.number, phase.every):
                continue
            step.phase = phase.name
            with self.pass_guard.watching(batch, step):
                outcome.losses[loss] = self.parallel.forward_backward(loss, parameters, batch, step)

            # Under fp16 the optimizer unscales the gradient itself, unless it is needed sooner.
            scale: Any = self.scaler.current()
            if self.cfg.clip_grad or self.hooks.read_gradients:
                self.scaler.unscale(phase.optimizers)
                scale = 1
            self.hooks.before_update(self.parameters, step)
            if self.cfg.clip_grad or step.logged or self.bad_steps.enabled:
                outcome.grad_norms[loss] = clip_gradients(parameters, self.cfg.clip_grad) / scale
            if self.bad_steps.rejects(outcome):
                outcome.skipped = True
                break

            # An optimizer that draws noise must draw the same on every rank.
            seed_all(self.settings.seed, loss.seed_name("update"), self.done, device=self.device)
            for optimizer in phase.optimizers:
                self.scaler.step(optimizer)
            self.narrow_weights.check(phase.optimizers)

        outcome.lr = self.optimizers.learning_rate()
        self.scaler.update()
        self.schedule.step()
        if not outcome.skipped:
            self.hooks.after_step(step)
            self.ema.update()
        return outcome

    # The loop around it

    def train(self) -> Metrics:
        """Returns the final metrics. Raises `Interrupted`, with all saved, after a signal."""
        cfg = self.cfg
        loader = load(self.source.fetch, range(self.done, self.max_steps), cfg.workers, self.device)
        batches: Iterator[Share] = repeat(self.source.fetch(0)) if cfg.overfit else loader
        if cfg.profile:
            batches = profiled(batches, self.run.path / "profile")
        with self.history, closing(self.checkpointer), closing(loader), closing(self.progress):
            try:
                with torch.autograd.set_detect_anomaly(cfg.detect_anomaly):
                    self.loop(batches)
            except Interrupted as stop:
                self.wind_up()
                log.info(f"Saved step {self.done}")
                self.record_next_step(batches, stop)
                raise
            except LostState:
                raise
            except (TooManyBadSamples, BadStep) as error:
                self.give_up(error)
            except Exception as error:
                self.waive_proof()
                self.failures.record(error)
                self.parallel.explain(error)
                raise
            self.wind_up()
            with self.evaluation_weights():
                self.model_state.save_final(self.run, self.task.state_dict())
        return self.history.metrics

    def loop(self, batches: Iterator[Share]) -> None:
        """Takes steps until the run ends, and logs, saves and evaluates between them."""
        cfg = self.cfg
        self.watch.lap(None)
        self.take_up()
        while self.done < self.max_steps and not self.out_of_patience():
            number = self.done + 1
            is_last = number == self.max_steps
            evaluation_due = is_last or due(number, cfg.eval_every)
            save_due = is_last or due(number, cfg.checkpoint_every)
            # By the second step a teacher has something to follow. Either may have a short batch.
            is_early = number - self.first_step in (1, 2)
            step = self.make_step(number)
            step.logged = evaluation_due or due(number, cfg.log_every)
            step.audited = self.settings.guards.passes and (is_early or save_due)

            dist.set_step(self.done, stepping=True)
            batch = self.bad_samples.readable_part(next(batches), number)
            step.samples = batch.size
            self.watch.lap("data")
            with self.failures.naming_samples(batch, number):
                outcome = self.train_step(batch, step)
            self.prove_or_record(outcome)
            self.done = number
            self.position = batch.position
            self.evaluation_due = evaluation_due
            self.rows.add(outcome)
            self.speedometer.samples += batch.size
            self.watch.lap("compute")

            stop_signal = self.stop_check.poll(number, self.save_is_overdue())
            save_due = save_due or self.stop_check.save_due
            if step.logged or save_due or stop_signal:  # Only here does the host wait for a GPU.
                self.check_steps(outcome)
            self.row = self.rows.make(outcome) if step.logged else None
            dist.set_step(number)
            if save_due:
                self.save()
            elif evaluation_due and self.evaluates:  # A time limit may come while it scores.
                self.save(interim=True)
            elif number == self.first_step + 1:
                self.audit()
            if stop_signal and evaluation_due:  # The next start will evaluate.
                raise Interrupted(stop_signal)
            if step.logged:
                self.conclude_step()
            if evaluation_due and not is_last:
                stop_signal = signals.first_flagged(dist.meet("signals", numbers=signals.flags()))
            self.progress.show(number)
            if stop_signal:
                raise Interrupted(stop_signal)

    def make_step(self, number: int) -> Step:
        return Step(number, self.max_steps, self.optimizers.all, self.history.add_media)

    # A resume proves itself

    def prove_or_record(self, outcome: Outcome) -> None:
        """Compares the first step of a resume with its record, or makes one after a save."""
        if self.proof.awaits_proof:
            repeats = partial(data_repeats, self.source, self.done)
            self.proof.prove(outcome.step.number, outcome.by_phase(), repeats)
            self.open_folder()
        elif self.checkpointer.has_written(self.done):
            self.checkpointer.then(self.proof.record, outcome.by_phase())

    def waive_proof(self) -> None:
        """For a start that ends before its first step does."""
        if self.proof.awaits_proof:
            self.proof.awaits_proof = False
            self.open_folder()

    def record_next_step(self, batches: Iterator[Share], stop: Interrupted) -> None:
        """Takes the step after the last checkpoint, for the record. It spoils the trainer."""
        steps = self.done - self.first_step + 1
        if not self.settings.guards.resume or not steps or self.done == self.max_steps:
            return
        is_slow = self.watch.seconds["compute"] / steps > LONGEST_EXTRA_STEP
        if self.parallel.any_rank(is_slow and stop.signal == signal.SIGUSR1):
            return
        # Whoever sent the signal may not wait for this step.
        self.history.write(self.run.update, status="interrupted", cause=str(stop))
        self.history.hold()
        self.hooks.defined.discard("after_step")
        # The next start will meet the same error. Among ranks, one that is not shared must be told.
        with suppress(Exception if dist.get_world_size() == 1 else BadStep):
            batch = next(batches)
            if self.parallel.any_rank(bool(batch.unreadable)):
                return
            step = self.make_step(self.done + 1)
            step.samples = batch.size
            losses = self.train_step(batch, step).by_phase()
            unevaluated = self.evaluation_due and self.evaluates
            self.checkpointer.then(self.proof.record, losses, unevaluated)
            self.checkpointer.wait()

    # When something goes wrong

    def check_steps(self, latest: Outcome | None = None) -> None:
        """Raises if a loss was not finite, or a checkpoint could not be written."""
        try:
            self.rows.check(latest)
        except NotFinite as error:
            self.failures.end_run(error)
        self.failures.streamed.clear()
        self.watch.lap("compute")
        self.checkpointer.check()

    def give_up(self, fault: TooManyBadSamples | BadStep) -> NoReturn:
        """Ends the run over what every rank knows of. Saves the good steps, where that can be."""
        self.waive_proof()
        is_between_steps = isinstance(fault, TooManyBadSamples) or (
            fault.in_a_row and not defines(self.task, "before_step")
        )
        if is_between_steps:
            try:
                self.rows.check()
                self.save()
            except BadStep as earlier:
                fault = earlier
        self.failures.end_run(fault)

    # Logging and evaluating

    @property
    def evaluates(self) -> bool:
        return bool(self.evaluator.sets) or defines(self.task, "after_evaluation")

    def conclude_step(self) -> None:
        """Evaluates if that is due, and writes the step's row."""
        row = dict(self.row or {})
        speed = self.speedometer.read()
        if "samples_per_second" in speed:
            losses = {loss.phase.name: row.get(f"train/{loss.phase.name}") for loss in self.losses}
            known = {name: value for name, value in losses.items() if value is not None}
            self.progress.show(self.done, known, speed)
        if self.evaluation_due:
            row |= self.evaluate(row)
            self.evaluation_due = False
        self.history.add(row, speed)
        self.keep_best([self.best_step, self.done])
        self.watch.lap("save")

    def evaluate(self, row: Row) -> Row:
        """Scores the model, and lets the task look at it. Returns the columns for the row."""
        if not self.evaluates:
            return {}
        self.history.write(self.run.update, step=self.done)
        self.source.announce(self.done)  # The evaluation set may share a dataset with training.
        step = self.make_step(self.done)
        with self.model_to_evaluate() as model:
            metrics = self.evaluator.evaluate(model)
            self.hooks.after_evaluation(model, step, dict(metrics))
        self.watch.lap("eval")
        self.rows.extend(row, step.numbers, "evaluated")
        if self.evaluator.sets:
            self.history.check_objective(metrics)
            self.schedule.after_evaluation(metrics)
            facts = self.evaluator.facts
            log.info(f"eval step {self.done}  {describe(metrics)}  {limit_of(facts)}".strip())
            self.history.write(self.run.update, step=self.done, metrics=metrics, **facts)
        return row | {f"eval/{name}": value for name, value in metrics.items()}

    def keep_best(self, steps: list[int | None]) -> None:
        """Makes the best of these steps' checkpoints `checkpoints/best`."""
        best = self.history.best_of(steps)
        if best is None or best == self.best_step:
            return
        if best == self.done:
            self.save()
        self.best_step = best
        self.history.write(self.checkpointer.mark_best, best)

    def out_of_patience(self) -> bool:
        if not self.cfg.patience or self.history.evaluations_since_best() < self.cfg.patience:
            return False
        log.info(f"Stopping early: {self.settings.objective.metric} no longer improves")
        return True

    # Saving and resuming

    def save_is_overdue(self) -> bool:
        """Whether `train.checkpoint_minutes` have passed since the last save."""
        minutes = self.cfg.checkpoint_minutes
        return minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes

    def save(self, interim: bool = False) -> None:
        """Starts to write a checkpoint of the present step, unless there is one."""
        if self.checkpointer.saved_step != self.done:
            state = self.state_dict(
                row=self.row,
                evaluating=self.evaluation_due,
                overflows=self.rows.overflows,
                **self.rows.targets.state_dict(),
                **self.bad_samples.state_dict(),
                **self.bad_steps.state_dict(),
            )
            self.checkpointer.save(
                self.done, state, self.model_state.must_be_finite(state), interim
            )
            self.saved_at = time.monotonic()
            self.watch.lap("save")

    def wind_up(self) -> None:
        """Saves the present step, and waits until it is on the disk."""
        self.waive_proof()
        self.save()
        self.checkpointer.wait()
        self.watch.lap("save")
        self.stop_check.report(self.done)

    def take_up(self) -> None:
        """Does what came after the checkpoint in its step, and finds the best checkpoint."""
        if self.fork:  # The checkpoint that it came from may be removed at any time.
            self.save()
            self.checkpointer.wait()
        steps = [step_of(path) for path in published(self.run)] if dist.is_main_process() else None
        self.keep_best(dist.broadcast_object(steps))
        if self.row and self.row["step"] > self.history.last_step:
            self.conclude_step()
        elif self.evaluation_due and self.done in self.history.scores:
            self.evaluation_due = False
            self.schedule.after_evaluation(self.history.metrics)
            if not self.parallel.is_sharded:
                with self.model_to_evaluate():  # eval() and train() may change weights.
                    pass
