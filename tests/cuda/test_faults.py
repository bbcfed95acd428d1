"""Faults of a GPU, which are retried, and of a kernel, which are not."""

import socket

import pytest
from cuda import null_gpus as gpus
from cuda.test_budgets import WORDS

import support
from support import result

DIGITS = "task=digits train.max_steps=12 train.checkpoint_every=2 eval.limit=4"


def failing(tmp_path, code):
    return {"NULL_FAIL_AFTER": 400, "NULL_FAIL_ONCE": tmp_path / "failed", "NULL_FAIL_WITH": code}


@pytest.mark.parametrize(("ranks", "code"), [(2, 214), (1, 719), (2, 999)])
def test_a_fault_of_the_hardware_is_named_and_retried(tmp_path, ranks, code):
    keys = f"{DIGITS} dist=local dist.nproc={ranks} dist.retries=1"
    gpus.train(tmp_path / "run", ranks, keys, **failing(tmp_path, code)).ok()
    _, again = result(tmp_path / "run")["starts"]
    events = [event for own in gpus.events(tmp_path / "run").values() for event in own]
    (gpu,) = {event.gpu for event in events if event.kind == "fault"}
    assert f"GPU {gpu} on {socket.gethostname()}" in again["cause"]


@pytest.mark.parametrize(("ranks", "code"), [(2, 700), (1, 710)])
def test_a_kernels_bug_is_not_retried(tmp_path, ranks, code):
    keys = f"{DIGITS} dist=local dist.nproc={ranks} dist.retries=1"
    assert gpus.train(tmp_path / "run", ranks, keys, **failing(tmp_path, code)).wait().code == 1
    assert len(result(tmp_path / "run")["starts"]) == 1
    assert "hardware" not in result(tmp_path / "run")["cause"]


def test_a_job_goes_on_without_a_node_whose_gpu_stays_broken(tmp_path, cluster):
    env = gpus.environment(tmp_path / "run", NULL_BROKEN_NODE="127.0.0.3", **failing(tmp_path, 214))
    keys = "dist=slurm dist.nodes=2 dist.min_nodes=1 dist.gpus=1 task._target_=subjects.AnyDigits"
    support.train(tmp_path / "run", *f"{DIGITS} {keys} dist.retries=0".split(), env=env).ok()
    first, second = result(tmp_path / "run")["starts"]
    assert (first["world_size"], second["world_size"]) == (2, 1)
    assert "Lost node 127.0.0.3" in second["cause"] and "ECC" in second["cause"]


def test_exact_mode_names_an_operation_that_cannot_repeat(tmp_path):
    run = gpus.train(tmp_path / "run", 1, f"{WORDS} +task.kind=resizing train.exact=true")
    run.fails("upsample_bicubic2d_backward", "train.exact=false")


def test_a_library_that_starts_cuda_is_left_to_each_rank(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "eager.py").write_text("import torch\ntorch.zeros(1, device='cuda')\n")
    (tmp_path / "user.py").write_text("import eager\nfrom subjects import AnyDigits\n")
    env = gpus.environment(tmp_path / "sweep", PYTHONPATH=f"{tmp_path}/lib:{gpus.PATH}")
    keys = "-m", "seed=0,1", "task._target_=user.AnyDigits", "train.max_steps=1", "eval.limit=1"
    sweep = support.train(tmp_path / "sweep", *keys, env=env, cwd=tmp_path)
    sweep.ok()
    assert sweep.pid not in gpus.events(tmp_path / "sweep")
