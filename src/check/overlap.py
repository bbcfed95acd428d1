"""Looks for evaluation samples in the training set, for a few seconds at most."""

from typing import Any

from muster.engine import Task
from muster.engine.evaluate import named_sets
from muster.engine.guards.splits import REMEDY, count_samples, held_out, repeats_in, shared_indices
from muster.engine.parts.seeds import seed_all
from muster.engine.reading.streams import as_shards
from muster.engine.task import defines

from .trial import Verdict

SECONDS = 3.0  # for the training set, and as many for the evaluation sets together


def find_overlap(task: Task, seed: int) -> Verdict:
    """Builds the task's datasets as a run would, and compares them."""
    task.download()
    seed_all(seed, "data")
    training = task.train_data()
    seed_all(seed, "eval data")
    sets = held_out(named_sets(task.eval_data()))
    seed_all(seed, "test data")
    if defines(task, "test_data"):
        sets |= held_out(named_sets(task.test_data()), "test set")
    if not sets:
        return Verdict("skipped", "The task has no held-out set.")
    if getattr(task, "evaluates_on_training_data", False):
        return Verdict(
            "skipped",
            "The task evaluates on its training data on purpose, so its metrics say nothing of "
            "new data.",
        )

    for title, one in sets.items():
        if shared := shared_indices(training, one):
            return _failure(f"{shared:,} of the {len(one):,} samples of {title}")

    seen, read = count_samples(training, SECONDS)
    covered = [_coverage(read, training, "the training set")]
    common = 0
    for title, one in sets.items():
        counts = repeats_in(seen, one, SECONDS / len(sets))
        covered.append(_coverage(len(counts), one, title))
        if shared := sum(1 in found for found in counts):
            text = f"{shared:,} of {len(counts):,} samples of {title}"
            return _failure(text, f" Read {covered[0]}.")
        common += sum(max(found) > 0 for found in counts)
    text = f"Read {' and '.join(covered)}."
    if common:
        text += f" {common:,} are like samples that the training set has several times."
    return Verdict("ok", text)


def _failure(samples: str, more: str = "") -> Verdict:
    return Verdict(
        "FAILED", f"It starts in the data: {samples} are in the training set.{more}", REMEDY
    )


def _coverage(read: int, data: Any, title: str) -> str:
    if as_shards(data):
        return f"{read:,} samples of {title}"
    if read == len(data):
        return f"all {read:,} samples of {title}"
    return f"{read:,} of the {len(data):,} samples of {title}"
