"""The trainer: its parts, the step, the loop, and what is saved.

To change the step, subclass `Trainer` in your own file, and name that in `trainer._target_`.
"""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from muster import dist
from muster.data.mixture import Mixture
from muster.dist import signals
from muster.dist.signals import Interrupted
from muster.errors import InputError
from muster.runs.folder import Paused, RunFolder, limit_of, published, step_of
from muster.runs.loggers import Loggers

from .batches import Batch, Batches, Shuffled, Split
from .checkpoint.fork import Fork, forked_at, group_options
from .checkpoint.loading import load_weights
from .checkpoint.model_state import ModelState, store_frozen
from .checkpoint.parts import Parts, as_stored
from .checkpoint.reading import Checkpoint, find_checkpoint
from .checkpoint.weights import Weights, read_training_weights, read_weights
from .checkpoint.writing import Checkpointer, require_storable
from .config import TrainConfig, TrainSettings
from .evaluate import Evaluator, FinalTest
from .guards.data import HookGuard, SamplerGuard, check_training_data
from .guards.finite import BadStep, NotFinite
from .guards.learning import NarrowWeightGuard
from .guards.passes import PassGuard
from .guards.resume import LostState, ResumeGuard
from .guards.splits import held_out, require_one_split
from .guards.weights import SameStateGuard
from .lazy.building import materialize
from .parallel import DataParallel, Strategy, divisor
from .parts.blame import Blame
from .parts.ema import Average
from .parts.failures import Failures
from .parts.frozen import FrozenModels, origin_of
from .parts.global_loss import build_losses
from .parts.history import History
from .parts.hooks import Hooks
from .parts.layout import Layout
from .parts.loss import Loss
from .parts.meters import count_parameters
from .parts.model import (
    Modes,
    build_model,
    eval_mode,
    freeze,
    normalize_in_fp32,
    recompute_activations,
)
from .parts.observer import Observer, around_passes
from .parts.optimizers import Optimizers, clip_gradients
from .parts.own_step import StepSeeds
from .parts.precision import LossScaler
from .parts.progress import Progress, Speedometer, Stopwatch, describe, profiled
from .parts.recurrent import RecurrentDropout
from .parts.rollback import Rollback
from .parts.schedules import Schedule, ShapedSchedule, TorchSchedule, with_warmup_steps
from .parts.seeds import generator_states, seed_all
from .parts.skips import SampleSkips, StepSkips, TooManyBadSamples
from .parts.step import Step
from .parts.step_log import Line, StepLog
from .parts.stopping import StopCheck
from .parts.threads import Threads
from .reading.identity import Identity
from .reading.mixed import Mixed
from .reading.sampled import Sampled
from .reading.streamed import Streamed
from .reading.streams import as_shards
from .strategies.exact import Exact
from .task import Metrics, Task, defines

log = logging.getLogger(__name__)

LONGEST_EXTRA_STEP = 30  # seconds that a run spends on a record when a time limit is near


@dataclass
class Makers:
    """What builds the objects that the config names."""

    model: Callable[..., nn.Module]
    optimizer: Callable[..., Optimizer]
    loggers: Callable[[int], Loggers]
    scheduler: Callable[..., Any] | None = None  # of torch's, in place of a shape
    strategy: type[Strategy] | None = None  # in place of the one that `pick_strategy` gives


def make_batches(
    task: Task, data: Any, cfg: TrainConfig, seed: int, split: Split, keyed: bool = True
) -> Batches:
    """The kind of batches that suits `data`."""
    if defines(task, "sampler"):
        return Sampled(task, data, cfg, seed, split)
    if shards := as_shards(data):
        return Streamed(task, shards, cfg, seed, split)
    if isinstance(data, Mixture):
        return Mixed(task, data, cfg, seed, split)
    return Shuffled(task, data, cfg, seed, split, keyed)


