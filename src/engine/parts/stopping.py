"""What the ranks must agree on between steps: to stop for a signal, to save, and to report."""

import logging
import math
import signal

from muster import dist
from muster.dist import signals
from muster.engine.checkpoint.writing import Checkpointer
from muster.engine.config import TrainConfig
from muster.runs.folder import RunFolder

from .progress import LINE_SECONDS, Stopwatch

log = logging.getLogger(__name__)

MOST_WAITING = 0.2  # of a run's time, for data
LEAST_SECONDS = 1.0  # of waiting, before that is worth a word
MOST_WORKERS = 16  # to propose


class StopCheck:
    """Its votes travel with the gradient. It also keeps result.json up to date."""

    def __init__(
        self, run: RunFolder, watch: Stopwatch, checkpointer: Checkpointer, cfg: TrainConfig
    ) -> None:
        self.run = run
        self.watch = watch
        self.checkpointer = checkpointer
        self.cfg = cfg
        self.main = dist.is_main_process()
        self.save_due = False
        self.first_wait: float | None = None  # for data, which takes in the start of workers
        self.has_advised = False

    def votes(self) -> list[float]:
        """Rank 0's clock decides for all."""
        report_due = self.main and self.run.seconds_since_tick() > LINE_SECONDS
        save_due = self.main and self.checkpointer.is_overdue(self.cfg.checkpoint_minutes)
        return [report_due, save_due, *signals.flags()]

    def poll(self, step: int, tally: list[float] | None) -> signal.Signals | None:
        """The signal that some rank got, if any. Every rank must call it after each step.

        `tally` has the summed votes, if the step has carried them. It sets `save_due`.
        """
        if tally is None:
            tally = dist.all_reduce_numbers("the check for signals", numbers=self.votes())
        reporting, saving, *signal_counts = tally
        self.save_due = bool(saving)
        if self.first_wait is None:
            self.first_wait = self.watch.seconds["data"]
        if reporting:
            self.report(step)
        return signals.first_flagged(signal_counts)

    def report(self, step: int) -> None:
        """Records the step and where each rank's time went. Every rank must call it."""
        ranks = dist.all_gather((self.watch.seconds, self.first_wait or 0))
        if self.main:
            seconds = {key: [round(own[key], 3) for own, _ in ranks] for key in self.watch.seconds}
            self.run.tick(step, seconds=seconds)
            self.advise_on_workers(max(own["data"] - first for own, first in ranks))
        self.watch.lap("save")

    def advise_on_workers(self, waited: float) -> None:
        """Says once that the loader is the limit."""
        total = sum(self.watch.seconds.values()) - (self.first_wait or 0)
        if self.has_advised or waited < max(MOST_WAITING * total, LEAST_SECONDS):
            return
        self.has_advised = True
        workers = self.cfg.workers
        reading = workers * total if workers else waited
        needed = math.ceil(reading / max(total - waited, 0.01 * total))
        log.warning(
            f"The run has waited for data for {min(waited / total, 1):.0%} of its time. Try "
            f"train.workers={max(min(needed, MOST_WORKERS), workers + 1)}, with a core for each."
        )
