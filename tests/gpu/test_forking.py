"""Forked ranks can use CUDA, which they cannot if their parent has touched it."""

from functools import partial

import pytest
from gpu import cards

import support
from support import result

pytestmark = pytest.mark.gpu
GPUS = len(cards.NAMES)
train = partial(support.train, env=cards.ALL, cold=True)


def test_local_takes_every_gpu(tmp_path):
    train(tmp_path, "dist=local", "dist.backend=nccl").ok()
    assert result(tmp_path)["world_size"] == GPUS
    assert result(tmp_path)["metrics"]["accuracy"] >= 0.97


def test_a_sweep_runs_a_job_on_each_gpu(tmp_path):
    jobs = "-m", f"seed=range({GPUS + 1})", "train.max_steps=20"
    train(tmp_path, *jobs, "dist=local", "dist.backend=nccl", f"dist.parallel={GPUS}").ok()
    assert {result(tmp_path / str(job))["world_size"] for job in range(GPUS + 1)} == {1}


def test_more_ranks_than_gpus(tmp_path):
    train(tmp_path, "dist=local", f"dist.nproc={GPUS + 1}").fails(f"{GPUS} GPU")


def test_the_default_command_trains_on_the_gpu_and_profiles_its_kernels(tmp_path):
    assert "Warning" not in train(tmp_path / "run").ok().stderr
    assert result(tmp_path / "run")["metrics"]["accuracy"] >= 0.97
    train(tmp_path / "traced", "debug=profile").ok()
    assert '"cat": "kernel"' in (tmp_path / "traced/profile/rank0.json").read_text()
