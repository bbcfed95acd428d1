"""Faults in bare muster.dist calls, with no launcher there to clean up."""

import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as td

import support
from dist import bodies
from dist.faults import assert_survivors_fail, hold_gil, named, strike
from muster import dist

slow = pytest.mark.slow
TIMEOUT = 4  # Long enough to join on a busy machine, once all ranks have started.
CALLS = {
    "barrier": lambda: dist.barrier(),
    "collect_results": lambda: dist.collect_results([0], 3),
    "reduce_dict": lambda: dist.reduce_dict({"a": 1}),
    "broadcast_object": lambda: dist.broadcast_object(0),
    "all_reduce": lambda: td.all_reduce(torch.zeros(1)),
    "nothing": lambda: time.sleep(1000),
}


@pytest.fixture
def stamp(tmp_path):
    return tmp_path / "stamp"


def join(timeout, stamp, ranks=3):
    """Imports take any time on a busy machine, so the clock starts once they are done."""
    init = dist.init  # imports the rest
    Path(f"{stamp}.{os.environ['RANK']}").touch()
    support.wait_until(lambda: len(list(Path(stamp).parent.glob("stamp.*"))) >= ranks)
    return init(timeout=timeout)


def go_wrong(fault, victim, call, timeout, stamp):
    context = join(timeout, stamp)
    dist.set_step(7)
    time.sleep(0.6)  # for a beat to tell of the step
    dist.barrier()
    if context.rank == victim:
        strike(fault, stamp)
    CALLS[call]()


def cases(*calls):
    """Rank 0 and rank 2 in the first call; the other calls are slow tests."""
    later = [pytest.param(2 * (i % 2), call, marks=slow) for i, call in enumerate(calls[1:])]
    return pytest.mark.parametrize(("victim", "call"), [(0, calls[0]), (2, calls[0]), *later])


@cases("barrier", "collect_results", "reduce_dict", "all_reduce", "nothing")
def test_a_killed_rank(stamp, victim, call):
    ranks = bodies.start(3, go_wrong, "kill", victim, call, 4800, stamp)
    assert_survivors_fail(ranks, victim, stamp, 10, named(victim, ranks[victim]), "died")
    assert not any("Traceback" in rank.stderr for rank in ranks)


@cases("reduce_dict", "broadcast_object", "all_reduce", "nothing")
def test_a_rank_that_raises(stamp, victim, call):
    ranks = bodies.start(3, go_wrong, "raise", victim, call, 4800, stamp)
    words = named(victim, ranks[victim]), "raised ZeroDivisionError: a bug of one rank"
    assert_survivors_fail(ranks, None, stamp, 10, *words)
    assert ["Traceback" in rank.stderr for rank in ranks] == [r == victim for r in range(3)]


@cases("collect_results", "all_reduce", "all_reduce")
def test_a_rank_that_exits_early(stamp, victim, call):
    ranks = bodies.start(3, go_wrong, "exit", victim, call, 4800, stamp)
    assert_survivors_fail(ranks, victim, stamp, 10, named(victim, ranks[victim]), "exited while")


@pytest.mark.parametrize("victim", [pytest.param(0, marks=slow), 2])
def test_a_stuck_rank(stamp, victim):
    ranks = bodies.start(3, go_wrong, "stick", victim, "collect_results", TIMEOUT, stamp)
    who = f"{named(victim, ranks[victim])}, last step 7) is stuck here"
    assert_survivors_fail(ranks, None, stamp, TIMEOUT + 10, who, "in strike", "in collect_results")


@slow
@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank(stamp, victim):
    ranks = bodies.start(3, go_wrong, "freeze", victim, "barrier", TIMEOUT, stamp)
    who = f"{named(victim, ranks[victim])}, last step 7)"
    assert_survivors_fail(ranks, victim, stamp, TIMEOUT + 10, who, "frozen")


def join_without(absent, stamp):
    if int(os.environ["RANK"]) not in absent:
        join(TIMEOUT, stamp, 4 - len(absent))


@pytest.mark.parametrize("absent", [pytest.param([0], marks=slow), [1, 3]])
def test_ranks_that_never_join(stamp, absent):
    ranks = bodies.start(4, join_without, absent, stamp)
    present = [rank for number, rank in enumerate(ranks) if number not in absent]
    support.wait_until(lambda: len(list(stamp.parent.glob("stamp.*"))) == len(present))
    stamp.touch()
    words = f"Error: {', '.join(f'rank {rank}' for rank in absent)} never joined"
    assert_survivors_fail(present, None, stamp, TIMEOUT + 6, words)


def call_differently():
    with dist.init() as context:
        CALLS["reduce_dict" if context.rank == 1 else "barrier"]()


def test_different_collectives():
    for rank in bodies.start(3, call_differently):
        assert rank.wait().code == 1
        assert "rank 0, rank 2: barrier; rank 1: reduce_dict" in rank.stderr


def join_as(rank, world_size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK="0")
    dist.init()
    print("joined", force=True)
    time.sleep(1000)


def test_different_world_sizes():
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": support.free_port()}
    for process in [bodies.alone(join_as, rank, 2 + rank, env=env) for rank in range(2)]:
        process.fails("rank 1 on", "has world size 3, but rank 0 has 2")


@slow
def test_a_rank_of_another_job_is_turned_away():
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": support.free_port()}
    job = [bodies.alone(join_as, rank, 2, env=env) for rank in range(2)]
    support.wait_until(lambda: all(rank.stdout for rank in job))
    bodies.alone(join_as, 1, 2, env=env).fails("found its place taken", "MASTER_PORT")
    assert [rank.code for rank in job] == [None, None]


