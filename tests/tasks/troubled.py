"""The toy task with troubles that strike once each, however often its ranks start again.

TROUBLES="loss 5 1 kill, read 3 any stick" kills rank 1 in the loss of step 5, and makes every rank
hang when it reads sample 3. `always` after a trouble makes it strike every time. Each leaves a
file in the folder STAMPS, with the time of its striking.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from toy import Points, Toy

from muster import dist
from muster.dist.monitor import hub, marks, watchdog
from muster.errors import InputError

if os.environ.get("HURRY"):  # A minute becomes a second or two.
    hub.WARN_AFTER = watchdog.WARN_AFTER = 1.5
    marks.REMIND_MINUTES = 0.025

SLOW_SECONDS = 11


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def stop():
    os.kill(os.getpid(), signal.SIGTERM)


def stick():
    time.sleep(1000)


def hold_gil():
    silent, _ = os.pipe()
    ctypes.PyDLL(None).read(silent, ctypes.create_string_buffer(1), 1)


def bug():
    raise ZeroDivisionError("a bug in the task")


def refuse():
    raise InputError("The data is wrong.")


def crawl():
    for _ in range(4 * SLOW_SECONDS):
        time.sleep(0.25)
        dist.advance()


def work_long():
    with dist.long_work("a long job"):
        time.sleep(SLOW_SECONDS)


def work_long_with_gil():
    with dist.long_work("a long job"):
        ctypes.PyDLL(None).sleep(SLOW_SECONDS)


def block_disk():
    os.fsync = on_writer(stick)


def fill_disk():
    with suppress(OSError):
        Path(os.environ["DISK"], "filler").write_bytes(bytes(8 << 20))


def slow_disk():
    """Each of a save's many syncs takes two seconds, and shows progress."""
    os.fsync = on_writer(lambda: (time.sleep(2), dist.advance()))


def on_writer(deed, fsync=os.fsync):
    def sync(descriptor):
        if threading.current_thread().name.startswith("checkpoint"):
            deed()
        fsync(descriptor)

    return sync


def use_pool():
    for _ in range(5):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map_async(time.sleep, [1000])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(signal.getsignal, [signal.SIGUSR1]) == signal.SIG_DFL


def end_a_child():
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        child = subprocess.Popen(["sleep", "1000"])
        child.send_signal(number)
        assert child.wait() == -number


def trouble(place, number):
    for one in filter(None, os.environ.get("TROUBLES", "").split(",")):
        where, when, rank, deed, *always = one.split()
        if (where, int(when)) == (place, number) and rank in ("any", str(dist.get_rank())):
            stamp = Path(os.environ["STAMPS"], f"{place}-{number}-{dist.get_rank()}-{deed}")
            if always or not stamp.exists():
                stamp.touch()
                globals()[deed]()


class TroubledPoints(Points):
    def __getitem__(self, index):
        trouble("read" if self.name == "train" else "read_eval", index)
        return super().__getitem__(index)


class Troubled(Toy):
    def train_data(self):
        trouble("start", 0)
        return TroubledPoints("train", self.samples, self.augment)

    def eval_data(self):
        return TroubledPoints("eval", self.held_out)

    def before_step(self, model, step):
        self.step = step.number

    def loss(self, model, batch):
        trouble("loss", self.step)
        print(f"step {self.step}", flush=True)
        return super().loss(model, batch)

    def predict(self, model, batch):
        trouble("predict", 0)
        trouble("batch", int(batch["index"][0]))
        return super().predict(model, batch)

    def score(self, predictions, data):
        trouble("score", 0)
        return super().score(predictions, data)
