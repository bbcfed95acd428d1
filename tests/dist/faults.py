"""Ways for a rank to go wrong, and a task that does so in the loops."""

import ctypes
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tasks.probe import Probe

from muster import dist

HOST = socket.gethostname()


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def strike(fault, stamp):
    """The file `stamp` tells the test when."""
    Path(stamp).touch()
    if fault == "raise":
        raise ZeroDivisionError("a bug of one rank")
    if fault == "exit":
        sys.exit(0)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "stick":
        time.sleep(1000)
    if fault == "stray call":
        dist.barrier()
    if fault == "dawdle":
        time.sleep(4)
        hold_gil(4)


def named(rank, process, host=HOST):
    return f"rank {rank} on {host} (pid {process.pid}"


def assert_survivors_fail(ranks, victim, stamp, seconds, *words):
    """Each one exits non-zero within `seconds` of the stamp, with all `words` on its stderr."""
    survivors = [process for rank, process in enumerate(ranks) if rank != victim]
    for process in survivors:
        process.wait(120)
        assert process.code > 0, process.output
        assert all(word in process.stderr for word in words), process.output
    assert time.time() - Path(stamp).stat().st_mtime < seconds


@dataclass
class Faulty(Probe):
    """Its `file` is the stamp. Training goes wrong after two steps, evaluation at once."""

    def train_data(self):
        shorter = self.fault == "less data" and dist.get_rank() == self.fault_rank
        return super().train_data()[shorter:]

    def eval_data(self):
        return self.train_data()

    def loss(self, model, batch):
        self.passes = getattr(self, "passes", 0) + 1
        return super().loss(model, batch)

    def misbehave(self):
        due = dist.get_rank() == self.fault_rank and getattr(self, "passes", 3) == 3
        if due and not Path(self.file).exists():
            strike(self.fault, self.file)

    def score(self, predictions, data):
        if self.fault == "slow scoring":
            time.sleep(self.pause + 9)
        return {"error": sum(one["error"] for one in predictions)}
