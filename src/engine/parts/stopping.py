"""How the ranks agree on the step after which a signal stops them."""

import signal
import time

from muster import dist
from muster.dist import signals
from muster.runs.folder import RunFolder

from .progress import LINE_SECONDS, Stopwatch

POLL_SECONDS = 0.25
MOST_STEPS_BETWEEN_POLLS = 10


class StopCheck:
    """A small all-reduce on the CPU, every few steps. It also keeps result.json up to date."""

    def __init__(self, run: RunFolder, watch: Stopwatch, step: int) -> None:
        self.run = run
        self.watch = watch
        self.next_step = step + 1
        self.last_step = step
        self.last_time = time.monotonic()
        self.save_due = False

    def poll(self, step: int, wants_save: bool = False) -> signal.Signals | None:
        """The signal that some rank got, if any. Every rank must call it after each step.

        Afterwards `save_due` says whether the ranks have agreed on rank 0's `wants_save`.
        """
        self.save_due = False
        news_alone = (signals.received or wants_save) and dist.get_world_size() == 1
        if step < self.next_step and not news_alone:
            return None
        now = time.monotonic()
        interval = 0.0
        report_due = False
        if dist.is_main_process():  # Its clock decides for all. Quick steps poll less often.
            steps_a_second = (step - self.last_step) / (now - self.last_time)
            interval = min(POLL_SECONDS * steps_a_second, MOST_STEPS_BETWEEN_POLLS)
            report_due = self.run.seconds_since_tick() > LINE_SECONDS
        own = [interval, report_due, wants_save and dist.is_main_process(), *signals.flags()]
        interval, reporting, saving, *signal_counts = dist.all_reduce_numbers(
            "the check for signals", numbers=own
        )
        self.save_due = bool(saving)
        self.next_step = step + int(interval)
        self.last_step = step
        self.last_time = now
        self.watch.lap("wait")
        if reporting:
            self.report(step)
        return signals.first_flagged(signal_counts)

    def report(self, step: int) -> None:
        """Records the step and where each rank's time went. Every rank must call it."""
        ranks = dist.all_gather(self.watch.seconds)
        if dist.is_main_process():
            seconds = {key: [round(rank[key], 3) for rank in ranks] for key in ranks[0]}
            self.run.tick(step, seconds=seconds)
        self.watch.lap("save")
