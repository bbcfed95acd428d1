"""One rank of one trial, in a process that ends with it."""

import pickle
import pkgutil
import socket
import sys
import sysconfig
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from muster import dist
from muster.app.jobs import makers, prepare, trainer_maker
from muster.app.makers import Maker
from muster.dist import DistError, Identity, signals
from muster.dist.monitor.rollcall import exit_now
from muster.engine import Trainer
from muster.engine.config import EvalSettings, TrainSettings
from muster.engine.evaluate import evaluate
from muster.engine.guards.finite import NotFinite
from muster.engine.task import defines
from muster.errors import InputError
from muster.runs.files import replacing
from muster.runs.loggers import Loggers

from .overlap import find_overlap
from .recording import Finished, Lanes, Recorder, WatchedTask
from .splitting import KeepingTask, SplittingTrainer
from .trial import Failure, Trace, Trial

FRAMES_SHOWN = 4


def run(trial: Trial, me: Identity, listener: socket.socket | None, file: Path) -> NoReturn:
    """Does the trial, and leaves its trace in `file`. Every rank must call it."""
    signals.die_with_parent()
    signals.catch()
    trace = Trace()
    preloaded = set(sys.modules)
    job = trial.job
    try:
        sys.path[:0] = job.paths
        if job.setup:
            pkgutil.resolve_name(job.setup)(job)
        dist.join(me, "gloo", job.dist.timeout, False, listener, device="cpu")
        dist.on_failure(partial(_note_end_of_job, file))
        with suppress(Finished, signals.Interrupted):
            work(trial, trace)
        dist.barrier()
    except (Exception, SystemExit) as error:
        trace.failure = describe(error)
        _write(trace, file)  # The report may end this process.
        trace.failure.follows_another = not dist.report(error, plain=True)
        _write(trace, file)
        exit_now(1)
    trace.libraries = [name for name in installed_modules() if name not in preloaded]
    _write(trace, file)
    dist.leave()
    exit_now(0)


def work(trial: Trial, trace: Trace) -> None:
    """What train.py or evaluate.py would do, with the task watched."""
    run = trial.job.run
    run.path.mkdir(parents=True, exist_ok=True)
    device = torch.device("cpu")
    if trial.job.config["threads"] == "auto":  # Trials on one rank and two must round alike.
        trial.job.config["threads"] = 1
    watched: Any
    if trial.kind == "evaluate":
        config, eval_settings, task = prepare(EvalSettings, trial.job.config, run)
        watched = WatchedTask(task, trace)
        watched.step = config["train"]["max_steps"]  # to compare with training's last evaluation
        evaluate(watched, Maker("model", config["model"]), eval_settings, run, device)
        return

    config, settings, task = prepare(TrainSettings, trial.job.config, run)
    trace.trains = defines(task, "train_data")
    if not trace.trains:
        return
    if trial.kind == "overlap":
        trace.verdict = find_overlap(task, settings.seed)
        return
    if dist.is_main_process():
        run.write_config(config)
    make = makers(config, settings, partial(Loggers, {}, run.path, config))
    if trial.as_two_ranks or trial.kind == "splitting":
        make.strategy = Lanes
    if trial.kind == "splitting":
        watched = KeepingTask(task, trace)
        trainer: Trainer = SplittingTrainer(watched, make, settings, run, device)
    else:
        watched = WatchedTask(task, trace)
        trainer = trainer_maker(config)(watched, make, settings, run, device)
    # A schedule that follows the metrics is meant to let evaluations change training.
    trainer.schedule.metric = None
    trainer.divides_late = False  # The recorder reads the gradient.
    recorder = Recorder(trial, watched, trainer.strategy, trainer.done)
    trace.streams = bool(trainer.batches.shards)
    trainer.observers.insert(0, recorder)
    trainer.train()
    if dist.is_main_process():
        run.update(status="completed")


def describe(error: BaseException) -> Failure:
    """A refusal as its message, and any other error with the end of its traceback."""
    calls = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    in_scoring = "score" in calls
    if not isinstance(error, InputError | DistError):
        lines = traceback.format_exception(error, limit=-FRAMES_SHOWN, chain=False)
        return Failure("".join(lines[1:]).rstrip(), in_scoring=in_scoring)
    is_late = bool(calls & {"train_step", "require_repeatable"})
    from_guard = "guards." in str(error) or isinstance(error, NotFinite) or is_late
    return Failure(str(error), not from_guard, in_scoring)


def installed_modules() -> list[str]:
    """The imported modules that are not the user's own."""
    folder = sysconfig.get_path("purelib")
    # Asking a lazy module for an attribute might import more.
    members = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    return [name for name, own in members.items() if str(own.get("__file__")).startswith(folder)]


def _note_end_of_job(file: Path, cause: str) -> None:
    if not file.exists():
        _write(Trace(failure=Failure(cause, follows_another=True)), file)


def _write(trace: Trace, file: Path) -> None:
    with replacing(file) as draft:
        draft.write_bytes(pickle.dumps(trace))
