"""The batches of a `Mixture`."""

import logging
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from muster.data.mixture import Mixture
from muster.engine.batches import Indexed, Split
from muster.engine.config import TrainConfig
from muster.engine.task import Task

from .sources import Draw, Source, share_windows

log = logging.getLogger(__name__)

LONGEST_TABLE = 10_000  # A longer part's order is computed, since there may be thousands of parts.
MOST_LISTED = 50  # parts, in the log


class Quota:
    """Arithmetic, not chance, says how many samples each part of a mixture gives."""

    def __init__(self, shares: Mapping[str, Fraction], size: int) -> None:
        self.size = size
        per_step = {name: share * size for name, share in shares.items() if share}
        # Rounding passes from each part to those after it, so whole shares go first.
        names = sorted(per_step, key=lambda name: (per_step[name].denominator, name))
        self.per_step = {name: float(per_step[name]) for name in names}
        self.shares_of_rest = {}  # each part's share of what those before it leave
        rest = Fraction(size)
        for name in names:
            self.shares_of_rest[name] = (per_step[name] / rest).as_integer_ratio()
            rest -= per_step[name]

    def counts(self, steps: int) -> dict[str, int]:
        """How many samples each part gives to so many batches."""
        counts = {}
        rest = steps * self.size
        for name, (numerator, denominator) in self.shares_of_rest.items():
            counts[name] = (2 * rest * numerator + denominator) // (2 * denominator)  # the nearest
            rest -= counts[name]
        return counts


class Mixed(Indexed):
    """Each part goes through epochs of its own."""

    endless = "A mixture"

    def __init__(
        self, task: Task, mixture: Mixture, cfg: TrainConfig, seed: int, split: Split
    ) -> None:
        super().__init__(task, mixture, cfg, seed, split)
        self.mixture = mixture
        self.quota = Quota(mixture.shares, cfg.batch_size)
        self.sources = {}
        for name, per_step in self.quota.per_step.items():
            data = mixture.parts[name]
            keyed = len(data) > LONGEST_TABLE
            self.sources[name] = Source(data, self.listeners, per_step, seed, keyed, name)
            self.sources[name].first = mixture.firsts[name]
        share_windows(list(self.sources.values()))
        # After this step, each part had given so many samples. Only a fork moves it.
        self.origin = 0, dict.fromkeys(self.sources, 0)

    def find_length(self) -> int:
        counts = self.counts(super().find_length(), self.quota)
        for name, source in list(self.sources.items())[:MOST_LISTED]:
            log.info(
                f"{name}: {source.batch_size / self.quota.size:.1%} of the mixture, "
                f"{counts[name] / source.length:,.2f} epochs of its {source.length:,} samples"
            )
        return self.max_steps

    def counts(self, steps: int, quota: Quota) -> dict[str, int]:
        """How many samples each part gives to the first `steps` batches."""
        step, before = self.origin
        since = quota.counts(max(steps - step, 0))
        return {name: before[name] + count for name, count in since.items()}

    def draws(self, done: int) -> list[Draw]:
        placed = []
        starts = self.counts(done, self.quota)
        stops = self.counts(done + 1, self.quota)
        for name, source in self.sources.items():
            draws: list[Draw] = []
            while missing := stops[name] - starts[name] - len(draws):
                epoch, place = divmod(starts[name] + len(draws), source.length)
                draws += source.draw(epoch, place, place + missing)
            # Spread evenly over the rows, so that every rank's part is a mixture too.
            placed += [((row + 0.5) / len(draws), draw) for row, draw in enumerate(draws)]
        return [draw for _, draw in sorted(placed, key=lambda pair: pair[0])]

    def epoch_of(self, done: int) -> int:
        """How often the run has read as many samples as the parts have together."""
        step, before = self.origin
        return max(sum(before.values()) + (done - step) * self.quota.size, 0) // len(self.mixture)

    def catch_up(self, number: int) -> None:
        for name, count in self.counts(1 if self.cfg.overfit else number, self.quota).items():
            self.sources[name].set_epoch(max(count - 1, 0) // self.sources[name].length)
        self.listeners.set_step(number)

    def state_dict(self) -> dict[str, Any]:
        inherited = {name: source.inherited for name, source in self.sources.items()}
        return {"origin": [*self.origin, inherited]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["origin"] and not self.cfg.overfit:
            step, before, inherited = state["origin"]
            self.origin = step, before
            for name, source in self.sources.items():
                source.inherited = inherited[name]

    def branch_off(self, state: dict[str, Any], old: TrainConfig | None) -> None:
        super().branch_off(state, old)
        if old and old.batch_size != self.cfg.batch_size and not self.cfg.overfit:
            quota = Quota(self.mixture.shares, old.batch_size)
            counts = self.counts(state["step"], quota)
            self.origin = state["step"], counts
            for name, source in self.sources.items():
                source.inherit(counts[name] // source.length, quota.per_step[name])
