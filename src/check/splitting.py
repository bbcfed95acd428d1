"""Whether a step's loss and gradient are the same however its batch is split.

After one ordinary step, some samples of the next batch go through the task's loss together, and
then in two unequal micro-batches. Each attempt is made in a fork, so all start from one state.
"""

import copy
import multiprocessing
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch

from muster.dist import signals
from muster.engine import Step, Trainer
from muster.engine.batches import Batch, MicroBatch
from muster.engine.guards.digests import digest
from muster.engine.parts.loss import Loss
from muster.engine.parts.precision import autocast
from muster.engine.parts.seeds import generator_states, seed_all
from muster.engine.reading.transfer import to_device
from muster.engine.task import defines

from .contents import attribute_digests, model_digests, own_generators, sketch_gradients
from .differences import Tolerance, changed, losses_agree, other_gradient
from .readings import Gap, Reading, gap_between, gaps_in_averages
from .recording import Collated, Finished, Lanes, WatchedTask
from .steady import global_generators, learning_statistics, steady
from .trial import Verdict

T = TypeVar("T")

FEWEST_SAMPLES = 5  # for two unequal parts, neither of one sample
REPEATS = (8, 64)  # of a loss that draws random numbers

MEAN = (
    'Return the sum over the batch, as reduction="sum" gives it, and the number of things summed. '
    "A count of None is only for a sum that is already divided by the whole global batch's count."
)
MIXING = (
    "A loss that compares samples, as a contrastive one does, needs gather_features(). Otherwise "
    "look for a term that is a mean or is added once a call, for a count that is not the number of "
    "things summed, or for padding that is not masked."
)
MIXUP = (
    "It starts in collate() or the loss: they mix the samples of a micro-batch at random, as mixup "
    "does, so a sample's partners follow the number of ranks."
)
MIX_ELSEWHERE = (
    "Mix in the dataset: have __getitem__ draw a partner from the whole set. Or set "
    "train.exact=true with a train.micro_batch_size, which makes the same micro-batches anywhere."
)
ONLY_ALONE = (
    "Samples that share a forward pass affect each other, so this holds only with "
    "train.micro_batch_size=1."
)
STATE = "Change state once a step, in before_step() or after_step(), and not in a forward pass."
NOT_LINEAR = (
    "Look for a hook on an activation, or a custom backward(), that clips or normalises the "
    "gradient. Clip parameters' gradients instead, in before_update() or with train.clip_grad."
)


