"""Tells the roll call what this rank is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .group import session


class waiting:
    """Marks a wait for other ranks, which `dist.timeout` limits.

    `counted` says that every rank makes this call, in the same order among such calls.
    """

    def __init__(self, place: str, counted: bool = False) -> None:
        self.place, self.counted = place, counted

    def __enter__(self) -> None:
        if roll := session.roll:
            self.outer = roll.blocked, roll.counted
            roll.blocked = None  # The roll call's thread may look between any two of these lines.
            roll.marks += 1
            roll.calls += self.counted
            roll.counted = self.counted
            roll.blocked = self.place

    def __exit__(self, *error: object) -> None:
        if roll := session.roll:
            roll.counted = False
            roll.blocked, roll.counted = self.outer


@contextmanager
def long_work(what: str) -> Iterator[None]:
    """While this rank is in here and still answers, those that wait for it do not time out."""
    if roll := session.roll:
        outer, roll.excuse = roll.excuse, what
    try:
        yield
    finally:
        if roll:
            roll.excuse = outer


def set_step(step: int, stepping: bool = False) -> None:
    """Gives the step to name in a failure.

    `stepping` says that the rank may wait for others at any point, as under FSDP or on a GPU.
    That times out only if some rank is behind the others or silent.
    """
    if roll := session.roll:
        roll.step, roll.stepping = step, stepping


def on_failure(callback: Callable[[str], object]) -> None:
    """`callback(cause)` gets a few seconds, on another thread, when any rank fails."""
    if session.roll:
        session.roll.on_verdict.append(callback)
