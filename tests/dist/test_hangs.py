"""Hangs in which no rank waits for another, work that only looks like one, and lost terminals.

Most of these runs sleep, so several go side by side.
"""

import os
import signal
import sys
import threading
import time

import pytest
import torch
from dist.troubles import TASK, seconds_until_recorded, start, struck
from engine.checkpoint.test_resuming import small_disk  # noqa: F401

import support
from muster.dist.monitor import stacks
from support import Process, result, wait_until

slow = pytest.mark.slow
TIMEOUT = 5
LIMIT = f"dist.timeout={TIMEOUT}"


def start_all(tmp_path, cases, *overrides):
    homes = [tmp_path / str(number) for number in range(len(cases))]
    return [
        (home, start(home, *case, *overrides, hurry=True))
        for home, case in zip(homes, cases, strict=True)
    ]


def assert_hang_is_told(home, run, *words):
    assert run.wait().code not in (0, 75), run.output
    ending = result(home / "run")
    assert ending["status"] == "failed", run.output
    assert all(word in run.stderr and word in ending["cause"] for word in words), run.output
    assert seconds_until_recorded(home) < TIMEOUT + 10
    wait_until(lambda: not run.family(), 20)


def test_a_lone_rank_that_is_stuck(tmp_path):
    stuck, gil = start_all(tmp_path, [(0, "loss 3 0 stick"), (0, "loss 3 0 hold_gil")], LIMIT)
    assert_hang_is_told(*stuck, "rank 0 on", "last step 2", "no progress", "in stick")
    assert_hang_is_told(*gil, "rank 0 on", "holds the GIL", "in hold_gil")
    assert "Warning: rank 0" in stuck[1].stderr


@slow
def test_a_loader_worker_that_is_stuck_shows_its_own_stack(tmp_path):
    run = start(tmp_path, 0, "read 7 0 stick", "train.workers=2", LIMIT)
    assert_hang_is_told(tmp_path, run, "Its child process", "in __getitem__", "in stick")


@slow
def test_all_ranks_are_stuck(tmp_path):
    places = ["start 0", "loss 4", "predict 0"]
    cases = [(2, f"{place} any stick") for place in places]
    *stuck, gil = start_all(tmp_path, [*cases, (2, "loss 4 any hold_gil")], LIMIT)
    for home, run in stuck:
        assert_hang_is_told(home, run, "none is to blame", "in stick", "in the same place")
        assert "Warning: [rank 0] No rank has made progress" in run.stderr
    assert_hang_is_told(*gil, "holds the GIL", "in hold_gil")


@slow
def test_a_checkpoint_write_that_blocks(tmp_path):
    cases = [(0, "loss 5 0 block_disk"), (2, "loss 5 1 block_disk", "train.strategy=fsdp")]
    for rank, (home, run) in enumerate(start_all(tmp_path, cases, LIMIT)):
        assert_hang_is_told(home, run, f"rank {rank} on", "in writing a checkpoint", "in stick")
        assert (home / "run/checkpoints/step_00000002").is_dir()


def test_a_device_that_does_not_answer_is_named(monkeypatch):
    main = threading.get_ident()
    answers = threading.Event()
    monkeypatch.setattr(stacks, "device", torch.device("meta"))
    assert "does not answer." not in stacks.describe(main).splitlines()[-1]
    monkeypatch.setattr(torch, "ones", lambda *args, **options: answers.wait() and torch.zeros(()))
    assert stacks.describe(main).endswith("Its device, meta, does not answer.")
    answers.set()


@slow
def test_work_that_progresses_or_is_declared_long_is_not_cut_short(tmp_path):
    cases = [
        (0, "loss 3 0 work_long"),
        (2, "loss 4 1 work_long"),
        (0, "loss 3 0 work_long_with_gil"),
        (2, "loss 3 0 work_long_with_gil"),
        (2, "loss 4 1 work_long_with_gil"),
        (0, "loss 3 0 crawl"),
        (2, "loss 1 0 slow_disk", "train.max_steps=1", "train.strategy=fsdp"),
        (2, "read 7 any crawl", "train.workers=1"),
    ]
    homes, runs = zip(*start_all(tmp_path, cases, LIMIT), strict=True)
    assert all(run.ok() and struck(home) for home, run in zip(homes, runs, strict=True))
    assert all("Still going" in run.stderr and "a long job" in run.stderr for run in runs[:2])


@slow
def test_a_rank_that_freezes_in_long_work(tmp_path):
    env = {"TROUBLES": "score 0 0 freeze", "STAMPS": tmp_path}
    ranks = support.ranks(2, *support.train_command(tmp_path / "run", *TASK, LIMIT), env=env)
    assert all(rank.wait().code and "rank 0 on" in rank.stderr for rank in ranks)
    assert "is frozen" in result(tmp_path / "run")["cause"]


@slow
def test_a_suspended_rank_has_not_hung(tmp_path):
    run = start(tmp_path, 0, "loss 3 0 freeze", LIMIT)
    wait_until(lambda: struck(tmp_path))
    time.sleep(TIMEOUT + 3)
    run.signal(signal.SIGCONT)
    run.ok()


@pytest.mark.slow
def test_a_users_child_processes_get_the_default_signals(tmp_path):
    troubles = "loss 2 0 use_pool, loss 3 0 end_a_child, read 7 0 end_a_child"
    start(tmp_path, 0, troubles, "train.workers=1", "dist.timeout=60").ok()
    assert len(struck(tmp_path)) == 3


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_sighup_saves_unless_it_is_ignored(tmp_path, ranks):
    options = *TASK, *support.local(ranks), "task.pause=0.05", "train.workers=1"
    run = support.train(tmp_path, *options, "train.max_steps=10000")
    wait_until(lambda: "step 2" in run.stdout)
    os.killpg(run.pid, signal.SIGHUP)
    assert run.wait().code == 75, run.output
    assert result(tmp_path)["cause"] == "stopped by SIGHUP"
    assert (tmp_path / f"checkpoints/step_{result(tmp_path)['step']:08d}").is_dir()

    if ranks == 2:
        command = support.train_command(tmp_path / "nohup", *options, "train.max_steps=40")
        run = Process("nohup", sys.executable, *command)
        wait_until(lambda: "step 2" in run.stdout)
        os.killpg(run.pid, signal.SIGHUP)
        run.ok()


@slow
def test_a_full_disk_fails_an_evaluation(small_disk, tmp_path):  # noqa: F811
    disk, enlarge = small_disk
    options = *TASK, *support.local(2), "dist.retries=1"
    env = {"TROUBLES": "batch 0 0 fill_disk", "STAMPS": tmp_path, "DISK": disk}
    run = support.evaluate(f"{disk}/run", *options, env=env).fails("No space left")
    assert run.code in (1, 2) and "Starting again" not in run.stderr
    enlarge()
    support.evaluate(f"{disk}/run", *options).ok()


@slow
def test_a_sweep_outlives_the_reader_of_its_output(tmp_path):
    command = support.train_command(tmp_path, "-m", *TASK, "seed=0,1,2", "train.max_steps=3")
    piped = 'set -o pipefail; "$@" 2>&1 | head -1'
    Process("bash", "-c", piped, "-", sys.executable, *command).ok()
    assert [result(tmp_path / job)["status"] for job in "012"] == ["completed"] * 3
