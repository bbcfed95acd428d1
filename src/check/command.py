"""The command: reads train.py's arguments, runs the checks, and prints their verdicts."""

import signal
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from muster.app import config
from muster.app.experiment import Experiment, exit_on_bad_input
from muster.app.hydra_private import parse_command_line
from muster.errors import InputError
from muster.launch import Job
from muster.view.table import harmless

from .checks import Checks
from .interpreters import Interpreters
from .trial import Verdict

STEPS = 6
MOST_MICRO_BATCHES = 8  # in a step
LARGEST_EVAL_BATCH = 16  # so that two ranks share even a small set
WIDTH = 100
INDENT = " " * 9
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# The same in every trial, unless it is what the trial is about.
PLAIN_TRAINING = {
    "workers": 0,
    "precision": "fp32",
    "compile": False,
    "patience": None,
    "log_every": 1,
    "eval_every": None,
    "checkpoint_every": None,
    "overfit": False,
    "profile": False,
}


class Check(Experiment):
    """Composes the config as train.py does."""

    def __init__(self) -> None:
        super().__init__("train")

    def read_command_line(self) -> None:
        super().read_command_line()
        if parse_command_line().multirun:
            raise InputError("muster check tries one config. Leave out -m, and give one value.")

    def __call__(self, cfg: DictConfig) -> None:
        with exit_on_bad_input(), scratch_folder() as folder:
            job = make_job(cfg, folder)
            own_limit = shorten(job.config)
            with closing(Interpreters(folder)) as interpreters:
                holds = report(Checks(job, own_limit, interpreters, folder))
        sys.exit(0 if holds else 1)


def make_job(cfg: DictConfig, folder: Path) -> Job:
    """The user's job, with no loggers, and a batch of few micro-batches."""
    hydra: Any = HydraConfig.get()
    with open_dict(cfg):
        cfg.pop("logger", None)
    job = config.make_job("train", cfg, hydra, str(folder))
    train = job.config["train"]
    largest = MOST_MICRO_BATCHES * (train["micro_batch_size"] or train["batch_size"])
    if train["batch_size"] > largest:
        cfg.train.batch_size = largest  # Keys that refer to it must follow.
        job.config = config.to_container(cfg)
        config.check("train", job.config)
    return job


def shorten(values: dict[str, Any]) -> int | None:
    """Makes a config one of a few plain steps, in place. Returns its own `eval.limit`."""
    steps = max(min(values["train"]["max_steps"] or STEPS, STEPS), 2)
    values["resume"] = None
    values["fork"] = None
    values["guards"]["resume"] = False  # The check compares whole runs, and can say more.
    values["train"] |= PLAIN_TRAINING | {"max_steps": steps}
    evaluation = values["eval"]
    own_limit: int | None = evaluation["limit"]
    limit = max(2 * evaluation["batch_size"], 4)
    evaluation |= {"workers": 0, "precision": "fp32", "limit": min(limit, own_limit or limit)}
    evaluation["batch_size"] = min(evaluation["batch_size"], LARGEST_EVAL_BATCH)
    return own_limit


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that is removed at the end, even if a signal brings that end."""

    def leave(number: int, frame: object) -> None:
        for one in ENDING_SIGNALS:  # A second one must not break off the removal.
            signal.signal(one, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in ENDING_SIGNALS:
        signal.signal(number, leave)
    with tempfile.TemporaryDirectory(prefix="muster-check-") as folder:
        yield Path(folder)


def report(verdicts: Iterable[tuple[str, Verdict]]) -> bool:
    """Prints each verdict as it comes. Returns whether none is a failure."""
    failures = 0
    for name, verdict in verdicts:
        failures += verdict.outcome == "FAILED"
        print(f"{verdict.outcome:{len(INDENT)}}{name}")
        remedy = verdict.remedy and f"Remedy: {verdict.remedy}"
        for line in [*verdict.text.splitlines(), *remedy.splitlines()]:
            print(_fitted(harmless(line)))
        sys.stdout.flush()
    if failures:
        print(f"\n{failures} of the checks failed. docs/tasks.md explains them.")
    else:
        print("\nThe promises hold for this task, as far as these few steps show.")
    return not failures


def _fitted(line: str) -> str:
    """Indented, and on a terminal wrapped. In a file it stays whole, for grep."""
    if not sys.stdout.isatty():
        return INDENT + line
    return textwrap.fill(
        line, WIDTH, initial_indent=INDENT, subsequent_indent=INDENT, break_long_words=False
    )


def main(argv: list[str]) -> int:
    """`muster check`. Hydra reads the arguments from `sys.argv`."""
    return Check().main()
