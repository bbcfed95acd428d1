"""Gives each rank what Hydra gives a task function: `HydraConfig.get()` and `hydra.job.env_set`."""

import os
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from muster.app.config import RUN_FOLDER, as_text
from muster.launch import Job
from muster.runs.credentials import reveal


def restore(job: Job) -> None:
    """Called on each rank once the job's folder is known, before the task is imported."""
    for name, value in reveal(job.env).items():
        os.environ[name] = value.replace(RUN_FOLDER, job.folder)
    hydra: Any = OmegaConf.structured(HydraConf)
    with open_dict(hydra):  # Config groups add keys that the schema lacks.
        hydra.merge_with(job.hydra)
    hydra.run.dir = as_text(job.folder)
    hydra.runtime.output_dir = as_text(job.folder)
    if job.in_sweep:
        hydra.sweep.dir, hydra.sweep.subdir = map(as_text, os.path.split(job.folder))
    # Hydra's own keys may refer to the job's.
    HydraConfig.instance().set_config(DictConfig(as_text(job.config) | {"hydra": hydra}))
