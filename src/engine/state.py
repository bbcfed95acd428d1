"""All that a run trains with: how it is built, what a checkpoint holds, and how it is restored."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from muster import dist
from muster.runs.folder import RunFolder
from muster.runs.loggers import Loggers

from .average import Average
from .batches.identity import identify, require_unchanged
from .batches.sampler import Sampler
from .batches.seeds import generator_states, seed_all
from .batches.streams import Stream, as_shards
from .building import materialize
from .checkpoint.loading import load_weights
from .checkpoint.model_state import ModelState, store_frozen
from .checkpoint.reading import Checkpoint, find_checkpoint
from .checkpoint.tensorfile import encode
from .checkpoint.weights import Weights, read_training_weights, read_weights
from .checkpoint.writing import is_sharded
from .config import TrainSettings
from .evaluate import Evaluator
from .fork import Fork, group_options
from .global_loss import build_losses
from .guards.data import HookGuard, check_training_data
from .guards.passes import PassGuard
from .guards.splits import require_one_split
from .guards.weights import require_same_state, require_same_terms
from .hooks import Hooks
from .model import (
    build_model,
    eval_mode,
    freeze,
    modules_in_eval_mode,
    normalize_in_fp32,
    recompute_activations,
    set_training_mode,
)
from .optim import Optimizers
from .parallel import in_shards, pick_strategy
from .precision import LossScaler
from .progress import Stopwatch
from .schedules import Schedule, ShapedSchedule, TorchSchedule
from .task import Task, defines


@dataclass
class Makers:
    """What builds the objects that the config names."""

    model: Callable[..., nn.Module]
    optimizer: Callable[..., Optimizer]
    loggers: Callable[[int], Loggers]
    scheduler: Callable[..., Any] | None = None  # of torch's, in place of a shape


class TrainState:
    """Every rank must make one, and call its methods together with the others."""

    def __init__(
        self,
        task: Task,
        make: Makers,
        settings: TrainSettings,
        run: RunFolder,
        device: torch.device,
    ) -> None:
        """Continues from the run's newest checkpoint if it has one."""
        self.task = task
        self.settings = settings
        self.cfg = settings.train
        self.run = run
        self.device = device
        self.watch = Stopwatch()
        self.in_shards = in_shards(self.cfg.strategy)

        checkpoint, saved = find_checkpoint(run, settings.resume, self.in_shards)
        self.fork = None
        if settings.fork and not checkpoint:
            self.fork = Fork.open(settings.fork, run, self.in_shards)
            checkpoint = self.fork.checkpoint
            saved = self.fork.saved
        if checkpoint:
            task.load_state_dict(saved["task"])
        self.resumed_from = checkpoint.path if checkpoint and not self.fork else None
        self.saved = saved  # the loop's own state in that checkpoint; empty in a new run
        self.done: int = saved.get("step", 0)  # finished steps
        self.position: Any = None  # in a stream

        data = self.build_data(saved)
        weights = self.build_model(make, checkpoint, saved)
        self.build_batches(data, saved)
        self.build_optimizers(make)
        self.built_options = group_options(self.optimizers.all)
        if checkpoint:
            self.restore(checkpoint, saved)
        else:
            self.optimizers.train()
        self.schedule.apply()
        self.model_state = ModelState(self.model, self.parameters, weights, settings.guards)

    def build_data(self, saved: dict[str, Any]) -> Any:
        """Builds and checks the task's datasets. Returns the one to train on."""
        with dist.main_first():
            self.task.download()
        seed_all(self.settings.seed, "data")
        before = generator_states()
        data = self.task.train_data()
        drew = generator_states() != before
        self.data_identity = identify(data, saved)
        dist.require_same("dataset length", {"training set": self.data_identity["length"]})
        if self.fork:
            self.fork.allow_other_data(self.data_identity)
        else:
            require_unchanged(self.data_identity, saved)
        self.task.check(data)
        self.evaluator = Evaluator(self.task, self.settings, self.run, self.device)
        self.evaluator.check()
        if self.settings.guards.data:
            require_one_split(self.task, data, self.evaluator.sets, drew and self.evaluator.drew)
        return data

    def build_model(
        self, make: Makers, checkpoint: Checkpoint | None, saved: dict[str, Any]
    ) -> Weights:
        """Builds the model, loads it and spreads it over the ranks. Returns where it began."""
        cfg = self.cfg
        seed = self.settings.seed
        self.model = model = build_model(self.task, make.model, seed, self.device, self.in_shards)
        freeze(model, cfg.freeze)
        verify = self.settings.guards.frozen
        if checkpoint:
            if "eval_modules" in saved:
                set_training_mode(model, but=saved["eval_modules"])
            weights = read_training_weights(checkpoint, verify, self.device, self.in_shards)
            load_weights(model, weights)
            weights.entries.clear()
        elif cfg.init_from:
            initial = read_weights(cfg.init_from, verify, self.device, self.in_shards)
            load_weights(model, initial, self.settings.weights_entry, strict=False)
        if not self.in_shards:
            materialize(model)
        elif cfg.precision == "bf16":
            normalize_in_fp32(model)
        if cfg.activation_checkpointing:
            recompute_activations(self.task.blocks(model))
        self.hooks = Hooks(self.task, model, seed, self.device)
        strategy = pick_strategy(cfg)
        self.parallel = strategy(model, self.task.blocks, self.settings, self.device, self.watch)
        self.parameters = self.parallel.parameters
        return weights if checkpoint else store_frozen(model, self.run)

    def build_batches(self, data: Any, saved: dict[str, Any]) -> None:
        cfg = self.cfg
        seed = self.settings.seed
        split = self.parallel.split
        self.source: Sampler | Stream
        if shards := as_shards(data):
            positions = saved.get("positions")
            self.source = Stream(self.task, shards, cfg, seed, split, self.done, positions)
        else:
            keyed = self.data_identity["keyed_order"]
            self.source = Sampler(self.task, data, cfg, seed, split, keyed)
        self.max_steps = self.source.max_steps
        done = 0 if cfg.overfit else self.done
        guarded = self.settings.guards.data
        if guarded:
            self.source.announce(done + 1)
            check_training_data(self.task, data, self.source, done, seed, cfg.workers)
        self.hook_guard = HookGuard(self.source, done, guarded and bool(self.hooks.defined))

    def build_optimizers(self, make: Makers) -> None:
        """Builds the phases with their losses and optimizers, and what goes with those."""
        task = self.task
        settings = self.settings
        seed_all(settings.seed, "optimizer", device=self.device)
        frozen_last = self.saved.get("frozen_groups_last", bool(self.saved))
        self.optimizers = Optimizers(
            task, self.model, self.parameters, make.optimizer, self.cfg, frozen_last
        )
        self.scaler = LossScaler(self.cfg, self.device)
        self.losses = build_losses(
            task, self.optimizers.phases, self.parallel, self.scaler, settings.seed
        )
        self.pass_guard = PassGuard(self.parallel, defines(task, "gather_features"))
        self.ema = Average(self.parameters, self.parallel.buffers, self.cfg.ema)
        optimizers = self.optimizers.all
        self.schedule: Schedule
        if make.scheduler:
            self.schedule = TorchSchedule(
                make.scheduler, optimizers, settings.objective, self.max_steps
            )
        else:
            self.schedule = ShapedSchedule(settings.schedule, optimizers, self.done, self.max_steps)

    def restore(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        """Loads all of a checkpoint but the model's weights, which `build_model` has loaded."""
        parts = "optimizer", "more_optimizers", "requires_grad", "schedulers", "scaler", "ema"
        state = checkpoint.read_together(
            *parts, parameters=self.parameters.named, device=self.device, in_shards=self.in_shards
        )
        self.parameters.load_state_dict(state.get("requires_grad", {}))
        self.optimizers.load_state_dict(state)
        schedulers = state.get("schedulers", [])
        if self.fork:
            self.fork.adjust(
                self.optimizers.all, self.built_options, self.schedule, schedulers, self.max_steps
            )
        else:
            self.schedule.load_state_dict(schedulers, saved["max_steps"])
        self.scaler.load_state_dict(state["scaler"])
        self.ema.load_state_dict(state["ema"])

    def state_dict(self, **loop: Any) -> dict[str, Any]:
        """All that a checkpoint holds, with the loop's own state. The guards check it first."""
        self.hook_guard.check(self.done)
        model = self.model_state.state_dict()
        optimizers = self.optimizers.state_dict()
        require_same_terms({loss.phase.name: loss.terms for loss in self.losses})
        if self.settings.guards.weights:
            require_same_state(self.model_state.shared_part(model), optimizers)
        loop |= {
            "step": self.done,
            "max_steps": self.max_steps,
            **self.data_identity,
            "positions": self.position and dist.all_gather(self.position),
            "eval_modules": modules_in_eval_mode(self.model),
            "frozen_groups_last": self.optimizers.frozen_last,
            "built_options": self.built_options,
            "task": self.task.state_dict(),
        }
        return {
            "loop": loop,
            **model,
            **optimizers,
            "requires_grad": self.parameters.state_dict(),
            "schedulers": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict(),
            "ema": self.ema.state_dict(),
            "averaged": self.optimizers.averaged_weights(),
        }

    def audit(self) -> None:
        """Finds early what would stop the first save, which may be hours away."""
        encode(self.state_dict(), is_sharded)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Inside, the model has its averaged weights, if anything keeps an average."""
        with self.optimizers.eval_mode(), self.ema.applied():
            yield

    @contextmanager
    def model_to_evaluate(self) -> Iterator[nn.Module]:
        """The model in eval mode, with its evaluation weights. Under FSDP it is a copy."""
        with self.evaluation_weights(), ExitStack() as contexts:
            model = self.model
            if self.in_shards:
                sharded: Any = self.parallel
                copy = sharded.copy_to_evaluate(in_shards=self.settings.eval.strategy != "ddp")
                model, self.evaluator.gatherer = contexts.enter_context(copy)
            with eval_mode(model):
                yield model
        self.evaluator.gatherer = None