def fail_with_children(fault, stamp):
    with dist.init() as context:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        child.daemon = True
        child.start()
        dist.barrier()
        if context.rank == 1:
            strike(fault, stamp)
        dist.barrier()


def test_ctrl_c_on_one_rank_leaves_no_process(stamp):
    ranks = bodies.start(2, fail_with_children, "stick", stamp)
    support.wait_until(stamp.exists)
    ranks[1].signal(signal.SIGINT)
    assert_survivors_fail(ranks, 1, stamp, 10, named(1, ranks[1]), "raised KeyboardInterrupt")
    assert ranks[1].wait().code != 0
    support.wait_until(lambda: not ranks[0].family() and not ranks[1].family(), 10)


def test_a_forked_child_does_not_hide_a_death(stamp):
    ranks = bodies.start(2, fail_with_children, "kill", stamp)
    assert_survivors_fail(ranks, 1, stamp, 10, named(1, ranks[1]), "died")
    support.wait_until(lambda: not ranks[0].family(), 10)


def record_failure(stamp, hang):
    def record(cause):
        time.sleep(0.5)
        Path(stamp).with_name("cause").write_text(cause)
        hold_gil(hang)

    with dist.init() as context:
        dist.keep_flight_record(Path(stamp).with_name("logs"))
        if context.rank == 0:
            dist.on_failure(record)
        td.all_reduce(torch.zeros(5))
        if context.rank == 1:
            strike("raise", stamp)
        time.sleep(1000)


def test_a_failure_is_recorded_before_any_rank_exits(stamp):
    ranks = bodies.start(2, record_failure, stamp, 0)
    ranks[1].wait()
    assert "ZeroDivisionError" in stamp.with_name("cause").read_text()
    for rank in range(2):
        record = pickle.loads((stamp.with_name("logs") / f"flight_rank_{rank}").read_bytes())
        last = record["entries"][-1]
        assert (last["profiling_name"], last["input_sizes"]) == ("gloo:all_reduce", [[5]])


@slow
def test_a_callback_that_hangs_with_the_gil_holds_nobody(stamp):
    ranks = bodies.start(2, record_failure, stamp, 1000)
    assert_survivors_fail(ranks, None, stamp, 10, "ZeroDivisionError")


# What is no failure. These mostly sleep, so they run side by side.


def long_download(stamp):
    with join(TIMEOUT, stamp) as context, dist.main_first():
        time.sleep(3 * TIMEOUT * (context.rank == 0))


def long_work_of_another_rank(stamp):
    with join(TIMEOUT, stamp) as context:
        with dist.long_work("scoring"):
            time.sleep(3 * TIMEOUT * (context.rank == 2))
        dist.barrier()


def nobody_waits(stamp):
    """Rank 1's last word before it falls silent is that it waits."""
    with join(TIMEOUT, stamp) as context:
        time.sleep(context.rank != 1)
        dist.barrier()
        (hold_gil if context.rank == 1 else time.sleep)(3 * TIMEOUT)
        dist.barrier()


def steps_longer_than_the_timeout(stamp):
    with join(TIMEOUT + 2, stamp) as context:
        dist.set_step(0, stepping=True)
        time.sleep(2 * TIMEOUT + 1.5 * context.rank)
        dist.barrier()


def suspended(stamp):
    with join(TIMEOUT, stamp) as context:
        if context.rank == 1:
            Path(stamp).touch()
            support.wait_until(Path(stamp).with_name("resumed").exists)
        dist.barrier()


def start_in(folder, body, *args):
    folder.mkdir()
    return bodies.start(3, body, *args, folder / "stamp")


@slow
def test_long_waits_do_not_time_out(tmp_path):
    scripts = long_download, long_work_of_another_rank, nobody_waits, steps_longer_than_the_timeout
    jobs = [start_in(tmp_path / body.__name__, body) for body in scripts]
    assert [rank.ok().output for job in jobs for rank in job] == [""] * 12


@slow
def test_a_suspended_job_has_not_been_waiting(stamp):
    ranks = bodies.start(3, suspended, stamp)
    support.wait_until(stamp.exists)
    for rank in ranks:
        rank.signal(signal.SIGSTOP)
    time.sleep(TIMEOUT + 4)
    stamp.with_name("resumed").touch()
    for rank in ranks:
        rank.signal(signal.SIGCONT)
    assert [rank.ok().output for rank in ranks] == [""] * 3


def late_by_a_minute(how, victim, stamp):
    late = int(os.environ["RANK"]) == victim
    time.sleep(75 * (late and how == "joining"))
    with dist.init():
        dist.barrier()
        if late and how != "joining":
            (hold_gil if how == "gil" else time.sleep)(66)
        dist.barrier()


@slow
def test_a_minute_of_waiting(tmp_path):
    """The rank is named in a warning, and the job goes on. torch's own waits end in its timeout."""
    lates = [("gil", 0), ("gil", 2), ("sleep", 1), ("joining", 0), ("joining", 2)]
    jobs = {late: start_in(tmp_path / str(late), late_by_a_minute, *late) for late in lates}
    for fault, victim, words in [("stick", 2, "in strike"), ("freeze", 0, "frozen")]:
        folder = tmp_path / fault
        ranks = start_in(folder, go_wrong, fault, victim, "all_reduce", TIMEOUT)
        jobs[fault] = ranks, victim, folder / "stamp", TIMEOUT + 40, words
    for ranks, victim, *rest in (jobs.pop("stick"), jobs.pop("freeze")):
        assert_survivors_fail(ranks, victim, *rest, named(victim, ranks[victim]))
    for (_, victim), ranks in jobs.items():
        warnings = [rank.ok().stderr for rank in ranks]
        del warnings[victim]
        assert all(
            text.count("Waited 6") == 1 and f"for rank {victim} " in text for text in warnings
        )
