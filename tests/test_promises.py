"""Each of the four promises, on two ranks, for the task that a new user starts from."""

import re
import socket

import pytest

from support import Process, local, result, weights

FAULTY = """
import os
import signal
import time

from cats import CatsTask


class Faulty(CatsTask):
    def after_step(self, model, step):
        if step.number == 7 and os.environ.get("RANK") == "1":
            if os.environ.get("FAULT") == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if os.environ.get("FAULT") == "hang":
                time.sleep(1000)
"""
TASK = "task=cats", "task._target_=faulty.Faulty", "train.max_steps=12", "train.checkpoint_every=2"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    Process("muster", "new", "cats", cwd=folder).ok()
    (folder / "mine" / "faulty.py").write_text(FAULTY)
    return folder


def train(home, name, *overrides, **env):
    return Process("muster", "train", *TASK, f"hydra.run.dir={name}", *overrides, cwd=home, env=env)


def test_same_answer(home):
    for ranks in (1, 2):
        train(home, f"exact{ranks}", "train.exact=true", *local(ranks)).ok()
    assert weights(home / "exact1") == weights(home / "exact2")


def test_nothing_lost(home):
    train(home, "whole", *local(2)).ok()
    assert train(home, "killed", *local(2), FAULT="kill").wait().code == 1
    train(home, "killed", *local(2)).ok()
    assert result(home / "killed")["starts"][-1]["step"] in (4, 6)
    assert weights(home / "killed") == weights(home / "whole")


def test_no_silent_hang(home):
    run = train(home, "hung", *local(2), "dist.timeout=4", FAULT="hang").wait()
    assert run.code == 1
    assert f"rank 1 on {socket.gethostname()}" in run.stderr
    assert "time.sleep(1000)" in run.stderr


def test_no_waiting(home):
    """Four ranks in two jobs, and torch is imported once. Times belong in the benchmarks."""
    sweep = "-m", *TASK, "seed=0,1", *local(2), "hydra.sweep.dir=sweep"
    env = {"PYTHONPROFILEIMPORTTIME": 1}
    run = Process("muster", "train", *sweep, cwd=home, env=env, cold=True).ok()
    assert len(re.findall(r"\| +torch\.nn$", run.stderr, re.M)) == 1
    assert [result(home / "sweep" / job)["world_size"] for job in "01"] == [2, 2]