class KeepingTask(WatchedTask):
    """Keeps the samples that it collates."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.samples: list[Any] = []

    def collate(self, samples: list[Any]) -> Collated:
        self.samples += copy.deepcopy(samples)  # A task's collate may change them.
        return super().collate(samples)


@dataclass
class Attempt:
    readings: dict[str, list[Reading]] = field(default_factory=dict)  # by phase, for each repeat
    is_random: bool = False
    state: dict[str, str] = field(default_factory=dict)  # digests, afterwards


class SplittingTrainer(Trainer):
    """Needs one rank, no loader workers, a `KeepingTask` and `Lanes`."""

    task: Any
    strategy: Lanes

    def train_step(self, batch: Batch, step: Step) -> None:
        if step.number == 1:  # Some weights start at zero, and let no gradient through.
            self.use_parts(batch)
            with learning_statistics():
                super().train_step(batch, step)
            self.strategy.parts = None  # The next batch may be a short one.
            return
        self.watched: KeepingTask = self.task
        self.trace = self.watched.trace
        self.begin_step(step)
        # No pass takes many more samples than the config allows, for the memory's sake.
        most = self.cfg.micro_batch_size or self.cfg.batch_size
        size = min(self.cfg.batch_size, 2 if most == 1 else max(most, FEWEST_SAMPLES))
        if self.batches.sizes_vary:  # Samples of two buckets may not fit in one batch.
            size = min(size, batch.size)
        self.samples = self.watched.samples[-size:]
        self.step = step
        self.trace.verdict = self.judge()
        raise Finished

    def use_parts(self, batch: Batch) -> None:
        self.strategy.parts = [part.rows for part in batch.micro_batches]

    def judge(self) -> Verdict:
        """Makes the attempts, and compares them."""
        size = len(self.samples)
        self.tolerance = Tolerance.of(self.trace)
        together = [range(size)]
        whole = in_fork(lambda: self.attempt(together))
        if verdict := self.judge_backward(whole, together):
            return verdict
        if size == 1:
            return Verdict("skipped", "A batch of one sample cannot be split.")
        if self.mixes_at_random():
            return Verdict("FAILED", MIXUP, MIX_ELSEWHERE)
        cut = max(size // 4, 2) if size >= FEWEST_SAMPLES else 1
        return self.judge_split(whole, together, [range(cut), range(cut, size)])

    def mixes_at_random(self) -> bool:
        """Under one seed, a sum over samples does not change when two batches swap halves."""
        has_fixed_parts = self.cfg.exact or self.cfg.micro_batch_size == 1
        if has_fixed_parts or defines(self.watched.task, "gather_features"):
            return False
        half = len(self.samples) // 2
        a = self.samples[:half]
        b = self.samples[half : 2 * half]
        tries = [in_fork(partial(self.sums, batch)) for batch in (a + b, b + a, a + a, b + b)]
        for by_batch in zip(*tries, strict=True):
            ab, ba, aa, bb = (total for total, _ in by_batch)
            drew_alike = len({draws for _, draws in by_batch}) == 1 and by_batch[0][1]
            if drew_alike and not losses_agree(ab + ba, aa + bb, self.tolerance.loss):
                return True
        return False

    def sums(self, samples: list[Any]) -> list[tuple[float, str]]:
        """Under several seeds: the summed loss, and a digest of the draws, if there were any."""
        task = self.watched.task
        found = []
        with steady(self.model):
            for seed, loss in product(range(REPEATS[0]), self.losses):
                seed_all("mixing", seed)
                before = generator_states()
                batch = to_device(task.collate(copy.deepcopy(samples)), self.device)
                with autocast(self.cfg.precision, self.device):
                    total = float(loss.phase.loss(self.model, batch)[0].detach())
                after = generator_states()
                found.append((total, digest(after) if after != before else ""))
        return found

    def judge_split(self, whole: Attempt, together: list[range], parts: list[range]) -> Verdict:
        """Compares the samples together with the same ones in `parts`."""
        split = in_fork(lambda: self.attempt(parts))
        is_random = whole.is_random or split.is_random
        state = changed(whole.state, split.state)
        notes = [f"Forward passes change {name}, which follows their number." for name in state[:1]]
        if set(state) & self.parameters.named.keys():
            return Verdict("FAILED", f"It starts in the loss. {notes[0]}", STATE)
        gap = self.first_gap(whole, split)
        if gap and is_random:
            gap = self.gap_on_average(together, parts)
            notes.append("The loss draws random numbers, so only its averages were compared.")
        if not gap:
            return Verdict("ok", " ".join(notes))

        first, second = map(len, parts)
        text = (
            f"It starts in the loss: {gap.what} is {gap.whole:.6g} for {first + second} samples "
            f"together, and {gap.split:.6g} in micro-batches of {first} and {second}."
        )
        ratio = gap.split / gap.whole if gap.whole else 0
        # Two means are twice one mean. Or else the count is the same whatever the batch's size.
        counts = [attempt.readings[gap.phase][0].count for attempt in (whole, split)]
        if 1.5 < ratio < 3 or 0 < 2 * counts[0] == counts[1]:
            return Verdict("FAILED", f"{text} That looks like a mean for a sum.", MEAN)
        if self.cfg.micro_batch_size == 1 and 2 / 3 < ratio <= 1.5 and not state:
            return Verdict("ok", ONLY_ALONE)  # Any number of ranks makes the same passes then.
        return Verdict("FAILED", " ".join([text, *notes]), STATE if state else MIXING)

    def first_gap(self, whole: Attempt, split: Attempt) -> Gap | None:
        for phase, (reading,) in whole.readings.items():
            if gap := gap_between(phase, reading, split.readings[phase][0], self.tolerance):
                return gap
        return None

    def gap_on_average(self, together: list[range], parts: list[range]) -> Gap | None:
        """Tries more often only while the averages are far apart, and noise might be why."""
        for repeats in REPEATS:
            whole = in_fork(partial(self.attempt, together, repeats)).readings
            split = in_fork(partial(self.attempt, parts, repeats)).readings
            gaps = [
                gap for name in whole for gap in gaps_in_averages(name, whole[name], split[name])
            ]
            certain = [gap for gap in gaps if gap.is_certain]
            if certain or not gaps:
                break
        return certain[0] if certain else None

    def judge_backward(self, whole: Attempt, together: list[range]) -> Verdict | None:
        """The engine divides by the count after the backward pass, and a plain loop before it."""
        share = len(self.samples) / self.cfg.batch_size
        counts = {name: readings[0].count / share for name, readings in whole.readings.items()}
        # Multiplying by a power of two does not round.
        scales = {name: 2.0 ** -round(np.log2(n)) if n > 0 else 1.0 for name, n in counts.items()}
        plain = in_fork(lambda: self.attempt(together, scales=scales))
        for phase, (reading,) in plain.readings.items():
            expected = {name: value / scales[phase] for name, value in reading.gradients.items()}
            gradients = whole.readings[phase][0].gradients
            if name := other_gradient(gradients, expected, self.tolerance.gradient):
                return Verdict(
                    "FAILED",
                    f"It starts in the loss: its backward pass is not linear, so {name} gets "
                    "another gradient from the summed loss than a plain loop's mean gives it.",
                    NOT_LINEAR,
                )
        return None

    def attempt(
        self, parts: list[range], repeats: int = 1, scales: dict[str, float] | None = None
    ) -> Attempt:
        """Runs each phase's passes on these micro-batches. It spoils the trainer."""
        task = self.watched.task
        attempt = Attempt()
        seed_all(self.settings.seed, "collate")
        batch = Batch(parts[-1].stop, [self.micro_batch(part) for part in parts])
        self.use_parts(batch)
        self.strategy.generators = lambda: (global_generators(), own_generators(task, self.model))
        self.step.audited = False
        with steady(self.model):
            for repeat in range(repeats):
                for loss in self.losses:
                    loss.seed += repeat
                    loss.shares_batch = True
                    if scales:
                        loss.scale = partial(torch.mul, other=scales[loss.phase.name])
                    reading = self.read(loss, batch)
                    attempt.readings.setdefault(loss.phase.name, []).append(reading)
        attempt.is_random = self.strategy.has_drawn
        weights = model_digests(self.model)
        attempt.state = {name: weights[name] for name in self.parameters.named}
        generators = own_generators(task, self.model)
        attributes = attribute_digests(task)
        attempt.state |= {name: attributes[name] for name in attributes.keys() - generators.keys()}
        return attempt

    def micro_batch(self, rows: range) -> MicroBatch:
        return MicroBatch(rows, self.watched.task.collate(self.samples[rows.start : rows.stop]))

    def read(self, loss: Loss, batch: Batch) -> Reading:
        """One phase's forward and backward passes."""
        parameters = self.optimizers.members[loss.phase.name]
        values = self.strategy.forward_backward(loss, parameters, batch, self.step)
        count, value, *_ = values.tolist()
        terms = loss.named_terms(values.tolist()).items()
        named = {name: 0 if np.isnan(term) else term for name, term in terms}  # of no count
        return Reading(value, count, named, sketch_gradients(self.parameters.trained))


_work: Callable[[], Any]


def in_fork(work: Callable[[], T]) -> T:
    """Calls `work` in a copy of this process."""
    global _work  # The fork inherits it, so it need not be pickled.
    _work = work
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, signals.die_with_parent) as child:
        return child.submit(_do_work).result()


def _do_work() -> Any:
    try:
        return _work()
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__, limit=-3)))
        raise
