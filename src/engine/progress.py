"""What a person sees of a running loop, and where its time goes."""

import logging
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from muster import dist
from muster.dist import signals
from muster.runs.folder import RunFolder

log = logging.getLogger(__name__)
T = TypeVar("T")

LINE_SECONDS = 5.0  # between plain lines, and between updates of result.json
VOTE_SECONDS = 0.25
MOST_STEPS_UNVOTED = 10
MOST_SHOWN = 12  # metrics in a line


def describe(values: Mapping[str, Any]) -> str:
    texts = {key: f"{v:.4g}" if isinstance(v, float) else v for key, v in values.items()}
    shown = [f"{key} {text}" for key, text in texts.items()][:MOST_SHOWN]
    rest = len(values) - len(shown)
    return "  ".join([*shown, f"and {rest} more"] if rest else shown)


class Progress:
    """On rank 0, a bar on a terminal, or a line now and then in a file."""

    def __init__(self, name: str, unit: str, done: int, total: int, brief: bool = False) -> None:
        self.name, self.unit, self.first, self.total = name, unit, done, total
        self.shown = dist.is_main_process()
        self.bar = None
        if self.shown and sys.stdout.isatty() and sys.stderr.isatty():
            options: dict[str, Any] = {"dynamic_ncols": True, "leave": not brief, "delay": brief}
            self.bar = tqdm(None, name, total, unit=unit, initial=done, **options)
        self.started = time.monotonic()
        self.next_line = self.started + (LINE_SECONDS if brief else 0)

    def show(self, done: int, values: Mapping[str, Any] | None = None) -> None:
        if self.bar is not None:
            if values:
                self.bar.set_postfix_str(describe(values), refresh=False)
            self.bar.update(done - self.bar.n)
        elif self.shown and values is not None and (now := time.monotonic()) >= self.next_line:
            self.next_line = now + LINE_SECONDS
            rate = (done - self.first) / (now - self.started)
            eta = tqdm.format_interval((self.total - done) / rate)
            where = f"{self.name} {self.unit} {done}/{self.total}  {describe(values)}".strip()
            log.info(f"{where}  {rate:.3g} {self.unit}/s  ETA {eta}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class Stopwatch:
    """Each lap's time goes to one account."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("data", "compute", "wait", "save", "eval"), 0.0)
        self.last = time.perf_counter()

    def lap(self, account: str | None) -> None:
        now = time.perf_counter()
        if account:
            self.seconds[account] += now - self.last
        self.last = now


class Pulse:
    """The ranks' regular meeting, on the CPU: whether to stop, and what result.json should say."""

    def __init__(self, run: RunFolder, watch: Stopwatch, step: int) -> None:
        self.run, self.watch = run, watch
        self.main, self.next_vote = dist.is_main_process(), step + 1
        self.alone, self.voted = dist.get_world_size() == 1, (step, time.monotonic())

    def beat(self, step: int) -> signal.Signals | None:
        """The signal that some rank got, at the same step on every rank."""
        if step < self.next_vote and not (self.alone and signals.received):
            return None
        now = time.monotonic()
        # Rank 0's clock decides for all. Quick steps vote less often, to stay quick.
        steps = VOTE_SECONDS * (step - self.voted[0]) / (now - self.voted[1])
        plan = [min(steps, MOST_STEPS_UNVOTED), self.run.seconds_since_tick() > LINE_SECONDS]
        ballot = [*(plan if self.main else [0, 0]), *signals.ballot()]
        steps, report_due, *votes = dist.meet("the vote on stopping", numbers=ballot)
        self.next_vote = step + int(steps)
        self.voted = step, now
        self.watch.lap("wait")
        if report_due:
            self.report(step)
        return signals.winner(votes)

    def report(self, step: int) -> None:
        ranks = dist.all_gather(self.watch.seconds)
        if self.main:
            seconds = {key: [round(rank[key], 3) for rank in ranks] for key in ranks[0]}
            self.run.tick(step, seconds=seconds)
        self.watch.lap("save")


def profiled(steps: Iterator[T], folder: Path) -> Iterator[T]:
    """Passes `steps` on, and writes a trace of the fifth to the ninth."""
    folder.mkdir(parents=True, exist_ok=True)
    trace = str(folder / f"rank{dist.get_rank()}.json")
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=2, warmup=2, active=5, repeat=1),
        on_trace_ready=lambda profile: profile.export_chrome_trace(trace),
        record_shapes=True,
    ) as profiler:
        for step in steps:
            yield step
            profiler.step()
