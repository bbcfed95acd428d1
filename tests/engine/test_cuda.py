"""The engine's CUDA branches. `make test-gpu` runs them; without a GPU they skip."""

import os

import pytest
import torch
from engine.toys import ROUGH, assert_close, assert_identical, column, kill_and_continue, train

GPUS = min(torch.cuda.device_count(), 2)
ON_GPU = {"cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs CUDA")]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ("train.workers=2", 1e-4),
        ("train.compile=true", 1e-3),
        ("train.precision=bf16", 0.02),
        ("train.precision=fp16", 0.02),
        pytest.param("train.strategy=fsdp", 1e-4, marks=two_gpus),
    ],
)
def test_it_learns_what_the_cpu_does_across_a_kill(tmp_path, unbroken, options, tolerance):
    start = f"train.init_from={unbroken(1)}", "optim=sgd", "train.micro_batch_size=5"
    kill_and_continue(tmp_path, GPUS, *start, options, call=10, **ON_GPU)
    assert_close(tmp_path, unbroken(1, *start), tolerance)


def test_exact_mode_gives_the_same_bits_after_a_kill_and_on_more_gpus(tmp_path):
    options = *ROUGH, "train.exact=true", "train.ema=0.5", "model.transposed=true"
    train(tmp_path / "whole", 1, *options, **ON_GPU).ok()
    kill_and_continue(tmp_path / "run", 1, *options, then=GPUS, call=30, **ON_GPU)
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_host_does_not_wait_between_logged_steps(tmp_path, precision):
    options = "task._target_=toy.ForbidsSyncs", "model.rough=true", f"train.precision={precision}"
    options += "train.log_every=14", "train.eval_every=null", "train.checkpoint_every=null"
    train(tmp_path, GPUS, *options, "train.clip_grad=1", "train.ema=0.9", **ON_GPU).ok()
    assert column(tmp_path, "step") == [14]


def test_a_wait_would_be_noticed(tmp_path):
    process = train(tmp_path, 1, "task._target_=toy.ForbidsSyncs", **ON_GPU).wait()
    assert "synchronizing CUDA operation" in process.stderr
