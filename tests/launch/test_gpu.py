"""Forked ranks can use CUDA, which they cannot if their parent has touched it."""

import pytest
import torch

from support import result, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA"),
]
GPUS = torch.cuda.device_count()


def test_local_takes_every_gpu(tmp_path):
    train(tmp_path, "dist=local", "dist.backend=nccl", cold=True).ok()
    assert result(tmp_path)["world_size"] == GPUS
    assert result(tmp_path)["metrics"]["accuracy"] >= 0.97


def test_a_sweep_runs_a_job_on_each_gpu(tmp_path):
    jobs = "-m", f"seed=range({GPUS + 1})", "train.max_steps=20"
    train(
        tmp_path, *jobs, "dist=local", "dist.backend=nccl", f"dist.parallel={GPUS}", cold=True
    ).ok()
    assert {result(tmp_path / str(job))["world_size"] for job in range(GPUS + 1)} == {1}


def test_more_ranks_than_gpus(tmp_path):
    train(tmp_path, "dist=local", f"dist.nproc={GPUS + 1}", cold=True).fails(f"{GPUS} GPU")
