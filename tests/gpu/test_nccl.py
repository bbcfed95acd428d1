"""muster.dist with NCCL, and the faults that NCCL itself does not report."""

import pickle
from argparse import Namespace
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as td
from dist.faults import assert_survivors_fail, named, strike
from gpu import cards

import support
from dist import bodies
from muster import compat, dist

pytestmark = pytest.mark.gpu
GPUS = len(cards.NAMES)
ON_GPUS = {"place": cards.place, "cold": True}


def use_the_gpu():
    for _ in range(2):
        with dist.init() as me:
            assert (
                td.get_backend() == "nccl" and dist.get_default_group().bound_device_id == me.device
            )
            assert me.device.index == me.local_rank == torch.cuda.current_device()
            td.all_reduce(ranks := torch.ones(100_000, device=me.device))
            assert dist.reduce_dict({"ranks": ranks[0]}) == {"ranks": me.world_size}

            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            for result in dist.collect_results([{"x": ranks}], me.world_size) or []:
                assert result["x"].is_cpu and result["x"].eq(me.world_size).all()
            assert torch.cuda.max_memory_allocated() == before


def test_nccl_is_chosen_and_objects_stay_off_the_gpu():
    bodies.run(2, use_the_gpu, **ON_GPUS)


def use_compat():
    compat.init_distributed_mode(args := Namespace())
    assert (args.dist_backend, args.gpu) == ("nccl", torch.cuda.current_device())
    assert compat.reduce_dict({"a": torch.ones(2).cuda()})["a"].device.index == args.gpu


def test_compat_keeps_tensors_on_their_gpu():
    bodies.run(2, use_compat, **ON_GPUS)


def only_join():
    dist.init()


def test_more_ranks_than_gpus_are_refused():
    for rank in bodies.start(GPUS + 1, only_join, env=cards.ALL, cold=True):
        assert rank.wait().code == 1 and f"shows {GPUS} GPU(s)" in rank.stderr


def fail_in_nccl(fault, stamp):
    with dist.init(timeout=30) as me:
        dist.keep_flight_record(Path(stamp).parent)
        td.all_reduce(tensor := torch.ones(5, device=me.device))
        tensor.tolist()
        dist.barrier()
        if me.rank == me.world_size - 1:
            strike(fault, stamp)
        with dist.waiting("all_reduce"):
            td.all_reduce(tensor)
            tensor.tolist()


def test_a_failure_leaves_a_flight_record(tmp_path):
    ranks = bodies.start(2, fail_in_nccl, "raise", tmp_path / "stamp", **ON_GPUS)
    assert_survivors_fail(ranks, None, tmp_path / "stamp", 10, "ZeroDivisionError")
    record = pickle.loads((tmp_path / "flight_rank_0").read_bytes())
    assert record["entries"][-1]["profiling_name"] == "nccl:all_reduce"


@pytest.mark.parametrize(("fault", "seconds"), [("kill", 10), ("stick", 40), ("freeze", 40)])
def test_a_rank_that_nccl_waits_for_is_named(tmp_path, fault, seconds):
    ranks = bodies.start(2, fail_in_nccl, fault, tmp_path / "stamp", **ON_GPUS)
    assert_survivors_fail(ranks, 1, tmp_path / "stamp", seconds, named(1, ranks[1]))


@pytest.mark.parametrize(
    ("fault", "victim", "strategy", "seconds", "words"),
    [
        ("kill", 0, "ddp", 10, "died"),
        ("raise", 1, "fsdp", 10, "ZeroDivisionError"),
        ("stick", 1, "ddp", 40, "in strike"),
        ("stick", 0, "fsdp", 40, "in strike"),
        ("freeze", 0, "ddp", 40, "frozen"),
    ],
)
def test_a_fault_in_training_is_named(tmp_path, fault, victim, strategy, seconds, words):
    task = "task=probe", "task._target_=dist.faults.Faulty", f"task.file={tmp_path}/stamp"
    task += f"task.fault={fault}", f"task.fault_rank={victim}", "train.micro_batch_size=4"
    task += "train.exact=false", f"train.strategy={strategy}", "dist.timeout=30"
    ranks = cards.train(tmp_path / "run", 2, *task, **bodies.ENV)
    who = named(victim, ranks[victim])
    assert_survivors_fail(ranks, victim, tmp_path / "stamp", seconds, who, words)


def test_a_run_on_one_machine_listens_on_loopback_only(tmp_path):
    ranks = cards.train(tmp_path, 2, "task=probe", "task.pause=0.2")
    support.wait_until(lambda: support.lines(tmp_path / "metrics.jsonl") or ranks[0].code)
    sockets = [one for rank in ranks for one in psutil.Process(rank.pid).net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
