"""The Hydra application behind train.py and evaluate.py."""

import os
import sys
from typing import Any

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.muster_launcher import MusterLauncher
from muster import config
from muster.engine import InputError
from muster.launch import launch_one
from muster.launch.job import FAILED
from muster.multirun import Multirun


class Experiment:
    def __init__(self, command: str) -> None:
        self.command = command
        self.multirun: Multirun | None = None

    def main(self) -> int:
        """Composes conf/ with the command line, and runs the job or the sweep."""
        Plugins.instance().register(MusterLauncher)  # Hydra misses it in an editable install.
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Errors then come here, with their tracebacks whole.
        status = FAILED
        try:
            config.offer_stored_config(self.command, get_args_parser().parse_args().overrides)
            hydra.main("pkg://muster.conf", self.command, version_base="1.3")(self)()
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise InputError(explain(error)) from None
        finally:
            if self.multirun:
                status = self.multirun.close(status)
        return status

    def __call__(self, cfg: DictConfig) -> float:
        """Hydra's task function: one job, unless Muster's own launcher runs a sweep."""
        own = HydraConfig.get()
        single = own.mode == RunMode.RUN
        folder = own.callbacks.folder.path if single else own.runtime.output_dir
        job = config.make_job(self.command, cfg, own, folder)
        if status := launch_one(job):
            sys.exit(status)
        return job.objective()

    def begin_sweep(self, master: DictConfig, loader: Any) -> Multirun:
        self.multirun = Multirun(self.command, master, loader)
        self.multirun.open()
        return self.multirun


def explain(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, HydraException) else error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        text = config.explain(cause)
        if str(cause.full_key).startswith("dist.") and "no config key" in text:
            text += " dist=local and dist=slurm bring their own; +dist.NAME=VALUE goes to sbatch."
        return text
    text = str(error).partition("\nConfig search path:")[0].strip()
    if type(error).__name__ == "OverrideParseException":
        text += """\nPut a value with spaces or symbols in two pairs of quotes: 'key="a b"'."""
    return text