def pick_strategy(cfg: TrainConfig, layout: Layout) -> type[Strategy]:
    """The strategy that the config asks for."""
    if layout.is_sharded:
        from .strategies.fsdp import FullySharded  # It is slow to import.

        return FullySharded
    return Exact if cfg.exact else DataParallel


class Trainer:
    """Every rank makes one, and calls its methods together with the others."""

    # One step

    def train_step(self, batch: Batch, step: Step) -> None:
        """One optimizer step, on this rank's part of a global batch."""
        self.begin_step(step)
        for loss in self.losses_of(step):
            self.compute_gradient(loss, batch, step)
            self.update_weights(loss, step)
        self.end_step(step)

    def begin_step(self, step: Step) -> None:
        """Calls the task's `before_step`, and starts to train what that has thawed."""
        self.hooks.before_step(self.parameters, step)
        if self.optimizers.admit_thawed():
            self.ema.sources()
            self.schedule.apply()
        self.bad_steps.begin(step)

    def losses_of(self, step: Step) -> list[Loss]:
        """One loss, unless the task has several phases, or no sample could be read."""
        if step.skipped:
            return []
        return [loss for loss in self.losses if step.number % loss.phase.every == 0]

    def compute_gradient(self, loss: Loss, batch: Batch, step: Step) -> None:
        """Leaves the gradient of the global batch's mean loss in `.grad`, on every rank."""
        step.phase = loss.phase.name
        parameters = self.optimizers.members[step.phase]
        # Clipping scales the gradient anyway, so it can divide too, if nothing looks before that.
        step.is_summed = self.divides_late and not self.hooks.read_gradients
        with around_passes(self.observers, batch, step):
            step.sums[step.phase] = self.strategy.forward_backward(loss, parameters, batch, step)

    def update_weights(self, loss: Loss, step: Step) -> None:
        """Calls the task's `before_update`, clips the gradient, and steps the optimizers."""
        phase = loss.phase
        # Under fp16 the optimizer unscales the gradient itself, unless it is needed sooner.
        scale: Any = self.scaler.current()
        if self.cfg.clip_grad or self.hooks.read_gradients:
            self.scaler.unscale(phase.optimizers)
            scale = 1
        self.hooks.before_update(self.parameters, step)
        if self.cfg.clip_grad or step.logged or self.bad_steps.enabled:
            count = divisor(step.sums[phase.name][0]) if step.is_summed else None
            norm = clip_gradients(self.optimizers.members[phase.name], self.cfg.clip_grad, count)
            step.grad_norms[phase.name] = norm / scale
        if self.bad_steps.rejects(step):
            step.skipped = True
            return

        # An optimizer that draws noise must draw the same on every rank.
        seed_all(self.settings.seed, loss.seed_name("update"), self.done, device=self.device)
        for optimizer in phase.optimizers:
            self.scaler.step(optimizer)
        for observer in self.observers:
            observer.after_update(phase.optimizers)

    def end_step(self, step: Step) -> None:
        """Moves the schedule on, calls the task's `after_step`, and updates the average."""
        step.lr = self.optimizers.learning_rate()
        self.scaler.update()
        self.schedule.step()
        if not step.skipped:
            self.hooks.after_step(step)
            self.ema.update(step.number)

    # The parts

    def __init__(
        self,
        task: Task,
        make: Makers,
        settings: TrainSettings,
        run: RunFolder,
        device: torch.device,
    ) -> None:
        """Builds the parts. Each that is given to `parts.keep` is restored, and saved."""
        self.task = task
        self.make = make
        self.settings = settings
        self.cfg = settings.train
        self.run = run
        self.device = device
        self.layout = Layout.of(self.cfg.strategy, device)
        self.stopwatch = Stopwatch()

        checkpoint, saved = find_checkpoint(run, settings.resume, self.layout)
        self.resumed_from = checkpoint.path if checkpoint else None
        self.fork = None
        if settings.fork and not checkpoint:
            self.fork = Fork.open(settings.fork, run, self.layout)
            checkpoint = self.fork.checkpoint
            saved = self.fork.saved
        self.parts = Parts(checkpoint, saved, self.layout)

        self.done = 0  # finished steps
        self.planned_steps: int | None = None  # the run's length when it was saved
        # A step is saved before it is logged and evaluated, so a checkpoint carries what is due.
        self.line: Line | None = None
        self.evaluation_due = False
        self.keyed_order = True  # upgrade.py explains these two
        self.frozen_groups_last = False
        self.parts.keep(task=task, loop=self, threads=Threads(settings.threads == "auto"))
        self.first_step = self.done + 1

        data = self.build_data()
        weights = self.build_model(checkpoint)
        self.build_frozen_models(weights)
        self.build_batches(data)
        self.build_optimizers()
        self.weights = ModelState(self.model, self.parameters, weights, settings.guards)
        self.parts["weights"] = self.weights
        self.build_bookkeeping()
        self.build_observers()
        cfg = self.cfg
        is_plain = type(self) is Trainer and not cfg.exact and not self.layout.is_sharded
        self.divides_late = bool(cfg.clip_grad) and is_plain and cfg.precision != "fp16"

    def build_data(self) -> Any:
        """Builds and checks the task's datasets. Returns the one to train on."""
        with dist.main_first():
            self.task.download()
        seed_all(self.settings.seed, "data")
        before = generator_states()
        data = self.task.train_data()
        drew = generator_states() != before
        self.parts["data"] = Identity(data)
        if self.fork:
            self.fork.allow_other_data(self.parts["data"])
        else:
            self.parts.restore("data")
        self.task.check(data)
        self.evaluator = Evaluator(self.task, self.settings, self.run, self.device)
        self.evaluator.check()
        if self.run.pause_at and not self.evaluator.sets:
            raise InputError("halving needs an evaluation set. Give the task an eval_data().")
        self.test = None
        if self.cfg.test and defines(self.task, "test_data"):
            self.test = FinalTest(self.task, self.settings, self.run, self.device)
            self.test.evaluator.check()
        if self.settings.guards.data:
            self.require_held_out({"the training set": data}, drew)
        return data

    def require_held_out(self, training: dict[str, Any], drew: bool) -> None:
        """Raises if the sets overlap by mistake. `drew` is whether `train_data` drew at random."""
        evaluation = held_out(self.evaluator.sets)
        require_one_split(self.task, training, evaluation, drew and self.evaluator.drew)
        if self.test:
            tester = self.test.evaluator
            tests = held_out(tester.sets, "test set")
            require_one_split(self.task, training, tests, drew and tester.drew)
            require_one_split(self.task, evaluation, tests, self.evaluator.drew and tester.drew)

    def build_model(self, checkpoint: Checkpoint | None) -> Weights:
        """Builds the model, loads it and spreads it over the ranks. Returns where it began."""
        cfg = self.cfg
        settings = self.settings
        self.model = model = build_model(self.task, self.make.model, settings.seed, self.layout)
        freeze(model, cfg.freeze)
        self.parts.keep(modes=Modes(model))
        if checkpoint:
            weights = read_training_weights(checkpoint, settings.guards.frozen, self.layout)
            load_weights(model, weights)
            weights.entries.clear()
        elif cfg.init_from:
            initial = read_weights(cfg.init_from, settings.guards.frozen, self.layout)
            load_weights(model, initial, settings.weights_entry, strict=False)
        if not self.layout.is_sharded:
            materialize(model)
        elif cfg.precision == "bf16":
            normalize_in_fp32(model)
        if cfg.activation_checkpointing:
            recompute_activations(self.task.blocks(model))
        self.hooks = Hooks(self.task, model, settings.seed, self.device)
        strategy = self.make.strategy or pick_strategy(cfg, self.layout)
        self.strategy = strategy(model, self.task.blocks, settings, self.device, self.stopwatch)
        self.parameters = self.strategy.parameters
        self.parts.parameters = self.parameters.named
        return weights if checkpoint else store_frozen(model, self.run)

    def build_frozen_models(self, weights: Weights) -> None:
        """Lets the task try its model, and then builds the models that never train."""
        settings = self.settings
        self.evaluator.in_shards = self.layout.is_sharded
        if defines(self.task, "check_model"):
            with self.strategy.model_to_evaluate(in_shards=True) as model, eval_mode(model):
                self.evaluator.check_model(model)
        origin = weights.origin or origin_of(settings)
        origin["init_from"] = self.cfg.init_from  # The files may have moved with the run.
        if self.fork:  # It may name another teacher.
            origin["fingerprints"] = {}
        self.frozen = FrozenModels(self.task, self.make.model, origin, settings, self.layout)
        self.frozen.build(self.model, self.cfg.precision)
        self.parts["origin"] = self.frozen
        self.evaluator.in_shards &= settings.eval.strategy != "ddp" or bool(self.frozen.models)

    def build_batches(self, data: Any) -> None:
        """Builds what reads each step's batch, which also knows the run's length."""
        self.strategy.limits = self.strategy.limits._replace(pads=bool(self.task.pads))
        self.batches = make_batches(
            self.task, data, self.cfg, self.settings.seed, self.strategy.split, self.keyed_order
        )
        if self.fork:
            self.parts["batches"] = self.batches
            self.batches.branch_off(self.fork.saved, self.fork.old_config(self.cfg))
        else:
            self.parts.keep(batches=self.batches)
        self.max_steps = self.batches.find_length()
        self.shape = with_warmup_steps(
            self.settings.schedule, self.max_steps, self.batches.steps_in
        )
        self.observers: list[Observer] = [self.stopwatch]
        if self.settings.guards.data:
            done = 0 if self.cfg.overfit else self.done
            check_training_data(self.batches, done)
            if self.hooks.defined:
                self.observers.append(HookGuard(self.batches, done))
            if isinstance(self.batches, Sampled) and not self.resumed_from:
                self.observers.append(SamplerGuard(self.batches))

    def build_optimizers(self) -> None:
        """Builds the phases with their losses and optimizers, and what goes with those."""
        settings = self.settings
        make = self.make
        seed_all(settings.seed, "optimizer", device=self.device)
        self.optimizers = Optimizers(
            self.task,
            self.model,
            self.parameters,
            make.optimizer,
            self.cfg,
            self.frozen_groups_last,
        )
        self.scaler = LossScaler(self.cfg, self.device)
        self.losses = build_losses(
            self.task, self.optimizers.phases, self.strategy, self.scaler, settings.seed
        )
        self.ema = Average(self.parameters, self.strategy.buffers, self.cfg)
        optimizers = self.optimizers.all
        self.schedule: Schedule
        if make.scheduler:
            self.schedule = TorchSchedule(
                make.scheduler, optimizers, settings.objective, self.max_steps
            )
        else:
            self.schedule = ShapedSchedule(self.shape, optimizers, self.done, self.max_steps)
        self.built_options = group_options(optimizers)

        if not self.parts.checkpoint:
            self.optimizers.train()
        self.parts.keep(requires_grad=self.parameters, optimizers=self.optimizers)
        self.parts["schedulers"] = self.schedule
        if self.fork:
            saved = self.parts.read("schedulers")
            self.fork.adjust(optimizers, self.built_options, self.schedule, saved, self.max_steps)
        else:
            self.schedule.require_length(self.planned_steps or self.max_steps)
            self.parts.restore("schedulers")
        self.parts.keep(scaler=self.scaler, ema=self.ema)
        self.schedule.apply()

    def build_bookkeeping(self) -> None:
        """Builds what logs, skips, saves and stops."""
        run = self.run
        settings = self.settings
        self.history = History(run, settings.objective, self.done, forked_at(run, self.fork))
        self.log = StepLog(run, self.scaler, self.losses, settings.guards.finite)
        self.bad_samples = SampleSkips(self.batches, self.history)
        rollback = Rollback(self.weights, self.first_step)
        self.bad_steps = StepSkips(self.cfg, self.scaler, rollback, self.history, len(self.losses))
        self.parts.keep(log=self.log, targets=self.log.targets)
        self.parts.keep(bad_samples=self.bad_samples, bad_steps=self.bad_steps)

        saved_step = 0 if self.fork else self.done
        self.checkpointer = Checkpointer(run, self.layout, self.cfg.keep_checkpoints, saved_step)
        self.best_step: int | None = None  # of the checkpoints
        self.blame = Blame(run, self.batches, self.losses, self.optimizers.all)
        self.failures = Failures(self.blame, self.checkpointer, settings)
        self.stop_check = StopCheck(run, self.stopwatch, self.checkpointer, self.cfg)
        self.strategy.votes = self.stop_check.votes
        self.speedometer = Speedometer(self.stopwatch, self.device)

    def build_observers(self) -> None:
        """Builds the guards that watch the run."""
        # The run's length reaches a step's loss through the hooks, or an earlier phase's rate.
        length = self.max_steps if self.hooks.defined or len(self.losses) > 1 else None
        self.resume_guard = ResumeGuard(
            self.settings, self.device, length, self.resumed_from, self.batches, self.checkpointer
        )
        have_trained = self.optimizers.all if self.resumed_from else []
        self.observers += [
            self.resume_guard,
            PassGuard(
                self.strategy, defines(self.task, "gather_features"), self.batches.sizes_vary
            ),
            NarrowWeightGuard(self.parameters.named, have_trained),
            SameStateGuard(self.weights, self.losses),
            self.log,
            self.speedometer,
        ]
        if RecurrentDropout.is_needed(self.strategy, self.losses[0].shares_batch):
            self.observers.append(RecurrentDropout(self.device, self.checkpointer))
        if type(self).train_step is not Trainer.train_step:
            self.observers.append(StepSeeds(self.settings.seed, self.device))
            for loss in self.losses:  # The step may run a batch twice, and a loss may change it.
                loss.shares_batch = True

    def state_dict(self) -> dict[str, Any]:
        """The loop's own part of a checkpoint."""
        return {
            "step": self.done,
            "max_steps": self.max_steps,
            "row": self.line,
            "evaluating": self.evaluation_due,
            "keyed_order": self.keyed_order,
            "frozen_groups_last": self.frozen_groups_last,
            "built_options": self.built_options,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["step"]
        self.planned_steps = state["max_steps"]
        self.line = state["row"]
        self.evaluation_due = state["evaluating"]
        self.keyed_order = state["keyed_order"]
        self.frozen_groups_last = state["frozen_groups_last"]

    # The loop

    def train(self) -> Metrics:
        """Returns the final metrics. Raises `Interrupted`, with all saved, after a signal."""
        self.parts.restore("loop")  # Again, since a subclass's constructor has run meanwhile.
        self.parts.close()
        self.say_start()
        if not self.resume_guard.awaits_proof:
            self.open_folder()
        self.progress = Progress("train", "step", self.done, self.max_steps)
        loader = self.batches.load(self.done, self.device)
        batches = profiled(loader, self.run.path / "profile") if self.cfg.profile else loader
        with self.history, closing(self.checkpointer), closing(loader), closing(self.progress):
            try:
                with torch.autograd.set_detect_anomaly(self.cfg.detect_anomaly):
                    self.loop(batches)
            except Interrupted as stop:
                self.save_and_wait()
                log.info(f"Saved step {self.done}")
                # Whoever sent the signal may not wait for another step.
                self.history.write(self.run.update, status="interrupted", cause=str(stop))
                self.record_next_step(batches, in_a_hurry=stop.signal == signal.SIGUSR1)
                raise
            except (LostState, Paused):
                raise
            except (TooManyBadSamples, BadStep) as error:
                self.save_and_fail(error)
            except Exception as error:
                self.open_folder()
                self.failures.record(error, self.done)
                self.strategy.explain(error)
                raise
            self.save_and_wait()
            if self.device.type == "cuda":  # NCCL finds no room in the allocator's cache.
                torch.cuda.empty_cache()
            with self.evaluation_weights():
                self.weights.save_final(self.run, self.task.state_dict(), self.frozen.state_dict())
        self.batches.catch_up(self.done)  # The test set may share a dataset with training.
        return self.history.metrics

    def loop(self, batches: Iterator[Batch]) -> None:
        """Takes steps until the run ends, and saves, evaluates and logs between them."""
        self.stopwatch.lap(None)
        self.finish_saved_step()
        while self.done < self.max_steps and not self.out_of_patience():
            if self.done == self.run.pause_at:
                self.pause(batches)
            dist.set_step(self.done, stepping=True)
            batch = self.bad_samples.readable_part(next(batches), self.done + 1)
            step = self.next_step()
            self.take_step(batch, step)
            self.open_folder()
            self.batches.advance(batch)
            self.done = step.number
            self.evaluation_due = self.is_due(self.done, self.cfg.eval_every)
            self.between_steps(step)

    def is_due(self, number: int, every: Any) -> bool:
        """Whether it is time for what happens `every` so many steps or epoch, and at the end."""
        if number == self.max_steps:
            return True
        if every == "epoch":
            return not self.cfg.overfit and self.batches.ends_epoch(number - 1)
        return bool(every and number % every == 0)

    def make_step(self, number: int) -> Step:
        epoch = 0 if self.cfg.overfit else self.batches.epoch_of(number - 1)
        return Step(number, self.max_steps, self.optimizers.all, self.history.add_media, epoch)

    def next_step(self) -> Step:
        """The step that comes next, which knows whether it is logged, and watched closely."""
        cfg = self.cfg
        number = self.done + 1
        step = self.make_step(number)
        step.logged = self.is_due(number, cfg.log_every) or self.is_due(number, cfg.eval_every)
        # By the second step a teacher has something to follow. Either may have a short batch.
        is_early = number - self.first_step in (1, 2)
        is_saved = self.is_due(number, cfg.checkpoint_every)
        step.audited = self.settings.guards.passes and (is_early or is_saved)
        return step

    def take_step(self, batch: Batch, step: Step) -> None:
        """`train_step`, with the observers told of it."""
        step.samples = batch.size
        step.skipped = not batch.size
        for observer in self.observers:
            observer.before_step(batch, step)
        with self.failures.naming_samples(batch, step):
            self.train_step(batch, step)
        for observer in self.observers:
            observer.after_step(step)

    def between_steps(self, step: Step) -> None:
        """Saves, evaluates and logs where that is due. Raises `Interrupted` after a signal."""
        stop_signal = self.stop_check.poll(self.done, self.strategy.take_tally())
        save_due = self.is_due(self.done, self.cfg.checkpoint_every) or self.stop_check.save_due
        if step.logged or save_due or stop_signal:  # Only here does the host wait for a GPU.
            self.check_steps(step)
        self.line = self.log.make(step) if step.logged else None
        dist.set_step(self.done)
        self.progress.set_epoch(step.epoch)

        if save_due:
            self.save()
        elif self.evaluation_due and self.evaluates:  # A time limit may come while it scores.
            self.save(interim=True)
        elif self.done == self.first_step + 1:  # The first save may be hours away.
            require_storable(self.checked_state())

        was_due = self.evaluation_due
        if stop_signal and was_due:  # The next start will evaluate.
            raise Interrupted(stop_signal)
        if step.logged:
            self.evaluate_and_log()
        if was_due and self.done < self.max_steps:
            stop_signal = signals.first_flagged(
                dist.all_reduce_numbers("signals", numbers=signals.flags())
            )
        self.progress.show(self.done)
        if stop_signal:
            raise Interrupted(stop_signal)

    def check_steps(self, latest: Step | None) -> None:
        """Raises if a loss was not finite, or a checkpoint could not be written."""
        try:
            self.log.check(latest)
        except NotFinite as error:
            self.failures.end_run(error, self.done)
        self.blame.streamed.clear()
        self.stopwatch.lap("compute")
        self.checkpointer.check()

    def out_of_patience(self) -> bool:
        if not self.cfg.patience or self.history.evaluations_since_best() < self.cfg.patience:
            return False
        log.info(f"Stopping early: {self.settings.objective.metric} no longer improves")
        return True

    # Evaluating and logging

    @property
    def evaluates(self) -> bool:
        return bool(self.evaluator.sets) or defines(self.task, "after_evaluation")

    def evaluate_and_log(self) -> None:
        """Evaluates if that is due, and writes the step's line."""
        line = dict(self.line or {})
        speed = self.speedometer.read()
        if "samples_per_second" in speed:
            losses = {loss.phase.name: line.get(f"train/{loss.phase.name}") for loss in self.losses}
            known = {name: value for name, value in losses.items() if value is not None}
            self.progress.show(self.done, known, speed)
        if self.evaluation_due and self.evaluates:
            line |= self.evaluate(line)
        self.evaluation_due = False
        self.history.add(line, speed)
        self.keep_best([self.best_step, self.done])
        self.stopwatch.lap("save")

    def evaluate(self, line: Line) -> Line:
        """Scores the model, and lets the task look at it. Returns the columns for the line."""
        self.history.write(self.run.update, step=self.done)
        self.batches.catch_up(self.done)  # The evaluation set may share a dataset with training.
        step = self.make_step(self.done)
        with self.model_to_evaluate() as model:
            metrics = self.evaluator.evaluate(model)
            self.hooks.after_evaluation(model, step, dict(metrics))
        for observer in self.observers:
            observer.after_evaluation(step)
        self.log.extend(line, step.numbers, "evaluated")
        if self.evaluator.sets:
            self.history.check_objective(metrics)
            self.schedule.after_evaluation(metrics)
            facts = self.evaluator.facts
            log.info(f"eval step {self.done}  {describe(metrics)}  {limit_of(facts)}".strip())
            self.history.write(self.run.update, step=self.done, metrics=metrics, **facts)
        return line | {f"eval/{name}": value for name, value in metrics.items()}

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Inside, the model has its averaged weights, if anything keeps an average."""
        with self.optimizers.eval_mode(), self.ema.applied():
            yield

    @contextmanager
    def model_to_evaluate(self) -> Iterator[nn.Module]:
        """The model in eval mode, with its evaluation weights. Under FSDP it is a copy."""
        in_shards = self.settings.eval.strategy != "ddp"
        with (
            self.evaluation_weights(),
            self.strategy.model_to_evaluate(in_shards) as model,
            eval_mode(model),
        ):
            yield model

    # Starting

    def say_start(self) -> None:
        log.info(f"Training {count_parameters(self.model):,} parameters for {self.max_steps} steps")
        if dist.is_main_process():
            self.ema.warn_if_slow(self.max_steps)
        if self.fork:
            log.info(f"Forking {self.fork.checkpoint.path}")
        if self.done:
            log.info(f"Continuing from step {self.done}")
        if self.planned_steps not in (None, self.max_steps):
            log.info(
                f"The schedule is stretched from {self.planned_steps} to {self.max_steps} steps"
            )

    def open_folder(self) -> None:
        """Records this start, once. Until then nothing is written, so a refusal changes nothing."""
        if self.history.was_opened:
            return
        if dist.is_main_process():
            self.run.record_progress(self.first_step - 1, self.max_steps)
            if self.fork:
                self.run.update(fork=self.fork.origin)
        self.history.open(self.make.loggers)

    def finish_saved_step(self) -> None:
        """Does what came after the checkpoint in its step, and finds the best checkpoint."""
        if self.fork:  # The checkpoint that it came from may be removed at any time.
            self.save()
            self.checkpointer.wait()
        steps = [step_of(path) for path in published(self.run)] if dist.is_main_process() else None
        self.keep_best(dist.broadcast_object(steps))
        if self.line and self.line["step"] > self.history.last_step:
            self.evaluate_and_log()
        elif self.evaluation_due and self.done in self.history.scores:
            self.evaluation_due = False
            self.schedule.after_evaluation(self.history.metrics)
            if not self.layout.is_sharded:
                with self.model_to_evaluate():  # eval() and train() may change weights.
                    pass

    # Saving and stopping

    def checked_state(self) -> dict[str, Any]:
        """All that a checkpoint holds, once the guards have looked at it."""
        state = self.parts.state_dict()
        for observer in self.observers:
            observer.before_save(self.done, state)
        return as_stored(state)

    def save(self, interim: bool = False) -> None:
        """Starts to write a checkpoint of the present step, unless there is one."""
        if self.checkpointer.saved_step != self.done:
            state = self.checked_state()
            self.checkpointer.save(self.done, state, self.weights.must_be_finite(state), interim)
            self.stopwatch.lap("save")

    def keep_best(self, steps: list[int | None]) -> None:
        """Makes the best of these steps' checkpoints `checkpoints/best`."""
        best = self.history.best_of(steps)
        if best is None or best == self.best_step:
            return
        if best == self.done:
            self.save()
        self.best_step = best
        self.history.write(self.checkpointer.mark_best, best)

    def save_and_wait(self) -> None:
        """Saves the present step, and waits until it is on the disk."""
        self.open_folder()
        self.save()
        self.checkpointer.wait()
        self.stopwatch.lap("save")
        self.stop_check.report(self.done)

    def pause(self, batches: Iterator[Batch]) -> NoReturn:
        """Saves and scores this step for a sweep. Training never hears of an extra score."""
        self.open_folder()
        self.check_steps(None)
        self.save(interim=True)
        metrics = self.history.metrics
        if self.done not in self.history.scores:
            self.batches.catch_up(self.done)
            with self.model_to_evaluate() as model:
                metrics = self.evaluator.evaluate(model)
            self.history.check_objective(metrics)
        self.save_and_wait()
        if dist.is_main_process():
            rungs = self.run.result().get("rungs", {}) | {str(self.done): metrics}
            self.run.update(status="stopped", metrics=metrics, rungs=rungs, **self.evaluator.facts)
        self.record_next_step(batches)
        raise Paused

    def save_and_fail(self, fault: TooManyBadSamples | BadStep) -> NoReturn:
        """Ends the run over what every rank knows of. Saves the good steps, where that can be."""
        self.open_folder()
        is_between_steps = isinstance(fault, TooManyBadSamples) or (
            fault.in_a_row and not defines(self.task, "before_step")
        )
        if is_between_steps:
            try:
                self.log.check()
                self.save()
            except BadStep as earlier:
                fault = earlier
        self.failures.end_run(fault, self.done)

    def record_next_step(self, batches: Iterator[Batch], in_a_hurry: bool = False) -> None:
        """Takes the step after the last checkpoint, for `ResumeGuard`. It spoils the trainer."""
        steps = self.done - self.first_step + 1
        if not self.settings.guards.resume or not steps or self.done == self.max_steps:
            return
        is_slow = self.stopwatch.seconds["compute"] / steps > LONGEST_EXTRA_STEP
        if self.strategy.any_rank(is_slow and in_a_hurry):
            return
        self.history.hold()
        self.hooks.defined.discard("after_step")
        self.resume_guard.unevaluated = self.evaluation_due and self.evaluates
        # The next start will meet the same error. Among ranks, one that is not shared must be told.
        with suppress(Exception if dist.get_world_size() == 1 else BadStep):
            batch = next(batches)
            if not self.strategy.any_rank(bool(batch.unreadable)):
                self.take_step(batch, self.make_step(self.done + 1))
                self.checkpointer.wait()
