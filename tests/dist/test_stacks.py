"""Looking at a thread's stack does that thread no harm."""

import subprocess
import sys

import pytest

# Garbage that lets go of the GIL as it is freed, as a tensor does, in a thread whose stack changes.
BUSY = """
import gc, sys, threading, time
from muster.dist.monitor import stacks

class Garbage:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.0001)

def narrow(depth):
    return narrow(depth - 1) if depth else time.sleep(0.0001)

def wide(depth, a=1, b=2, c=3, d=4, e=5):
    return wide(depth - 1) if depth else time.sleep(0.0001)

def look(at):
    for _ in range(500):
        time.sleep(0.0002)
        Garbage()
        getattr(stacks, sys.argv[1])(at)

def work():
    while looker.is_alive() or not looker.ident:
        narrow(30)
        wide(30)

gc.set_threshold(10)
worker = threading.Thread(target=work)
looker = threading.Thread(target=lambda: look(worker.ident))
worker.start()
looker.start()
looker.join()
assert gc.isenabled()
"""


@pytest.mark.parametrize("function", ["is_in_debugger", "describe"])
def test_a_running_thread_is_read_while_garbage_is_collected(function):
    subprocess.run([sys.executable, "-c", BUSY, function], check=True, timeout=60)
