"""Checks of how ranks come to their GPUs, and of the faults that NCCL itself does not report."""

import pickle
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as td
from gpu.cards import TO_TRAIN, check, ok

import support
from dist import bodies
from muster import compat, dist
from support import result

# What each rank runs


def use_the_device(kind):
    for _ in range(2):
        with dist.init() as me:
            assert (me.device.type, me.backend) == (kind, "nccl" if kind == "cuda" else "gloo")
            ranks = torch.ones(100_000, device=me.device)
            td.all_reduce(ranks)
            assert dist.reduce_dict({"ranks": ranks[0]}) == {"ranks": me.world_size}
            for collected in dist.collect_results([{"x": ranks}], me.world_size) or []:
                assert collected["x"].is_cpu and collected["x"].eq(me.world_size).all()
            if kind == "cuda":
                assert me.device.index == me.local_rank == torch.cuda.current_device()
                assert dist.get_default_group().bound_device_id == me.device


def use_compat():
    compat.init_distributed_mode(args := Namespace())
    assert (args.dist_backend, args.gpu) == ("nccl", torch.cuda.current_device())
    assert compat.reduce_dict({"a": torch.ones(2).cuda()})["a"].device.index == args.gpu


def only_join():
    dist.init()


def fail_in_an_all_reduce(fault, stamp):
    from dist.faults import strike

    with dist.init(timeout=30) as me:
        dist.keep_flight_record(Path(stamp).parent)
        tensor = torch.ones(5, device=me.device)
        td.all_reduce(tensor)
        tensor.tolist()
        dist.barrier()
        if me.rank == me.world_size - 1:
            strike(fault, stamp)
        with dist.waiting("all_reduce"):
            td.all_reduce(tensor)
            tensor.tolist()


# muster.dist by itself, which needs torch only


@check(needs=(), simulated="quick")
def ranks_join_and_objects_stay_on_the_host(on, folder):
    ok(on.start(2, *bodies.command(use_the_device, on.kind)))


@check(needs=(), simulated=None)
def compat_keeps_tensors_on_their_gpu(on, folder):
    ok(on.start(2, *bodies.command(use_compat)))


@check(needs=(), simulated=None)
def more_ranks_than_gpus_are_refused(on, folder):
    for rank in bodies.start(len(on.gpus) + 1, only_join, env=on.env, cold=True):
        assert rank.wait().code and f"shows {len(on.gpus)} GPU(s)" in rank.stderr, rank.output


# Faults


@check(("raise", 20), ("kill", 20))
@check(("stick", 60), ("freeze", 60), simulated=None)  # They last as long as the timeout.
def a_rank_that_the_backend_waits_for_is_named(on, folder, fault, seconds):
    from dist.faults import assert_survivors_fail, named

    ranks = on.start(2, *bodies.command(fail_in_an_all_reduce, fault, folder / "stamp"))
    assert_survivors_fail(ranks, 1, folder / "stamp", seconds, named(1, ranks[1]))
    if fault == "raise" and on.kind == "cuda":
        record = pickle.loads((folder / "flight_rank_0").read_bytes())
        assert record["entries"][-1]["profiling_name"] == "nccl:all_reduce"


@check(("raise", "fsdp", "ZeroDivisionError"))
@check(("stick", "ddp", "in strike"), ("freeze", "fsdp", "frozen"), simulated=None)
def a_fault_in_training_is_named(on, folder, fault, strategy, words):
    from dist.faults import assert_survivors_fail, named

    task = f"task=probe task._target_=dist.faults.Faulty task.file={folder}/stamp"
    task += f" task.fault={fault} task.fault_rank=1 train.micro_batch_size=4"
    task += f" train.exact=false train.strategy={strategy} dist.timeout=30"
    ranks = on.train(folder / "run", 2, task)
    assert_survivors_fail(ranks, 1, folder / "stamp", 60, named(1, ranks[1]), words)


@check(needs=(*TO_TRAIN, "psutil"))
def a_run_on_one_machine_listens_on_loopback_only(on, folder):
    import psutil

    ranks = on.train(folder, 2, "task=probe task.pause=0.2 train.max_steps=1000")
    support.wait_until(lambda: support.lines(folder / "metrics.jsonl") or ranks[0].code)
    sockets = [one for rank in ranks for one in psutil.Process(rank.pid).net_connections()]
    listening = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1"}, listening


# Ranks that Muster forks, which could not use CUDA if their parent had touched it


def train(on, folder, *overrides, **env):
    return on.command(*support.train_command(folder, "task=toy", *overrides), **env)


@check()
def local_takes_every_gpu_and_starts_a_dead_rank_again(on, folder):
    fault = "task=probe", "task._target_=dist.faults.Faulty", f"task.file={folder}/stamp"
    fault += "task.fault=kill", "train.micro_batch_size=4", "train.max_steps=5"
    on.command(*support.train_command(folder / "run", *fault, "dist=local", "dist.retries=1")).ok()
    on.assert_ran(folder / "run")
    assert len(result(folder / "run")["starts"]) == 2
    expected = [f"cuda:{index}" for index in range(len(on.gpus))] or ["sim:0", "sim:0"]
    assert result(folder / "run")["devices"] == expected


@check()
def a_sweep_runs_a_job_on_each_gpu(on, folder):
    at_once = len(on.gpus) or 1
    sweep = "-m", f"seed=range({at_once + 1})", "dist=local", f"dist.parallel={at_once}"
    train(on, folder, *sweep, "dist.nproc=1", "train.max_steps=2").ok()
    for job in range(at_once + 1):
        on.assert_ran(folder / str(job))


@check(simulated=None)
def local_refuses_more_ranks_than_gpus(on, folder):
    train(on, folder, "dist=local", f"dist.nproc={len(on.gpus) + 1}").fails(f"{len(on.gpus)} GPU")


@check(simulated=None)
def the_profile_shows_kernels(on, folder):
    train(on, folder, "debug=profile").ok()
    trace = (folder / "profile" / "rank0.json").read_text()
    assert '"cat": "kernel"' in trace, "the trace has no kernel"
