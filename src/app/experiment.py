"""The Hydra application behind train.py and evaluate.py."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.muster_launcher import MusterLauncher
from muster.app import config, globs, sources
from muster.app.hydra_private import parse_command_line
from muster.app.mine import use_own_folders
from muster.app.multirun import Multirun
from muster.dist import DistError
from muster.errors import InputError
from muster.launch import launch_one
from muster.launch.job import BAD_INPUT, FAILED
from muster.runs.credentials import scrub


class Experiment:
    """One command: a job, or a sweep of them."""

    def __init__(self, command: str) -> None:
        self.command = command
        self.multirun: Multirun | None = None

    def main(self) -> int:
        """Composes conf/ with the command line, and runs the job or the sweep."""
        Plugins.instance().register(MusterLauncher)  # Hydra misses it in an editable install.
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Errors then come here, with their tracebacks whole.
        status = FAILED
        try:
            with exit_on_bad_input():
                self.read_command_line()
                hydra.main("pkg://muster.conf", self.command, version_base="1.3")(self)()
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
        except ValueError:
            if not self.multirun or not self.multirun.has_no_objective():
                raise
            print("Error: no job has a value of objective.metric for the sweeper.", file=sys.stderr)
        finally:
            if self.multirun:
                status = self.multirun.close(status)
        return status

    def read_command_line(self) -> None:
        """Does what must come before Hydra reads `sys.argv`."""
        args = parse_command_line()
        for folder in reversed(use_own_folders(args.config_dir)):
            if (resolvers := folder / "resolvers.py").is_file():
                runpy.run_path(str(resolvers))
        expanded = {line: globs.expand(line) for line in args.overrides}
        if any(line != choices for line, choices in expanded.items()):
            words = [expanded.get(word, word) for word in sys.argv[1:]]
            if not args.multirun:
                words = [re.sub(r"^hydra\.run\.dir=", "hydra.sweep.dir=", word) for word in words]
                words.insert(0, "--multirun")
            sys.argv[1:] = words
        config.offer_stored_config(self.command, expanded.values())

    def __call__(self, cfg: DictConfig) -> float | None:
        """Hydra's task function. Under Muster's own launcher, a sweep's jobs do not come here."""
        own: Any = HydraConfig.get()
        folder = own.callbacks.folder.path if own.mode == RunMode.RUN else own.runtime.output_dir
        with exit_on_bad_input():
            job = config.make_job(self.command, cfg, own, folder)
            if job.halving:
                raise InputError(
                    "halving compares the jobs of a sweep, under Muster's own launcher. Add -m and "
                    "the values to try, or set halving.first_steps=null."
                )
            if status := launch_one(job):
                sys.exit(status)
        return job.objective()

    def begin_sweep(self, master: DictConfig, loader: Any) -> Multirun:
        """Called by Muster's launcher plugin, before the sweeper proposes any job."""
        self.multirun = Multirun(self.command, master, loader)
        self.multirun.open()
        return self.multirun


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Ends the command with one message if the input is bad."""
    try:
        yield
    except Exception as error:
        if is_config_error(error):
            message = explain(error)
        elif isinstance(error, InputError | DistError):
            message = str(error)
        else:
            raise
        print(f"Error: {scrub(message)}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def is_config_error(error: Exception) -> bool:
    """Whether Hydra or OmegaConf raised it over a config file or an override."""
    if isinstance(error, HydraException | OmegaConfBaseException):
        return True
    # Hydra lets a bare ValueError out of composing, for `logger=null` for one.
    calls = [call.name for call in traceback.extract_tb(error.__traceback__)]
    return "load_configuration" in calls


def explain(error: Exception) -> str:
    """A config error as one message, with the remedy where it is known."""
    cause = error.__cause__ if isinstance(error, HydraException) else error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        text = config.explain(cause)
        if text.startswith("There is no config key dist."):
            text += " dist=local and dist=slurm bring their own; +dist.NAME=VALUE goes to sbatch."
        return text
    text = str(error).partition("\nConfig search path:")[0].strip()
    if isinstance(error, UnicodeDecodeError):
        text = f"A config file is not UTF-8 ({text}). Save it as UTF-8."
    misplaced = r"In '([^']+)': Could not override '[\w/]+@(task|experiment|debug)\."
    if found := re.search(misplaced, text):
        text = sources.no_header(found[1])
    if "Got NoneType" in text:
        text += ". To drop a group, write ~GROUP."
    if isinstance(error, OverrideParseException):
        text += """\nPut a value with spaces or symbols in two pairs of quotes: 'key="a b"'."""
    return text
