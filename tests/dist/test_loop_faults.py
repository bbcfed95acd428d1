"""Faults in the training and evaluation loops, with no launcher there to clean up."""

import psutil
import pytest

import support
from dist import bodies
from dist.faults import assert_survivors_fail, named

slow = pytest.mark.slow
TIMEOUT = 8  # It also limits how far apart the ranks may start, on a busy machine.
COMMANDS = {"train": support.train_command, "evaluate": support.evaluate_command}


@pytest.fixture
def start(tmp_path):
    def start(loop, fault, victim, *overrides):
        task = "task=probe", "task._target_=dist.faults.Faulty", f"task.file={tmp_path}/stamp"
        faults = f"task.fault='{fault}'", f"task.fault_rank={victim}"
        shape = ["train.micro_batch_size=4", "train.exact=false"] * (loop == "train")
        command = COMMANDS[loop](tmp_path / "run", *task, *faults, *shape, *overrides)
        return support.ranks(3, *command, env=bodies.ENV)

    return start


@slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("loop", COMMANDS)
@pytest.mark.parametrize(
    ("fault", "words"),
    [("kill", "died"), ("raise", "raised ZeroDivisionError: a bug of one rank")],
    ids=["kill", "raise"],
)
def test_a_rank_ends(start, tmp_path, fault, words, loop, victim):
    ranks = start(loop, fault, victim, f"{'train' if loop == 'train' else 'eval'}.workers=1")
    who = named(victim, ranks[victim])
    assert_survivors_fail(ranks, victim, tmp_path / "stamp", 10, who, words)
    assert ranks[victim].wait().code != 0
    support.wait_until(lambda: not any(rank.family() for rank in ranks), 10)
    if (fault, victim) != ("kill", 0):
        result = support.result(tmp_path / "run")
        assert result["status"] == "failed" and who in result["cause"]


@slow
@pytest.mark.parametrize(
    ("loop", "fault", "victim", "more"),
    [
        ("train", "stick", 0, []),
        ("train", "stick", 2, ["train.strategy=fsdp"]),
        ("train", "freeze", 0, ["train.strategy=fsdp"]),
        ("train", "freeze", 2, []),
        ("evaluate", "stick", 2, []),
        ("evaluate", "freeze", 0, []),
    ],
)
def test_a_rank_hangs(start, tmp_path, loop, fault, victim, more):
    ranks = start(loop, fault, victim, f"dist.timeout={TIMEOUT}", *more)
    words = [named(victim, ranks[victim]), "in strike" if fault == "stick" else "frozen"]
    if (loop, fault) == ("train", "stick"):  # A frozen rank's last beat may be a step or two old.
        words[0] += ", last step 2)"
    assert_survivors_fail(ranks, victim, tmp_path / "stamp", TIMEOUT + 10, *words)


@pytest.mark.parametrize("loop", ["train", pytest.param("evaluate", marks=slow)])
def test_ranks_differ_in_dataset_length(start, loop):
    for rank in start(loop, "less data", 1):
        rank.fails("Ranks differ in dataset length", "rank 0, rank 2: 64; rank 1: 63")


@slow
@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("train", ["Ranks call different collectives", "rank 1", "barrier"]),
        ("evaluate", ["predict() calls a collective", "rank 1"]),
    ],
)
def test_a_task_calls_a_collective_on_one_rank(start, tmp_path, loop, words):
    ranks = start(loop, "stray call", 1)
    assert_survivors_fail(ranks, None, tmp_path / "stamp", 10, *words)


@slow
@pytest.mark.parametrize(
    ("loop", "fault", "victim", "timeout"),
    [("train", "dawdle", 0, 60), ("evaluate", "dawdle", 2, 60), ("train", "slow scoring", 0, 6)],
)
def test_slow_is_no_failure(start, tmp_path, loop, fault, victim, timeout):
    for rank in start(loop, fault, victim, f"dist.timeout={timeout}"):
        assert "Error" not in rank.ok().stderr
    assert support.result(tmp_path / "run")["status"] == "completed"


def test_a_local_run_listens_on_loopback_only(tmp_path):
    run = support.train(tmp_path, "task=probe", "task.pause=0.2", *support.local(2))
    support.wait_until(lambda: support.lines(tmp_path / "metrics.jsonl") or run.code is not None)
    sockets = [one for process in run.family() for one in process.net_connections()]
    listening = [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN]
    assert len(listening) >= 4 and set(listening) == {"127.0.0.1"}, run.output
