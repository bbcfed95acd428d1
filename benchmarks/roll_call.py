"""The roll call of 1,024 ranks beside that of 16: its load, and the time to name a missing rank.

Rank 0 and the rank that goes missing are processes of their own. The others are simulated: each
is the real roll call's thread, with its own connections to the real store and hub, but they share
a few processes and form no process group.

It runs in a network namespace of its own, or torch would ask the site's DNS for each client's name.
"""

import multiprocessing
import os
import resource
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import harness
import psutil
import torch.distributed as td
from harness import Row

from muster.dist import Identity
from muster.dist.identity import LOOPBACK
from muster.dist.monitor import marks, network
from muster.dist.monitor.hub import Hub
from muster.dist.monitor.rollcall import RollCall
from muster.dist.monitor.store import FOREVER, open_store, take_roll

FORKS = multiprocessing.get_context("fork")
HOSTS = 4
TIMEOUT = 5.0
JOINING_SECONDS = 120.0
LOAD_SECONDS = 3.0


class Figures(NamedTuple):
    """Of one round, or of each round."""

    joining: Any  # seconds
    load: Any  # percent of a core
    naming: Any  # seconds


class Simulated(RollCall):
    """Passes its verdict on, where a real rank would exit."""

    news: Any

    def abort(self, verdict: network.Message, hub: network.Link | None = None) -> None:
        self.verdict = verdict
        self.news.put((time.monotonic(), verdict["text"]))


def host(ranks: range, world_size: int, listener: Any, news: Any, stop: Any) -> None:
    """Its ranks take steps, and once `stop` is set they wait in a barrier."""
    port, rolls, stores = listener.getsockname()[1], [], []
    sys.setswitchinterval(0.1)  # Hundreds of threads would spend their time asking for the GIL.

    def attend(roll: RollCall, store: td.Store) -> None:
        take_roll(roll, LOOPBACK, store)
        roll.timeout = TIMEOUT
        news.put((time.monotonic(), "joined"))

    for rank in ranks:
        rolls.append(Simulated(Identity(rank, world_size, 0, 1, LOOPBACK, port), JOINING_SECONDS))
        if rank == 0:
            stores.append(open_store(rolls[0].me, listener)[1])
        else:  # open_store would give all of this process's ranks one connection.
            client = td.TCPStore(LOOPBACK, port, None, False, FOREVER)
            stores.append(td.PrefixStore("muster/0", client))
        rolls[-1].news = news
        rolls[-1].start()
        threading.Thread(target=attend, args=(rolls[-1], stores[-1])).start()
    rolls[0].present.wait()
    for thread in threading.enumerate():
        if isinstance(thread, Hub):
            thread.timeout = TIMEOUT
    while not stop.value:
        marks.set_step((marks.status.step or 0) + 1)
        time.sleep(0.05)
    with marks.waiting("barrier", counted=True):
        signal.pause()


def simulate(world_size: int, fault: signal.Signals) -> Figures:
    news, stop, victim = FORKS.Queue(), FORKS.RawValue("b"), world_size - 1
    others = [range(first, victim, HOSTS) for first in range(1, HOSTS + 1)]
    with network.listen(LOOPBACK) as listener:
        hosts = [
            FORKS.Process(target=host, args=(ranks, world_size, listener, news, stop))
            for ranks in (range(1), *others, range(victim, world_size))
        ]
        began = time.monotonic()
        for process in hosts:
            process.start()
    try:
        joins = [news.get(timeout=JOINING_SECONDS) for _ in range(world_size)]
        assert {text for _, text in joins} == {"joined"}, set(joins)
        main = psutil.Process(hosts[0].pid)
        main.cpu_percent()
        time.sleep(LOAD_SECONDS)
        load = main.cpu_percent()

        struck = time.monotonic()
        os.kill(hosts[-1].pid, fault)
        stop.value = True
        verdicts = [news.get(timeout=TIMEOUT + 60) for _ in range(victim)]
        assert all(f"rank {victim} on " in text for _, text in verdicts), verdicts[0]
        return Figures(max(joins)[0] - began, load, max(verdicts)[0] - struck)
    finally:
        for process in hosts:
            process.kill()
            process.join()


def scale(rounds: int) -> Iterator[Row]:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    faults = {
        "killed": (signal.SIGKILL, "the limit is 10 s"),
        "frozen": (signal.SIGSTOP, f"dist.timeout is {TIMEOUT:g} s, and the limit 10 s more"),
    }
    for name, (fault, limit) in faults.items():
        sides = {str(size): partial(simulate, size, fault) for size in (1024, 16)}
        runs = harness.interleave(sides, (rounds + 1) // 2)
        large, small = (Figures(*zip(*side, strict=True)) for side in runs.values())
        case = f"Name a {name} rank to all of 1,024"
        yield harness.compare(case, "16 ranks", None, large.naming, small.naming, note=limit)
    loads = [statistics.median(side.load) for side in (large, small)]
    note = "then the roll call takes {:.1f}% of a core on rank 0; {:.1f}% at 16".format(*loads)
    case = "Take the roll of 1,024 ranks"
    yield harness.compare(case, "16 ranks", None, large.joining, small.joining, note=note)


if __name__ == "__main__":
    if "IN_OWN_NETWORK" not in os.environ:
        os.environ.update(IN_OWN_NETWORK="1", TORCH_CPP_LOG_LEVEL="ERROR")
        shell = ["sh", "-c", 'ip link set lo up && exec "$0" "$@"', sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *shell])
    harness.main({"scale": scale}, __doc__)
