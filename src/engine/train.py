"""The training loop. There are no callbacks: if you need more, edit it."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from muster import dist
from muster.dist.signals import Interrupted
from muster.runs.folder import RunFolder
from muster.runs.loggers import Loggers

from . import checkpoints
from .checkpoints import Checkpoint, Checkpointer, NotFinite
from .config import TrainConfig, TrainSettings
from .ddp import DataParallel
from .evaluate import Evaluator
from .history import History, Row
from .learner import Learner
from .loading import load, seed_all
from .meters import count_parameters
from .model import build_model, freeze, recompute_activations
from .progress import Progress, Pulse, Stopwatch, describe
from .sampler import Sampler, Share
from .schedules import rate_factor
from .strategy import Strategy
from .streams import Stream, as_shards
from .task import Metrics, Task
from .weights import load_into, read_weights, save_weights, split_state

log = logging.getLogger(__name__)


def due(step: int, every: int | None) -> bool:
    return bool(every) and step % (every or 1) == 0


def pick_strategy(cfg: TrainConfig) -> type[Strategy]:
    if cfg.exact:
        from .exact import Exact

        return Exact
    if cfg.strategy == "fsdp" and dist.is_distributed():
        from .fsdp import Sharded

        return Sharded
    return DataParallel


class Trainer:
    def __init__(
        self,
        task: Task,
        make_model: Callable[..., nn.Module],
        make_optimizer: Callable[..., Optimizer],
        make_loggers: Callable[[int], Loggers],
        settings: TrainSettings,
        run: RunFolder,
        device: torch.device,
    ) -> None:
        self.task, self.settings, self.run, self.device = task, settings, run, device
        self.cfg = cfg = settings.train
        self.watch = Stopwatch()
        saved, state = self.find_checkpoint()
        if saved:
            task.load_state_dict(state["task"])
        self.step: int = state.get("step", 0)
        self.position: Any = None
        # A step is saved before it is evaluated, so a checkpoint carries the row that is still due.
        self.row: Row | None = state.get("row")
        self.evaluating: bool = state.get("evaluating", False)

        seed_all(settings.seed, "data")
        data = task.train_data()
        shards = as_shards(data)
        dist.require_same(
            "dataset length", {"training set": len(shards.shards if shards else data)}
        )
        task.check(data)
        self.evaluator = Evaluator(task, settings, run, device)
        self.evaluator.check()

        model = self.prepare_model(make_model, resuming=saved is not None)
        self.strategy = pick_strategy(cfg)(task, model, cfg, settings.seed, device, self.watch)
        self.learner = Learner(self.strategy, make_optimizer)
        if saved:
            self.learner.load_state_dict(self.strategy.read(saved))
        sampling = cfg, settings.seed, self.strategy.split
        self.source = (
            Stream(task, shards, *sampling, self.step, state.get("positions"))
            if shards
            else Sampler(task, data, *sampling)
        )
        self.max_steps = self.source.max_steps
        self.checkpointer = Checkpointer(
            run, cfg.keep_checkpoints, cfg.strategy == "fsdp", self.step
        )
        self.history = History(run, settings.objective, self.step, make_loggers)

        log.info(f"Training {count_parameters(model):,} parameters for {self.max_steps} steps")
        if saved:
            log.info(f"Continuing from step {self.step}")
            if state["max_steps"] != self.max_steps:
                log.info(
                    f"The schedule is stretched from {state['max_steps']} to {self.max_steps} steps from here on"
                )
        if dist.is_main_process():
            run.record_progress(self.step, self.max_steps)

    def find_checkpoint(self) -> tuple[Checkpoint | None, dict[str, Any]]:
        """Rank 0 decides. A run's own checkpoints come before those of `resume`."""
        saved, state = None, {}
        if dist.is_main_process():
            with dist.long_work("checking checkpoints"):
                source = RunFolder(self.settings.resume or self.run.path)
                if (
                    not checkpoints.published(self.run)
                    and source.path.resolve() != self.run.path.resolve()
                ):
                    checkpoints.adopt(source, self.run)
                if saved := checkpoints.newest(self.run):
                    state = saved.read(
                        "task", "step", "max_steps", "row", "evaluating", "positions"
                    )
        return dist.broadcast_object((saved, state))

    def prepare_model(self, make_model: Callable[..., nn.Module], resuming: bool) -> nn.Module:
        model = build_model(self.task, make_model, self.settings.seed, self.device).train()
        freeze(model, self.cfg.freeze)
        if self.cfg.init_from and not resuming:
            load_into(
                model, read_weights(self.cfg.init_from).tensors, self.cfg.init_from, strict=False
            )
        changing, frozen = split_state(model)
        if frozen and resuming:
            stored = read_weights(self.run.frozen_source()).tensors
            load_into(
                model, changing | {k: v for k, v in stored.items() if k in frozen}, self.run.frozen
            )
        elif frozen:
            save_weights(self.run.frozen, frozen, {})
        if self.cfg.activation_checkpointing:
            recompute_activations(self.task.blocks(model))
        return model

    def train(self) -> Metrics:
        """Raises `Interrupted`, with everything saved, if a rank gets a signal."""
        cfg, ok = self.cfg, False
        self.pulse = Pulse(self.run, self.watch, self.step)
        self.progress = Progress("train", "step", self.step, self.max_steps)
        steps = repeat(0, self.max_steps) if cfg.overfit else range(self.step, self.max_steps)
        try:
            with ExitStack() as stack:
                stack.callback(self.progress.close)
                stack.enter_context(torch.autograd.set_detect_anomaly(cfg.detect_anomaly))
                shares = stack.enter_context(
                    closing(load(self.source.fetch, steps, cfg.workers, self.device))
                )
                profiler = stack.enter_context(self.profiler()) if cfg.profile else None
                try:
                    self.loop(shares, profiler)
                except Interrupted as interrupted:
                    self.wind_up()
                    log.info(f"Saved step {self.step}")
                    raise interrupted from None
            self.wind_up()
            with self.learner.averaged():
                save_weights(
                    self.run.weights, self.learner.model.state_dict(), self.task.state_dict()
                )
            if dist.is_main_process():
                self.run.frozen.unlink(missing_ok=True)
            ok = True
            return self.history.metrics
        finally:
            self.history.close(ok)

    def loop(self, shares: Iterator[Share], profiler: Any) -> None:
        cfg, losses = self.cfg, []
        self.watch.lap(None)
        if self.row and self.row["step"] > self.history.last_step:
            self.conclude_step()
        self.keep_best()
        while self.step < self.max_steps and not self.out_of_patience():
            dist.set_step(self.step, stepping=True)
            share = next(shares)
            self.position = share.position
            self.watch.lap("data")

            losses.append(self.strategy.backward(self.step, share.size, share.micro_batches))
            self.learner.update(
                self.step, rate_factor(self.settings.schedule, self.step, self.max_steps)
            )
            self.step += 1
            self.watch.lap("compute")
            if profiler:
                profiler.step()

            stop = self.pulse.beat(self.step)
            self.evaluating = self.step == self.max_steps or due(self.step, cfg.eval_every)
            logging_ = self.evaluating or due(self.step, cfg.log_every)
            saving = self.step == self.max_steps or due(self.step, cfg.checkpoint_every)
            self.row = None
            if logging_ or saving or stop:  # Only here does the host wait for the device.
                row = self.make_row(losses)
                self.row = row if logging_ else None
                losses.clear()
                self.checkpointer.check()
            dist.set_step(self.step)
            self.progress.show(self.step, self.row and {"loss": self.row["train/loss"]})
            if saving:
                self.save()
            if self.row and not (stop and self.evaluating):
                self.conclude_step()
            if stop:
                raise Interrupted(stop)

    def make_row(self, losses: list[Tensor]) -> Row:
        """The last step's losses, after a look at every step since the previous row."""
        values = torch.stack(losses).tolist()
        self.watch.lap("compute")
        for step, (loss, *_) in enumerate(values, self.step - len(values) + 1):
            if not math.isfinite(loss):
                raise NotFinite(f"The loss is not finite ({loss}) at step {step}")
        names = ["loss", *(self.strategy.terms or [])]
        row = {f"train/{name}": value for name, value in zip(names, values[-1], strict=False)}
        return {"step": self.step, **row, "train/lr": self.learner.optimizer.param_groups[0]["lr"]}

    def conclude_step(self) -> None:
        """Evaluates if that is due, and writes the step's row."""
        metrics: Metrics = {}
        if self.evaluating and self.evaluator.sets:
            with self.learner.averaged():
                metrics = self.evaluator.evaluate(self.strategy.whole_model())
            self.watch.lap("eval")
            self.history.check_objective(metrics)
            log.info(f"eval step {self.step}  {describe(metrics)}")
            if dist.is_main_process():
                self.run.update(step=self.step, metrics=metrics)
        self.history.add(
            (self.row or {}) | {f"eval/{key}": value for key, value in metrics.items()}
        )
        self.keep_best()
        self.watch.lap("save")

    def keep_best(self) -> None:
        if self.history.best and self.history.best[1] == self.step:
            self.save()
            self.checkpointer.mark_best(self.step)

    def out_of_patience(self) -> bool:
        if spent := self.history.evaluations_since_best >= (self.cfg.patience or math.inf):
            log.info(f"Stopping early: {self.settings.objective.metric} no longer improves")
        return spent

    def save(self) -> None:
        if self.checkpointer.saved_step != self.step:
            loop = {
                "step": self.step,
                "max_steps": self.max_steps,
                "row": self.row,
                "evaluating": self.evaluating,
                "positions": self.position and dist.all_gather(self.position),
            }
            self.checkpointer.save(self.step, loop | self.learner.state_dict())
            self.watch.lap("save")

    def wind_up(self) -> None:
        self.save()
        self.checkpointer.wait()
        self.watch.lap("save")
        self.pulse.report(self.step)

    def profiler(self) -> torch.profiler.profile:
        trace = self.run.path / "profile" / f"rank{dist.get_rank()}.json"
        trace.parent.mkdir(parents=True, exist_ok=True)
        return torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=2, warmup=2, active=5, repeat=1),
            on_trace_ready=lambda profile: profile.export_chrome_trace(str(trace)),
            record_shapes=True,
        )
