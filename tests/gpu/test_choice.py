"""Which device a job gets, and what it says when it cannot have the one that it wants."""

import json
import os

import inprocess
import pytest
import torch
from gpu import cards, loops
from gpu.cards import CPU

import support
from dist import bodies
from muster import dist
from muster.dist.devices import granted_gpus
from muster.errors import InputError
from support import TASKS, result

SIMULATED = cards.Machine("sim")
TOY = "task=toy", "train.max_steps=2"


def train(machine, folder, *overrides, **env):
    return machine.command(*support.train_command(folder, *TOY, *overrides), **env)


@pytest.mark.parametrize(
    ("environ", "grant"),
    [
        ({}, None),
        ({"SLURM_GPUS_ON_NODE": "0"}, None),
        ({"SLURM_GPUS_ON_NODE": "4"}, "SLURM_GPUS_ON_NODE=4"),
        ({"SLURM_JOB_GPUS": "0"}, "SLURM_JOB_GPUS=0"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "CUDA_VISIBLE_DEVICES=0"),
        ({"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": ""}, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None),
    ],
)
def test_what_counts_as_a_grant_of_gpus(environ, grant):
    assert granted_gpus(environ) == grant


def test_a_granted_gpu_that_torch_cannot_find_is_an_error_whose_remedy_works(tmp_path):
    absent = {"CUDA_VISIBLE_DEVICES": "99"}
    train(CPU, tmp_path, **absent).fails("was given GPUs", "CUDA 12", "dist.device=cpu")
    done = train(CPU, tmp_path, "dist.device=cpu", **absent).ok()
    assert "(cpu, gloo)" in done.stdout.partition("\n")[0]
    assert (result(tmp_path)["devices"], result(tmp_path)["backend"]) == (["cpu"], "gloo")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("dist.device=cuda", "asks for cuda"),
        ("dist.device=tpu", "no such type of device"),
        ("+dist.gpus=1", "dist.gpus=1 asks for GPUs"),
    ],
)
def test_a_device_that_is_not_here_is_refused(tmp_path, override, words):
    train(CPU, tmp_path, override).fails(words, "dist.device=cpu")


def join_with_a_broken_driver():
    from gpu import simulated

    def refuse(*args, **kwargs):
        raise RuntimeError("The driver on your system is too old.\nMore advice follows.")

    if os.environ["RANK"] == "1":
        simulated.register("aten", "add.Tensor", lambda op: refuse)
    dist.init()


def test_one_rank_whose_driver_does_not_work_ends_all():
    for rank in SIMULATED.start(2, *bodies.command(join_with_a_broken_driver)):
        assert rank.wait().code, rank.output
        assert "cannot use sim:0" in rank.stderr and "too old" in rank.stderr, rank.output


def join_on_different_devices():
    dist.init(device="cpu" if os.environ["RANK"] == "1" else "auto")
    dist.barrier()


def test_ranks_that_chose_different_devices_say_so():
    for rank in SIMULATED.start(2, *bodies.command(join_on_different_devices)):
        assert rank.wait().code, rank.output
        assert "would run on cpu with gloo, but rank 0 on sim" in rank.stderr, rank.output


@pytest.mark.slow
def test_a_run_of_the_device_does_not_move_to_the_cpu_unasked(tmp_path):
    train(SIMULATED, tmp_path).ok()
    train(CPU, tmp_path, "train.max_steps=3").fails("asks for sim", "dist.device=cpu")
    assert result(tmp_path)["status"] == "completed"
    train(CPU, tmp_path, "train.max_steps=3", "dist.device=cpu").ok()
    starts = json.loads((tmp_path / "provenance.json").read_text())["starts"]
    assert [start["hardware"][0]["type"] for start in starts] == ["sim", "cpu"]


def test_a_device_without_float64_trains_saves_and_evaluates(tmp_path):
    options = f"{loops.BUSY} train.max_steps=3 train.max_bad_steps=1"
    cards.ok(SIMULATED.train(tmp_path, 1, options, SIM_WITHOUT_FLOAT64=1))
    SIMULATED.assert_ran(tmp_path)


def misuse_the_device():
    from muster.engine.parts.seeds import seed_all

    device = torch.device("sim", 0)
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device=device) + torch.ones(2)

    def draw(**where):
        seed_all(0, **where)
        return torch.nn.functional.dropout(torch.ones(99, device=device)).tolist()

    assert draw() != draw()  # The host's seed does not reach it.
    assert draw(device=device) == draw(device=device)


def test_the_simulated_device_shows_a_misplaced_tensor_and_a_missing_seed():
    SIMULATED.command(*bodies.command(misuse_the_device)).ok()


@pytest.fixture
def switches(monkeypatch):
    """Puts torch's switches back afterwards."""
    monkeypatch.syspath_prepend(TASKS)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    yield
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = False


def train_here(folder, *overrides):
    sections = {"task": {"_target_": "toy.Toy"}, "model": {"_target_": "toy.Net"}}
    sections["optim"] = {"_target_": "torch.optim.SGD"}
    inprocess.train(folder, inprocess.configure("train.max_steps=1", *overrides, **sections))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("tf32=null", (False, True, False)),
        ("tf32=true", (True, True, False)),
        ("tf32=false", (False, False, False)),
        ("cudnn_benchmark=true", (False, True, True)),
    ],
)
def test_the_keys_set_torchs_switches(tmp_path, switches, override, expected):
    train_here(tmp_path, override)
    cudnn = torch.backends.cudnn
    assert (torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark) == expected


def test_exact_mode_refuses_kernels_that_are_picked_by_the_clock(tmp_path, switches):
    with pytest.raises(InputError, match="cannot hold with cudnn_benchmark"):
        train_here(tmp_path, "cudnn_benchmark=true", "train.exact=true")


@pytest.mark.parametrize("asked", [False, True])
def test_transformers_takes_kernels_from_the_hub_only_if_asked(
    tmp_path, switches, monkeypatch, asked
):
    from transformers.integrations import hub_kernels

    if asked:
        monkeypatch.setenv("USE_HUB_KERNELS", "1")
    train_here(tmp_path)
    assert hub_kernels._kernels_enabled() == asked
