"""Work that goes to whichever rank is free, with each result streamed to rank 0."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import wire
from .collectives import all_reduce_numbers
from .group import get_dist_info, session
from .monitor.marks import advance, waiting

# The most that a rank takes at once
CHUNK = 8
CHUNK_SECONDS = 0.25

_numbers = itertools.count()


class WorkQueue:
    """Every rank must make one and `close` it. On rank 0, `consume` gets one result at a time."""

    def __init__(self, size: int, consume: Callable[[Any], None]) -> None:
        self.size = size
        self.consume = consume
        self.rank, self.world_size = get_dist_info()
        self.key = f"queue/{all_reduce_numbers('WorkQueue', numbers=[next(_numbers)])[0]}"
        self.sending: list[Any] = []
        self.consuming = threading.Lock()
        self.error: Exception | None = None
        self.receiver = threading.Thread(target=self._receive, name="results", daemon=True)
        if self.rank == 0:
            self.receiver.start()

    def __iter__(self) -> Iterator[int]:
        """Numbers below `size`. Each goes to one rank."""
        if self.world_size == 1:
            yield from range(self.size)
            return
        taken = range(self.rank, self.rank + 1)  # The first needs no asking.
        while taken.start < self.size:
            began = time.monotonic()
            yield from range(taken.start, min(taken.stop, self.size))
            # Quick work is taken a few at a time, but singly near the end, to finish together.
            quick = CHUNK_SECONDS * len(taken) / (time.monotonic() - began + 1e-9)
            fair = (self.size - taken.stop) / (4 * self.world_size)
            taken = self._take(max(int(min(quick, fair, CHUNK)), 1))

    def _take(self, count: int) -> range:
        assert session.store, "a WorkQueue needs muster.dist.init"
        with waiting("the work queue"):
            stop = self.world_size + session.store.add(self.key, count)
        return range(stop - count, stop)

    def cancel(self) -> None:
        """No rank gets more work than it has taken."""
        if self.world_size > 1:
            self._take(self.size)

    def put(self, result: Any) -> None:
        """Hands one result to rank 0's `consume`."""
        if self.rank > 0:
            self._send([result])
            return
        with self.consuming:
            self.consume(result)
        if self.error:
            raise self.error

    def close(self) -> None:
        """Every rank must call it. On rank 0, it returns once all results are consumed."""
        if self.rank > 0:
            self._send([])
        with waiting("the other ranks' results"):
            wire.finish(self.sending)
            if self.rank == 0:
                self.receiver.join()
        if self.error:
            raise self.error

    def _send(self, results: list[Any]) -> None:
        # One result travels while the next is worked out.
        with waiting("sending results"):
            wire.finish(self.sending)
        self.sending = wire.send_to_main(wire.pack(results)[0], wire.RESULTS)

    def _receive(self) -> None:
        try:
            for _ in range(self.world_size - 1):
                while results := wire.unpack(wire.receive(None, wire.RESULTS)):
                    with self.consuming:
                        self.consume(*results)
        except Exception as error:
            self.error = error


def post(key: str, text: str) -> None:
    """Leaves a note for another rank. Unlike a collective, any thread may call it."""
    assert session.store, "post needs muster.dist.init"
    session.store.set(key, text)


def pick_up(key: str) -> str:
    """Waits for a note, by polling: a blocked call would hold up every other use of the store."""
    store = session.store
    assert store, "pick_up needs muster.dist.init"
    while not store.check([key]):
        advance()  # The rank that owes the note has its own clock.
        time.sleep(0.01)
    text = store.get(key).decode()
    store.delete_key(key)
    return text
