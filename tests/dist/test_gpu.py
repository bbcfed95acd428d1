"""One rank a GPU, on up to two of them."""

import pickle
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.distributed as td
from dist.faults import assert_survivors_fail, named, strike

from dist import bodies
from muster import compat, dist

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")]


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
    bodies.run(min(GPUS, 2), use_the_gpu)


def use_compat():
    compat.init_distributed_mode(args := Namespace())
    assert (args.dist_backend, args.gpu) == ("nccl", args.rank)
    assert compat.reduce_dict({"a": torch.ones(2).cuda()})["a"].device.index == args.gpu


def test_compat_keeps_tensors_on_their_gpu():
    bodies.run(min(GPUS, 2), use_compat)


def only_join():
    dist.init()


def test_more_ranks_than_gpus_are_refused():
    for rank in bodies.start(GPUS + 1, only_join):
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
    ranks = bodies.start(min(GPUS, 2), fail_in_nccl, "raise", tmp_path / "stamp")
    assert_survivors_fail(ranks, None, tmp_path / "stamp", 10, "ZeroDivisionError")
    record = pickle.loads((tmp_path / "flight_rank_0").read_bytes())
    assert record["entries"][-1]["profiling_name"] == "nccl:all_reduce"


@pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize(("fault", "seconds"), [("kill", 10), ("stick", 40), ("freeze", 40)])
def test_a_rank_that_nccl_waits_for_is_named(tmp_path, fault, seconds):
    ranks = bodies.start(2, fail_in_nccl, fault, tmp_path / "stamp")
    assert_survivors_fail(ranks, 1, tmp_path / "stamp", seconds, named(1, ranks[1]))
